"""Holding a case's metrics against its `require`."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.config.schema import Requirement
from runner.errors import BadValue
from runner.expressions import CONSTANTS, Scope, names_in
from runner.results.records import Metrics
from runner.units import format_figure


def missed(requirements: Sequence[Requirement], names: Mapping[str, Any], metrics: Metrics) -> str | None:
    """Why the case misses its requirements, or None. One that cannot be evaluated is missed, never passed."""
    known: dict[str, Any] = dict(names)
    for name, value in metrics.items():
        group, dot, member = name.partition(".")
        known[group] = {**known.get(group, {}), member: value} if dot else value
    scope, reasons = Scope(known), []
    for requirement in requirements:
        try:
            if requirement.where is not None and not scope.evaluate(requirement.where):
                continue
            used = sorted(names_in(requirement.that))
            if absent := [name for name in used if name not in known and name not in CONSTANTS]:
                reasons.append(f"requires {requirement.that}, but {absent[0]} was not measured")
                continue
            holds = scope.evaluate(requirement.that)
        except BadValue as error:
            reasons.append(f"requires {requirement.that}, but {error}")
            continue
        if not (all(holds) if isinstance(holds, list) else holds):
            seen = [name for name in metrics if name.partition(".")[0] in used and name in str(requirement.that)]
            figures = ", ".join(f"{name} is {format_figure(metrics[name])}" for name in seen) or "it is false"
            reasons.append(f"requires {requirement.that}, but {figures}")
    return "; ".join(reasons) or None

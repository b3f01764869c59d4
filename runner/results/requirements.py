"""Expressions over a case's metrics: its own figures, and its `require`."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.config.benchmark import Requirement
from runner.errors import BadValue, shorten
from runner.expressions import CONSTANTS, NeedsData, Scope, names_in
from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.units import format_figure


def may_apply(requirement: Requirement, names: Mapping[str, Any]) -> bool:
    """False if a case's own names already rule the requirement out."""
    try:
        return requirement.where is None or Scope(names).holds(requirement.where)
    except BadValue:  # it needs a metric
        return True


def _known(names: Mapping[str, Any], metrics: Metrics) -> dict[str, Any]:
    known: dict[str, Any] = dict(names)
    for name, value in metrics.items():
        group, dot, member = name.partition(".")
        known[group] = {**known.get(group, {}), member: value} if dot else value
    return known


def own_metrics(
    expressions: Mapping[str, Any], names: Mapping[str, Any], metrics: Metrics
) -> tuple[Metrics, list[CaseWarning]]:
    """Those under `metrics`, and a warning for each that has no value."""
    found, warnings = dict[str, int | float](), []
    for name, expression in expressions.items():
        known = _known(names, metrics | found)
        try:
            value = Scope(known).evaluate(expression)
            if not isinstance(value, int | float) or not abs(value) < 1e300:
                raise BadValue(f"it gives {shorten(value)}, which is no finite number")
            found[name] = value + 0  # no bools
        except NeedsData:
            warnings.append(warning("no_metric", name=name, why="it needs the values of a tensor"))
        except BadValue as error:
            absent = sorted(names_in(expression) - known.keys() - CONSTANTS.keys())
            warnings.append(warning("no_metric", name=name, why=f"{absent[0]} was not measured" if absent else error))
    return found, warnings


def missed(requirements: Sequence[Requirement], names: Mapping[str, Any], metrics: Metrics) -> str | None:
    """Why the case misses its requirements, or None. One that cannot be evaluated is missed, never passed."""
    known = _known(names, metrics)
    scope, reasons = Scope(known), []
    for requirement in requirements:
        try:
            if requirement.where is not None and not scope.holds(requirement.where):
                continue
            used = sorted(names_in(requirement.that))
            if absent := [name for name in used if name not in known and name not in CONSTANTS]:
                reasons.append(f"requires {requirement.that}, but {absent[0]} was not measured")
                continue
            holds = scope.evaluate(requirement.that)
        except BadValue as error:
            reasons.append(f"requires {requirement.that}, but {error}")
            continue
        parts = list(holds) if isinstance(holds, list | tuple) else [holds]
        if not all(isinstance(part, bool) for part in parts):
            reasons.append(f"requires {requirement.that}, but that gives {shorten(holds)}, which is no condition")
        elif not all(parts):
            seen = [name for name in metrics if name.partition(".")[0] in used and name in str(requirement.that)]
            figures = ", ".join(f"{name} is {format_figure(metrics[name])}" for name in seen) or "it is false"
            reasons.append(f"requires {requirement.that}, but {figures}")
    return "; ".join(reasons) or None

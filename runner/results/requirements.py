"""Evaluate the expressions over a case's metrics: those under `metrics`, and those under `require`."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.config.benchmark import Requirement
from runner.errors import BadValue, shorten
from runner.expressions import CONSTANTS, NeedsData, Scope, names_in
from runner.results.credit import why_no_credit
from runner.results.records import Metrics, Result
from runner.results.warnings import CaseWarning, warning
from runner.units import format_figure


def may_apply(requirement: Requirement, names: Mapping[str, Any]) -> bool:
    """Whether a requirement may apply to a case, going by the names that are known before it is measured."""
    try:
        return requirement.where is None or Scope(names).holds(requirement.where)
    except BadValue:  # it needs a metric
        return True


def with_figures(requirements: Sequence[Requirement], names: Mapping[str, Any], metrics: Metrics) -> list[Requirement]:
    """The requirements that use only figures which have been measured."""
    known = {*_with_metrics(names, metrics), *CONSTANTS}
    return [requirement for requirement in requirements if names_in([requirement.that, requirement.where]) <= known]


def _with_metrics(names: Mapping[str, Any], metrics: Metrics) -> dict[str, Any]:
    """The names that an expression can read. A metric with a dot becomes a member of a group."""
    known: dict[str, Any] = dict(names)
    for name, value in metrics.items():
        group, dot, member = name.partition(".")
        known[group] = {**known.get(group, {}), member: value} if dot else value
    return known


def own_metrics(
    expressions: Mapping[str, Any], names: Mapping[str, Any], metrics: Metrics
) -> tuple[Metrics, list[CaseWarning]]:
    """Evaluate the benchmark's own `metrics` in order, with a warning for each that has no value."""
    values: Metrics = {}
    warnings = []
    for name, expression in expressions.items():
        known = _with_metrics(names, metrics | values)
        try:
            value = Scope(known).evaluate(expression)
            if not isinstance(value, int | float) or not abs(value) < 1e300:
                raise BadValue(f"it gives {shorten(value)}, which is no finite number")
            values[name] = value + 0  # no bools
        except NeedsData:
            warnings.append(warning("no_metric", name=name, why="it needs the values of a tensor"))
        except BadValue as error:
            absent = sorted(names_in(expression) - known.keys() - CONSTANTS.keys())
            why = f"{absent[0]} was not measured" if absent else error
            warnings.append(warning("no_metric", name=name, why=why))
    return values, warnings


def _why_one_is_missed(requirement: Requirement, known: Mapping[str, Any], result: Result) -> str | None:
    """Say why a case misses one requirement, or return None if it meets it or is exempt."""
    scope, metrics = Scope(known), result.metrics
    try:
        if requirement.where is not None and not scope.holds(requirement.where):
            return None
        if why := why_no_credit([result]):
            return f"the case {why}, so its figures meet no requirement"
        used = sorted(names_in(requirement.that))
        if absent := [name for name in used if name not in known and name not in CONSTANTS]:
            return f"{absent[0]} was not measured"
        value = scope.evaluate(requirement.that)
    except BadValue as error:
        return str(error)
    conditions = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(condition, bool) for condition in conditions):
        return f"that gives {shorten(value)}, which is no condition"
    if all(conditions):
        return None
    named = [name for name in metrics if name.partition(".")[0] in used and name in str(requirement.that)]
    return ", ".join(f"{name} is {format_figure(metrics[name])}" for name in named) or "it is false"


def why_missed(requirements: Sequence[Requirement], names: Mapping[str, Any], result: Result) -> str | None:
    """Say why a case misses its requirements, or return None. One that cannot be evaluated is missed, never passed."""
    known = _with_metrics(names, result.metrics)
    reasons = []
    for requirement in requirements:
        why = _why_one_is_missed(requirement, known, result)
        if why is not None:
            reasons.append(f"requires {requirement.that}, but {why}")
    return "; ".join(reasons) or None

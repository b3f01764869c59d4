"""What an `ab` found for each series: its worst case. Whatever fails the command fails some series."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from runner.report.verdicts import count_verdicts
from runner.results.folder import Run, open_runs
from runner.results.records import Result
from runner.results.series import SeriesKey, fixed_labels, gather_points, series_key
from runner.results.verdicts import FAILING, Verdict, place_of, worst_first
from runner.stats.verdict import fails

_Traits = dict[tuple[str, str], str]


class Outcome(NamedTuple):
    """The worst verdict on a series."""

    worst: Verdict
    at: str  # its x, or else its case
    of_command: str


def _as_gated(sides: list[Run], verdicts: list[Verdict]) -> list[Verdict]:
    """The verdicts, where each that would pass by itself but fails the command is turned into `failed`."""
    fail_on = {word for side in sides for word in side.fail_on}
    has_no_ratio = all(verdict.ratio is None for verdict in verdicts)

    def gated(verdict: Verdict) -> Verdict:
        if verdict.verdict in FAILING:
            return verdict
        if verdict.memory_failure:
            why = f"fail_on=memory fails it ({verdict.memory_failure})"
        elif verdict.verdict == "inconclusive" and "inconclusive" in fail_on:
            why = "fail_on=inconclusive fails it"
        elif has_no_ratio:
            why = "no case could be compared"
        else:
            return verdict
        reason = "; ".join(filter(None, [f"{verdict.verdict}, but {why}", verdict.reason]))
        return replace(verdict, verdict="failed", reason=reason)

    judged = list(map(gated, verdicts))
    failing = {(verdict.case, verdict.device) for verdict in judged if verdict.fails}
    for side in sides:
        for result in side.results:
            if "skipped" in side.fail_on and result.status == "skipped" and failing.isdisjoint(place_of(result)):
                failing.add((result.case, result.device))
                judged.append(Verdict(result.case, result.device, "failed", reason="fail_on=skipped fails it"))
    return judged


def _traits(result: Result) -> _Traits:
    place = {("", "bench"): result.bench, ("", "host"): result.host, ("", "device"): result.device}
    return place | {("axis", name): label for name, label in fixed_labels(result).items()}


def _counterparts(old: list[Result], new: list[Result]) -> dict[SeriesKey, list[SeriesKey]]:
    """Map each series of the old side to the new side's that agree with it in all that varies within a side."""
    varying = set()
    for side in (old, new):
        traits = list(map(_traits, side))
        varying |= {name for one in traits for name in one if one[name] != traits[0].get(name)}

    def shared(result: Result) -> frozenset[object]:
        return frozenset(trait for trait in _traits(result).items() if trait[0] in varying)

    of_new: dict[object, dict[SeriesKey, None]] = defaultdict(dict)
    for result in new:
        of_new[shared(result)][series_key(result)] = None
    return {series_key(result): list(of_new[shared(result)]) for result in old}


def outcomes_of(run: Run) -> dict[SeriesKey, Outcome]:
    """The outcome of each series of a side. Side A has only those for which side B lacks the whole series."""
    if run.verdicts is None:
        return {}
    sides = open_runs(run.path.parent)
    old, new = (
        [point.result for side in sides if side.info.swept.get("side") == name for point in gather_points(side.results)]
        for name in "AB"
    )
    counterparts = _counterparts(old, new)
    of_old, of_new = ({place: result for result in side for place in place_of(result)} for side in (old, new))
    verdicts = _as_gated(sides, run.verdicts)
    of_command = f"{'fails' if fails(verdicts, strict=False) else 'passes'}: {count_verdicts(verdicts)}"

    outcomes: dict[tuple[str, SeriesKey], Outcome] = {}
    for verdict in worst_first(verdicts):
        place = verdict.case, verdict.device
        if result := of_new.get(place):
            owners = [("B", series_key(result))]
        elif result := of_old.get(place):
            owners = [("B", key) for key in counterparts[series_key(result)]] or [("A", series_key(result))]
        else:
            continue
        at = f"{result.x}={result.label(result.x)}" if result.x and result.x in result.axes else result.case
        for owner in owners:
            outcomes.setdefault(owner, Outcome(verdict, at, of_command))
    return {key: outcome for (side, key), outcome in outcomes.items() if side == run.info.swept.get("side")}

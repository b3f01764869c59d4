"""The `compare` command: verdicts from two stored runs. They were not interleaved, so this is weaker than `ab`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.ab.inputs import allow_for_inputs, expected_in_compare, names_inputs
from runner.ab.matching import match
from runner.ab.profiles import compare_profiles
from runner.errors import ConfigError, suggest
from runner.results.credit import why_clocks_differ
from runner.results.definitions import changed_code, changed_definitions
from runner.results.folder import Run
from runner.results.profile_changes import ProfileChange
from runner.results.records import Result, flatten
from runner.results.series import Point, gather_points
from runner.results.verdicts import Verdict, place_of
from runner.stats.memory import with_memory
from runner.stats.totals import TOTALS_SHARE, allow_for_totals, judged_metric, mean_metric
from runner.stats.verdict import FALSE_ALARM_BUDGET, Estimate, allow_for_ticks, allow_for_warnings, fails, verdict_of
from runner.stats.welch import unpaired_estimate

_METHOD_KEYS = ("timer", "cache", "batch", "threads", "backend", "gate", "fallback", "tf32", "restored")

_PointPair = tuple[Point | None, Point | None]


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    verdicts: list[Verdict]
    differences: list[str]  # in environment, definitions, code and method
    fails_for_skips: bool  # the new run skipped a case, and fail_on has `skipped`
    exit_code: int
    runs: list[Run]  # the old ones, and then the new
    fail_on: list[str]
    profiles: list[ProfileChange] | None = None  # in place of verdicts, for runs that Nsight Compute has profiled


def compare_runs(
    old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str], fail_on: Collection[str] | None
) -> Comparison:
    """Compare two runs or sweeps. Without `fail_on`, that of the new one counts."""
    if all({result.method.get("profile") for run in side for result in run.results} == {"ncu"} for side in (old, new)):
        return _compare_profiled(old, new, threshold, ignored, fail_on)
    if fail_on is None:
        fail_on = [gate for run in new for gate in run.fail_on]
    verdicts = compare(old, new, threshold, ignored, gates_memory="memory" in fail_on)
    _refuse_gaps(old, new, verdicts)
    skipped = "skipped" in fail_on and any(result.status == "skipped" for run in new for result in run.results)
    failed = skipped or fails(verdicts, strict="inconclusive" in fail_on)
    return Comparison(verdicts, differences(old, new, ignored), skipped, int(failed), [*old, *new], list(fail_on))


def _refuse_gaps(old: Sequence[Run], new: Sequence[Run], verdicts: Sequence[Verdict]) -> None:
    """Refuse to call a case new or missing where the run may have had it, and only the store lacks it."""
    for side, word in ((old, "new"), (new, "missing")):
        partial = next((run for run in side if run.lacks), None)
        absent = next((verdict for verdict in verdicts if verdict.verdict == word and not _has(side, verdict)), None)
        if partial and absent:
            raise ConfigError(
                f"{absent.case} gets no verdict, since {partial.id} may have measured it. "
                f"Of that run, the store lacks {partial.lacks}"
            )


def _has(side: Sequence[Run], verdict: Verdict) -> bool:
    return any((verdict.case, verdict.device) in place_of(result) for run in side for result in run.results)


def _compare_profiled(
    old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str], fail_on: Collection[str] | None
) -> Comparison:
    """Say what differs between two runs that Nsight Compute has profiled. It fails only if nothing can be compared."""
    if fail_on:
        raise ConfigError("fail_on needs verdicts, and profiled runs get none. Gate on runs that were measured")
    before, after = ([result for run in side for result in run.results] for side in (old, new))
    for runs, results in ((old, before), (new, after)):
        if not any(result.profiled_kernels for result in results):
            raise ConfigError(
                f"{runs[0].id} was run in profile mode, and no report of it was read. "
                "Give its reports, which are under traces/, to `kernrig import`"
            )
    _check_ignored(ignored, [*before, *after])
    profiles = compare_profiles(before, after, threshold, ignored)
    old_keys, new_keys = (flatten(side[0].info.config.get("profile", {}), "profile.") for side in (old, new))
    lines = [*_differences_of_runs(old, new), *_changes(old_keys, new_keys, sorted(old_keys.keys() & new_keys.keys()))]
    return Comparison([], lines, False, int(all(change.reason for change in profiles)), [*old, *new], [], profiles)


def compare(
    old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str], gates_memory: bool = False
) -> list[Verdict]:
    """Give the verdict on each case. The budget for false alarms is shared by those that both sides have timed."""
    pairs = _match_points(old, new, ignored)
    timed_pairs = sum(bool(_timed(before) and _timed(after)) for before, after in pairs)
    alpha = FALSE_ALARM_BUDGET / max(1, timed_pairs)
    several_hosts = any(len({result.host for run in side for result in run.results}) > 1 for side in (old, new))
    run_of = {id(result): run for run in (*old, *new) for result in run.results}
    verdicts: list[Verdict | None] = []
    for before, after in pairs:
        point = after or before
        assert point is not None
        device = device_label(point.result, several_hosts)
        if before and after and _timed(before) and _timed(after) and not after.result.failed:
            verdict = _verdict_from_times(before, after, device, alpha, threshold)
            firsts = [(run_of[id(side.rounds[0])], side.rounds[0]) for side in (before, after)]
            expected = expected_in_compare(firsts[0], firsts[1], ignored)
            verdict = allow_for_inputs(verdict, _timed(before), _timed(after), expected)
            verdicts.append(with_memory(verdict, _timed(before), _timed(after), gates_memory))
        else:
            old_result = before.result if before else None
            new_result = after.result if after else None
            verdicts.append(verdict_without_times(old_result, new_result, device))
    return [verdict for verdict in verdicts if verdict]


def verdict_without_times(old: Result | None, new: Result | None, device: str) -> Verdict | None:
    """Give the verdict on a case that one side has no time for. None if neither side ever had one to lose."""
    if new is not None and new.failed:
        return Verdict(new.case, device, "failed", reason=f"{new.status}: {new.reason}")
    if new is not None and new.status == "ok":
        return Verdict(new.case, device, "new", reason=f"it was {old.status} before: {old.reason}" if old else None)
    if old is None or old.status == "skipped":
        return None
    return Verdict(old.case, device, "missing", reason=f"now skipped: {new.reason}" if new else "the new side lacks it")


def device_label(place: Any, several_hosts: bool) -> str:
    """The device of a case or a result, as a verdict names it."""
    return f"{place.host}/{place.device}" if several_hosts else str(place.device)


def _differences_of_runs(old: Sequence[Run], new: Sequence[Run]) -> list[str]:
    old_facts, new_facts = _environment_facts(old), _environment_facts(new)
    if "numpy" not in old_facts:  # the earliest runs did not record it
        new_facts.pop("numpy", None)
    names = {**old_facts, **new_facts}
    if any(run.lacks for run in (*old, *new)):  # what the store lacks is not known to differ
        names = {name: value for name, value in new_facts.items() if name in old_facts}
    lines = _changes(old_facts, new_facts, names)

    old_packages, new_packages = _packages(old), _packages(new)
    lines += _changes(old_packages, new_packages, [name for name in new_packages if name in old_packages])
    return [*lines, *changed_definitions(old, new), *changed_code(old, new)]


def differences(old: Sequence[Run], new: Sequence[Run], ignored: Collection[str]) -> list[str]:
    """List what differs in environment, definitions, code and method, any of which can change a time."""
    sides = {"old": old, "new": new}
    unfinished = [name for name, runs in sides.items() if not all(run.is_over for run in runs)]
    lines = [f"the {name} run has not finished, so it may lack cases" for name in unfinished]
    lines += _differences_of_runs(old, new)
    for before, after in _match_points(old, new, ignored):
        if before and after and _timed(before) and _timed(after):
            old_method = {**before.result.method, "device": before.result.device}
            new_method = {**after.result.method, "device": after.result.device}
            changes = _changes(old_method, new_method, ("device", *_METHOD_KEYS))
            lines += [f"{after.result.bench}'s {change}" for change in changes]
    return list(dict.fromkeys(lines))


def _check_ignored(ignored: Collection[str], results: Sequence[Result]) -> None:
    axes = {name for result in results for name in result.axes}
    for name in {word for word in ignored if not names_inputs(word)} - axes:
        raise ConfigError(f"--ignore {name}: neither run has that axis. {suggest(name, axes)}")


def _match_points(old: Sequence[Run], new: Sequence[Run], ignored: Collection[str]) -> list[_PointPair]:
    for run in (*old, *new):
        if any(result.method.get("profile", "none") != "none" for result in run.results):
            raise ConfigError(
                f"{run.id} was run in profile mode, whose times are no measurements. "
                "Only two runs that Nsight Compute has profiled can be compared with each other"
            )
    before = gather_points(result for run in old for result in run.results)
    after = gather_points(result for run in new for result in run.results)
    _check_ignored(ignored, [point.result for point in (*before, *after)])
    return match(before, after, lambda point: point.result, ignored)


def _timed(point: Point | None) -> list[Result]:
    """The rounds of a point that have a time."""
    if point is None or not point.metrics:
        return []
    return [result for result in point.rounds if result.metrics.get("time_us", 0) > 0]


def _verdict_from_times(before: Point, after: Point, device: str, alpha: float, threshold: float) -> Verdict:
    old, new = _timed(before), _timed(after)
    if why := why_clocks_differ([*old, *new]):
        return Verdict(after.result.case, device, "failed", reason=why)
    judged = judged_metric([*old, *new])
    estimate = allow_for_ticks(unpaired_estimate(old, new, (1 - TOTALS_SHARE) * alpha, judged), old, new)
    times_us = before.metrics[judged], after.metrics[judged]
    verdict = verdict_of(after.result.case, device, estimate, threshold, times_us, min(len(old), len(new)))

    metric = mean_metric([*old, *new])
    of_means = allow_for_ticks(unpaired_estimate(old, new, TOTALS_SHARE * alpha, metric), old, new)
    if not all(_mean_is_its_own(result, metric) for result in (*old, *new)):
        of_means = Estimate(of_means.centre)  # the machine may have been busier in one run, so it proves nothing
    return allow_for_warnings(allow_for_totals(verdict, of_means, old, new, threshold), old, new)


def _mean_is_its_own(result: Result, metric: str) -> bool:
    """Whether a result's mean has no wait for a core in it."""
    if result.method.get("timer", "host") != "host":
        return len(result.ranks) < 2
    return metric == "time_own_us" and "threaded" not in result.method


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Collection[str]) -> list[str]:
    changed = [name for name in names if old.get(name) != new.get(name)]
    return [f"{name}: {old.get(name, 'none')} -> {new.get(name, 'none')}" for name in changed]


def _packages(runs: Sequence[Run]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for run in runs:
        versions |= run.info.environment.get("packages", {})
    return versions


def _environment_facts(runs: Sequence[Run]) -> dict[str, str]:
    """The machine, commit, versions and variables of a side, as text. Values in which its jobs differ are joined."""
    values: dict[str, dict[str, None]] = {}
    for run in runs:
        environment: Mapping[str, Any] = run.info.environment
        facts = {name: environment.get(name) for name in ("host", "cpu", "cores", "git_commit", "git_dirty")}
        facts |= {**environment.get("versions", {}), **environment.get("variables", {})}
        gpus = {str(device.get("name")) for device in environment.get("devices", ()) if device.get("device") != "cpu"}
        facts["GPUs"] = ", ".join(sorted(gpus)) or None
        for name, value in facts.items():
            if value is not None and not name.startswith("SLURM_"):
                values.setdefault(name, {})[str(value)] = None
    return {name: " / ".join(distinct) for name, distinct in values.items()}

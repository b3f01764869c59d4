"""Verdicts from two stored runs. Their processes were not interleaved, so this is weaker than `ab`.

Verdicts from two stored runs.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.ab.matching import match
from runner.errors import ConfigError, suggest
from runner.results.definitions import changed_code, changed_definitions
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import Point, gather_points
from runner.results.verdicts import Verdict
from runner.stats.verdict import (
    FALSE_ALARM_BUDGET,
    OF_THE_CODE,
    Estimate,
    allow_for_the_machine,
    allow_for_ticks,
    caveats,
    fails,
    verdict_of,
    with_remarks,
)

# How far the logarithm of a case's median is taken to stray from one process to the next, where a side has too few
# rounds to tell. Samples of one process say little about it.
_ASSUMED_SPREAD = {"cpu": 0.15, "gpu": 0.02}
# Rounds of one run share the state that the machine was in, so no number of them averages this away.
_BETWEEN_RUNS = {"cpu": 0.01, "gpu": 0.003}
_ENOUGH_ROUNDS = 3
_METHOD_KEYS = ("timer", "cache", "batch", "threads", "backend", "gate", "fallback", "tf32", "restored")


def _variance_of_mean(rounds: Sequence[Result]) -> tuple[float, float]:
    """With its degrees of freedom."""
    logs = [math.log(result.metrics["time_us"]) for result in rounds]
    if len(logs) >= _ENOUGH_ROUNDS:
        return statistics.variance(logs) / len(logs), len(logs) - 1
    noise = max(result.metrics.get("noise_pct", 0) for result in rounds) / 100
    assumed = _ASSUMED_SPREAD["cpu" if rounds[0].device == "cpu" else "gpu"]
    return max(assumed, min(noise, 1.0) / 2, max(logs) - min(logs)) ** 2 / len(logs), math.inf


def unpaired_estimate(old: Sequence[Result], new: Sequence[Result], alpha: float) -> Estimate:
    """Welch's interval on the logarithms of the rounds' medians."""
    from scipy.special import stdtrit

    parts = [_variance_of_mean(old), _variance_of_mean(new)]
    parts += [(_BETWEEN_RUNS["cpu" if rounds[0].device == "cpu" else "gpu"] ** 2, math.inf) for rounds in (old, new)]
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / max(sum(part**2 / degrees for part, degrees in parts), variance**2 / 1e6)
    before, after = (statistics.fmean(math.log(result.metrics["time_us"]) for result in side) for side in (old, new))
    half = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance)
    return Estimate(after - before, after - before - half, after - before + half)


def _timed(point: Point | None) -> list[Result]:
    if point is None or not point.metrics:
        return []
    return [result for result in point.rounds if result.metrics.get("time_us", 0) > 0]


def unmeasured(old: Result | None, new: Result | None, device: str) -> Verdict | None:
    """The verdict on a case that one side has no time for. None if neither side ever had one to lose."""
    if new is not None and new.failed:
        return Verdict(new.case, device, "failed", reason=f"{new.status}: {new.reason}")
    if new is not None and new.status == "ok":
        return Verdict(new.case, device, "new", reason=f"it was {old.status} before: {old.reason}" if old else None)
    if old is None or old.status == "skipped":
        return None
    return Verdict(old.case, device, "missing", reason=f"now skipped: {new.reason}" if new else "the new side lacks it")


def device_label(place: Any, several_hosts: bool) -> str:
    return f"{place.host}/{place.device}" if several_hosts else str(place.device)


def _pairs(old: Sequence[Run], new: Sequence[Run], ignored: Collection[str]) -> list[tuple[Point | None, Point | None]]:
    for run in (*old, *new):
        if any(result.method.get("profile", "none") != "none" for result in run.results):
            raise ConfigError(f"{run.id} was run in profile mode, whose times are no measurements")
    before, after = (gather_points(result for run in side for result in run.results) for side in (old, new))
    axes = {name for point in (*before, *after) for name in point.result.axes}
    for name in set(ignored) - axes:
        raise ConfigError(f"--ignore {name}: neither run has that axis. {suggest(name, axes)}")
    return match(before, after, lambda point: point.result, ignored)


def compare(old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str]) -> list[Verdict]:
    pairs = _pairs(old, new, ignored)
    alpha = FALSE_ALARM_BUDGET / max(1, sum(bool(_timed(before) and _timed(after)) for before, after in pairs))
    several_hosts = any(len({result.host for run in side for result in run.results}) > 1 for side in (old, new))
    verdicts: list[Verdict | None] = []
    for before, after in pairs:
        point = after or before
        assert point is not None
        device = device_label(point.result, several_hosts)
        if before and after and _timed(before) and _timed(after) and not after.result.failed:
            estimate = unpaired_estimate(_timed(before), _timed(after), alpha)
            estimate = allow_for_ticks(estimate, _timed(before), _timed(after))
            times, rounds = (
                (before.metrics["time_us"], after.metrics["time_us"]),
                min(map(len, map(_timed, (before, after)))),
            )
            verdict = verdict_of(after.result.case, device, estimate, threshold, times, rounds)
            remarks = [*caveats("A", _timed(before), OF_THE_CODE), *caveats("B", _timed(after), OF_THE_CODE)]
            verdicts.append(with_remarks(allow_for_the_machine(verdict, _timed(before), _timed(after)), remarks))
        else:
            verdicts.append(unmeasured(before.result if before else None, after.result if after else None, device))
    return [verdict for verdict in verdicts if verdict]


def _facts(runs: Sequence[Run]) -> dict[str, str]:
    found: dict[str, dict[str, None]] = {}
    for run in runs:
        environment: Mapping[str, Any] = run.info.environment
        facts = {name: environment.get(name) for name in ("host", "cpu", "cores", "git_commit", "git_dirty")}
        facts |= {**environment.get("versions", {}), **environment.get("variables", {})}
        gpus = {str(device.get("name")) for device in environment.get("devices", ()) if device.get("device") != "cpu"}
        for name, value in {**facts, "GPUs": ", ".join(sorted(gpus)) or None}.items():
            if value is not None and not name.startswith("SLURM_"):
                found.setdefault(name, {})[str(value)] = None
    return {name: " / ".join(values) for name, values in found.items()}


def differences(old: Sequence[Run], new: Sequence[Run], ignored: Collection[str]) -> list[str]:
    """What differs in environment, definitions, code and method, any of which can change a time."""
    before, after = _facts(old), _facts(new)
    lines = [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name) and (name != "numpy" or name in before)  # which older runs lack
    ]
    had, has = (
        {name: version for run in side for name, version in run.info.environment.get("packages", {}).items()}
        for side in (old, new)
    )
    lines += [f"{name}: {had[name]} -> {version}" for name, version in has.items() if had.get(name, version) != version]
    lines += [*changed_definitions(old, new), *changed_code(old, new)]
    for left, right in _pairs(old, new, ignored):
        if left and right and _timed(left) and _timed(right):
            methods = [{**point.result.method, "device": point.result.device} for point in (left, right)]
            lines += [
                f"{right.result.bench}'s {key}: {methods[0].get(key, 'none')} -> {methods[1].get(key, 'none')}"
                for key in ("device", *_METHOD_KEYS)
                if methods[0].get(key) != methods[1].get(key)
            ]
    return list(dict.fromkeys(lines))


@dataclass(frozen=True)
class Comparison:
    verdicts: list[Verdict]
    differences: list[str]  # in environment, definitions, code and method
    fails_for_skips: bool  # the new run skipped a case, and fail_on has `skipped`
    exit_code: int
    runs: list[Run]  # the old ones, and then the new
    fail_on: list[str]


def compare_runs(
    old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str], fail_on: Collection[str] | None
) -> Comparison:
    """Without `fail_on`, that of the new run counts."""
    if fail_on is None:
        fail_on = [gate for run in new for gate in run.info.config.get("fail_on", ())]
    verdicts = compare(old, new, threshold, ignored)
    skipped = "skipped" in fail_on and any(result.status == "skipped" for run in new for result in run.results)
    failed = skipped or fails(verdicts, strict="inconclusive" in fail_on)
    return Comparison(verdicts, differences(old, new, ignored), skipped, int(failed), [*old, *new], list(fail_on))

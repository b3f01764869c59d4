"""Following each case over stored runs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from runner.results.definitions import definition
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import gather_points
from runner.results.verdicts import Shift, Sighting, Trend
from runner.stats.changepoints import find_stretches
from runner.units import abridged

# These choose cases, or say how long to sample and what to do with the result. A case's own values are in its name.
_NO_BEARING = ("axes", "points", "variants", "check", "work", "metrics", "on_invalid", "trace", "counters", "device")
_SAMPLING = ("measure.warmup", "measure.samples", "measure.precision", "measure.budget", "measure.peak")

Facts = tuple[tuple[str, str], ...]


def _facts(run: Run, result: Result) -> Facts:
    """A case starts a new line where one of these changes."""
    whole: Mapping[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    keys = definition(whole.get("variants", {}).get(str(result.axes.get("variant")), whole), _NO_BEARING)
    kept = {
        key: value
        for key, value in keys.items()
        if not key.startswith(_SAMPLING) and key.removeprefix("env.") not in result.axes
    }
    return tuple(sorted(kept.items()))


def _model(run: Run, result: Result) -> str:
    for device in run.info.environment.get("devices") or []:
        if (device.get("host"), device.get("device")) == (result.host, result.device):
            return f"{device.get('name')}, {device['cores']} cores" if "cores" in device else str(device.get("name"))
    return run.info.environment.get("cpu", "") if result.device == "cpu" else ""


def _trend(
    case: str, device: str, model: str, sightings: list[Sighting], threshold: float, began_with: str | None
) -> Trend:
    stretches = find_stretches([each.time_us for each in sightings], threshold)
    shifts = []
    for old, new in itertools.pairwise(stretches):
        before, after = sightings[new.start - 1 : new.start + 1]
        shifts.append(Shift(case, device, after.run, after.commit, new.level / old.level, before.run, before.commit))
    levels = [each.level for each in stretches for _ in range(each.start, each.end)]
    return Trend(case, device, model, sightings, levels, shifts, began_with)


def follow(runs: Iterable[Run], is_wanted: Callable[[Result], bool], threshold: float) -> list[Trend]:
    """`runs` are in the order in which they are to be followed."""
    lines: dict[tuple[str, str], dict[tuple[str, Facts], list[Sighting]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        facts: dict[object, Facts] = {}
        commit, started = run.info.environment.get("git_commit"), run.info.started_iso
        for point in gather_points(filter(is_wanted, run.results)):
            if (time_us := point.metrics.get("time_us", 0)) > 0:
                result = point.rounds[0]
                if (key := (result.bench, result.axes.get("variant"))) not in facts:
                    facts[key] = _facts(run, result)
                lines[result.case, result.device][_model(run, result), facts[key]].append(
                    Sighting(run.id, commit, started, time_us)
                )
    trends = []
    for (case, device), found in lines.items():
        for earlier, (model, own) in itertools.pairwise([None, *found]):  # type: ignore[misc]
            changed = sorted({key for key, _ in set(earlier[1]) ^ set(own)}) if earlier else []
            began_with = abridged(["device"] * bool(earlier and earlier[0] != model) + changed, 4) or None
            trends.append(_trend(case, device, model, found[model, own], threshold, began_with))
    return trends

"""Follow each case over stored runs, and find where its time changed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.results.credit import clocks_of, codes_with, has_credit
from runner.results.definitions import definition
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import gather_points
from runner.stats.changepoints import find_stretches
from runner.units import abridged

# These choose cases, or say how long to sample and what to do with the result. A case's own values are in its name.
_IGNORED_KEYS = ("axes", "points", "variants", "check", "work", "metrics", "on_invalid", "trace", "counters", "device")
_SAMPLING = ("measure.warmup", "measure.samples", "measure.precision", "measure.budget", "measure.peak")

_Definition = tuple[tuple[str, str], ...]


class Sighting(NamedTuple):
    """A case's time in one run."""

    run: str
    commit: str | None
    started: str | None
    time_us: float
    warnings: tuple[str, ...] = ()  # the codes of those that bear on the time
    has_credit: bool = True


@dataclass(frozen=True)
class Shift:
    """A change of a case's time from one run on. `ratio` is the new level over the old."""

    case: str
    device: str
    run: str  # the first after the change
    commit: str | None
    ratio: float
    previous_run: str
    previous_commit: str | None
    warnings: tuple[str, ...] = ()  # of those two runs


@dataclass(frozen=True)
class Trend:
    """The times of one case over many runs, with one definition and on one type of device."""

    case: str
    device: str
    model: str
    sightings: list[Sighting]
    levels_us: list[float]  # one for each sighting
    shifts: list[Shift]
    began_with: str | None  # what tells it from the line of this case before it


class _Line(NamedTuple):
    """What must stay the same for the times of a case to be comparable."""

    model: str
    definition: _Definition
    clocks: tuple[str, ...]


def _case_definition(run: Run, result: Result) -> _Definition:
    """The keys that say what a case does. It starts a new line where one of them changes."""
    bench: Mapping[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    variant = bench.get("variants", {}).get(str(result.axes.get("variant")), bench)
    keys = definition(variant, _IGNORED_KEYS)
    kept = {
        key: value
        for key, value in keys.items()
        if not key.startswith(_SAMPLING) and key.removeprefix("env.") not in result.axes
    }
    return tuple(sorted(kept.items()))


def _model(run: Run, result: Result) -> str:
    """The model of the device that a result was measured on, or an empty text if it is not known."""
    for device in run.info.environment.get("devices") or []:
        if (device.get("host"), device.get("device")) == (result.host, result.device):
            return f"{device.get('name')}, {device['cores']} cores" if "cores" in device else str(device.get("name"))
    return run.info.environment.get("cpu", "") if result.device == "cpu" else ""


def _trend(
    case: str, device: str, model: str, sightings: list[Sighting], threshold: float, began_with: str | None
) -> Trend:
    stretches = find_stretches([sighting.time_us for sighting in sightings], threshold)
    shifts = []
    for old, new in itertools.pairwise(stretches):
        before, after = sightings[new.start - 1 : new.start + 1]
        ratio, warnings = new.level / old.level, tuple(sorted({*before.warnings, *after.warnings}))
        if ratio > 1 or (before.has_credit and after.has_credit):
            shifts.append(Shift(case, device, after.run, after.commit, ratio, before.run, before.commit, warnings))
    levels = [stretch.level for stretch in stretches for _ in range(stretch.start, stretch.end)]
    return Trend(case, device, model, sightings, levels, shifts, began_with)


def _what_changed(earlier: _Line, later: _Line) -> str | None:
    """Name what tells a case's line from the one before it."""
    names = ["device"] if earlier.model != later.model else []
    names += sorted({key for key, _ in set(earlier.definition) ^ set(later.definition)})
    return abridged(names, 4) or ("clock" if earlier.clocks != later.clocks else None)


def _sightings(run: Run, is_wanted: Callable[[Result], bool]) -> Iterator[tuple[Result, _Line, Sighting]]:
    """Yield the first round, the line and the time of each wanted case that a run has a time for."""
    definitions: dict[object, _Definition] = {}  # one for all the cases of a variant
    commit, started = run.info.environment.get("git_commit"), run.info.started_iso
    for point in gather_points(filter(is_wanted, run.results)):
        time_us = point.metrics.get("time_us", 0)
        if time_us <= 0:
            continue
        result = point.rounds[0]
        variant = (result.bench, result.axes.get("variant"))
        if variant not in definitions:
            definitions[variant] = _case_definition(run, result)
        line = _Line(_model(run, result), definitions[variant], clocks_of(point.rounds))
        warnings = tuple(codes_with(point.rounds))
        yield result, line, Sighting(run.id, commit, started, time_us, warnings, has_credit(point.rounds))


def find_trends(runs: Iterable[Run], is_wanted: Callable[[Result], bool], threshold: float) -> list[Trend]:
    """Find the trends of the wanted cases over `runs`, taken in the order given."""
    cases: dict[tuple[str, str], dict[_Line, list[Sighting]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for result, line, sighting in _sightings(run, is_wanted):
            cases[result.case, result.device][line].append(sighting)
    trends = []
    for (case, device), lines in cases.items():
        earlier: _Line | None = None
        for line, sightings in lines.items():
            began_with = _what_changed(earlier, line) if earlier else None
            trends.append(_trend(case, device, line.model, sightings, threshold, began_with))
            earlier = line
    return trends

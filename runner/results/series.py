"""Gather results into points, which are cases over their rounds, and into series, which are curves of points."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from runner.results.credit import can_be_compared, has_credit, warnings_with
from runner.results.records import Metrics, Result, case_name
from runner.warning_codes import Consequence

SeriesKey = tuple[str, str, str]  # name, host, device
_MIN_NOISE = 0.005  # of a time, each way
FAR_APART = 1.25


class Noise(NamedTuple):
    """How far a time may be off, as factors of at least 1. The last two are infinite where they are not known."""

    width: float = 1.0  # each way, going by its samples, its rounds and its clock
    down: float = math.inf  # to its fastest sample
    up: float = math.inf  # to the slower of its middle rounds, and a tick of its clock

    def at_least(self, factor: float) -> "Noise":
        return Noise(*(max(own, factor) for own in self))


def widest_tie(faster: Noise, slower: Noise) -> float:
    """The largest ratio of two times that is within their noise. All that speaks of a tie asks here.

    Noise is mostly a tail of slow samples, which can be wide enough to span any gap. So there is no tie if even the
    fastest sample of the slower lies far above the time of the faster.
    """
    return min(faster.width * slower.width, FAR_APART * faster.up * slower.down)


@dataclass(frozen=True)
class Point:
    """One case, over its rounds."""

    rounds: tuple[Result, ...]

    @cached_property
    def result(self) -> Result:
        """The round that stands for the case. A failure is never hidden by a round that passed."""
        return min(self.rounds, key=lambda result: (not result.failed, result.status != "ok"))

    @property
    def step(self) -> int:
        """The case's value on its `x` axis, or 0."""
        value = self.result.axes.get(self.result.x or "")
        return value if isinstance(value, int) else 0

    @cached_property
    def metrics(self) -> Metrics:
        """Each metric's median over the rounds that have it.

        A case has none if in any round its answer was wrong, or its time was not that of the work.
        """
        errors = [result for result in self.rounds if result.status == "error"]
        if any(result.status == "wrong" for result in self.rounds) or warnings_with(errors, [Consequence.NO_TIME]):
            return {}
        rounds_with = defaultdict(list)
        for result in self.rounds:
            for name in result.metrics:
                rounds_with[name].append(result.metrics)
        return {name: _median_metric(name, rounds) for name, rounds in rounds_with.items()}

    @cached_property
    def noise(self) -> Noise:
        """The noise of a case that has a time."""
        time_us, tick_us = self.metrics["time_us"], self.metrics.get("resolution_us", 0)
        timed = [result.metrics for result in self.rounds if "time_us" in result.metrics]
        rounds = [metrics["time_us"] for metrics in timed]
        width_us = max(max(rounds) - min(rounds), tick_us)
        fastest_us = min(metrics.get("time_min_us", 0) for metrics in timed)
        return Noise(
            1 + max(self.metrics.get("noise_pct", 0) / 100 / 2, width_us / time_us / 2, _MIN_NOISE),
            time_us / fastest_us if fastest_us > 0 else math.inf,
            (statistics.median_high(rounds) + tick_us) / time_us,
        )


def _median_metric(name: str, rounds: list[Metrics]) -> int | float:
    """A metric's median over rounds.

    A rate is that of the median time, which the median of an even number of rates is not.
    """
    values = [metrics[name] for metrics in rounds]
    times = [metrics.get("time_us", 0) for metrics in rounds]
    if len(set(values)) == 1:
        return values[0]
    if len(rounds) % 2 == 0 and all(times):
        works = [value * time for value, time in zip(values, times, strict=True)]
        if math.isclose(min(works), max(works), rel_tol=0.01):  # an imported rate has few digits
            return statistics.median(works) / statistics.median(times)
    return statistics.median(values)


@dataclass(frozen=True)
class Series:
    """A benchmark on one device with every axis but `x` fixed."""

    name: str
    host: str
    device: str
    points: tuple[Point, ...]  # by rising step

    @property
    def results(self) -> list[Result]:
        return [result for point in self.points for result in point.rounds]

    @property
    def complete(self) -> bool:
        """Whether all the results that were planned for it are there."""
        results = self.results
        return len(results) >= max(result.series_length for result in results)


def fixed_labels(result: Result) -> dict[str, str]:
    """The labels that a result shares with its whole series: all but that of `x`."""
    return {axis: result.label(axis) for axis in result.axes if axis != result.x}


def series_key(result: Result) -> SeriesKey:
    return (case_name(result.bench, fixed_labels(result)), result.host, result.device)


def gather_points(results: Iterable[Result]) -> list[Point]:
    """A point for each case on each device, in the order in which they began."""
    cases = defaultdict(list)
    for result in results:
        cases[result.case_key].append(result)
    return [Point(tuple(rounds)) for rounds in cases.values()]


def gather_series(results: Iterable[Result]) -> list[Series]:
    """The series of one run, in the order in which they began."""
    curves = defaultdict(list)
    for point in gather_points(results):
        curves[series_key(point.result)].append(point)
    return [Series(*key, tuple(sorted(points, key=lambda point: point.step))) for key, points in curves.items()]


def speedup_over(point: Point, baseline: Point) -> float | None:
    """A baseline's time over a point's, or None if either has no time or the two cannot be compared."""
    time_us, baseline_us = point.metrics.get("time_us"), baseline.metrics.get("time_us")
    return baseline_us / time_us if time_us and baseline_us and can_be_compared(point.rounds, baseline.rounds) else None


def speedups(points: list[Point]) -> list[float | None]:
    """List the first variant's time over that of each point of one run. A point with no such pair has None."""

    def identity(result: Result, variant: object) -> tuple[object, ...]:
        others = sorted((axis, repr(value)) for axis, value in result.axes.items() if axis != "variant")
        return (result.bench, result.host, result.device, str(variant), *others)

    by_axes = {identity(point.result, point.result.axes.get("variant")): point for point in points}
    by_name = {point.result.case_key: point for point in points}

    def speedup(point: Point) -> float | None:
        result = point.result
        if result.baseline_case is None:  # as in results from before it was stored
            baseline = by_axes.get(identity(result, result.baseline)) if result.baseline else None
        elif (key := (result.baseline_case, result.host, result.device)) in by_name:
            baseline = by_name[key]
        else:  # only some of the run's results are here
            return point.metrics.get("speedup") if has_credit(point.rounds) else None
        return speedup_over(point, baseline) if baseline else None

    return list(map(speedup, points))


class Baselines:
    """Keeps the results of each first variant while a run is measured, for the speed-ups of the others."""

    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._rounds: dict[tuple[str | None, str, str], dict[int, Result]] = {}  # each with the latest last
        for result in results:
            self.note(result)

    def note(self, result: Result) -> None:
        """Keep a result if it is of a first variant."""
        if result.baseline_case == result.case:
            rounds = self._rounds.setdefault(result.case_key, {})
            rounds.pop(result.round, None)
            rounds[result.round] = result

    def latest(self, case: str | None, host: str, device: str) -> Result | None:
        """A baseline's latest round."""
        rounds = self._rounds.get((case, host, device))
        return next(reversed(rounds.values())) if rounds else None

    def of(self, results: Iterable[Result]) -> list[Result]:
        """All rounds of the baselines of these results."""
        cases = {(result.baseline_case, result.host, result.device) for result in results}
        return [result for case in cases for result in self._rounds.get(case, {}).values()]

"""Results gathered into curves."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from runner.results.records import Metrics, Result, case_name

SeriesKey = tuple[str, str, str]  # name, host, device


@dataclass(frozen=True)
class Point:
    """One case, over its rounds."""

    rounds: tuple[Result, ...]

    @cached_property
    def result(self) -> Result:
        """The round that speaks for the case: a failure is never hidden by a round that passed."""
        return min(self.rounds, key=lambda result: (not result.failed, result.status != "ok"))

    @property
    def step(self) -> int:
        value = self.result.axes.get(self.result.x or "")
        return value if isinstance(value, int) else 0

    @property
    def metrics(self) -> Metrics:
        """Each metric's median over the rounds that have it. A case that was wrong in any round has none."""
        if any(result.status == "wrong" for result in self.rounds):
            return {}
        values = defaultdict(list)
        for result in self.rounds:
            for name, value in result.metrics.items():
                values[name].append(value)
        return {name: found[0] if len(set(found)) == 1 else statistics.median(found) for name, found in values.items()}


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
        results = self.results
        return len(results) >= max(result.series_length for result in results)


def fixed_labels(result: Result) -> dict[str, str]:
    return {axis: result.label(axis) for axis in result.axes if axis != result.x}


def series_key(result: Result) -> SeriesKey:
    return (case_name(result.bench, fixed_labels(result)), result.host, result.device)


def gather_points(results: Iterable[Result]) -> list[Point]:
    cases = defaultdict(list)
    for result in results:
        cases[result.key[:3]].append(result)
    return [Point(tuple(rounds)) for rounds in cases.values()]


def gather_series(results: Iterable[Result]) -> list[Series]:
    """The series of one run, in the order in which they began."""
    curves = defaultdict(list)
    for point in gather_points(results):
        curves[series_key(point.result)].append(point)
    return [Series(*key, tuple(sorted(points, key=lambda point: point.step))) for key, points in curves.items()]


def speedups(points: list[Point]) -> list[float | None]:
    """For each point of one run, the first variant's time over its own; None where there is no such pair."""

    def identity(result: Result, variant: object) -> tuple[object, ...]:
        others = sorted((axis, repr(value)) for axis, value in result.axes.items() if axis != "variant")
        return (result.bench, result.host, result.device, str(variant), *others)

    times = [point.metrics.get("time_us") for point in points]
    results = [point.result for point in points]
    known = {identity(result, result.axes.get("variant")): time for result, time in zip(results, times, strict=True)}
    baselines = [known.get(identity(result, result.baseline)) if result.baseline else None for result in results]
    return [baseline / time if baseline and time else None for baseline, time in zip(baselines, times, strict=True)]

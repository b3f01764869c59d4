"""The results of pairs of hosts or ranks, and what they tell of each one."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from runner.results.records import Result, case_name
from runner.results.series import Point, gather_points

SLOW_RATIO = 1.25
WITNESSES = 2  # healthy partners that must each find it slow, since one slow pair may be the path between them
LEAST_SAMPLES = 10  # the best of fewer may well be a disturbed one
_FEW_PAIRS = 10


def pair_label(names: Sequence[str]) -> str:
    return "+".join(names)


def table_name(bench: str, labels: dict[str, str]) -> str:
    """What the pairs that can be compared have in common."""
    return case_name(bench, {axis: label for axis, label in labels.items() if axis != "pair"})


def has_enough_samples(point: Point) -> bool:
    return sum(each.metrics.get("samples", LEAST_SAMPLES) for each in point.rounds) >= LEAST_SAMPLES


def is_slow(point: Point, usual_us: float, ratio: float = SLOW_RATIO) -> bool:
    """Even its best sample is, which other work on a machine can hardly bring about."""
    bests = (each.metrics.get("time_min_us", each.metrics["time_us"]) for each in point.rounds if each.metrics)
    return point.result.failed or (has_enough_samples(point) and min(bests) > ratio * usual_us)


@dataclass(frozen=True)
class PairTable:
    name: str
    points: dict[tuple[str, str], Point]

    @cached_property
    def partners(self) -> dict[str, dict[str, Point]]:
        found: dict[str, dict[str, Point]] = defaultdict(dict)
        for (first, second), point in self.points.items():
            found[first][second] = found[second][first] = point
        return dict(sorted(found.items(), key=lambda item: (len(item[0]), item[0])))

    @cached_property
    def usual_us(self) -> float:
        """One bad host of four is in half of the pairs, so the median would not do."""
        times = sorted(each.metrics["time_us"] for each in self.points.values() if not each.result.failed)
        return times[len(times) // 4 if len(times) > _FEW_PAIRS else 0] if times else 0.0

    @cached_property
    def healthy(self) -> set[str]:
        """A pair that is fast clears both."""
        return {name for pair, point in self.points.items() if not is_slow(point, self.usual_us) for name in pair}

    def witnesses(self, name: str) -> list[str]:
        return [] if name in self.healthy else [other for other in self.partners[name] if other in self.healthy]

    def retests(self, everyone: Sequence[str]) -> list[tuple[str, str]]:
        """Disjoint pairs of one that is neither cleared nor proven bad, and a healthy one that it has not met."""
        free, pairs = [name for name in everyone if name in self.healthy], []
        for name in (name for name in everyone if name not in self.healthy):
            met = self.partners.get(name, {})
            if sum(other in self.healthy for other in met) < WITNESSES and (fit := [x for x in free if x not in met]):
                free.remove(fit[0])
                pairs.append((name, fit[0]))
        return pairs

    def rate(self, source: str, target: str) -> float | None:
        """In GB/s, where the directions were measured apart."""
        if point := self.points.get((source, target)):
            return point.metrics.get("forward_gb_s")
        return point.metrics.get("backward_gb_s") if (point := self.points.get((target, source))) else None

    def rates(self, name: str) -> tuple[float, float] | None:
        """From it and to it, with its witnesses."""
        both = [(self.rate(name, other), self.rate(other, name)) for other in self.witnesses(name)]
        known = [(out, back) for out, back in both if out and back]
        return (statistics.median(x for x, _ in known), statistics.median(x for _, x in known)) if known else None


def pair_tables(results: Iterable[Result]) -> list[PairTable]:
    tables: dict[str, dict[tuple[str, str], Point]] = defaultdict(dict)
    for point in gather_points(result for result in results if "pairs" in result.method):
        result = point.result
        if result.failed or "time_us" in point.metrics:
            first, _, second = result.label("pair").partition("+")
            tables[table_name(result.bench, result.labels)][first, second] = point
    return [PairTable(name, points) for name, points in tables.items()]

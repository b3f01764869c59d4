"""The hosts and devices that a run's results speak against, each with its evidence.

The results of pairs of hosts or ranks, and what they tell of each one.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from runner.results.records import Environment, Result, Suspect, case_name
from runner.results.series import Point, gather_points
from runner.units import abridged, format_figure, format_time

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


_NAMED = 3
_SLOW_CPU_RATIO = 2.0  # a busy twin thread of the same core can take that much


def _slow_ratio(result: Result) -> float:
    return _SLOW_CPU_RATIO if result.device == "cpu" else SLOW_RATIO


def _conduct(points: Sequence[Point], usual_us: float) -> str:
    if failed := next((point.result for point in points if point.result.failed), None):
        return f"ends as {failed.status}"
    time_us = statistics.median(point.metrics["time_us"] for point in points)
    return f"takes {format_time(time_us)} where others take {format_time(usual_us)}"


def _direction(table: PairTable, name: str) -> str:
    if not (rates := table.rates(name)) or max(rates) < SLOW_RATIO * min(rates):
        return ""
    out, back = map(format_figure, rates)
    return f"; it {'sends' if rates[0] < rates[1] else 'receives'} slowly, at {out} GB/s out and {back} GB/s in"


def _among_pairs(table: PairTable) -> Iterator[Suspect]:
    for name, partners in table.partners.items():
        if len(witnesses := table.witnesses(name)) >= WITNESSES:
            points = [partners[other] for other in witnesses]
            result = points[0].result
            seat = result.ranks[0 if (name, witnesses[0]) in table.points else -1]
            of_hosts = result.method["pairs"] == "hosts"
            whom = f"{'' if of_hosts else f'as rank {name}, '}with {abridged(witnesses, _NAMED)}"
            reason = f"{table.name} {_conduct(points, table.usual_us)}, {whom}{_direction(table, name)}"
            yield Suspect(host=seat.host, device=None if of_hosts else seat.device, reason=reason)


def _among_devices(points: Sequence[Point], environment: Environment) -> Iterator[Suspect]:
    models = {(each.get("host"), each.get("device")): each.get("name") for each in environment.get("devices", ())}
    like = defaultdict(list)
    for point in points:
        result = point.result
        is_comparable = "far_memory" not in result.warning_codes  # or the job's own cores would be the cause
        if len(result.ranks) == 1 and is_comparable and (result.failed or "time_us" in point.metrics):
            like[result.case, models.get((result.host, result.device))].append(point)
    for same in like.values():
        if times := [point.metrics["time_us"] for point in same if not point.result.failed]:
            usual_us = statistics.median_low(times)
            for point in (point for point in same if is_slow(point, usual_us, _slow_ratio(point.result))):
                result = point.result
                yield Suspect(
                    host=result.host, device=result.device, reason=f"{result.case} {_conduct([point], usual_us)}"
                )


def _among_groups(point: Point) -> Iterator[Suspect]:
    """Of groups of one size that each lie within a host. A host must be slow in every round."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for result in point.rounds:
        like: dict[int, dict[str, float]] = defaultdict(dict)
        for group in result.groups:
            if len(hosts := {result.ranks[rank].host for rank in group.ranks}) == 1:
                like[len(group.ranks)][hosts.pop()] = group.time_us
        for times in like.values():
            for host, time_us in times.items():
                ratios[host].append(time_us / statistics.median_low(times.values()))
    for host, found in ratios.items():
        if has_enough_samples(point) and min(found) > _slow_ratio(point.result):
            ratio = format_figure(statistics.median(found))
            yield Suspect(host=host, reason=f"{point.result.case} takes {ratio} times as long within it as in others")


def _culprits(result: Result) -> Iterator[Suspect]:
    if result.status in ("timeout", "crashed") and len({rank.host for rank in result.ranks}) > 1:
        for seat in (result.ranks[rank] for rank in result.culprits):
            yield Suspect(host=seat.host, device=seat.device, reason=f"{result.case}: {result.reason}")


def find_suspects(results: Sequence[Result], environment: Environment) -> list[Suspect]:
    points = gather_points(results)
    found = [
        *(suspect for table in pair_tables(results) for suspect in _among_pairs(table)),
        *_among_devices(points, environment),
        *(suspect for point in points for suspect in (*_among_groups(point), *_culprits(point.result))),
    ]
    reasons: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for suspect in found:
        reasons[suspect.host, suspect.device].append(suspect.reason)
    return [
        Suspect(host=host, device=device, reason=". ".join([*all_[:_NAMED], *["And more"] * (len(all_) > _NAMED)]))
        for (host, device), all_ in reasons.items()
    ]

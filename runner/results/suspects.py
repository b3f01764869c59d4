"""Find the hosts and devices that a run's results speak against, each with its evidence.

The evidence comes from pairs of hosts or ranks, from devices of one model, from groups, and from crashes and hangs.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from runner.results.records import Environment, Result, Suspect, case_name, device_models
from runner.results.series import Point, gather_points
from runner.units import abridged, format_figure, format_time

SLOW_RATIO = 1.25
WITNESSES = 2  # healthy partners that must each find it slow, since one slow pair may be the path between them
LEAST_SAMPLES = 10  # the best of fewer may well be a disturbed one
_FEW_PAIRS = 10
_NAMED = 3
_SLOW_CPU_RATIO = 2.0  # a busy twin thread of the same core can take that much


def pair_label(names: Sequence[str]) -> str:
    return "+".join(names)


def table_name(bench: str, labels: dict[str, str]) -> str:
    """Name a table of pairs by what they have in common, which is all but the axis `pair`."""
    return case_name(bench, {axis: label for axis, label in labels.items() if axis != "pair"})


def has_enough_samples(point: Point) -> bool:
    return sum(result.metrics.get("samples", LEAST_SAMPLES) for result in point.rounds) >= LEAST_SAMPLES


def _is_slow(point: Point, usual_us: float, ratio: float = SLOW_RATIO) -> bool:
    """Whether a case failed, or even its best sample is slow, which other work on a machine can hardly bring about."""
    if point.result.failed:
        return True
    if not has_enough_samples(point):
        return False
    measured = [result.metrics for result in point.rounds if result.metrics]
    best_us = min(metrics.get("time_min_us", metrics["time_us"]) for metrics in measured)
    return best_us > ratio * usual_us


@dataclass(frozen=True)
class PairTable:
    """One case as it was measured on many pairs of hosts or ranks."""

    name: str
    points: dict[tuple[str, str], Point]

    @cached_property
    def partners(self) -> dict[str, dict[str, Point]]:
        """The results of each host or rank, by its partner."""
        partners: dict[str, dict[str, Point]] = defaultdict(dict)
        for (first, second), point in self.points.items():
            partners[first][second] = partners[second][first] = point
        return dict(sorted(partners.items(), key=lambda item: (len(item[0]), item[0])))

    @cached_property
    def usual_us(self) -> float:
        """The time of a healthy pair. One bad host of four is in half of the pairs, so the median would not do."""
        times = sorted(point.metrics["time_us"] for point in self.points.values() if not point.result.failed)
        return times[len(times) // 4 if len(times) > _FEW_PAIRS else 0] if times else 0.0

    @cached_property
    def healthy(self) -> set[str]:
        """The hosts or ranks that are in at least one fast pair."""
        fast_pairs = [pair for pair, point in self.points.items() if not _is_slow(point, self.usual_us)]
        return {name for pair in fast_pairs for name in pair}

    def witnesses(self, name: str) -> list[str]:
        """The healthy partners of a host or rank that is not healthy itself."""
        return [] if name in self.healthy else [other for other in self.partners[name] if other in self.healthy]

    def retests(self, everyone: Sequence[str]) -> list[tuple[str, str]]:
        """Disjoint pairs of one that is neither cleared nor proven bad, and a healthy one that it has not met."""
        free = [name for name in everyone if name in self.healthy]
        pairs = []
        for name in everyone:
            met = self.partners.get(name, {})
            if name in self.healthy or sum(other in self.healthy for other in met) >= WITNESSES:
                continue
            if unmet := [other for other in free if other not in met]:
                free.remove(unmet[0])
                pairs.append((name, unmet[0]))
        return pairs

    def rate(self, source: str, target: str) -> float | None:
        """The GB/s from `source` to `target`, where the directions were measured apart."""
        if point := self.points.get((source, target)):
            return point.metrics.get("forward_gb_s")
        if point := self.points.get((target, source)):
            return point.metrics.get("backward_gb_s")
        return None

    def rates(self, name: str) -> tuple[float, float] | None:
        """The median GB/s from a host or rank to its witnesses, and from them to it."""
        outward, inward = [], []
        for other in self.witnesses(name):
            out, back = self.rate(name, other), self.rate(other, name)
            if out and back:
                outward.append(out)
                inward.append(back)
        return (statistics.median(outward), statistics.median(inward)) if outward else None


def pair_tables(results: Iterable[Result]) -> list[PairTable]:
    """Gather the results of pairs into a table for each case."""
    tables: dict[str, dict[tuple[str, str], Point]] = defaultdict(dict)
    for point in gather_points(result for result in results if "pairs" in result.method):
        result = point.result
        if result.failed or "time_us" in point.metrics:
            first, _, second = result.label("pair").partition("+")
            tables[table_name(result.bench, result.labels)][first, second] = point
    return [PairTable(name, points) for name, points in tables.items()]


def _slow_ratio(result: Result) -> float:
    return _SLOW_CPU_RATIO if result.device == "cpu" else SLOW_RATIO


def _symptom(points: Sequence[Point], usual_us: float) -> str:
    """Say how these cases fail, or else how slow they are."""
    if failed := next((point.result for point in points if point.result.failed), None):
        return f"ends as {failed.status}"
    time_us = statistics.median(point.metrics["time_us"] for point in points)
    return f"takes {format_time(time_us)} where others take {format_time(usual_us)}"


def _slow_direction(table: PairTable, name: str) -> str:
    """Say whether a host or rank sends or receives slowly. It is empty where the two are alike, or not known."""
    rates = table.rates(name)
    if not rates or max(rates) < SLOW_RATIO * min(rates):
        return ""
    out, back = rates
    verb = "sends" if out < back else "receives"
    return f"; it {verb} slowly, at {format_figure(out)} GB/s out and {format_figure(back)} GB/s in"


def _from_pairs(table: PairTable) -> Iterator[Suspect]:
    """Yield each host or rank that is slow with enough healthy partners."""
    for name, partners in table.partners.items():
        witnesses = table.witnesses(name)
        if len(witnesses) < WITNESSES:
            continue
        points = [partners[other] for other in witnesses]
        result = points[0].result
        is_first_of_pair = (name, witnesses[0]) in table.points
        rank = result.ranks[0 if is_first_of_pair else -1]
        of_hosts = result.method["pairs"] == "hosts"
        with_whom = f"with {abridged(witnesses, _NAMED)}"
        if not of_hosts:
            with_whom = f"as rank {name}, {with_whom}"
        reason = f"{table.name} {_symptom(points, table.usual_us)}, {with_whom}{_slow_direction(table, name)}"
        yield Suspect(host=rank.host, device=None if of_hosts else rank.device, reason=reason)


def _device_peers(points: Sequence[Point], environment: Environment) -> list[list[Point]]:
    """Group the cases of one rank that differ only in which device of a model they ran on."""
    models = device_models(environment)
    by_case_and_model = defaultdict(list)
    for point in points:
        result = point.result
        is_comparable = "far_memory" not in result.warning_codes  # or the job's own cores would be the cause
        if len(result.ranks) == 1 and is_comparable and (result.failed or "time_us" in point.metrics):
            by_case_and_model[result.case, models.get((result.host, result.device))].append(point)
    return list(by_case_and_model.values())


def _from_devices(points: Sequence[Point], environment: Environment) -> Iterator[Suspect]:
    """Yield each device that fails or is slow in a case of one rank, against the others of its model."""
    for peers in _device_peers(points, environment):
        times = [point.metrics["time_us"] for point in peers if not point.result.failed]
        if not times:
            continue
        usual_us = statistics.median_low(times)
        for point in peers:
            result = point.result
            if _is_slow(point, usual_us, _slow_ratio(result)):
                reason = f"{result.case} {_symptom([point], usual_us)}"
                yield Suspect(host=result.host, device=result.device, reason=reason)


def _group_peers(result: Result) -> list[dict[str, float]]:
    """The times by host of the groups that lie within one, for each size of group."""
    by_size: dict[int, dict[str, float]] = defaultdict(dict)
    for group in result.groups:
        if len(hosts := {result.ranks[rank].host for rank in group.ranks}) == 1:
            by_size[len(group.ranks)][hosts.pop()] = group.time_us
    return list(by_size.values())


def _from_groups(point: Point) -> Iterator[Suspect]:
    """Yield each host whose group is slow in every round, against groups of that size within other hosts."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for result in point.rounds:
        for times in _group_peers(result):
            for host, time_us in times.items():
                ratios[host].append(time_us / statistics.median_low(times.values()))
    for host, host_ratios in ratios.items():
        if has_enough_samples(point) and min(host_ratios) > _slow_ratio(point.result):
            ratio = format_figure(statistics.median(host_ratios))
            yield Suspect(host=host, reason=f"{point.result.case} takes {ratio} times as long within it as in others")


def _from_culprits(result: Result) -> Iterator[Suspect]:
    """Yield the devices of the ranks that were blamed for a crash or a hang across several hosts."""
    if result.status in ("timeout", "crashed") and len({rank.host for rank in result.ranks}) > 1:
        for rank_result in (result.ranks[rank] for rank in result.culprits):
            yield Suspect(host=rank_result.host, device=rank_result.device, reason=f"{result.case}: {result.reason}")


def _places(result: Result) -> list[tuple[str, str]]:
    return [(rank.host, rank.device) for rank in result.ranks] or [(result.host, result.device)]


def peers_by_place(results: Sequence[Result], environment: Environment) -> dict[tuple[str, str], bool]:
    """Say of each host and device that ran a case whether it had a peer. One with none cannot be found slow."""
    points = gather_points(result for result in results if result.status != "skipped")
    compared = [point for peers in _device_peers(points, environment) if len(peers) > 1 for point in peers]
    for table in pair_tables(results):
        compared += table.points.values() if len(table.partners) > WITNESSES else ()
    places = {place for point in compared for place in _places(point.result)}
    hosts = {host for point in points for times in _group_peers(point.result) if len(times) > 1 for host in times}
    return {place: place in places or place[0] in hosts for point in points for place in _places(point.result)}


def find_suspects(results: Sequence[Result], environment: Environment) -> list[Suspect]:
    """List each suspect host or device once, with the first few pieces of evidence against it."""
    points = gather_points(results)
    evidence: list[Suspect] = []
    for table in pair_tables(results):
        evidence += _from_pairs(table)
    evidence += _from_devices(points, environment)
    for point in points:
        evidence += _from_groups(point)
        evidence += _from_culprits(point.result)
    reasons_by_place: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for suspect in evidence:
        reasons_by_place[suspect.host, suspect.device].append(suspect.reason)
    suspects = []
    for (host, device), reasons in reasons_by_place.items():
        if len(reasons) > _NAMED:
            reasons = [*reasons[:_NAMED], "And more"]
        suspects.append(Suspect(host=host, device=device, reason=". ".join(reasons)))
    return suspects

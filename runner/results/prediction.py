"""The sum of the parts of a call, such as a model's ops, and what each of their variants would gain in the whole."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runner.results.credit import codes_with, why_clocks_differ, why_no_credit
from runner.results.folder import Run, once_for_each_run
from runner.results.ranking import Candidate, rankings_of
from runner.results.records import Result
from runner.results.series import Point, gather_points, speedup_over, widest_tie

_UNCONFIRMED_CANDIDATES = 3  # that get a prediction, where no leader was measured again


class Part(NamedTuple):
    """One benchmark's cases, as the whole call makes them."""

    bench: str
    calls: int
    total_us: float
    unmeasured_calls: int  # of `calls`, those whose case has no time


class Gain(NamedTuple):
    """What a variant would change, in the place of a part's first variant."""

    variant: str  # with the values of any axes of its own
    benches: list[str]
    old_us: float = 0.0  # of the calls that it takes over
    new_us: float = 0.0
    noise_us: float = 0.0
    kept_calls: int = 0  # for which it has no case, so that they stay as they are
    is_checked: bool = True
    why_none: str | None = None  # why it has no prediction
    warning_codes: tuple[str, ...] = ()  # that bear on its own times

    @property
    def is_within_noise(self) -> bool:
        return abs(self.old_us - self.new_us) <= self.noise_us


@dataclass(frozen=True)
class Prediction:
    """The parts of one call on one device."""

    run: Run
    whole: str  # the benchmark
    place: tuple[str, str]
    parts: list[Part]
    gains: list[Gain]
    whole_us: float | None
    why_no_whole: str | None = None  # why the sum stands alone, or why there is none
    warning_codes: tuple[str, ...] = ()  # that bear on the times of the call or its parts

    @property
    def sum_us(self) -> float:
        return sum(part.total_us for part in self.parts)

    def speedup_of(self, gain: Gain) -> float | None:
        """The speed-up of the whole call. Parts that add up to more than it count by their shares of their sum."""
        if self.whole_us is None or gain.why_none:
            return None
        before_us = max(self.whole_us, self.sum_us)
        return before_us / (before_us - gain.old_us + gain.new_us)

    def speedup_by_shares(self, gain: Gain) -> float | None:
        """The speed-up if all that the sum lacks is spent in the parts too, as it is where their caches are colder."""
        if self.whole_us is None or gain.why_none:
            return None
        return self.sum_us / (self.sum_us - gain.old_us + gain.new_us)


def _calls(result: Result) -> int:
    calls = result.axes.get("calls")
    return calls if isinstance(calls, int) else 0


def _is_original(result: Result) -> bool:
    return result.baseline is None or result.axes.get("variant") == result.baseline


def _time_us(point: Point) -> float:
    return point.metrics.get("time_us", 0.0) if point.result.status in ("ok", "missed") else 0.0


def _codes(points: Iterable[Point]) -> tuple[str, ...]:
    codes = codes_with(result for point in points for result in point.rounds)
    return tuple(code for code in codes if code != "doubtful_baseline")  # the parts have their own


def _part(bench: str, originals: list[Point]) -> Part:
    calls = [_calls(point.result) for point in originals]
    total_us = sum(count * _time_us(point) for count, point in zip(calls, originals, strict=True))
    unmeasured = sum(count for count, point in zip(calls, originals, strict=True) if not _time_us(point))
    return Part(bench, sum(calls), total_us, unmeasured)


def _repeated_along(run: Run, bench: str, originals: list[Point]) -> list[str]:
    """The axes along which a part's rows were measured several times, so that a sum would count them as often."""
    rows = run.info.config.get("bench", {}).get(bench, {}).get("points") or [{}]
    others = dict.fromkeys(axis for point in originals for axis in point.result.axes if axis not in rows[0])
    return [axis for axis in others if len({repr(point.result.axes.get(axis)) for point in originals}) > 1]


def _gain(name: str, points: list[Point], originals: list[Point], candidate: Candidate | None) -> Gain:
    """Hold one variant's cases against those of the part's first variant."""
    gain = Gain(name, [points[0].result.bench])
    if failed := [point.result.status for point in points if point.result.failed]:
        return gain._replace(why_none=f"{failed[0]} in {len(failed)} of {len(points)} cases")
    by_case = {point.result.baseline_case: point for point in points if point.result.status == "ok"}
    old_us = new_us = noise_us = 0.0
    kept_calls = 0
    for original in originals:
        calls = _calls(original.result)
        if not (point := by_case.get(original.result.case)):
            kept_calls += calls
        elif speedup_over(point, original) is None:
            rounds = [*point.rounds, *original.rounds]
            why = why_no_credit(rounds) or why_clocks_differ(rounds) or "the first variant has no time"
            return gain._replace(why_none=why)
        else:
            old_us += calls * _time_us(original)
            new_us += calls * _time_us(point)
            faster, slower = sorted((original, point), key=_time_us)
            noise_us += calls * _time_us(faster) * (widest_tie(faster.noise, slower.noise) - 1)
    if not new_us:
        return gain._replace(why_none="none of its cases ran")
    if candidate and candidate.leader and candidate.first_speedup:  # its first figures were chosen for being good
        new_us *= candidate.first_speedup / candidate.leader.speedup
        noise_us = min(old_us, new_us) * (candidate.noise.width - 1)
    is_checked = all(point.result.checked for point in by_case.values())
    gain = gain._replace(warning_codes=_codes(by_case.values()))
    return gain._replace(old_us=old_us, new_us=new_us, noise_us=noise_us, kept_calls=kept_calls, is_checked=is_checked)


def _gains(points: list[Point], originals: list[Point], leaders: Mapping[str, Candidate]) -> list[Gain]:
    """A gain for each variant of one part, and for each value of the axes that only it has."""
    shared = {axis for point in originals for axis in point.result.axes}
    groups = defaultdict(list)
    for point in points:
        result = point.result
        if not _is_original(result) and (not result.candidate or result.label("variant") in leaders):
            own = [f"{axis}={result.label(axis)}" for axis in result.axes if axis not in shared]
            groups[result.label("variant"), *own].append(point)
    return [_gain(" ".join(words), own, originals, leaders.get(words[0])) for words, own in groups.items()]


def _together(gains: list[Gain]) -> list[Gain]:
    """A further gain for each name that the variants of several parts have."""
    by_name = defaultdict(list)
    for gain in gains:
        by_name[gain.variant].append(gain)
    return [
        Gain(
            name,
            [bench for gain in alike for bench in gain.benches],
            sum(gain.old_us for gain in alike),
            sum(gain.new_us for gain in alike),
            sum(gain.noise_us for gain in alike),
            sum(gain.kept_calls for gain in alike),
            all(gain.is_checked for gain in alike),
            warning_codes=tuple(dict.fromkeys(code for gain in alike for code in gain.warning_codes)),
        )
        for name, alike in by_name.items()
        if len(alike) > 1 and not any(gain.why_none for gain in alike)
    ]


def _why_no_whole(whole: str, own: list[Point], parts: list[Point]) -> str | None:
    if len(own) != 1:
        return f"{whole} has {len(own)} cases, and the parts are of one" if own else f"{whole} was not run"
    if not _time_us(own[0]):
        return f"{whole} has no time"
    rounds = [result for point in (*own, *parts) for result in point.rounds]
    return why_clocks_differ(rounds) or ((why := why_no_credit(own[0].rounds)) and f"{whole} {why}")


def _prediction(run: Run, whole: str, place: tuple[str, str], points: list[Point]) -> Prediction:
    by_bench = defaultdict(list)
    for point in points:
        if point.result.part_of == whole:
            by_bench[point.result.bench].append(point)
    leaders = {}
    for ranking in rankings_of([run]):
        ranked = [candidate for candidate in ranking.candidates if candidate.rank]
        leaders[ranking.bench] = {one.name: one for one in ranking.leaders or ranked[:_UNCONFIRMED_CANDIDATES]}
    parts, gains, all_originals = [], [], []
    for bench, own in by_bench.items():
        originals = [point for point in own if _is_original(point.result)]
        if axes := _repeated_along(run, bench, originals):
            return Prediction(run, whole, place, [], [], None, f"{bench} has several values of {' and '.join(axes)}")
        parts.append(_part(bench, originals))
        gains += _gains(own, originals, leaders.get(bench, {}))
        all_originals += originals
    parts.sort(key=lambda part: -part.total_us)
    own = [point for point in points if point.result.bench == whole and _is_original(point.result)]
    why = _why_no_whole(whole, own, all_originals)
    whole_us = None if why else _time_us(own[0])
    codes = _codes([*own, *all_originals])
    return Prediction(run, whole, place, parts, gains + _together(gains), whole_us, why, codes)


@once_for_each_run
def predictions_of(run: Run) -> list[Prediction]:
    """A prediction for each call that has parts, on each device. A side of `ab` has none, and nor has `--best`."""
    if run.winners or run.verdicts is not None:
        return []
    predictions = []
    wholes = dict.fromkeys((one.part_of, one.host, one.device) for one in run.results if one.part_of)
    for whole, host, device in wholes:
        points = gather_points(result for result in run.results if (result.host, result.device) == (host, device))
        predictions.append(_prediction(run, whole, (host, device), points))
    return predictions

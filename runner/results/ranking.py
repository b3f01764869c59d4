"""The ranking of a benchmark's candidates: those that are right at every case first, by their speed-up.

Tables, pages and exports all take it from here. runs/leaders.py measures its leaders again.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from runner.results.credit import why_no_credit
from runner.results.folder import Run, once_for_each_run
from runner.results.records import Leader, Result
from runner.results.series import Noise, Point, gather_points, speedup_over, widest_tie

FAST_P = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)  # the thresholds that KernelBench reports
LEAST_LEAD = 1.03  # a smaller ratio is a tie, as it is no change in `ab`
_AGREES = 1.1
_STEADY = Noise()

# From the best to the worst. The first two have a rank.
STANDINGS = ("right", "unchecked", "no_credit", "incomplete", "failed")
Standing = Literal["right", "unchecked", "no_credit", "incomplete", "failed"]

Shown = Literal["whole", "times", "not"]  # with `times`, its speed-ups are left to the ranking
Problem = tuple[str, str, str]  # the first variant's case, its host and its device


@dataclass(frozen=True)
class Candidate:
    """One candidate, over all its cases."""

    name: str
    points: list[Point]
    standing: Standing
    cause: str | None = None  # of a standing without a rank, in a word or two
    reason: str | None = None
    time_us: float | None = None  # this and the next are geometric means over the cases, as first measured
    first_speedup: float | None = None
    noise: Noise = _STEADY  # of its figure
    leader: Leader | None = None  # where it was measured again
    rank: int | None = None  # those that cannot be told apart share one

    @property
    def speedup(self) -> float | None:
        """The best figure that there is of its speed-up."""
        return self.leader.speedup if self.leader else self.first_speedup

    @property
    def is_correct(self) -> bool:
        """Whether it gave the right answer at every case, whatever its time earns."""
        is_whole = self.standing in ("right", "no_credit")
        return is_whole and all(point.result.checked for point in self.points if point.result.status == "ok")

    @property
    def is_confirmed(self) -> bool:
        """Whether fresh rounds have shown it to be faster than the first variant."""
        return self.leader is not None and self.leader.verdict == "faster"


@dataclass(frozen=True)
class Ranking:
    """The candidates of one benchmark in one run, the best first."""

    run: Run
    bench: str
    baseline: str | None
    baseline_points: dict[Problem, Point]
    cases: int
    candidates: list[Candidate]
    baseline_noise: Noise

    @cached_property
    def leaders(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.leader]

    @cached_property
    def winner(self) -> Candidate | None:
        """The best of the candidates that are confirmed to be faster. Others may share its rank."""
        return next((candidate for candidate in self.candidates if candidate.is_confirmed), None)

    def ties_of(self, candidate: Candidate) -> list[Candidate]:
        if candidate.rank is None:
            return []
        return [other for other in self.candidates if other.rank == candidate.rank and other is not candidate]

    def is_borne_out(self, candidate: Candidate) -> bool:
        """Whether a candidate's first speed-ups may stand alone, in a table or a chart. Fresh rounds must agree."""
        if not self.leaders:
            return True
        ratio = candidate.leader.speedup / (candidate.first_speedup or math.inf) if candidate.leader else 0
        return 1 / _AGREES <= ratio <= _AGREES

    @cached_property
    def causes(self) -> dict[str, list[Candidate]]:
        """The candidates without a rank by their cause, the commonest first."""
        counts = Counter(candidate.cause for candidate in self.candidates if candidate.cause)
        return {cause: [one for one in self.candidates if one.cause == cause] for cause, _ in counts.most_common()}

    def _credited_speedup(self, candidate: Candidate) -> float:
        """The speed-up that fast_p counts. Noise alone would put half of any equal candidates above 1."""
        speedup = candidate.speedup or 0.0
        if candidate.is_confirmed:
            return speedup
        if self.leaders:  # it is no better than the best that has been confirmed
            speedup = min(speedup, (self.winner and self.winner.speedup) or 1.0)
        is_apart = speedup > max(LEAST_LEAD, widest_tie(candidate.noise, self.baseline_noise))
        return speedup if is_apart else min(speedup, 1.0)

    @cached_property
    def fast_p(self) -> dict[float, float]:
        """The share, for each p, of the candidates that are right and over p times as fast as the first variant.

        Only fast_0, the share that is right, is known if the first variant has no time.
        """
        speedups = [self._credited_speedup(candidate) for candidate in self.candidates if candidate.is_correct]
        has_times = not speedups or any(speedups)
        counts = {p: sum(not p or speedup > p for speedup in speedups) for p in (FAST_P if has_times else FAST_P[:1])}
        return {p: count / len(self.candidates) for p, count in counts.items()}


def problem_of(result: Result) -> Problem:
    """What a case has in common with the other variants' cases that do the same work."""
    others = ",".join(f"{axis}={result.label(axis)}" for axis in result.axes if axis != "variant")
    return (result.baseline_case or others, result.host, result.device)


def cause_of(result: Result) -> str:
    """Name the kind of a failure."""
    return (result.status == "error" and result.error_type) or result.status


def mean_by_problem(figures: Iterable[tuple[Result, float]]) -> float:
    """The geometric mean of cases' figures. Each problem counts once, however many tile sizes a variant has for it."""
    by_problem = defaultdict(list)
    for result, figure in figures:
        by_problem[problem_of(result)].append(figure)
    return statistics.geometric_mean(map(statistics.geometric_mean, by_problem.values()))


def _mean_noise(points: Sequence[Point]) -> Noise:
    results = [point.result for point in points]
    factors = zip(*(point.noise for point in points), strict=True)
    return Noise(*(mean_by_problem(zip(results, column, strict=True)) for column in factors))


def _candidate(name: str, points: list[Point], problems: set[Problem], baselines: dict[Problem, Point]) -> Candidate:
    """Judge one candidate by its cases. `problems` are those that any variant has run."""
    if failures := [point.result for point in points if point.result.failed]:
        return Candidate(name, points, "failed", cause_of(failures[0]), failures[0].reason)
    passed = [point for point in points if point.result.status == "ok"]
    if not passed or problems - {problem_of(point.result) for point in passed}:
        skips = (point.result.reason for point in points if point.result.status == "skipped")
        return Candidate(
            name, points, "incomplete", "not run at every case", next(skips, "some of its cases are missing")
        )
    why = why_no_credit(result for point in passed for result in point.rounds)
    if why or not all(point.metrics.get("time_us") for point in passed):
        return Candidate(name, points, "no_credit", "no credit for its time", why or "it has no measured time")

    ratios = []
    for point in passed:
        baseline = baselines.get(problem_of(point.result))
        if baseline and (ratio := speedup_over(point, baseline)):
            ratios.append((point.result, ratio))
        elif baseline and speedup_over(baseline, baseline):
            return Candidate(name, points, "no_credit", "no credit for its time", "it was timed with another clock")
    return Candidate(
        name,
        points,
        "right" if all(point.result.checked for point in passed) else "unchecked",
        time_us=mean_by_problem((point.result, point.metrics["time_us"]) for point in passed),
        first_speedup=mean_by_problem(ratios) if len(ratios) == len(passed) else None,
        noise=_mean_noise(passed),
    )


def _between_rounds(leaders: Sequence[Leader]) -> float:
    """The factor by which a single round may be off each way, as the leaders' rounds have shown."""
    return math.sqrt(max((leader.spread for leader in leaders), default=1.0))


def _with_fresh_rounds(candidate: Candidate, leaders: Sequence[Leader]) -> Candidate:
    """Add what the leaders' rounds tell: its own fresh figure if it has one, and how far its figure may be off."""
    own = next((one for one in leaders if one.variant == candidate.name and candidate.standing == "right"), None)
    if own and own.rounds > 1:
        width = math.sqrt(own.high / own.low if own.high and own.low else own.scatter)
        return replace(candidate, leader=own, noise=Noise(width))
    return replace(candidate, leader=own, noise=candidate.noise.at_least(_between_rounds(leaders)))


def _ranked(candidates: list[Candidate], first_rank: int) -> list[Candidate]:
    """Sort candidates of one standing, and give those that are within the noise of a group's first its rank.

    The best of many single figures flatters, so none of them counts for more than the best that was measured again.
    """
    settled = [one.leader.speedup for one in candidates if one.leader and one.leader.rounds > 1]
    ceiling = max(settled, default=math.inf)
    by_speedup = all(candidate.speedup for candidate in candidates)

    def score(candidate: Candidate) -> float:
        return min(candidate.speedup or 0, ceiling) if by_speedup else 1 / (candidate.time_us or math.inf)

    def sureness(candidate: Candidate) -> int:
        return min(candidate.leader.rounds, 2) if candidate.leader else 0

    left = sorted(candidates, key=lambda one: (-score(one), -sureness(one), -(one.speedup or 0)))
    ranked: list[Candidate] = []
    while left:
        head, rank = left[0], first_rank + len(ranked)
        is_apart = [score(head) > score(one) * max(LEAST_LEAD, widest_tie(head.noise, one.noise)) for one in left]
        size = [*is_apart, True].index(True)  # a noisy one further down does not pass those between
        ranked += [replace(one, rank=rank) for one in sorted(left[:size], key=sureness, reverse=True)]
        left = left[size:]
    return ranked


def _ranking(run: Run, bench: str, points: list[Point]) -> Ranking:
    baseline = next(filter(None, (point.result.baseline for point in points)), None)
    by_variant = defaultdict(list)
    for point in points:
        by_variant[point.result.label("variant") if "variant" in point.result.axes else bench].append(point)
    baselines = {problem_of(point.result): point for point in by_variant.get(baseline or "", ())}
    problems = {problem_of(point.result) for point in points if point.result.status != "skipped"}
    leaders = [leader for leader in run.info.leaders if leader.bench == bench]
    judged = [
        _with_fresh_rounds(_candidate(name, own, problems, baselines), leaders)
        for name, own in by_variant.items()
        if own[0].result.candidate
    ]
    candidates: list[Candidate] = []
    for standing in STANDINGS:
        alike = [candidate for candidate in judged if candidate.standing == standing]
        candidates += _ranked(alike, len(candidates) + 1) if standing in STANDINGS[:2] else alike
    timed = [point for point in baselines.values() if point.metrics.get("time_us")]
    noise = _mean_noise(timed).at_least(_between_rounds(leaders))
    return Ranking(run, bench, baseline, baselines, len(problems), candidates, noise)


@once_for_each_run
def rankings_of(run: Run) -> list[Ranking]:
    """A ranking for each benchmark with candidates. A side of `ab` has verdicts instead, and `--best` its winners."""
    benches = dict.fromkeys(result.bench for result in run.results if result.candidate)
    if not benches or run.winners or run.verdicts is not None:
        return []
    points = gather_points(run.results)
    return [_ranking(run, name, [one for one in points if one.result.bench == name]) for name in benches]


def first_candidates(rankings: Iterable[Ranking], count: int) -> dict[tuple[str, str, str], Shown]:
    """Say how each candidate's cases are shown where `count` have room, by its run's id, its benchmark and its name."""
    shown: dict[tuple[str, str, str], Shown] = {}
    for ranking in rankings:
        for place, one in enumerate(ranking.candidates):
            how: Shown = "whole" if place < count and ranking.is_borne_out(one) else "times"
            shown[ranking.run.id, ranking.bench, one.name] = how if place < count else "not"
    return shown


def mean_fast_p(rankings: Sequence[Ranking]) -> dict[float, float]:
    """fast_p over several benchmarks, each of which counts as one of KernelBench's problems."""
    shares = [ranking.fast_p for ranking in rankings]
    known = [p for p in FAST_P if shares and all(p in share for share in shares)]
    return {p: statistics.fmean(share[p] for share in shares) for p in known}

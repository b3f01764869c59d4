"""Measure the leaders of each ranking again, since the best of many noisy figures flatters.

Every round has fresh processes, and pairs a candidate with the first variant. One round of the best few chooses the
leaders, and only the rounds after that count.
"""

import random
from dataclasses import dataclass, field, replace

from runner.config.settings import Measure
from runner.plan.case import Case
from runner.results.credit import can_be_compared
from runner.results.ranking import Candidate, Ranking, mean_by_problem, problem_of, rankings_of
from runner.results.records import Leader, Result
from runner.runs.scheduler import Attempt, Completed, Scheduler
from runner.runs.turns import SHORT_ROUND, batches_for, can_take_turns, measure_at_once, new_turns, until_one_fails
from runner.stats.leaders import is_settled, judge_leader, leaders_test
from runner.stats.sequential import Sequential
from runner.stats.totals import judged_metric

_CONTENDERS_PER_LEADER = 2
_SIDES = (0, 1)  # the first variant, and the candidate


@dataclass(eq=False)
class _Contender:
    """A candidate and the first variant, with each side's attempts and the rounds that they gave."""

    name: str
    attempts: tuple[list[Attempt], list[Attempt]]  # in the same order of problems
    takes_turns: bool
    rounds: tuple[list[list[Result]], list[list[Result]]] = field(default_factory=lambda: ([], []))

    def times_us(self) -> tuple[list[float], list[float]]:
        """Each side's geometric mean time in each round."""
        metric = judged_metric([result for side in self.rounds for results in side for result in results])
        keys = self.rounds[1][0]
        old, new = (
            [mean_by_problem(zip(keys, [one.metrics[metric] for one in results], strict=True)) for results in side]
            for side in self.rounds
        )
        return old, new

    def judged(self, bench: str, test: Sequential) -> Leader:
        old, new = ([result for results in side for result in results] for side in self.rounds)
        return judge_leader(bench, self.name, test, *self.times_us(), old, new)


def _short_attempt(case: Case, first: Result, batch: int) -> Attempt:
    """One short measurement of a case. What the user has set stays, and other hosts go by their own config."""
    measure, default = case.benchmark.measure, Measure()
    unset = {name: value for name, value in SHORT_ROUND.values() if getattr(measure, name) == getattr(default, name)}
    if not any(slot.machine for slot in case.slots):
        case = replace(case, benchmark=case.benchmark.model_copy(update={"measure": measure.model_copy(update=unset)}))
    full_budget_s = measure.budget_s if case.on_gpu and "budget_s" in unset else None
    return Attempt(
        case, 0, batch=batch, period=first.method.get("period"), full_budget_s=full_budget_s, later_passes=()
    )


class _Rounds:
    """The fresh rounds of one run."""

    def __init__(self, scheduler: Scheduler) -> None:
        cases = scheduler.cases
        self._session = scheduler.session
        self._scheduler = scheduler
        self._random = random.Random(scheduler.job.config.seed)
        self._cases = {(case.name, case.device): case for case in cases}  # a resumed run may be on other hosts
        self._placed = {(case.name, case.host, case.device): case for case in cases}

    def _case_of(self, result: Result) -> Case:
        return self._placed.get(result.case_key) or self._cases[result.case, result.device]

    def _contender(self, ranking: Ranking, candidate: Candidate) -> _Contender:
        contender = _Contender(candidate.name, ([], []), takes_turns=True)
        for point in candidate.points:
            if point.result.status != "ok":
                continue
            firsts = [ranking.baseline_points[problem_of(point.result)].result, point.result]
            for side, first, batch in zip(_SIDES, firsts, batches_for(firsts), strict=True):
                case = self._case_of(first)
                contender.attempts[side].append(_short_attempt(case, first, batch))
                memory_bytes = self._session.fleet.survey(case.benchmark)[0].memory_bytes
                contender.takes_turns &= can_take_turns(case, first, memory_bytes)
        return contender

    def _in_turns(self, attempts: list[list[Attempt]], order: list[int]) -> list[list[Completed]] | None:
        turns = [new_turns(self._random, order[0]) for _ in attempts[0]]
        in_turns = [
            [attempt._replace(turns=pair[side]) for attempt, pair in zip(attempts[side], turns, strict=True)]
            for side in _SIDES
        ]
        return measure_at_once([self._scheduler] * 2, in_turns, order, preloads=True)

    def _add_round(self, contender: _Contender, number: int) -> bool:
        """Measure one more round, and return whether both sides passed. A failure replaces the case's last round."""
        config = self._scheduler.job.config
        self._session.listener.begin(f"again: {contender.name}")
        attempts = [[one._replace(round=config.rounds + number) for one in side] for side in contender.attempts]
        order = self._random.sample(_SIDES, len(_SIDES))
        completed = self._in_turns(attempts, order) if contender.takes_turns else None
        if completed is None:
            contender.takes_turns, completed = False, [[], []]
            for side in order:
                with self._scheduler.new_pool(preloads=True) as pool:
                    completed[side] = list(until_one_fails(self._scheduler, pool, attempts[side]))
        for attempt, measured in (side[-1] for side in completed):
            if (result := measured.result).failed:
                update = {"round": config.rounds - 1, "reason": f"when it was measured again: {result.reason}"}
                self._scheduler.store(
                    attempt, measured._replace(result=result.model_copy(update=update)), config.rounds
                )
        old, new = ([measured.result for _, measured in side] for side in completed)
        if any(result.status != "ok" for result in (*old, *new)):
            return False
        if not all(can_be_compared([own], [first]) for first, own in zip(old, new, strict=True)):
            return False
        contender.rounds[0].append(old)
        contender.rounds[1].append(new)
        contender.takes_turns &= not any("threaded" in result.method for result in (*old, *new))
        return True

    def _settle(self, contender: _Contender, bench: str, test: Sequential) -> Leader | None:
        """Measure a leader until it is known whether it beats the first variant. None if a round does not pass."""
        contender.rounds = ([], [])  # the round that chose it flatters it too
        while self._add_round(contender, len(contender.rounds[0]) + 1):
            if is_settled(leader := contender.judged(bench, test), test, *contender.times_us()):
                return leader
        return None

    def leaders_of(self, ranking: Ranking) -> list[Leader]:
        """Choose a ranking's leaders and settle each. Those that just missed being one keep their one fresh figure."""
        best = [one for one in ranking.candidates if one.standing == "right" and one.speedup]
        best = sorted((one for one in best if one.name != ranking.baseline), key=lambda one: -(one.first_speedup or 0))
        measure = self._case_of(best[0].points[0].result).benchmark.measure if best else Measure(leaders=0)
        if not measure.leaders or measure.duration_s:
            return []
        self._session.listener.notice(f"{ranking.bench}: measuring the leaders again")
        contenders = [self._contender(ranking, one) for one in best[: _CONTENDERS_PER_LEADER * measure.leaders]]
        test = leaders_test(min(measure.leaders, len(contenders)))
        figures: dict[_Contender, Leader | None] = {}
        if len(contenders) > measure.leaders:
            heats = {one: one.judged(ranking.bench, test) for one in contenders if self._add_round(one, 0)}
            contenders = sorted(heats, key=lambda one: -heats[one].speedup)
            figures.update(heats)
        places = measure.leaders
        for contender in contenders:
            if places:  # one that fails leaves its place to the next
                figures[contender] = self._settle(contender, ranking.bench, test)
                places -= figures[contender] is not None
        return list(filter(None, figures.values()))


def measure_leaders(scheduler: Scheduler) -> None:
    """Store the fresh figures of each ranking that has none yet."""
    writer = scheduler.writer
    done = {leader.bench for leader in writer.info.leaders}
    for ranking in (
        rankings_of([writer.snapshot()]) if any(case.benchmark.candidate for case in scheduler.cases) else ()
    ):
        if ranking.bench not in done:
            writer.update(leaders=[*writer.info.leaders, *_Rounds(scheduler).leaders_of(ranking)])

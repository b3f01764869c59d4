"""A comparison: two jobs measured in interleaved rounds until every case is decided.

`ab` is one comparison, and `bisect` is several. Each measurement has fresh processes.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from runner.ab.code_check import IDENTICAL, CodeCheck
from runner.ab.compare import device_label
from runner.ab.decision import CasePair
from runner.ab.guard import Guard
from runner.ab.inputs import expected_in_ab
from runner.ab.matching import axes_that_name_the_side, match
from runner.ab.side import Side
from runner.ab.used_files import LoadedSources
from runner.ab.why import with_why
from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.job import Job, variants_of
from runner.config.paths import texts_of
from runner.config.settings import Measure
from runner.errors import ConfigError
from runner.launch.worker_pool import EXPLAINING, MeasuredCase, configured_passes
from runner.plan.case import Case
from runner.results.credit import WITHOUT_CREDIT, why_clocks_differ
from runner.results.records import Result
from runner.results.verdicts import Verdict
from runner.results.warnings import warnings_of
from runner.results.writer import RunWriter
from runner.runs.preflight import plan_jobs
from runner.runs.scheduler import Attempt, Completed, Scheduler
from runner.runs.session import Session
from runner.runs.turns import SHORT_ROUND, batches_for, can_take_turns, measure_at_once, new_turns
from runner.stats.memory import seems_grown, with_memory
from runner.stats.sequential import DEFAULT_MAX_ROUNDS, MOST_ROUNDS, Sequential
from runner.stats.verdict import DEFAULT_THRESHOLD, fails
from runner.units import Scalar, counted
from runner.warning_codes import consequence_of

SIDES = (0, 1)  # A and B

_MEMORY_READINGS = 5  # of each side, before a growth counts. Equal sides fall so far apart by chance once in 252
_NOTICE_EVERY_ROUNDS = 24
_NOT_CHECKED_OUT = "If a build makes that file, give --build"


@dataclass(frozen=True)
class Rules:
    """What the user has said of how to compare."""

    threshold: float = DEFAULT_THRESHOLD
    max_rounds: int | None = None
    ignored: Collection[str] = ()  # axes that cases are matched without, and inputs that may differ
    explains: bool = True  # whether the sides of a case that is slower or faster are profiled


def with_short_rounds(job: Job) -> Job:
    """Shorten the warm-up and the budget wherever the user has not set them. `ab` measures and stores that job."""

    def shortened(benchmark: Benchmark, name: str, variant: str | None) -> Benchmark:
        unset = {}
        for key, (field, value) in SHORT_ROUND.items():
            if not job.origins.is_set_in(name, variant, ("measure", key)):
                unset[field] = value
        if "budget_s" in unset and not job.origins.is_set_in(name, variant, ("measure", "precision")):
            unset["precision"] = 0.0  # ten samples may settle the median, but are too few for the mean
        return benchmark.model_copy(update={"measure": benchmark.measure.model_copy(update=unset)})

    benchmarks = {}
    for name, benchmark in job.config.bench.items():
        variants = {label: shortened(variant, name, label) for label, variant in benchmark.variants.items()}
        first_variant = next(iter(variants), None)
        benchmarks[name] = shortened(benchmark, name, first_variant).model_copy(update={"variants": variants})
    measure = shortened(Benchmark(measure=job.config.measure), "", None).measure
    return replace(job, config=job.config.model_copy(update={"bench": benchmarks, "measure": measure}))


def check_comparable(jobs: Sequence[Job], rules: Rules) -> None:
    """Refuse the settings that have no meaning in a comparison."""
    if any(job.config.profile.active for job in jobs):
        raise ConfigError("times from profile mode are no measurements, so `ab` cannot compare them")
    benchmarks = [benchmark for job in jobs for benchmark in job.config.bench.values()]
    if any(variant.measure.duration_s for benchmark in benchmarks for variant in variants_of(benchmark).values()):
        raise ConfigError("`ab` takes many short rounds, so it cannot soak. Leave out measure.duration")
    if any("suspect" in job.config.fail_on for job in jobs):
        raise ConfigError("`ab` names no suspects, so fail_on=suspect could never fail")
    if _round_limits(jobs, rules)[1] > MOST_ROUNDS:
        raise ConfigError(f"{'--max-rounds' if rules.max_rounds else 'in `ab`, rounds'} can be {MOST_ROUNDS} at most")


class Comparison:
    """Two sides, planned and with their cases matched. With `only`, all other cases are left out."""

    def __init__(self, session: Session, sides: Sequence[Side], rules: Rules, only: Verdict | None = None) -> None:
        self._session = session
        self._listener = session.listener
        self._sides = sides
        self._jobs = [side.job for side in sides]
        self._rules = rules
        self._guard = Guard(sides, is_bisecting=only is not None)
        self._random = random.Random(self._jobs[0].config.seed)
        self._schedulers: list[Scheduler] = []
        self._checks: list[CodeCheck] = []
        self._try_outs: dict[CasePair, tuple[list[Result], list[Result]]] = {}  # only these measure all memory
        self._gates_memory = any("memory" in job.config.fail_on for job in self._jobs)
        self._plans = plan_jobs(session.fleet, self._jobs, session.listener)
        self._pairs = self._match_cases()
        if only:
            self._pairs = [pair for pair in self._pairs if _is_case_of(pair, only)]

    def jobs_to_store(self, **swept: Scalar) -> list[Job]:
        """The sides as jobs of a sweep, in which `side` and `swept` tell them apart."""
        return [replace(job, swept={**swept, "side": name}) for job, name in zip(self._jobs, "AB", strict=True)]

    def run(self, writers: Sequence[RunWriter], is_over: Callable[[], object] = lambda: False) -> list[Verdict]:
        """Try out each case, check whose code it ran, and measure rounds until it is decided.

        `is_over` is asked after each try-out, and can end the comparison there.
        """
        with contextlib.ExitStack() as stack:
            for side, writer, cases in zip(self._sides, writers, self._plans, strict=True):
                side.store_build_log(writer)
                scheduler = Scheduler(self._session, side.job, writer, cases)
                stack.enter_context(self._session.job_callbacks(side.job, writer))
                stack.enter_context(scheduler.running())
                self._schedulers.append(scheduler)
            with self._guard:
                for pair in self._pairs:
                    self._try_out(pair)
                    if is_over():
                        return self._verdicts()
            self._tell_of_code()
            self._confirm_memory()
            self._measure_rounds()
            if self._rules.explains:
                self._explain()
        return self._verdicts()

    def _match_cases(self) -> list[CasePair]:
        old_cases, new_cases = self._plans
        # Two files of one benchmark each are two versions of it, whatever they are called.
        by_name = any(len(job.config.bench) > 1 for job in self._jobs)
        # Two tests of a suite are not two versions of one, and nor is a test whose parameter has changed.
        discovered = {name for case in (*old_cases, *new_cases) for name in case.own_axes}
        differing = [name for name in axes_that_name_the_side(old_cases, new_cases) if name not in discovered]
        matches = match(old_cases, new_cases, lambda case: case, {*self._rules.ignored, *differing}, by_name)
        if differing:
            names = ", ".join(differing)
            self._listener.notice(f"note: the sides differ in {names}, so cases are matched without that")
        is_suite = any(case.discovered for case in (*old_cases, *new_cases))
        if not any(old and new for old, new in matches) and not (is_suite and self._jobs[0].tree):
            firsts = " and ".join(cases[0].name if cases else "nothing" for cases in self._plans)
            raise ConfigError(f"the sides have no case in common: they begin with {firsts}. See --ignore")
        several_hosts = any(len({case.host for case in cases}) > 1 for cases in self._plans)
        return [CasePair((old, new), device_label(new or old, several_hosts)) for old, new in matches]

    def _verdicts(self) -> list[Verdict]:
        return [
            with_memory(pair.verdict, *self._try_outs.get(pair, ([], [])), self._gates_memory)
            for pair in self._pairs
            if pair.verdict
        ]

    def _undecided(self) -> list[CasePair]:
        return [pair for pair in self._pairs if not pair.is_decided]

    def _try_out(self, pair: CasePair) -> None:
        """Measure each side once, to find the batch. These results are stored only if they decide the case."""
        tried, opened = {}, {}
        for side, case in zip(SIDES, pair.cases, strict=True):
            if case:
                tried[side], opened[side] = self._try_side(pair, side, case)
        passed = [measured for _, measured in tried.values() if measured.result.status == "ok"]
        if len(passed) == len(SIDES):
            self._prepare_rounds(pair, passed)
            self._check_code(pair, passed, [opened[side] for side in SIDES])
            if not pair.is_decided:
                return

        is_revision = self._jobs[0].tree is not None
        if is_revision and passed and 0 in tried and _lacks_timed_function(tried[0]):
            attempt, measured = tried[0]
            why = self._guard.why_not_new(*pair.both)
            update = {"reason": f"{measured.result.reason}, {why}"} if why else {"status": "skipped"}
            tried[0] = attempt, measured._replace(result=measured.result.model_copy(update=update))
        self._listener.expect(len(tried))
        results = {side: self._store(side, completed) for side, completed in tried.items()}
        if pair.is_decided:
            return
        pair.decide_without_times(results.get(0), results.get(1))
        if is_revision and pair.verdict and any(measured.missing.file for _, measured in tried.values()):
            pair.verdict = replace(pair.verdict, reason=f"{pair.verdict.reason}. {_NOT_CHECKED_OUT}")

    def _try_side(self, pair: CasePair, side: int, case: Case) -> tuple[Completed, set[str]]:
        """Measure one side once, and note the files that are opened meanwhile."""
        with self._guard.recording(pair.cases) as opened:
            return self._measure_alone(side, self._attempt(side, case, 0)._replace(is_try_out=True)), opened

    def _prepare_rounds(self, pair: CasePair, firsts: Sequence[MeasuredCase]) -> None:
        """Settle from the try-outs how the rounds are measured, and note their warnings."""
        results = [first.result for first in firsts]
        self._try_outs[pair] = [results[0]], [results[1]]
        pair.batches = batches_for(results)
        pair.periods = [result.method.get("period") for result in results]
        memory_bytes = self._session.fleet.survey(pair.both[0].benchmark)[0].memory_bytes
        pair.expected = expected_in_ab(pair.both, self._jobs, self._rules.ignored)
        pair.takes_turns = all(can_take_turns(pair.both[side], results[side], memory_bytes) for side in SIDES)

        pair.warnings = [
            [raised for raised in warnings_of(result) if consequence_of(raised.code) in WITHOUT_CREDIT]
            for result in results
        ]
        if why := why_clocks_differ(results):
            pair.fail(why)

    def _check_code(self, pair: CasePair, firsts: Sequence[MeasuredCase], opened: list[set[str]]) -> None:
        """Fail a case whose sides cannot account for the files that they used."""
        sources = [
            LoadedSources.of(pair.both[side], self._jobs[side].config.seed, firsts[side].loaded, opened[side])
            for side in SIDES
        ]
        outcome = self._guard.check(sources, lambda side: self._try_side(pair, side, pair.both[side])[1])
        self._checks.append(outcome)
        pair.why_new = outcome.why_new
        pair.remarks += [*outcome.remarks, *([IDENTICAL] if outcome.is_identical else [])]
        if outcome.problem:
            pair.fail(outcome.problem)

    def _tell_of_code(self) -> None:
        for remark in dict.fromkeys(remark for check in self._checks for remark in check.remarks):
            self._listener.notice(f"note: {remark}")
        if identical := sum(check.is_identical for check in self._checks):
            self._listener.notice(f"note: in {identical} of {counted(len(self._checks), 'case')} {IDENTICAL}")

    def _confirm_memory(self) -> None:
        """Try out again each case that fail_on=memory would fail, since a peak may differ between processes."""
        for pair in self._undecided() if self._gates_memory else ():
            try_outs = self._try_outs[pair]
            while not pair.is_decided and len(try_outs[0]) < _MEMORY_READINGS and seems_grown(*try_outs):
                attempts = [self._attempt(side, pair.both[side], 0)._replace(is_try_out=True) for side in SIDES]
                tried = [self._measure_alone(side, attempts[side]) for side in SIDES]
                for side in SIDES:
                    try_outs[side].append(tried[side][1].result)
                if any(measured.result.status != "ok" for _, measured in tried):
                    self._listener.expect(len(SIDES))
                    pair.decide_without_times(*(self._store(side, tried[side]) for side in SIDES))

    def _measure_rounds(self) -> None:
        least, most = _round_limits(self._jobs, self._rules)
        test = Sequential(len(self._undecided()), most, least)
        if least not in (1, test.first):
            advice = f"the first verdict comes after {test.first}. See --max-rounds"
            self._listener.notice(f"note: rounds is {least}, but {advice}")
        self._listener.expect(len(SIDES) * test.first * len(self._undecided()))
        for rounds in range(1, most + 1):
            if rounds > test.first:
                self._listener.expect(len(SIDES) * len(self._undecided()))
            for pair in self._undecided():
                self._measure_round(pair, rounds - 1)
                if not pair.is_decided and test.looks_at(rounds):
                    pair.decide_from_rounds(test, self._rules.threshold)
            undecided = len(self._undecided())
            has_failure = rounds >= test.first and fails(self._verdicts(), strict=False)
            if not undecided or (has_failure and self._jobs[1].config.fail_fast):
                return
            if rounds % _NOTICE_EVERY_ROUNDS == 0:
                self._listener.notice(f"after {rounds} rounds, {undecided} of {len(self._pairs)} undecided")

    def _round_attempts(self, pair: CasePair, number: int, later_passes: Sequence[str] | None) -> list[Attempt]:
        return [
            self._attempt(side, pair.both[side], number)._replace(
                batch=pair.batches[side],
                period=pair.periods[side],
                known_warnings=pair.warnings[side],
                later_passes=later_passes,
            )
            for side in SIDES
        ]

    def _explain(self) -> None:
        """Profile both sides of each case that is slower or faster, in one more round that counts for nothing else."""
        for pair in self._pairs:
            if pair.verdict and pair.verdict.verdict in ("slower", "faster"):
                attempts = self._round_attempts(pair, pair.verdict.rounds, EXPLAINING)
                self._listener.begin(attempts[1].case.name)
                completed = self._measure_at_once(attempts) if pair.takes_turns else None
                completed = completed or {side: self._measure_alone(side, attempts[side]) for side in SIDES}
                pair.verdict = with_why(pair.verdict, completed[0][1], completed[1][1])

    def _measure_round(self, pair: CasePair, number: int) -> None:
        attempts = self._round_attempts(pair, number, () if number else None)  # the first has any trace or breakdown
        is_observed = not number and any(configured_passes(case.benchmark) for case in pair.both)
        completed = self._measure_in_turns(attempts) if pair.takes_turns and not is_observed else None
        if completed is None:
            pair.takes_turns &= is_observed
            completed = {side: self._measure_alone(side, attempts[side]) for side in self._random_order()}
        results = [self._store(side, completed[side]) for side in SIDES]
        if any(result.status != "ok" for result in results):
            pair.decide_without_times(*results)
            return
        for side in SIDES:
            pair.results[side].append(results[side])
        pair.takes_turns &= not any("threaded" in result.method for result in results)  # a try-out can miss them

    def _random_order(self) -> list[int]:
        return self._random.sample(SIDES, len(SIDES))

    def _attempt(self, side: int, case: Case, number: int) -> Attempt:
        """Describe one measurement. A short round gives way to a GPU that needs longer, and a user's budget doesn't."""
        variant = None if case.values["variant"] is None else str(case.values["variant"])
        has_own_budget = self._jobs[side].origins.is_set_in(case.bench, variant, ("measure", "budget"))
        full_budget_s = Measure().budget_s if case.on_gpu and not has_own_budget else None
        return Attempt(case, number, full_budget_s=full_budget_s, later_passes=())

    def _measure_alone(self, side: int, attempt: Attempt) -> Completed:
        if not attempt.case.skip:
            self._listener.begin(attempt.case.name)
        scheduler = self._schedulers[side]
        with scheduler.new_pool() as pool:
            return attempt, scheduler.measure(pool, attempt)

    def _measure_in_turns(self, attempts: Sequence[Attempt]) -> dict[int, Completed] | None:
        """Measure both sides at once on one core, sampling in turn."""
        self._listener.begin(attempts[1].case.name)
        order = self._random_order()
        turns = new_turns(self._random, order[0])
        return self._measure_at_once([attempts[side]._replace(turns=turns[side]) for side in SIDES], order)

    def _measure_at_once(
        self, attempts: Sequence[Attempt], order: Sequence[int] = SIDES
    ) -> dict[int, Completed] | None:
        completed = measure_at_once(self._schedulers, [[attempt] for attempt in attempts], order)
        return {side: completed[side][0] for side in SIDES} if completed else None

    def _store(self, side: int, completed: Completed) -> Result:
        result = self._schedulers[side].store(*completed)
        self._listener.measured(result, is_one_of_many=True)
        return result


def _round_limits(jobs: Sequence[Job], rules: Rules) -> tuple[int, int]:
    """The least and the most rounds that a case gets."""
    least = max(job.config.rounds for job in jobs)
    return least, rules.max_rounds or max(DEFAULT_MAX_ROUNDS, least)


def _is_case_of(pair: CasePair, verdict: Verdict) -> bool:
    new = pair.cases[1]
    return new is not None and (new.name, pair.device) == (verdict.case, verdict.device)


def _lacks_timed_function(completed: Completed) -> bool:
    """Whether a revision failed only because the function that the case times was added to its file later."""
    attempt, measured = completed
    for key, target, text in texts_of(attempt.case.benchmark):
        if target is PathTo.FUNCTION and len(key) == 1 and text.rpartition(":")[2] == measured.missing.attribute:
            return True
    return False

"""The scheduler: it measures one job's cases on pools of workers, and stores each result as it comes.

A run calls `Scheduler.run`, which has the order of the cases. `ab` has a scheduler for each side, and chooses the
order itself.
"""

import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from runner.config.job import Job
from runner.errors import KernrigError
from runner.launch.outcome import new_result
from runner.launch.worker_pool import MeasuredCase, SourceTracker, WorkerPool, sharing_key
from runner.plan.case import Case
from runner.plan.kind import kind_of
from runner.plan.placement import UnitPair
from runner.protocol import Turns
from runner.results.records import UNCOLLECTED, Result
from runner.results.series import Baselines, gather_series
from runner.results.suspects import find_suspects, pair_tables, table_name
from runner.results.warnings import CaseWarning
from runner.results.writer import RunWriter
from runner.runs.finished import has_failed
from runner.runs.session import Session

GIVE_UP_AFTER = 3  # timeouts or crashes in a row, in one series
_MOST_RETEST_WAVES = 4
_KILL_EVERY_S = 0.05


class Attempt(NamedTuple):
    """A case that is to be measured in one round."""

    case: Case
    round: int
    earlier: Result | None = None  # what a retry replaces
    batch: int | None = None  # the calls in a sample, where an earlier measurement has settled them
    turns: Turns | None = None  # how to take samples in turn with the other side of `ab`
    full_budget_s: float | None = None  # what a GPU may take if the case's own budget is too short for it
    known_warnings: Sequence[CaseWarning] = ()  # what the earlier measurement's check found
    period: int | None = None  # and what its timing found
    is_try_out: bool = False  # it is that earlier measurement
    later_passes: Sequence[str] | None = None  # after the timing, in the place of those that the benchmark asks for


Completed = tuple[Attempt, MeasuredCase]


def attempts_for(cases: Sequence[Case], rounds: int) -> list[Attempt]:
    """List each case once for each round.

    A round of everything comes before the next, so that a case's rounds see the machine at different times.
    """
    return [Attempt(case, number) for number in range(rounds) for case in cases]


def _by_what_is_kept(attempts: Sequence[Attempt]) -> Iterator[Attempt]:
    """Bring the cases of a worker together for which it keeps the same thing, such as a module."""
    for _, of_worker in groupby(attempts, key=lambda attempt: sharing_key(attempt.case, attempt.round)):
        groups: dict[object, list[Attempt]] = {}
        for attempt in of_worker:
            case = attempt.case
            kept = None if case.skip else kind_of(case.benchmark).kept_for(case.benchmark, case.values)
            groups.setdefault(kept, []).append(attempt)
        yield from chain.from_iterable(groups.values())


def in_parallel(
    work: Mapping[WorkerPool, Iterable[Completed]], all_or_none: bool = False
) -> Generator[Completed, None, None]:
    """Go through each pool's measurements in a thread of its own, and yield them here as they end.

    With `all_or_none`, a case that is not `ok` kills the workers of the other pools, which may be waiting for it.
    """
    outbox: queue.SimpleQueue[Completed | BaseException | None] = queue.SimpleQueue()
    cancelled = threading.Event()

    def go_through(pool: WorkerPool) -> None:
        try:
            with pool:
                for completed in work[pool]:
                    outbox.put(completed)
                    if cancelled.is_set():
                        break
            outbox.put(None)
        except BaseException as error:
            outbox.put(error)

    def cancel() -> None:
        cancelled.set()
        for pool in work:
            pool.abandon()

    try:
        for pool in work:
            threading.Thread(target=go_through, args=(pool,), daemon=True).start()
        threads_left = len(work)
        while threads_left:
            try:
                item = outbox.get(timeout=_KILL_EVERY_S if cancelled.is_set() else None)
            except queue.Empty:
                cancel()  # again, since a pool may have been about to start its workers
                continue
            if isinstance(item, BaseException):
                raise item
            if item is None:
                threads_left -= 1
                continue
            if all_or_none and item[1].result.status != "ok":
                cancelled.set()
            yield item
    finally:
        cancel()


class Scheduler:
    """Measures the cases of one job, and stores their results in its run."""

    def __init__(self, session: Session, job: Job, writer: RunWriter, cases: Sequence[Case]) -> None:
        self.job = job
        self.writer = writer
        self.stopped = False  # by fail_fast
        self.session = session
        self._config = job.config
        self.cases = cases
        self._source_tracker = SourceTracker(writer, session.file_hashes)
        self._baselines = Baselines(writer.snapshot().results)
        self._cases_in_series = Counter(case.series for case in cases)
        self._timeouts_in_a_row: Counter[object] = Counter()  # or crashes, by series
        self._hung_candidates: set[object] = set()  # which have failed, whatever their other cases give
        self._open_series: dict[object, list[Result]] = {}
        self._unpublished: list[Result] = []  # of the series that have ended

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep the run's status: running, and then finished, failed or interrupted."""
        self.session.publisher.wait()  # its start must not take a core from a case
        self.writer.update(status="running")
        try:
            yield
        except BaseException:
            with contextlib.suppress(KernrigError):  # the disk may be what failed
                self.writer.update(status="interrupted")
            raise
        run = self.writer.snapshot()
        self.writer.update(status="failed" if run.results and has_failed([run]) else "finished")

    def new_pool(self, sharing: int = 1, preloads: bool = False) -> WorkerPool:
        """Make a pool for this job's cases. `sharing` is the number of pools that divide its host's cores.

        `ab` does not ask for `preloads`: it must see all that each side loads, and start both alike.
        """
        fleet, tracker = self.session.fleet, self._source_tracker
        return WorkerPool(fleet, self._config, self.writer.path, tracker, sharing, self.job.tree, preloads)

    def measure(self, pool: WorkerPool, attempt: Attempt) -> MeasuredCase:
        """Measure one case. Any thread may call this."""
        case = attempt.case
        if case.skip:
            return self._skipped(attempt, case.skip)
        if case.discovered and (error := case.discovered.error):
            reason = f"{UNCOLLECTED}: {error}"
            return MeasuredCase(new_result(case, attempt.round, self._config.profile, status="error", reason=reason))
        baseline = self._baselines.latest(case.baseline_case, case.host, case.device)
        measured = pool.measure(
            case,
            attempt.round,
            baseline,
            attempt.known_warnings,
            batch=attempt.batch,
            later_passes=attempt.later_passes,
            period=attempt.period,
            is_try_out=attempt.is_try_out,
            turns=attempt.turns,
            full_budget_s=attempt.full_budget_s,
        )
        self._baselines.note(measured.result)
        return measured

    def store(self, attempt: Attempt, measured: MeasuredCase, rounds: int = 1) -> Result:
        """Append a result to the run. `rounds` is how many its series is planned to have."""
        earlier = attempt.earlier
        fields = {
            "series_length": self._cases_in_series[attempt.case.series] * rounds,
            "replaces_host": earlier.host if earlier and earlier.host != attempt.case.host else None,
        }
        self._source_tracker.store()
        return self.writer.append(measured.result.model_copy(update=fields), measured.samples)

    def run(self, attempts: Sequence[Attempt], then: Callable[["Scheduler"], None] | None = None) -> None:
        """Measure and store all of `attempts`, and copy each series to MLflow once it has ended.

        `then` may measure more before the run ends, unless fail_fast has stopped it.
        """
        with self.running():
            self._run_rounds(attempts)
            self._retest_suspects()
            self._publish()
            if then and not self.stopped:
                then(self)
            self.writer.update(suspects=find_suspects(self.writer.snapshot().results, self.writer.info.environment))
        if self._open_series or self.stopped:  # candidates, and series that were cut short or begun earlier
            self.session.publisher.copy_job(self.writer.snapshot())
        if self.stopped:
            cure = self._cure("`kernrig resume` measures the rest")
            self.session.listener.notice(f"note: fail_fast stopped the run{cure}")

    def _cure(self, by_resuming: str) -> str:
        """The end of a message that says how to go on. A checkout is gone by then, so its run cannot."""
        return "" if self.job.tree else f"; {by_resuming}"

    def _run_rounds(self, attempts: Sequence[Attempt]) -> None:
        """In each round, run the cases that have a device to themselves, then the rest, then the waves of pairs."""
        for _, of_round in groupby(attempts, key=lambda attempt: attempt.round):
            by_device: dict[object, list[Attempt]] = {}
            waves: dict[object, dict[object, list[Attempt]]] = {}
            serial: list[Attempt] = []
            for attempt in of_round:
                case = attempt.case
                if pair := case.pair:  # worlds of different sizes have waves of their own
                    wave = waves.setdefault((case.bench, case.values["variant"], len(pair.units), pair.wave), {})
                    wave.setdefault(pair.names, []).append(attempt)
                elif self._has_own_device(case):
                    by_device.setdefault(case.slots[0], []).append(attempt)
                else:
                    serial.append(attempt)
            self._run_parallel(list(by_device.values()))
            self._run_serial(serial)
            for wave in waves.values():
                self._run_parallel(list(wave.values()))

    def _has_own_device(self, case: Case) -> bool:
        if case.skip or not self._config.parallel or len(case.slots) > 1:
            return False
        return case.on_gpu or case.benchmark.device == "all"

    def _run_serial(self, attempts: Sequence[Attempt]) -> None:
        with self.new_pool(preloads=True) as pool:
            for attempt in _by_what_is_kept(attempts):
                if self.stopped:
                    break
                case = attempt.case
                self.session.listener.begin(case.name, case.series not in self._open_series)
                if not case.skip and not pool.has_workers_for(case, attempt.round):
                    pool.close()
                    self._publish()  # only now, when no worker is alive to be disturbed
                if measured := self._measure_or_give_up(pool, attempt):
                    self._record(attempt, measured)

    def _run_parallel(self, queues: Sequence[Sequence[Attempt]]) -> None:
        """Run each queue on a pool of its own. Only this thread stores, and MLflow waits until all are done."""
        queues_on_host = Counter(attempts[0].case.host for attempts in queues)
        work = {}
        for attempts in queues:
            pool = self.new_pool(sharing=queues_on_host[attempts[0].case.host], preloads=True)
            work[pool] = self._measure_queue(pool, attempts)
        with contextlib.closing(in_parallel(work)) as completions:
            for attempt, measured in completions:
                self._record(attempt, measured)
                self.session.listener.begin(attempt.case.name)

    def _measure_queue(self, pool: WorkerPool, attempts: Sequence[Attempt]) -> Iterator[Completed]:
        for attempt in _by_what_is_kept(attempts):
            if not self.stopped and (measured := self._measure_or_give_up(pool, attempt)):
                yield attempt, measured

    def _measure_or_give_up(self, pool: WorkerPool, attempt: Attempt) -> MeasuredCase | None:
        """Measure a case, unless its series keeps hanging or crashing. None means that nothing is to be stored."""
        case = attempt.case
        if case.skip:
            return self.measure(pool, attempt)
        candidate = (case.bench, case.values["variant"]) if case.benchmark.candidate else None
        if self._timeouts_in_a_row[case.series] >= GIVE_UP_AFTER or candidate in self._hung_candidates:
            if attempt.earlier:  # a skip must not hide the failure before it
                return None
            cure = self._cure("`kernrig resume --failed` runs it")
            why = "a timeout" if candidate in self._hung_candidates else f"{GIVE_UP_AFTER} timeouts or crashes in a row"
            return self._skipped(attempt, f"given up after {why}{cure}", given_up=True)
        measured = self.measure(pool, attempt)
        if candidate and measured.result.status == "timeout":
            self._hung_candidates.add(candidate)
        if measured.result.status in ("timeout", "crashed"):
            self._timeouts_in_a_row[case.series] += 1
        else:
            self._timeouts_in_a_row[case.series] = 0
        if measured.result.failed and self._config.fail_fast:
            self.stopped = True
        return measured

    def _skipped(self, attempt: Attempt, reason: str, given_up: bool = False) -> MeasuredCase:
        profile = self._config.profile
        result = new_result(attempt.case, attempt.round, profile, status="skipped", reason=reason, given_up=given_up)
        return MeasuredCase(result)

    def _record(self, attempt: Attempt, measured: MeasuredCase) -> None:
        """Store a result, show it, and note whether it ends its series."""
        result = self.store(attempt, measured, self._config.rounds)
        self.session.listener.measured(result)
        series = attempt.case.series
        self._open_series.setdefault(series, []).append(result)
        if len(self._open_series[series]) == result.series_length and not result.candidate:  # which needs its rank
            self._unpublished += self._open_series.pop(series)

    def _publish(self) -> None:
        ended, self._unpublished = self._unpublished, []
        if ended:
            self.session.publisher.copy(self.writer.snapshot(), gather_series(ended), self._baselines.of(ended))

    def _retest_suspects(self) -> None:
        """Measure each doubtful host against healthy ones, where only some rounds of pairs were planned."""
        partial_tables = {}
        for case in self.cases:
            if case.benchmark.pairing and case.benchmark.pairing.rounds:
                partial_tables[table_name(case.bench, case.labels)] = case
        for name, model in partial_tables.items():
            for wave in range(_MOST_RETEST_WAVES):
                if self.stopped or not (cases := self._retest_cases(name, model, wave)):
                    break
                self._cases_in_series.update(case.series for case in cases)
                self.session.listener.expect(len(cases) * self._config.rounds)
                self._run_rounds(attempts_for(cases, self._config.rounds))

    def _retest_cases(self, name: str, model: Case, wave: int) -> list[Case]:
        """The case `model` between each pair that the table `name` wants measured next."""
        tables = {table.name: table for table in pair_tables(self.writer.snapshot().results)}
        if name not in tables or model.pair is None:
            return []
        units = model.pair.units
        pairs = tables[name].retests(list(units))
        return [model.between(UnitPair(names, wave, units, is_retest=True)) for names in pairs]

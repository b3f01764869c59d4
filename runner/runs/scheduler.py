"""One job's cases, in order: what is still to do, what is given up, and each result stored as it comes."""

import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from runner.config.schema import Config
from runner.errors import KernrigError
from runner.launch.outcome import new_result
from runner.launch.worker_pool import WorkerPool
from runner.plan.case import Case
from runner.plan.placement import UnitPair
from runner.results.folder import Samples
from runner.results.records import Result
from runner.results.series import Baselines, gather_series
from runner.results.suspects import find_suspects, pair_tables, table_name
from runner.results.writer import RunWriter
from runner.runs.finished import has_failed
from runner.runs.session import Session

GIVE_UP_AFTER = 3  # timeouts or crashes in a row, in one series
_MOST_RETESTS = 4  # waves

Concluded = tuple[Result, Samples | None]


class Attempt(NamedTuple):
    case: Case
    round: int
    earlier: Result | None = None  # what a retry replaces


def attempts_for(cases: Sequence[Case], rounds: int) -> list[Attempt]:
    """A round of everything before the next, so that a case's rounds see the machine at different times."""
    return [Attempt(case, number) for number in range(rounds) for case in cases]


@contextlib.contextmanager
def running(writer: RunWriter) -> Iterator[None]:
    writer.update(status="running")
    try:
        yield
    except BaseException:
        with contextlib.suppress(KernrigError):  # the disk may be what failed
            writer.update(status="interrupted")
        raise


class Measuring:
    def __init__(self, session: Session, config: Config, writer: RunWriter, cases: Sequence[Case]) -> None:
        self._session = session
        self._config = config
        self._writer = writer
        self._cases = cases
        self._ledger = session.ledger_of(writer)
        self._lengths = Counter(case.series for case in cases)
        self._baselines = Baselines(writer.snapshot().results)
        self._streaks: Counter[object] = Counter()
        self._open: dict[object, list[Result]] = {}
        self._ended: list[Result] = []
        self.stopped = False  # by fail_fast

    def _publish(self) -> None:
        ended, self._ended = self._ended, []
        if ended:
            self._session.publisher.copy(self._writer.snapshot(), gather_series(ended), self._baselines.of(ended))

    def _measure(self, lane: WorkerPool, attempt: Attempt) -> Concluded | None:
        case, profile = attempt.case, self._config.profile
        if case.skip:
            return new_result(case, attempt.round, profile, status="skipped", reason=case.skip), None
        if self._streaks[case.series] >= GIVE_UP_AFTER:
            reason = f"given up after {GIVE_UP_AFTER} timeouts or crashes in a row; `kernrig resume --failed` runs it"
            skipped = new_result(case, attempt.round, profile, status="skipped", reason=reason, given_up=True)
            return None if attempt.earlier else (skipped, None)  # a skip must not hide the failure before it
        baseline_us = self._baselines.time_us(case.baseline_case, case.host, case.device)
        result, samples = lane.measure(case, attempt.round, baseline_us=baseline_us)
        self._baselines.note(result)
        self._streaks[case.series] = self._streaks[case.series] + 1 if result.status in ("timeout", "crashed") else 0
        if result.failed and self._config.fail_fast:
            self.stopped = True
        return result, samples

    def _record(self, attempt: Attempt, measured: Concluded | None) -> None:
        if measured is None:
            return
        series, earlier = attempt.case.series, attempt.earlier
        length = self._lengths[series] * self._config.rounds
        moved = earlier.host if earlier and earlier.host != attempt.case.host else None
        self._ledger.store()
        result = self._writer.append(
            measured[0].model_copy(update={"series_length": length, "replaces_host": moved}), measured[1]
        )
        self._session.listener.measured(result)
        self._open.setdefault(series, []).append(result)
        if len(self._open[series]) == length:
            self._ended += self._open.pop(series)

    def _in_turn(self, attempts: Sequence[Attempt]) -> None:
        lane = WorkerPool(self._session.fleet, self._config, self._writer.path, self._ledger, on_idle=self._publish)
        try:
            for attempt in attempts:
                if self.stopped:
                    break
                self._session.listener.begin(attempt.case.name, attempt.case.series not in self._open)
                self._record(attempt, self._measure(lane, attempt))
            lane.close()
        finally:
            lane.abandon()

    def _side_by_side(self, queues: dict[object, list[Attempt]]) -> None:
        """A thread for each device or pair. Only this one writes, and MLflow waits until all are done."""
        done: queue.SimpleQueue[tuple[Attempt, Concluded | None] | BaseException | None] = queue.SimpleQueue()
        hosts = {key: attempts[0].case.host for key, attempts in queues.items()}
        sharing = Counter(hosts.values())
        lanes = {
            key: WorkerPool(self._session.fleet, self._config, self._writer.path, self._ledger, sharing=sharing[host])
            for key, host in hosts.items()
        }
        over = threading.Event()

        def work(key: object) -> None:
            try:
                for attempt in queues[key]:
                    if not self.stopped and not over.is_set():
                        done.put((attempt, self._measure(lanes[key], attempt)))
                lanes[key].close()
                done.put(None)
            except BaseException as error:
                done.put(error)

        try:
            for key in queues:
                threading.Thread(target=work, args=(key,), daemon=True).start()
            for _ in queues:
                while (item := done.get()) is not None:
                    if isinstance(item, BaseException):
                        raise item
                    self._record(*item)
                    self._session.listener.begin(item[0].case.name)
        finally:
            over.set()
            for lane in lanes.values():
                lane.abandon()

    def _in_order(self, attempts: Sequence[Attempt]) -> None:
        for _, group in groupby(attempts, key=lambda attempt: attempt.round):
            queues: dict[object, list[Attempt]] = {}
            waves: dict[object, dict[object, list[Attempt]]] = {}
            rest: list[Attempt] = []
            for attempt in group:
                case = attempt.case
                alone = self._config.parallel and len(case.slots) == 1 and not case.skip
                if pair := case.pair:  # worlds of different sizes have waves of their own
                    wave = waves.setdefault((case.bench, case.values["variant"], len(pair.units), pair.wave), {})
                    wave.setdefault(pair.names, []).append(attempt)
                elif alone and (case.on_gpu or case.benchmark.device == "all"):
                    queues.setdefault(case.slots[0], []).append(attempt)
                else:
                    rest.append(attempt)
            self._side_by_side(queues)
            self._in_turn(rest)
            for wave in waves.values():
                self._side_by_side(wave)

    def _retest(self) -> None:
        """Where only some rounds of pairs were planned, each doubtful host is measured against healthy ones."""
        partly = (case for case in self._cases if (pairing := case.benchmark.pairing) and pairing.rounds)
        for name, model in {table_name(case.bench, case.labels): case for case in partly}.items():
            for wave in range(_MOST_RETESTS):
                table = next((each for each in pair_tables(self._writer.snapshot().results) if each.name == name), None)
                if self.stopped or not (table and model.pair and (pairs := table.retests(list(model.pair.units)))):
                    break
                cases = [model.between(UnitPair(names, wave, model.pair.units, is_retest=True)) for names in pairs]
                self._lengths.update(case.series for case in cases)
                self._session.listener.expect(len(cases) * self._config.rounds)
                self._in_order(attempts_for(cases, self._config.rounds))

    def run(self, attempts: Sequence[Attempt]) -> None:
        self._session.publisher.wait()
        with running(self._writer):
            self._in_order(attempts)
            self._retest()
            self._publish()
        self._writer.update(suspects=find_suspects(self._writer.snapshot().results, self._writer.info.environment))
        run = self._writer.snapshot()
        failed = bool(run.results) and has_failed([run])
        self._writer.update(status="failed" if failed else "finished")
        if self._open or self.stopped:  # series that were cut short, or begun by an earlier command
            self._session.publisher.complete(run)
        if self.stopped:
            self._session.listener.notice("note: fail_fast stopped the run; `kernrig resume` measures the rest")

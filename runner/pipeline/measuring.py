"""One job's cases, in order: what is still to do, what is given up, and each result stored as it comes."""

import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from runner.config.schema import Config
from runner.errors import KernrigError
from runner.execute.fleet import Fleet
from runner.execute.lane import Lane
from runner.execute.outcome import new_result
from runner.pipeline.ending import has_failed
from runner.pipeline.publish import Publisher
from runner.plan.case import Case, Seat
from runner.report.progress import Progress, notice
from runner.results.folder import Samples
from runner.results.records import Result
from runner.results.series import gather_series
from runner.results.writer import RunWriter

GIVE_UP_AFTER = 3  # timeouts or crashes in a row, in one series

Measured = tuple[Result, Samples | None]


class Attempt(NamedTuple):
    case: Case
    round: int
    earlier: Result | None = None  # what a retry replaces


@dataclass(frozen=True)
class Session:
    """What the jobs of one command share."""

    fleet: Fleet
    publisher: Publisher
    progress: Progress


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
        self._lengths = Counter(case.series for case in cases)
        self._streaks: Counter[object] = Counter()
        self._open: dict[object, list[Result]] = {}
        self._ended: list[Result] = []
        self.stopped = False  # by fail_fast

    def _publish(self) -> None:
        ended, self._ended = self._ended, []
        if ended:
            self._session.publisher.copy(self._writer.snapshot(), gather_series(ended))

    def _measure(self, lane: Lane, attempt: Attempt) -> Measured | None:
        case, profile = attempt.case, self._config.profile
        if case.skip:
            return new_result(case, attempt.round, profile, status="skipped", reason=case.skip), None
        if self._streaks[case.series] >= GIVE_UP_AFTER:
            reason = f"given up after {GIVE_UP_AFTER} timeouts or crashes in a row; `kernrig resume --failed` runs it"
            skipped = new_result(case, attempt.round, profile, status="skipped", reason=reason, given_up=True)
            return None if attempt.earlier else (skipped, None)  # a skip must not hide the failure before it
        result, samples = lane.measure(case, attempt.round)
        self._streaks[case.series] = self._streaks[case.series] + 1 if result.status in ("timeout", "crashed") else 0
        if result.failed and self._config.fail_fast:
            self.stopped = True
        return result, samples

    def _record(self, attempt: Attempt, measured: Measured | None) -> None:
        if measured is None:
            return
        series, earlier = attempt.case.series, attempt.earlier
        length = self._lengths[series] * self._config.rounds
        moved = earlier.host if earlier and earlier.host != attempt.case.host else None
        result = self._writer.append(
            measured[0].model_copy(update={"series_length": length, "replaces_host": moved}), measured[1]
        )
        self._session.progress.end(result)
        self._open.setdefault(series, []).append(result)
        if len(self._open[series]) == length:
            self._ended += self._open.pop(series)

    def _in_turn(self, attempts: Sequence[Attempt]) -> None:
        lane = Lane(self._session.fleet, self._config, self._writer.path, on_idle=self._publish)
        try:
            for attempt in attempts:
                if self.stopped:
                    break
                self._session.progress.begin(attempt.case.name, attempt.case.series not in self._open)
                self._record(attempt, self._measure(lane, attempt))
            lane.close()
        finally:
            lane.abandon()

    def _side_by_side(self, queues: dict[Seat, list[Attempt]]) -> None:
        """A thread for each device. Only this one writes, and MLflow waits until all are done."""
        done: queue.SimpleQueue[tuple[Attempt, Measured | None] | BaseException | None] = queue.SimpleQueue()
        sharing = Counter(seat.host for seat in queues)
        lanes = {
            seat: Lane(self._session.fleet, self._config, self._writer.path, sharing=sharing[seat.host])
            for seat in queues
        }
        over = threading.Event()

        def work(seat: Seat) -> None:
            try:
                for attempt in queues[seat]:
                    if not self.stopped and not over.is_set():
                        done.put((attempt, self._measure(lanes[seat], attempt)))
                lanes[seat].close()
                done.put(None)
            except BaseException as error:
                done.put(error)

        try:
            for seat in queues:
                threading.Thread(target=work, args=(seat,), daemon=True).start()
            for _ in queues:
                while (item := done.get()) is not None:
                    if isinstance(item, BaseException):
                        raise item
                    self._record(*item)
                    self._session.progress.begin(item[0].case.name)
        finally:
            over.set()
            for lane in lanes.values():
                lane.abandon()

    def run(self, attempts: Sequence[Attempt]) -> None:
        self._session.publisher.wait()
        with running(self._writer):
            for _, group in groupby(attempts, key=lambda attempt: attempt.round):
                queues: dict[Seat, list[Attempt]] = {}
                rest: list[Attempt] = []
                for attempt in group:
                    alone = self._config.parallel and len(attempt.case.seats) == 1 and not attempt.case.skip
                    spread = attempt.case.on_gpu or attempt.case.benchmark.device == "all"
                    (queues.setdefault(attempt.case.seats[0], []) if alone and spread else rest).append(attempt)
                self._side_by_side(queues)
                self._in_turn(rest)
            self._publish()
        run = self._writer.snapshot()
        failed = bool(run.results) and has_failed([run])
        self._writer.update(status="failed" if failed else "finished")
        if self._open or self.stopped:  # series that were cut short, or begun by an earlier command
            self._session.publisher.complete(run)
        if self.stopped:
            notice("note: fail_fast stopped the run; `kernrig resume` measures the rest")

"""The workers of one group, driven from outside: every wait has a deadline, and every failure a diagnosis."""

import queue
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from runner.errors import ClusterError
from runner.launch.blame import Fault, RankState, assign_blame, nccl_error
from runner.launch.host import Cancelled, Exited, File, Host, Lost, Output, Startup, WorkerEvent
from runner.protocol import Beat, Compiled, Failed, Measured, Message, Ping, Quit
from runner.units import format_duration

_ANSWER_S = 0.7  # a rank that is silent for this long is stopped, or holds the GIL in C code
_SETTLE_S = 0.25  # for other ranks to raise the same error, or to reach their next wait
_STACKS_S = 0.3
_EXIT_S = 60.0  # a killed process can take long to free a GPU's memory


class Sink(Protocol):
    """Where a group's output and files go."""

    def log(self, rank: int, text: str) -> None: ...
    def keep(self, rank: int, path: Path) -> None: ...


class Discard:
    """A Sink that keeps nothing."""

    def log(self, rank: int, text: str) -> None:
        pass

    def keep(self, rank: int, path: Path) -> None:
        path.unlink(missing_ok=True)


class Group:
    """The workers of a case, one for each rank, and what the supervisor knows of them."""

    def __init__(
        self,
        hosts: Sequence[Host],
        startup: Startup,
        sink: Sink,
        op_s: float = 0.0,
        on_reply: Callable[[Message], None] = lambda _: None,
        quit_s: float = 0.0,
    ) -> None:
        """Start a worker on each of `hosts`, one for each rank. In profile mode they have `quit_s` to exit."""
        self._quit_s = quit_s
        self.sink = sink
        self._on_reply = on_reply
        self.states = [RankState() for _ in hosts]
        self.replies: list[list[Message]] = [[] for _ in hosts]
        self._op_s = op_s
        self._profiled = startup.profile is not None
        self._inbox: queue.SimpleQueue[tuple[int, WorkerEvent]] = queue.SimpleQueue()
        self._first_failed: int | None = None
        self._unfinished = 0
        self._dumped: set[int] = set()
        self._workers = [(host, host.start(startup, partial(self._deliver, rank))) for rank, host in enumerate(hosts)]

    def _deliver(self, rank: int, event: WorkerEvent) -> None:
        self._inbox.put((rank, event))

    def _handle(self, rank: int, event: WorkerEvent) -> None:
        """Note an event in its rank's state."""
        state = self.states[rank]
        match event:
            case Lost():
                raise ClusterError(event.reason)
            case Cancelled():
                raise event
            case Output():
                self.sink.log(rank, event.text)
                if event.is_stack:
                    self._dumped.add(rank)
                else:
                    state.read(event.text)
                    if ("Watchdog" in event.text and state.gave_up) or state.lost_connection:  # it dies only later
                        self._fail(rank)
            case File():
                self.sink.keep(rank, event.path)
            case Beat():
                state.hear(event, time.monotonic())
            case Exited():
                state.exit_code = event.code
                self._fail(rank)
            case Failed():
                if event.cause != "skip":
                    self.sink.log(rank, event.traceback)
                state.failure = event
                state.nccl_error = state.nccl_error or nccl_error(event.traceback)
                if event.beat:
                    state.hear(event.beat, time.monotonic())
                    state.stopped_at = state.time_of(event.beat)
                self._fail(rank)
            case _:
                self.replies[rank].append(event)
                self._on_reply(event)
                if not isinstance(event, Measured | Compiled):
                    state.finished = True
                    self._unfinished -= 1

    def _fail(self, rank: int) -> None:
        if self.states[rank].stopped_at is None:
            self.states[rank].stopped_at = time.monotonic()
        if self._first_failed is None:
            self._first_failed = rank

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Handle events until the condition holds or the time is up, and return whether it holds."""
        deadline = time.monotonic() + timeout_s
        while not condition():
            try:
                # A supervisor that was itself held up first reads what came meanwhile.
                self._handle(*self._inbox.get(timeout=max(0.0, deadline - time.monotonic())))
            except queue.Empty:
                return False
            if time.monotonic() > deadline + 1:
                return condition()
        return True

    @property
    def healthy(self) -> bool:
        """Whether no rank has failed, or died since the last case."""
        self._wait_until(lambda: False, 0)
        return self._first_failed is None

    def ask(self, messages: Sequence[Message], timeout_s: float, setting: str) -> Fault | None:
        """Send each rank its message, and wait for all to answer. After a fault the workers have ended."""
        self.replies = [[] for _ in self.states]
        self._unfinished = len(self.states)
        for state, (host, worker), message in zip(self.states, self._workers, messages, strict=True):
            state.finished, state.tail = False, ""
            state.moved_at, state.longest_pause_s = time.monotonic(), 0.0
            host.send(worker, message)
        self._wait_until(lambda: not self._unfinished or self._first_failed is not None, timeout_s)
        if not self._unfinished:
            return None
        fault = self._diagnose(f"{setting}={format_duration(timeout_s)}")
        # A lone worker that raised can still exit normally, which keeps what a profiler has recorded of it.
        can_exit = self._profiled and fault.status == "error" and len(self.states) == 1
        self.close(kill=not can_exit)
        return fault

    def _ping(self) -> None:
        for state, (host, worker) in zip(self.states, self._workers, strict=True):
            if not state.stopped:
                host.send(worker, Ping())

    def _diagnose(self, deadline: str) -> Fault:
        """Ask the ranks where they stand, and find who is at fault. `deadline` names the limit of the wait."""
        first, states = self._first_failed, self.states
        now = time.monotonic()
        moving = all(state.moving(now) for state in states)
        if len(states) > 1:
            self._ping()
            self._wait_until(lambda: all(state.stopped or state.answered for state in states), _ANSWER_S)
            if first is not None and states[first].lost_connection:
                # The rank that closed the connection may not have said why yet.
                self._wait_until(
                    lambda: any(state.gave_up or state.died or state.raised for state in states), _ANSWER_S
                )
            if first is not None and states[first].raised:
                self._wait_until(lambda: all(state.stopped for state in states), _SETTLE_S)
        fault = assign_blame(states, first, self._op_s, deadline, moving)
        if fault.status != "skipped":
            self._log_stacks(fault)
        return fault

    def _log_stacks(self, fault: Fault) -> None:
        """Have each rank that is alive and has not failed by itself write its stack to its log."""
        live = {rank for rank, state in enumerate(self.states) if state.exit_code is None and not state.failure}
        for rank in live:
            self.sink.log(rank, f"\n[rank {rank}'s stack when the case ended as {fault.status}]\n")
            host, worker = self._workers[rank]
            host.dump_stack(worker)
        if live and self._wait_until(lambda: live <= self._dumped, _STACKS_S):
            self._wait_until(lambda: False, 0.03)  # the rest of each stack

    def _all_exited(self) -> bool:
        return all(state.exit_code is not None for state in self.states)

    def close(self, kill: bool = False) -> list[int]:
        """End the workers and wait for them, so that the next group has their devices to itself.

        Returns the ranks that were asked to exit and did not.
        """
        lingering = []
        if self._profiled and not kill:  # a profiler writes its report only after a normal exit
            for host, worker in self._workers:
                host.send(worker, Quit())
            self._wait_until(self._all_exited, self._quit_s)
            lingering = [rank for rank, state in enumerate(self.states) if state.exit_code is None]
        elif not kill:
            self.sink = Discard()  # of ranks that see each other go
        self.abandon()
        self._wait_until(self._all_exited, _EXIT_S)
        return lingering

    def abandon(self) -> None:
        """Kill the workers without waiting."""
        for host, worker in self._workers:
            host.kill(worker)

"""Taking samples in turn with the other side of `ab`, so that both meet the machine in the same state."""

import contextlib
import os
import socket
import time

from runner.protocol import Turns
from runner.worker.process_state import has_living_children
from runner.worker.timing.cpu import ThreadUse

_TURN_S = 0.001
_RETRY_S = 0.002
_OTHER_THREADS_SHARE = 0.02  # of the timed thread's time: below it, the code counts as using one thread
_GO, _DONE = b"g", b"d"


def _connect(turns: Turns) -> socket.socket:
    """Connect to the other side's worker. If that never comes, the supervisor ends this one."""
    end = socket.socket(socket.AF_UNIX)
    if turns.is_first:
        with end:
            end.bind(f"\0{turns.address}")
            end.listen(1)
            return end.accept()[0]
    while end.connect_ex(f"\0{turns.address}"):
        time.sleep(_RETRY_S)
    return end


class Interleaver:
    """The sampler's `Peers` in `ab`: it hands the machine to the other side after each turn.

    Neither side does other work until both have their samples.
    """

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._cores = os.sched_getaffinity(0)
        self._waited_s = 0.0
        self._turns_taken = 0
        self._other_is_done = False

    def __enter__(self) -> "Interleaver":
        self._other = _connect(self._turns)
        if not self._turns.is_first:
            self._wait()
        self._began_s, self._threads = time.perf_counter(), ThreadUse()
        return self

    def __exit__(self, *_: object) -> None:
        with self._other:
            self._send(_DONE)
            while not self._other_is_done:
                self._wait()
        os.sched_setaffinity(0, self._cores)

    def _send(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._other.send(word, socket.MSG_NOSIGNAL)

    def _wait(self) -> None:
        began_s, word = time.perf_counter(), b""
        with contextlib.suppress(OSError):
            word = self._other.recv(1)
        self._other_is_done = word != _GO
        self._waited_s += time.perf_counter() - began_s

    def _pin_to_shared_core(self) -> None:
        """Move to the core that both sides use, if the code has kept to this thread.

        Threads and children would inherit the one core.
        """
        has_children = any(os.times()[2:4]) or has_living_children()
        if (
            self._threads.others_took_under(_OTHER_THREADS_SHARE)
            and not has_children
            and self._turns.core in self._cores
        ):
            os.sched_setaffinity(0, {self._turns.core})

    def clock(self) -> float:
        """Seconds on a clock that stands still during the other side's turns."""
        return time.perf_counter() - self._waited_s

    def line_up(self) -> None:
        """Let the other side have a turn, if this one is used up."""
        if self._other_is_done or time.perf_counter() - self._began_s < _TURN_S:
            return
        self._turns_taken += 1
        if self._turns_taken == 1:
            self._pin_to_shared_core()
        self._send(_GO)
        self._wait()
        self._began_s = time.perf_counter()

    def largest(self, values: list[float]) -> list[float]:
        return values

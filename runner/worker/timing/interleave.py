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
_OTHER_THREADS = 0.02  # their share of the process's time, below which the code counts as using one
_GO, _DONE = b"g", b"d"


def _meet(turns: Turns) -> socket.socket:
    """If the other never comes, the supervisor ends this worker."""
    end = socket.socket(socket.AF_UNIX)
    if turns.is_first:
        with end:
            end.bind(f"\0{turns.address}")
            end.listen(1)
            return end.accept()[0]
    while end.connect_ex(f"\0{turns.address}"):
        time.sleep(_RETRY_S)
    return end


class TurnTaking:
    """It stands where a groups would for the sampler. Neither side does other work until both have their samples."""

    def __init__(self, turns: Turns) -> None:
        self._turns, self._cores = turns, os.sched_getaffinity(0)
        self._waited_s, self._taken, self._other_is_done = 0.0, 0, False

    def __enter__(self) -> "TurnTaking":
        self._other = _meet(self._turns)
        if not self._turns.is_first:
            self._wait()
        self._began_s, self._threads = time.perf_counter(), ThreadUse()
        return self

    def __exit__(self, *_: object) -> None:
        with self._other:
            self._tell(_DONE)
            while not self._other_is_done:
                self._wait()
        os.sched_setaffinity(0, self._cores)

    def _tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._other.send(word, socket.MSG_NOSIGNAL)

    def _wait(self) -> None:
        began_s, word = time.perf_counter(), b""
        with contextlib.suppress(OSError):
            word = self._other.recv(1)
        self._other_is_done = word != _GO
        self._waited_s += time.perf_counter() - began_s

    def _share_the_core(self) -> None:
        """Only code that has kept to this thread, since threads and children would inherit the one core."""
        has_children = any(os.times()[2:4]) or has_living_children()
        if self._threads.others_took_under(_OTHER_THREADS) and not has_children and self._turns.core in self._cores:
            os.sched_setaffinity(0, {self._turns.core})

    def clock(self) -> float:
        """It stands still during the other's turns."""
        return time.perf_counter() - self._waited_s

    def line_up(self) -> None:
        if self._other_is_done or time.perf_counter() - self._began_s < _TURN_S:
            return
        self._taken += 1
        if self._taken == 1:
            self._share_the_core()
        self._tell(_GO)
        self._wait()
        self._began_s = time.perf_counter()

    def largest(self, values: list[float]) -> list[float]:
        return values

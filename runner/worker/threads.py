"""Work that a call leaves to another Python thread: telling it from a background thread's own, and waiting for it.

The evidence is a thread's CPU time and where it sleeps, since a busy machine changes neither.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple, TypeVar

from runner.worker.cpython_internals import is_in_runtime
from runner.worker.process_state import foreign_threads, thread_cpu_ns

_BUSY_NS = 200_000  # of a core, more than a pool takes to tidy up after a job, or a logger to write a line
# How long a thread is waited for
_PATIENCE_S = 1.0  # if it may be about its own business
_PATIENCE_WITH_HELPERS_S = 0.1  # if it is a daemon that the first call has started, and it sleeps
_DEADLINE_SHARE = 0.2  # if it has the call's work
_POLL_S = 50e-6
_POLL_SHARE = 0.02  # of the wait so far
_IDLE_S = 0.05  # for which threads are watched while no call is made
_EXECUTOR = "futures/thread.py"
# A thread whose innermost frame is in one of these waits for work.
_WAITING = ("threading.py", "queue.py", "selectors.py", _EXECUTOR, "multiprocessing/connection.py")


class _Look(NamedTuple):
    """What a thread is doing at one moment."""

    is_asleep: bool
    cpu_ns: int
    place: object  # the instruction at which it stands
    awaits_work: bool
    has_job: bool  # of an executor
    awaits_job: bool


class _Sighting(NamedTuple):
    thread: threading.Thread
    look: _Look
    is_still: bool  # it has slept since the look before


_Answer = TypeVar("_Answer")
_Question = Callable[[threading.Thread, _Look], _Answer]


def _cpu_ns(thread: threading.Thread) -> int:
    return thread_cpu_ns(thread.native_id or 0)


def _task_file(thread: threading.Thread, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/{name}", "rb", 0) as file:
        return file.read(1024)
    return b""


def _is_asleep(thread: threading.Thread) -> bool:
    """Whether a thread waits for something other than a core or the GIL."""
    if not _task_file(thread, "stat").rpartition(b") ")[2].startswith(b"S"):
        return False
    # A thread that has been handed work stands where it rested until it gets the GIL, however long that takes.
    match _task_file(thread, "syscall").split():
        case [b"running"]:
            return False
        case [_, address, *_]:
            return not is_in_runtime(int(address, 16))
    return True


def _look(thread: threading.Thread) -> _Look:
    is_asleep = _is_asleep(thread)
    frame = innermost = sys._current_frames().get(thread.ident or 0)
    while frame and not (frame.f_code.co_name == "run" and frame.f_code.co_filename.endswith(_EXECUTOR)):
        frame = frame.f_back
    place = innermost and (innermost.f_code, innermost.f_lasti)
    file_name = innermost.f_code.co_filename if innermost else ""
    awaits_job = frame is None and file_name.endswith(_EXECUTOR)
    return _Look(is_asleep, _cpu_ns(thread), place, file_name.endswith(_WAITING), frame is not None, awaits_job)


@contextlib.contextmanager
def _noting_starts(started: set[threading.Thread]) -> Iterator[None]:
    """Note each thread that starts, even if it has ended by the time that anyone looks."""
    profiler = threading.getprofile()

    def note(frame: FrameType, event: str, value: object) -> None:
        sys.setprofile(profiler)
        started.add(threading.current_thread())

    threading.setprofile(note)
    try:
        yield
    finally:
        if threading.getprofile() is note:
            threading.setprofile(profiler)


class ThreadWatch:
    """The Python threads beside the one that makes the calls of a case."""

    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self._homes: dict[threading.Thread, set[object]] = {}  # where each has slept before a call
        self._background: set[threading.Thread] = set()  # they work without being called upon
        self._has_called = False
        self._all_involved: set[threading.Thread] = set()
        self.vain_s = 0.0  # that the last wait took, if it gave a thread up
        self.involved: set[threading.Thread] = set()  # the last call started them, or left them work
        self.any_worked = False  # during that call or after it
        self.waited_for: str | None = None  # a thread that a timed call has waited for
        self.stuck: str | None = None  # one that a call left at work for longer than can be waited

    def _is_home(self, thread: threading.Thread, look: _Look) -> bool:
        return look.is_asleep and not look.has_job and (look.awaits_work or look.place in self._homes.get(thread, ()))

    def _wait(self, is_at_rest: _Question[bool], patience_s: _Question[float]) -> Iterator[_Sighting]:
        """Wait until each thread has ended, is at rest or has used up its patience, and yield each look at one."""
        began_s = time.monotonic()
        limit_s = _DEADLINE_SHARE * (self._deadline_s - began_s)
        given_up, self.vain_s = set(self._background), 0.0
        last: dict[threading.Thread, _Look] = {}
        working: list[threading.Thread] = []
        while True:
            # A look takes the GIL from the work, so the others are left alone while one thread is known to be at it.
            watched = [thread for thread in working[:1] if thread.is_alive()]
            looks = {thread: _look(thread) for thread in watched or foreign_threads() if thread not in given_up}
            waited_s, unsettled = time.monotonic() - began_s, []
            for thread, look in looks.items():
                is_still = look.is_asleep and look == last.get(thread)  # since the parts of a look are not read at once
                yield _Sighting(thread, look, is_still)
                if is_still and is_at_rest(thread, look):
                    continue
                if waited_s < min(patience_s(thread, look), limit_s) or thread not in last:
                    unsettled.append(thread)
                    continue
                given_up.add(thread)
                self.vain_s = waited_s
                if patience_s(thread, look) == math.inf:
                    self.stuck = thread.name
                if self.stuck or look.has_job or not is_still:
                    self._background.add(thread)
            if not (unsettled or watched):
                return
            last = looks
            if working := [thread for thread in unsettled if not is_at_rest(thread, looks[thread])]:
                with contextlib.suppress(RuntimeError, AssertionError):  # it has yet to start, or C code started it
                    working[0].join(max(_POLL_S, _POLL_SHARE * waited_s))

    def let_rest(self) -> None:
        """Let the threads finish what they were doing before a call, and note where they sleep."""
        sightings = self._wait(lambda _, look: look.is_asleep and not look.has_job, lambda *_: _PATIENCE_S)
        for thread, look, is_still in sightings:
            if is_still:
                self._homes.setdefault(thread, set()).add(look.place)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Wait, after the block, for the work that it has left to other threads, and note which those are."""
        before_ns = {thread: _cpu_ns(thread) for thread in foreign_threads()}
        self.involved = involved = set[threading.Thread]()
        with _noting_starts(involved):
            yield
        returned_ns = {thread: _cpu_ns(thread) for thread in foreign_threads()}
        involved |= returned_ns.keys() - before_ns.keys()
        is_first, self._has_called = not self._has_called, True

        def patience_s(thread: threading.Thread, look: _Look) -> float:
            is_new = thread not in before_ns
            if look.has_job or (is_new and not is_first):
                return math.inf
            if is_new and thread.daemon:  # as a library's helper is, which stays for good
                return _PATIENCE_WITH_HELPERS_S if look.is_asleep else _PATIENCE_S
            return _PATIENCE_S if look.is_asleep else math.inf

        for thread, look, is_still in self._wait(self._is_home, patience_s):
            after_ns = look.cpu_ns - returned_ns.get(thread, 0)
            during_ns = returned_ns.get(thread, 0) - before_ns.get(thread, 0)
            did_job_after = look.awaits_job and after_ns > 2 * during_ns
            if after_ns > _BUSY_NS or did_job_after or (is_still and not self._is_home(thread, look)):
                involved.add(thread)
        involved -= self._background
        worked = {thread for thread, cpu_ns in returned_ns.items() if cpu_ns - before_ns.get(thread, 0) > _BUSY_NS}
        self.any_worked = bool(involved | worked - self._background)
        self._all_involved |= involved

    def find_background(self) -> None:
        """Leave out, from here on, the threads that work while no call is made."""
        before_ns = {thread: _cpu_ns(thread) for thread in foreign_threads()}
        time.sleep(_IDLE_S)
        self._background.update(thread for thread, cpu_ns in before_ns.items() if _cpu_ns(thread) - cpu_ns > _BUSY_NS)
        self._all_involved.clear()

    def narrow(self) -> None:
        """Leave out the threads that no call has involved, unless they wait in the same place as one, as in a pool."""
        self.let_rest()
        places = {place for thread in self._all_involved for place in self._homes.get(thread, ())}
        self._background.update(thread for thread, homes in self._homes.items() if not homes & places)

    def wait(self) -> None:
        """Wait for the work that a timed call has left to other threads."""
        if self.stuck:  # the case has no time, and need not wait again
            return
        for thread, look, _ in self._wait(self._is_home, lambda *_: math.inf):
            if not (self.waited_for or self._is_home(thread, look)):
                self.waited_for = thread.name

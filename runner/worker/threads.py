"""Python threads that are still at work after the call that gave them that work has returned."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

OWN_THREAD = "kernrig-heartbeat"
_LOOK_S = 0.002
_BUSY_S = 0.0002  # of a core, more than a pool takes to tidy up after a job
_LOOKS = 2
# A thread whose innermost frame is in one of these waits for work.
_WAITING = ("threading.py", "queue.py", "selectors.py", "futures/thread.py", "multiprocessing/connection.py")


def foreign_threads() -> list[threading.Thread]:
    """Native pools such as OpenMP's are not among them. Those spin after every call, with nothing to do."""
    current = threading.current_thread()
    return [each for each in threading.enumerate() if each is not current and each.name != OWN_THREAD]


def _cpu_s(thread: threading.Thread) -> float:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9
    return 0.0


def _state(thread: threading.Thread) -> str:
    """`waiting`, `job` if it runs an executor's job, or else `running`."""
    frame = innermost = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        if frame.f_code.co_name == "run" and frame.f_code.co_filename.endswith("futures/thread.py"):
            return "job"
        frame = frame.f_back
    return "waiting" if innermost is None or innermost.f_code.co_filename.endswith(_WAITING) else "running"


def _busy_after(call: Callable[[], object]) -> list[str]:
    running = {thread for thread in foreign_threads() if _state(thread) == "running"}  # it may sleep for ever
    known = set(foreign_threads())
    call()
    began = {thread: _cpu_s(thread) for thread in foreign_threads()}
    os.sched_yield()
    time.sleep(_LOOK_S)

    def is_busy(thread: threading.Thread) -> bool:
        if not thread.is_alive():
            return thread not in known
        state = _state(thread)
        woken = state == "job" or (state == "running" and thread not in running)
        return woken or _cpu_s(thread) - began[thread] > _BUSY_S

    return [thread.name for thread in began if is_busy(thread)]


def busy_thread(call: Callable[[], object], any_rank: Callable[[object], bool]) -> str | None:
    """The name of one. This makes calls of its own, but only if the code has started a thread."""
    names: list[str] = []
    for look in range(_LOOKS):
        if not any_rank(names if look else foreign_threads()):
            return None
        names = _busy_after(call)
    return next(iter(names), None)

"""Calls outside the timing, and what they show of work that a call leaves undone."""

import contextlib
import inspect
import os
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from multiprocessing.pool import AsyncResult
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from runner.errors import BadValue
from runner.results.warnings import CaseWarning, warning
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.distributed import waits
from runner.worker.process_state import foreign_threads

NEVER_RUNS = "calling a generator or an async function runs none of its code. Wrap it in a plain function, or list()"
_MAX_ITEMS = 64  # of a long list, only so many are searched for handles

# A thread that is still busy after a call is found by watching it for a moment, after each of a few calls.
_WATCH_S = 0.002
_WATCHED_CALLS = 2
_BUSY_S = 0.0002  # of a core, more than a pool takes to tidy up after a job
# A thread whose innermost frame is in one of these waits for work.
_WAITING = ("threading.py", "queue.py", "selectors.py", "futures/thread.py", "multiprocessing/connection.py")


def call_once(timed: Timed, context: Context[Any]) -> None:
    """Make one unmeasured call, and wait for the device."""
    timed.call()
    if timed.drain:
        timed.drain()
    context.device.synchronize()


@waits
def _wait_for_ranks(work: Any) -> Any:
    waited = work.wait()
    return waited if isinstance(waited, torch.Tensor) else None


def _join(runner: Any) -> None:
    runner.join()


_WAITERS: dict[Any, Callable[[Any], Any]] = {
    Future: Future.result,
    torch.Future: lambda future: future.wait(),
    dist.Work: _wait_for_ranks,
    AsyncResult: AsyncResult.get,
    threading.Thread | BaseProcess: _join,
    subprocess.Popen: subprocess.Popen.wait,
}


def _waiter(value: Any) -> Callable[[Any], Any] | None:
    """The function that waits for `value`, if that is a handle of work in progress."""
    if isinstance(value, torch.Tensor):  # what torch's functional collectives return is a tensor with wait()
        return _wait_for_ranks if hasattr(type(value), "wait") else None
    if hasattr(type(value), "block_until_ready"):  # JAX's
        return lambda array: array.block_until_ready()
    return next((wait for handle_type, wait in _WAITERS.items() if isinstance(value, handle_type)), None)


def _items(value: Any) -> Iterator[Any]:
    """The leaves of nested lists, tuples and dicts."""
    if isinstance(value, list | tuple | dict):
        for item in islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS):
            yield from _items(item)
    else:
        yield value


def finish(value: Any) -> Any:
    """Wait for each future or handle in `value`, and replace it by its result."""
    if isinstance(value, dict):
        return {key: finish(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finish(item) for item in value]
    return wait(value) if (wait := _waiter(value)) else value


def _refuse_lazy(value: Any) -> None:
    if inspect.isgenerator(value) or inspect.isawaitable(value) or isinstance(value, AsyncIterator):
        if inspect.iscoroutine(value):
            value.close()  # or Python would warn that it was never awaited
        raise BadValue(f"the call gives a {type(value).__name__}, and {NEVER_RUNS}")


class Caller:
    """Makes a call outside the timing, with the device idle before it and after."""

    def __init__(self, timed: Timed, context: Context[Any]) -> None:
        self._timed, self._context = timed, context
        self._gives_handles = False
        self._undone: str | None = None
        self.first_us = self.last_us = 0.0

    def settle(self, returned: Any) -> Any:
        """Wait for what a call has returned, and note whether that looks like work left for later."""
        items = list(_items(returned))
        if any(map(_waiter, items)):
            self._gives_handles = True
            returned = finish(returned)
            items = list(_items(returned))
        for item in items:
            _refuse_lazy(item)
        if isinstance(returned, Iterator):
            self._undone = "an iterator"
        elif callable(returned) and not hasattr(returned, "shape"):
            self._undone = "a module" if isinstance(returned, torch.nn.Module) else "a function"
        return returned

    def __call__(self, call: Callable[[], object] | None = None) -> Any:
        device = self._context.device
        device.synchronize()  # the code may launch on a stream that does not wait for the tensors' values
        self._context.groups.meet()
        began_s = time.perf_counter()
        result = self.settle((call or self._timed.call)())
        if self._timed.drain:
            self._timed.drain()
        device.synchronize()
        self.last_us = 1e6 * (time.perf_counter() - began_s)
        self.first_us = self.first_us or self.last_us
        return result

    def timed(self) -> Timed:
        """The code as it is to be timed. Only code that has returned a handle pays for looking for one."""
        call = self._timed.call
        return replace(self._timed, call=lambda: finish(call())) if self._gives_handles else self._timed

    def warnings(self) -> list[CaseWarning]:
        return [warning("returns_work", what=self._undone)] if self._undone else []


def _cpu_s(thread: threading.Thread) -> float:
    """The CPU time that a thread has had."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9
    return 0.0


def _thread_state(thread: threading.Thread) -> str:
    """What a thread is doing: `waiting`, `job` if it runs an executor's job, or else `running`."""
    frame = innermost = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        if frame.f_code.co_name == "run" and frame.f_code.co_filename.endswith("futures/thread.py"):
            return "job"
        frame = frame.f_back
    return "waiting" if innermost is None or innermost.f_code.co_filename.endswith(_WAITING) else "running"


def _busy_after(call: Callable[[], object]) -> list[str]:
    """Make a call, and give the names of the threads that are still at work after it."""
    running = {thread for thread in foreign_threads() if _thread_state(thread) == "running"}  # it may sleep for ever
    known = set(foreign_threads())
    call()
    began = {thread: _cpu_s(thread) for thread in foreign_threads()}
    os.sched_yield()
    time.sleep(_WATCH_S)

    def is_busy(thread: threading.Thread) -> bool:
        if not thread.is_alive():
            return thread not in known
        state = _thread_state(thread)
        woken = state == "job" or (state == "running" and thread not in running)
        return woken or _cpu_s(thread) - began[thread] > _BUSY_S

    return [thread.name for thread in began if is_busy(thread)]


def busy_thread(call: Callable[[], object], any_rank: Callable[[object], bool]) -> str | None:
    """The name of a Python thread that is still at work after a call has returned, if there is one.

    This makes calls of its own, but only if the code has started a thread.
    """
    names: list[str] = []
    for attempt in range(_WATCHED_CALLS):
        suspects = names if attempt else foreign_threads()
        if not any_rank(suspects):
            return None
        names = _busy_after(call)
    return next(iter(names), None)

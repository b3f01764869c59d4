"""Calls outside the timing, and what they show of work that a call leaves undone."""

import inspect
import subprocess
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

NEVER_RUNS = "calling a generator or an async function runs none of its code. Wrap it in a plain function, or list()"
_MAX_ITEMS = 64  # of a long list, only so many are searched for handles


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

"""Calls outside the timing, and what they show of work that a call leaves undone."""

import inspect
import io
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from runner.errors import BadValue
from runner.results.warnings import CaseWarning, warning
from runner.worker import jax_queue
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.handles import KeptHandles, finish, handles_among, is_in_containers, reached, wait_for
from runner.worker.threads import ThreadWatch

NEVER_RUNS = "calling a generator or an async function runs none of its code. Wrap it in a plain function, or list()"
_SLOW_SEARCH_S = 0.01  # a result that takes so long to search, and has no handle, is not searched again
_WATCHED_CALLS = 2  # that must agree
# On a busy machine a thread may get through its work before the call returns, so that proves less than its rest does.
_MAX_WATCHED_CALLS = 8
_WATCH_S = 0.5


def call_once(timed: Timed, context: Context[Any]) -> None:
    """Make one unmeasured call, and wait for the device."""
    timed.call()
    if timed.drain:
        timed.drain()
    context.device.synchronize()


def _refuse_lazy(value: Any) -> None:
    if inspect.isgenerator(value) or inspect.isawaitable(value) or isinstance(value, AsyncIterator):
        if inspect.iscoroutine(value):
            value.close()  # or Python would warn that it was never awaited
        raise BadValue(f"the call gives a {type(value).__name__}, and {NEVER_RUNS}")


def _is_data(result: Any) -> bool:
    """Whether a result is data, though it may be callable or iterable too."""
    return isinstance(result, Sized | io.IOBase | type) or hasattr(type(result), "shape")


def is_code_to_run(result: Any) -> bool:
    """Whether a result is a function, or an object that is called without arguments."""
    if inspect.isroutine(result) or isinstance(result, partial):
        return True
    try:
        inspect.signature(result).bind()
    except (TypeError, ValueError):  # it is not callable, or needs arguments as a fitted curve does
        return False
    return not (_is_data(result) or isinstance(result, torch.nn.Module))


def _undone_work(result: Any) -> str | None:
    """Say what a result is, if it is code that has yet to run."""
    if isinstance(result, torch.nn.Module):
        return "a module"
    if _is_data(result):
        return None
    if isinstance(result, Iterator):
        return None if hasattr(result, "__length_hint__") else "an iterator"  # which only a finished collection's has
    return "a function" if is_code_to_run(result) else None


class Caller:
    """Makes a call outside the timing, with the device idle before it and after.

    The calls show what the code leaves unfinished, and only code that does so pays for the wait in its time.
    """

    def __init__(self, timed: Timed, context: Context[Any]) -> None:
        self._timed, self._context = timed, context
        self._kept, self._threads = KeptHandles(), ThreadWatch(context.deadline_s)
        self._jax = jax_queue.JaxQueue()
        self._searches_results = True
        self._gives_handles = self._may_use_threads = self._uses_threads = False
        self._undone: str | None = None
        self._search_s = 0.0  # that the present call has spent in searches that met no handle
        self.first_us = self.last_us = 0.0

    def settle(self, returned: Any) -> Any:
        """Wait for what a call has returned, and note whether that is work left for later."""
        began_s = time.perf_counter()
        parts = reached(returned) if self._searches_results else []
        if has_handles := bool(handles_among(parts)):
            self._gives_handles = True
            returned = finish(returned)
            parts = reached(returned)
        for part in parts:
            if part.members is None and is_in_containers(part):
                _refuse_lazy(part.value)
        self._undone = _undone_work(returned) or self._undone
        if not has_handles:
            self._search_s = time.perf_counter() - began_s
            self._searches_results &= self._gives_handles or self._search_s < _SLOW_SEARCH_S
        return returned

    def _wait_for_kept(self, code: Callable[[], object]) -> None:
        began_s = time.perf_counter()
        kept = self._kept if code is self._timed.call else KeptHandles()  # the check may have run `setup` again
        kept.search(code)
        if not kept.may_exist:
            self._search_s += time.perf_counter() - began_s

    def __call__(self, call: Callable[[], object] | None = None) -> Any:
        device, code = self._context.device, call or self._timed.call
        self._threads.let_rest()
        device.synchronize()  # the code may launch on a stream that does not wait for the tensors' values
        self._context.groups.meet()
        self._search_s = 0.0
        with self._threads.call():
            began_s = time.perf_counter()
            returned = code()
            # A thread whose work has a handle is done once that is, so it is not waited for in its own right.
            if self._gives_handles:
                wait_for(returned)
            self._kept.wait()
        result = self.settle(returned)
        if self._timed.drain:
            self._timed.drain()
        device.synchronize()
        if self._kept.may_exist:
            self._wait_for_kept(code)
        if device.name == "cpu" and jax_queue.is_running():  # on a GPU, the timers find work on other streams
            self._search_s += self._jax.look(time.perf_counter() - began_s - self._search_s)
        self._may_use_threads |= self._threads.any_worked
        self.last_us = 1e6 * (time.perf_counter() - began_s - self._search_s - self._threads.vain_s)
        self.first_us = self.first_us or self.last_us
        return result

    def _call_again(self) -> None:
        if self._timed.reset:
            self._timed.reset()
        self()

    def watch(self) -> None:
        """Make the calls that settle what the earlier ones have suggested. Every rank must call this."""
        any_rank, dtype = self._context.any_rank, self._context.names.get("dtype")
        if (self._gives_handles or self._kept.are_renewed) and jax_queue.narrows(dtype):
            raise BadValue(f"JAX computes {dtype} with half the bits, unless you set env: {{JAX_ENABLE_X64: 1}}")
        if any_rank(self._kept.may_exist):
            for _ in range(_WATCHED_CALLS + 1):
                self._call_again()
        for _ in range(jax_queue.WATCHED_CALLS):
            if not any_rank(self._jax.is_in_doubt):
                break
            self._call_again()
        if not any_rank(self._may_use_threads and not self._threads.stuck):
            return
        self._threads.find_background()
        began_s, n_left, n_idle = time.monotonic(), 0, 0
        for n_calls in range(1, _MAX_WATCHED_CALLS + 1):
            self._call_again()
            n_left += any_rank(self._threads.involved)
            n_idle += not any_rank(self._threads.any_worked)
            is_late = n_calls > _WATCHED_CALLS and any_rank(time.monotonic() - began_s > _WATCH_S)
            if _WATCHED_CALLS in (n_left, n_idle) or is_late:
                break
        self._uses_threads = n_left == _WATCHED_CALLS
        if self._uses_threads:
            self._threads.narrow()

    def timed(self) -> Timed:
        """The code as it is to be timed, with a wait for each sort of work that it has been seen to leave."""
        call, gives_handles = self._timed.call, self._gives_handles
        waits = [self._kept.wait] if self._kept.are_renewed else []
        if self._uses_threads:
            waits.append(self._threads.wait)
        if self._jax.holds_work:
            waits.append(self._jax.wait)
        self._kept.forget_values()

        def call_and_wait() -> object:
            result = wait_for(call()) if gives_handles else call()
            for wait in waits:
                wait()
            return result

        return replace(self._timed, call=call_and_wait) if gives_handles or waits else self._timed

    def warnings(self, is_right: bool = False) -> list[CaseWarning]:
        """Warn of work that is not in the time. A right answer shows that what the call returns need not be run."""
        warnings = [warning("returns_work", what=self._undone)] if self._undone and not is_right else []
        if self._threads.stuck:
            return [*warnings, warning("busy_thread", thread=self._threads.stuck)]
        if self._threads.waited_for:
            return [*warnings, warning("waited_for_thread", thread=self._threads.waited_for)]
        return warnings

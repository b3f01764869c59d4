"""Unmeasured calls, and what they show of work that a call leaves undone.

What a kind of benchmark supplies. Deadlines, checks, sampling, profile mode and storage are the same for all.
"""

import inspect
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.pool import AsyncResult
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from runner.errors import BadValue
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.distributed import waits
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.modules import Bound
from runner.worker.inputs.tensors import Inputs


@dataclass(frozen=True)
class Workload:
    """Building one never calls the code under test: profile mode promises an exact number of calls."""

    timed: Timed
    inputs: Inputs | None = None  # with these, the benchmark's `check` is made
    own_check: Callable[[], str | None] | None = None  # without them: calls the code, and says what is wrong
    restore: Callable[[], None] = lambda: None  # before a checked call: what calls change beside the tensors
    set_up: Callable[[], Callable[[], object]] | None = None  # makes the call anew, if it may hold on to values
    tunes: bool = False  # the first call runs the code many times over, so its answer does not count
    work: Metrics = field(default_factory=dict)
    metrics: Callable[[], Metrics] = dict  # read after the timing: registers and the like
    extras: dict[str, Timed] = field(default_factory=dict)  # timed too, for the kind's rates
    takes_part: bool = True  # false on a rank outside the subgroup
    uses_torch: bool = False  # so torch's settings, such as TF32, bear on it
    default_batch: int | None = None
    events_per_call: int | None = None  # collective events that a trace must show
    delays_us: list[float] = field(default_factory=list)  # a straggler's wait in each call: not part of its own time
    method: Method = field(default_factory=Method)
    warnings: Callable[[], list[CaseWarning]] = list  # read after the timing too
    before_timing: Callable[[], None] = lambda: None  # the first calls are over
    late_method: Callable[[], Method] = Method  # read after the timing too
    on: Callable[[Tensors], Bound] | None = None  # the same code on other tensors, which may be of another dtype
    make_module: Callable[[Context[Any], Any], torch.nn.Module] | None = None  # for a reference that is a class


def call_once(timed: Timed, context: Context[Any]) -> None:
    """One unmeasured call, waited for."""
    timed.call()
    if timed.drain:
        timed.drain()
    context.device.synchronize()


def in_turn(*steps: Callable[[], object] | None) -> Callable[[], None]:
    present = [step for step in steps if step]

    def take_them() -> None:
        for step in present:
            step()

    return take_them


NEVER_RUNS = "calling a generator or an async function runs none of its code. Wrap it in a plain function, or list()"
_LOOKED_AT = 64  # items of a long list


@waits
def _wait_for_ranks(work: Any) -> Any:
    waited = work.wait()
    return waited if isinstance(waited, torch.Tensor) else None


def _join(runner: Any) -> None:
    runner.join()


_HANDLES: dict[Any, Callable[[Any], Any]] = {
    Future: Future.result,
    torch.Future: lambda future: future.wait(),
    dist.Work: _wait_for_ranks,
    AsyncResult: AsyncResult.get,
    threading.Thread | BaseProcess: _join,
    subprocess.Popen: subprocess.Popen.wait,
}


def _waiter(value: Any) -> Callable[[Any], Any] | None:
    if isinstance(value, torch.Tensor):  # what torch's functional collectives return is a tensor with wait()
        return _wait_for_ranks if hasattr(type(value), "wait") else None
    if hasattr(type(value), "block_until_ready"):  # JAX's
        return lambda array: array.block_until_ready()
    return next((wait for kind, wait in _HANDLES.items() if isinstance(value, kind)), None)


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in islice(value.values() if isinstance(value, dict) else value, _LOOKED_AT):
            yield from _items(item)
    else:
        yield value


def finish(value: Any) -> Any:
    """`value` with each future or handle in it waited for, and replaced by its result."""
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
        """What a call has returned, once its work is done."""
        items = list(_items(returned))
        if any(map(_waiter, items)):
            self._gives_handles = True
            items = list(_items(returned := finish(returned)))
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
        """The code as it is to be timed. Only one that has returned a handle pays for looking for one."""
        call = self._timed.call
        return replace(self._timed, call=lambda: finish(call())) if self._gives_handles else self._timed

    def warnings(self) -> list[CaseWarning]:
        return [warning("returns_work", what=self._undone)] if self._undone else []

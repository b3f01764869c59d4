"""One call, with each op that does work and each call of a chosen module noted in order, and timed where it stands."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from runner.worker.capture.arguments import tensors_among
from runner.worker.capture.dispatch_internals import (
    next_node_number,
    parameters_of,
    running_node_number,
    schema_of,
    seeing_ops,
    without_autograd,
)
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.inputs.views import memory_of
from runner.worker.timing.cpu import ThreadAccount

Reading = Callable[[], float]  # microseconds, once the device is idle
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Clock:
    """The clock of a device, for pieces of work that may nest. A wait for a core is no part of a time."""

    def __init__(self, context: Context[Any]) -> None:
        self._device: Any = context.device
        self._account: ThreadAccount | None = None
        with contextlib.suppress(OSError):  # some sandboxes keep none
            self._account = ThreadAccount()
            context.exits.callback(self._account.close)

    def start_on_host(self) -> Callable[[], Reading]:
        """Start to time some work, and give the function that stops."""
        account = self._account
        before, began_ns = account and account.read(), time.perf_counter_ns()

        def stop() -> Reading:
            time_ns = time.perf_counter_ns() - began_ns
            own_ns = account.split(time_ns, before)[0] if account and before else time_ns
            return lambda: own_ns / 1e3

        return stop

    def start(self) -> Callable[[], Reading]:
        """Start to time the device's part of some work."""
        if self._device.name == "cpu":
            return self.start_on_host()
        start, end = self._device.event(), self._device.event()
        self._device.flush_l2()  # as before a sample. It also keeps the GPU busy while the host launches the work.
        start.record()

        def stop() -> Reading:
            end.record()
            return lambda: 1e3 * float(start.elapsed_time(end))

        return stop


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace


def only_allocates(op: Any) -> bool:
    return op.namespace == "aten" and "empty" in op.name()


def _does_work(op: Any, call: Call, result: Any) -> bool:
    """Whether an op has read or written values. A view has not, nor a `reshape` or a `to` that gave one."""
    if schema_of(op) is None or is_collective(op):
        return True
    if torch.Tag.inplace_view in op.tags or only_allocates(op):
        return False
    parameters = parameters_of(op, *call)
    if any(parameter.is_written for parameter in parameters):
        return True
    if not (outputs := list(tensors_among(result))):
        return torch.Tag.data_dependent_output in op.tags
    given = {memory_of(tensor) for parameter in parameters for tensor in tensors_among(parameter.value)}
    return any(
        not op.is_view if (memory := memory_of(output)) is None else memory not in given
        for output in outputs
        if output.is_nested or output.numel()
    )


@dataclass
class ModuleCall:
    """One call of a module that is to be taken whole."""

    module: torch.nn.Module
    is_timed: bool  # else it is the forward pass that prepares a timed backward one
    first_node: int
    within: tuple["ModuleCall", ...]
    end_node: int = 0
    has_backward: bool = False
    reading: Reading = float
    note: Any = None  # what a subclass has made of it


@dataclass
class OpCall:
    """One call of an op that does work."""

    op: Any
    reading: Reading
    within: Sequence[ModuleCall] = ()  # the outermost first, also for their backward passes
    is_backward: bool = False
    note: Any = None


@dataclass
class Recording:
    """The record of one call. A subclass may look at the arguments and the results."""

    context: Context[Any]
    clock: Clock
    modules: Sequence[torch.nn.Module] = ()
    ops: list[OpCall] = field(default_factory=list)
    module_calls: list[ModuleCall] = field(default_factory=list)
    idle: list[Reading] = field(default_factory=list)  # of the ops that do no work
    needs_autograd: bool = False  # an op has recorded a graph, or has run under autocast
    _open: list[tuple[ModuleCall, Callable[[], Reading]]] = field(default_factory=list)
    _is_timed: bool = False
    _is_paused: bool = False

    def before_op(self, op: Any, call: Call) -> Any:
        """Look at an op's arguments, and give what `after_op` is to get."""
        with enable_reentrant_dispatch():  # which shows the switches as the caller had them
            has_autocast = torch.is_autocast_enabled(torch.device(self.context.device.name).type)
        takes_gradient = any(tensor.requires_grad for tensor in tensors_among([call[0], [*call[1].values()]]))
        self.needs_autograd |= has_autocast or (takes_gradient and torch.is_grad_enabled())

    def after_op(self, op: Any, call: Call, result: Any, earlier: Any, does_work: bool) -> Any:
        """Give the note on an op's call."""

    def before_module(self, module: torch.nn.Module, call: Call) -> Any:
        """Look at a module's arguments, and give what `after_module` is to get."""

    def after_module(self, module: torch.nn.Module, result: Any, earlier: Any) -> Any:
        """Give the note on a module's call."""

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return op(*args, **kwargs)
        earlier = self.before_op(op, (args, kwargs))
        stop = self.clock.start()
        result = op(*args, **kwargs)
        reading = stop()
        does_work = _does_work(op, (args, kwargs), result)
        with self._paused():
            note = self.after_op(op, (args, kwargs), result, earlier, does_work)
        within = [opened for opened, _ in self._open]
        node = None if within else running_node_number()
        if node is not None:
            within = [made for made in self.module_calls if made.first_node <= node < made.end_node]
            for made in within:
                made.has_backward = True
        if does_work:
            self.ops.append(OpCall(op, reading, within, node is not None, note))
        else:
            self.idle.append(reading)
        return result

    def _enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_paused:
            return
        with self._paused():
            earlier = self.before_module(module, (args, kwargs))
        within = tuple(opened for opened, _ in self._open)
        made = ModuleCall(module, self._is_timed, next_node_number(), within, note=earlier)
        self.module_calls.append(made)
        with self._paused():
            self._open.append((made, self.clock.start()))

    def _leave(self, module: torch.nn.Module, _args: Any, _kwargs: Any, result: Any = None) -> None:
        if self._is_paused:
            return
        made, stop = self._open.pop()
        made.reading, made.end_node = stop(), next_node_number()
        with self._paused():
            made.note = self.after_module(module, result, made.note)

    def make(self, timed: Timed, sees_ops: bool = True, whole_ops: bool = False) -> None:
        """Make one call. `whole_ops` is for code that records no graph, and keeps ops such as `linear` in one piece."""
        with contextlib.ExitStack() as around:
            for module in self.modules:
                around.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                around.enter_context(module.register_forward_hook(self._leave, with_kwargs=True, always_call=True))
            prepare(timed, self.context)
            self._is_timed = True
            if whole_ops:
                around.enter_context(without_autograd())
            if sees_ops:
                around.enter_context(seeing_ops(self._on_op))
            timed.call()
            if timed.drain:
                timed.drain()
        self.context.device.synchronize()


def prepare(timed: Timed, context: Context[Any]) -> None:
    """Give a call the start that the others had, with the same random numbers."""
    context.reseed()
    if timed.reset:
        timed.reset()
    context.device.synchronize()
    context.groups.meet()

"""The recording that describes each distinct call, while its real tensors are at hand."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from runner.results.captured import CapturedCall
from runner.worker.capture import modules
from runner.worker.capture.arguments import Arguments, Unwritable, tensors_among
from runner.worker.capture.bindings import binding_of
from runner.worker.capture.dispatch_internals import parameters_of, schema_of, seeing_ops
from runner.worker.capture.origins import Origins
from runner.worker.capture.recording import Call, Clock, Recording, is_collective, only_allocates
from runner.worker.capture.values import Saved, choose_values
from runner.worker.context import Context
from runner.worker.inputs.views import is_dense, memory_of

Before = dict[int, torch.Tensor | None]


def name_of(op: Any) -> str:
    """Name an op without its overload, and without its namespace if it is one of torch's own."""
    return str(op.name()).partition(".")[0].removeprefix("aten::")


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor with its very strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _pieces(op: Any, arguments: Arguments, weights: Collection[str], device: str) -> list[Any]:
    """List what an op falls into, on zeros, where the tensors in `weights` require gradients."""
    pieces = []

    def note(piece: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pieces.append(piece)
        return piece(*args, **kwargs)

    tensors = {}
    for name, form in arguments.forms.items():
        place = device if form.device == "auto" else "cpu"
        memory = torch.zeros(form.span, dtype=getattr(torch, form.dtype), device=place)
        tensors[name] = memory.as_strided(form.shape, form.strides).detach().requires_grad_(name in weights)
    args, kwargs = arguments.over(tensors)
    with contextlib.suppress(Exception), torch.no_grad(), seeing_ops(note):  # zeros may be refused
        op(*args, **kwargs)
    return pieces


def _can_copy(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor) and bool(tensor.numel())


class Describing(Recording):
    """A recording in which the note on each call is a CapturedCall. Calls that are alike share one."""

    def __init__(
        self, context: Context[Any], clock: Clock, chosen: Sequence[torch.nn.Module], origins: Origins
    ) -> None:
        super().__init__(context, clock, chosen)
        self.saved = Saved()
        self._origins = origins
        self._described: dict[object, CapturedCall] = {}
        self._unwritten: set[int | None] = set()  # memories that were allocated, and that no op has filled
        self._with_weights: list[tuple[Any, Arguments, list[str]]] = []

    def heeds_weights(self) -> bool:
        """Whether an op does other work on a module's weights than it will on a config's tensors, as `matmul` may."""
        device = self.context.device.name
        return any(
            _pieces(op, arguments, weights, device) != _pieces(op, arguments, (), device)
            for op, arguments, weights in self._with_weights
        )

    def _once(self, name: str, key: object, describe: Callable[[], CapturedCall]) -> CapturedCall:
        if key not in self._described:
            device = self.context.device.name
            try:
                with torch.random.fork_rng([] if device == "cpu" else [device]):
                    self._described[key] = describe()
            except Unwritable as why:
                self._described[key] = self._refused(name, why)
        return self._described[key]

    def _refused(self, name: str, why: object) -> CapturedCall:
        return self._described.setdefault((name, str(why)), CapturedCall(name=name, why_not=str(why)))

    def before_op(self, op: Any, call: Call) -> Before:
        parameters = parameters_of(op, *call) if schema_of(op) else []
        written = tensors_among([parameter.value for parameter in parameters if parameter.is_written])
        return {
            id(tensor): None if memory_of(tensor) in self._unwritten else _copy(tensor)
            for tensor in written
            if _can_copy(tensor)
        }

    def after_op(self, op: Any, call: Call, result: Any, earlier: Before, does_work: bool) -> CapturedCall | None:
        if not does_work:
            if only_allocates(op):
                self._unwritten.add(memory_of(result))
            return None
        self._unwritten -= set(map(memory_of, tensors_among(result)))
        name, schema = name_of(op), schema_of(op)
        if schema is None:
            return self._refused(name, "it takes functions")
        if is_collective(op):
            return self._refused(name, "it is a collective, which `kernrig import` replays from a trace")
        try:
            arguments = Arguments(parameters_of(op, *call), self.context.device.name)
        except Unwritable as why:
            return self._refused(name, why)

        def describe() -> CapturedCall:
            reference, binding = self._origins.reference_to(op), binding_of(op, arguments, self.context.device.name)
            tensors, scratch = choose_values(op, arguments, earlier, result, self.saved)
            if weights := [name for name, tensor in arguments.tensors.items() if tensor.requires_grad]:
                self._with_weights.append((op, arguments, weights))
            arguments.tensors.clear()
            return CapturedCall(
                name=name,
                reference=reference,
                binding=binding,
                signature=schema,
                arguments=arguments.written,
                tensors=tensors,
                scratch=scratch,
            )

        return self._once(name, (op, arguments.key), describe)

    def before_module(self, module: torch.nn.Module, call: Call) -> tuple[Arguments, Before] | Unwritable:
        if torch.is_autocast_enabled(torch.device(self.context.device.name).type):
            return Unwritable("it runs under autocast")
        try:
            arguments = Arguments(modules.call_parameters(module, *call), self.context.device.name, is_op=False)
        except Unwritable as why:
            return why
        return arguments, {id(tensor): _copy(tensor) for tensor in arguments.tensors.values() if _can_copy(tensor)}

    def after_module(
        self, module: torch.nn.Module, result: Any, earlier: tuple[Arguments, Before] | Unwritable
    ) -> CapturedCall:
        name = type(module).__name__
        if isinstance(earlier, Unwritable):
            return self._refused(name, earlier)
        arguments, before = earlier

        def describe() -> CapturedCall:
            reference = modules.reference_to(type(module))
            described, twin = modules.rebuild(module, self._origins.built_with(module), self.context, self.saved)
            with torch.no_grad():
                tensors = choose_values(twin, arguments, before, result, self.saved).tensors
            if any(tensor.is_written and tensor.requires_grad for tensor in tensors):
                raise Unwritable("it writes to an input that has a gradient")
            call = CapturedCall(
                name=name, reference=reference, arguments=arguments.written, tensors=tensors, module=described
            )
            return self._described.setdefault((reference, described, arguments.key), call)  # another instance's

        return self._once(name, (id(module), torch.is_grad_enabled(), arguments.key), describe)

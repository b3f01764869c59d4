"""What gives the right answer: a function, a module class, or another variant.

The tensors, arrays and numbers that a result is made of.
"""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from runner.config.axes import axis_values, read_value
from runner.config.benchmark import Benchmark
from runner.config.settings import Settings
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue
from runner.plan.shapes import derive_names
from runner.units import abridged, as_lists
from runner.worker.caller import finish
from runner.worker.check.expect import Change
from runner.worker.context import Context
from runner.worker.importer import user_code
from runner.worker.inputs.bits import Tensors, same_bits
from runner.worker.inputs.modules import Bound, bind, declared, is_module_class, offered_names, weights_of
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs, can_scale
from runner.worker.inputs.views import hand_over, is_dense, opened, shares_memory
from runner.worker.workload import Workload, build_workload

_MOST_PARTS = 1000  # of a result that is a long list of numbers


def is_numeric(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float | complex)


def parts_of(name: str, value: Any) -> dict[str, Any]:
    """By the names that a ruling has for them."""
    if isinstance(value := opened(value), dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value[:_MOST_PARTS])
        return {each: part for key, item in items for each, part in parts_of(f"{name} {key}", item).items()}
    return {name: value} if is_numeric(value) else {}


def arrays_in(result: Any) -> list[torch.Tensor]:
    """As tensors over the same memory."""
    arrays = []
    for part in parts_of("", result).values():
        with contextlib.suppress(BufferError, RuntimeError, TypeError, AttributeError):
            if isinstance(part, torch.Tensor):
                arrays.append(part.data)
            elif hasattr(part, "__dlpack__") and all(stride >= 0 for stride in getattr(part, "strides", ())):
                arrays.append(from_dlpack(part))
    return [array for array in arrays if is_dense(array) and array.numel()]


_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_LENT_BYTES = 2**28  # a larger parameter is not copied, since no forward pass writes to one


class Answer(NamedTuple):
    """Its tensors go by the names that the code under test has for them."""

    returned: Any
    changed: Tensors
    gradients: Tensors


def _names_for(variant: Benchmark, context: Context[Any]) -> dict[str, Any]:
    """The case's value of each axis where the variant has that too, and else the variant's first."""
    names, keys = context.names, variant.active_keys
    values = {name: names[name] for name in names if name not in context.benchmark.let}
    for name, spec in variant.axes.items():
        choices = [as_lists(each.value) for each in axis_values(name, spec, names["device_type"], keys)]
        if name not in values or (values[name] not in choices and len(choices) == 1 and name != "world_size"):
            values[name] = choices[0]
    rows = [
        {name: as_lists(read_value(name, each, keys).value) for name, each in row.items()} for row in variant.points
    ]
    alike = (row for row in rows if all(values.get(name, value) == value for name, value in row.items()))
    values = {**next(alike, rows[0] if rows else {}), **values}
    values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, value in values.items()}
    # It runs eagerly, and its backward pass is made by the check.
    overruled = {"compile": "eager", "autograd": "none" if values.get("autograd") == "none" else "forward"}
    values |= {name: value for name, value in overruled.items() if name in keys}
    return derive_names(variant, {**values, "variant": context.benchmark.check.variant})


def _pair_weights(theirs: Tensors, ours: Tensors) -> dict[str, str]:
    """Our name for each of theirs: the same name, or else that of the same values, drawn from the same seed."""
    pairs = {name: name for name in theirs if name in ours and ours[name].shape == theirs[name].shape}
    for name in (name for name in theirs if name not in pairs):
        free = (each for each in ours if each not in pairs.values())
        if twin := next((each for each in free if same_bits(ours[each], theirs[name].detach())), None):
            pairs[name] = twin
    return pairs


def _takes(function: Any, inputs: Inputs) -> bool:
    """Whether it can be called with the case's arguments. If not, it may be a function that makes a module."""
    args, kwargs = inputs.arguments(inputs.plain_scope())
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _is_learnt(name: str, tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or name.endswith(_STATISTICS)


class Reference:
    """Made before the first call of the code under test."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs, context = inputs, inputs.context
        self._tensors: Tensors = {
            name: tensor for name, tensor in inputs.tensors.items() if not name.startswith(WEIGHTS_PREFIX)
        }
        self._ours = {name: name for name in self._tensors}  # our name for each of its tensors that we have too
        self._outputs: list[str] = []  # they stand for what it returns, if that is nothing
        self._kept: set[str] = set()  # weights whose values it does not take from ours
        self._writes: set[str] = set()  # compared ever after, since a call may write the values that were there
        self.can_widen, self.spare_bytes = True, 0
        # Of its last answer: whether that lay in its arguments, and the weights that got a gradient in it alone.
        self.returns_view = False
        self.trains_alone: list[str] = []
        self.may_return_outputs = bool(inputs.groups.keys() - {"module"} or context.benchmark.check.variant)
        self._weights_for: Callable[[Context[Any]], Tensors] = lambda _: {}  # as they would be with another seed
        with user_code().temporary_scope():
            if variant := context.benchmark.against:
                self._bind = self._of_variant(variant)
            else:
                self._bind = self._of_function(workload)
            self._home = user_code().scope
        ours = {name: values for name, values in inputs.adopted.items() if name.startswith(WEIGHTS_PREFIX)}
        self._weights = {name: tensor for name, tensor in self._tensors.items() if name.startswith(WEIGHTS_PREFIX)}
        self._ours |= _pair_weights(self._weights, ours)
        self._keep_own_tables()
        for name, weights in self._weights.items():
            if name in self._ours and weights.is_cpu and same_bits(ours[self._ours[name]], weights.detach()):
                weights.data = ours[self._ours[name]]  # one copy is enough, of what may be most of the memory

    def _of_function(self, workload: Workload) -> Callable[[Tensors], Bound]:
        inputs, context = self._inputs, self._inputs.context
        function = user_code().load(context.benchmark.check.reference, context.benchmark.folder, is_first=False)
        if is_module_class(function) or (inputs.groups.get("module") is not None and not _takes(function, inputs)):
            maker, make = function, workload.make_module
            function, self._weights_for = make(context, maker), lambda other: weights_of(make(other, maker))
            self._tensors |= weights_of(function)
        if not workload.has_setup or any(inputs.arguments(inputs.plain_scope())):
            return partial(bind, function, inputs)

        def by_name(tensors: Tensors) -> Bound:
            """With `setup` and no `args`, it gets what it declares, as `setup` does."""
            target = getattr(function, "forward", function)
            given = hand_over(declared(target, {**offered_names(context), **tensors}, "check.reference"), inputs.arrays)
            return bind(function, inputs, tensors, given)

        return by_name

    def _of_variant(self, variant: Benchmark) -> Callable[[Tensors], Bound]:
        ours, context = self._inputs, self._inputs.context
        settings = {name: getattr(context.benchmark, name) for name in Settings.model_fields}
        spec = variant.model_copy(update={**settings, "reset": []})
        own_context = replace(context, benchmark=spec, names=_names_for(variant, context), is_reference=True)
        workload = build_workload(own_context)

        def weights_for(other: Context[Any]) -> Tensors:
            inputs = build_workload(replace(own_context, seed=other.seed)).inputs
            assert inputs is not None
            return inputs.tensors

        self._weights_for = weights_for
        if (theirs := workload.inputs) is None:
            raise BadValue(f"the variant {context.benchmark.check.variant} gives no answer to compare")
        names, shared = [name for name in theirs.tensors if not name.startswith(WEIGHTS_PREFIX)], list(self._tensors)
        by_position = bool(ours.groups.keys() - {"module"} and theirs.groups.keys() - {"module"})
        self._ours = (
            dict(zip(names, shared, strict=False)) if by_position else {name: name for name in names if name in shared}
        )
        for name, our_name in self._ours.items():
            if (shape := theirs.tensors[name].shape) != ours.tensors[our_name].shape:
                told = f"{list(shape)} in the variant {context.benchmark.check.variant}"
                raise BadValue(f"{our_name} has the shape {told}, so they cannot be given the same values")
        self._tensors, self._outputs = dict(theirs.tensors), theirs.outputs
        self.can_widen, self.spare_bytes = workload.takes_any_dtype, theirs.bytes_on_device()
        if workload.autotunes:
            workload.timed.call()
        return workload.bind

    def _differing(self) -> set[str]:
        adopted = self._inputs.adopted
        paired = (name for name in self._weights if name in self._ours and name not in self._kept)
        return {name for name in paired if not same_bits(adopted[self._ours[name]], self._weights[name].detach())}

    def _keep_own_tables(self) -> None:
        """A buffer that is neither learnt nor drawn, such as a mask, is part of the code that is checked."""
        if tables := {name for name in self._differing() if not _is_learnt(name, self._weights[name])}:
            with user_code().temporary_scope():
                other = self._weights_for(replace(self._inputs.context, seed=self._inputs.context.seed + 1))
            self._kept |= {name for name in tables if same_bits(self._weights[name], other[name])}

    def plain_weights(self) -> tuple[list[str], list[str]]:
        """The learnt ones that are all 0 or all 1: our names for those that we have, and its own for the others."""
        learnt = {
            name: each for name, each in self._weights.items() if _is_learnt(name, each) and name not in self._kept
        }
        plain = [
            name
            for name, each in learnt.items()
            if can_scale(each)
            and each.numel()
            and each.flatten()[0] in (0, 1)
            and bool((each == each.flatten()[0]).all())
        ]
        return [self._ours[name] for name in plain if name in self._ours], [
            name for name in plain if name not in self._ours
        ]

    def _starts(self, before: Tensors) -> Tensors:
        """The values that each of its tensors begins with."""
        taken = {name: before[ours] for name, ours in self._ours.items() if name not in self._kept}
        return {**self._tensors, **taken}

    def keep_own_weights(self) -> bool:
        """From now on, if they differ from ours at all. A module may have folded or transposed its own."""
        self._kept |= (differing := self._differing())
        return bool(differing)

    def advice(self) -> str:
        """For an answer that is wrong."""
        unpaired = [name.removeprefix(WEIGHTS_PREFIX) for name in self._weights if name not in self._ours]
        if not unpaired:
            return ""
        return (
            f". The reference's {abridged(unpaired, 3)} came from the seed, since the code has no weights by that name"
        )

    def answer(self, before: Tensors, seeding: int, change: Change | None) -> Answer:
        inputs, context = self._inputs, self._inputs.context
        starts, tensors = self._starts(before), {}
        for name, like in self._tensors.items():
            place = context.device.name if name.startswith(WEIGHTS_PREFIX) else like.device
            is_lent = isinstance(like, torch.nn.Parameter) and like.nbytes > _LENT_BYTES
            values = starts[name].detach().to(place, like.dtype, copy=not is_lent)
            tensor = values if name.startswith(WEIGHTS_PREFIX) else in_layout_of(like, values)
            model = inputs.tensors[self._ours[name]] if name in self._ours else like
            is_trained = bool(inputs.upstream) and name.startswith(WEIGHTS_PREFIX) and like.requires_grad
            tensors[name] = (change(tensor) if change else tensor).requires_grad_(model.requires_grad or is_trained)
        with user_code().temporary_scope(self._home):
            call, scope = self._bind(tensors)
            seen = {
                self._ours[name]: tensor for name, tensor in tensors.items() if name in self._ours.keys() - self._kept
            }
            seen |= {name: tensor for name, tensor, _ in scope.copies() if name in inputs.reachable()}
            is_as_before = {name for name in seen if name in before and not change}
            began = {
                name: before[name]
                if name in is_as_before and before[name].dtype == tensor.dtype
                else tensor.detach().clone()
                for name, tensor in seen.items()
            }
            context.reseed(1 + seeding)
            context.device.synchronize()
            context.groups.meet()
            returned = finish(call())
            if inputs.upstream:
                inputs.upstream.send_back(returned)
            context.device.synchronize()
        if returned is None and self._outputs:
            outputs = [tensors[name] for name in self._outputs]
            returned = outputs if len(outputs) > 1 else outputs[0]
        changed = {name: now for name, now in seen.items() if name in self._writes or not same_bits(now, began[name])}
        if not change:
            self._writes |= changed.keys()
            self.returns_view = shares_memory(arrays_in(returned), tensors.values())
            alone = (name for name in self._weights if name not in self._ours or name in self._kept)
            self.trains_alone = [name for name in alone if tensors[name].grad is not None]
        gradients = {name: each.grad for name, each in seen.items() if each.is_leaf and each.grad is not None}
        return Answer(returned, changed, gradients)


def in_layout_of(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy keeps the order of its dimensions, but not the gaps between its rows."""
    if values.stride() == like.stride():
        return values
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).copy_(values)

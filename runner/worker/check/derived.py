"""A key of `check.expect` that is an expression over the outputs, such as `y.sum()`.

It is evaluated in float64 or int64 on the host, where a wrong output that serves as an index cannot harm the device.
"""

import contextlib
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch

from runner.errors import BadValue
from runner.expressions import names_in
from runner.units import counted
from runner.worker.check.criteria import nested_like
from runner.worker.check.outputs import (
    IDLE_CALLS,
    RESULT,
    Derivation,
    Mismatch,
    Moves,
    Trial,
    as_dense,
    copy_of,
    is_inexact,
    is_numeric,
    parts_of,
    widen,
)
from runner.worker.inputs.bits import Tensors, bits_of, poison, same_bits
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.tensors import Inputs

_COPIES_BYTES = 3 * 8  # for each value: itself, and the steps of the expression
_STAND_INS = (0, 2**40, -(2**40))  # for values that were not written. An expression that reads them moves with one.
_SCATTERED_DRAWS = 8


def _on_host(value: Any) -> Any:
    """Widen each tensor in a value that nests as `copy_of` leaves it."""
    if isinstance(value, list):
        return list(map(_on_host, value))
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    return widen(as_dense(value).cpu()) if isinstance(value, torch.Tensor) else value


def _unwritten(tensor: torch.Tensor) -> torch.Tensor | None:
    """Mark the values of an output that still hold poison. A short integer may have those bits by right."""
    if tensor.itemsize < (2 if tensor.is_floating_point() else 4) or tensor.is_complex():
        return None
    one = torch.empty(1, dtype=tensor.dtype, device="cpu")
    poison(one)
    marks = bits_of(tensor).cpu() == bits_of(one)[0]
    return marks if marks.any() else None


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """Make other values, out of order and of both signs, with which any expression that reads them moves."""
    wide = widen(tensor.cpu())
    if wide.dtype == torch.bool:
        return ~wide
    steps = torch.arange(wide.numel(), device="cpu").view(wide.shape)
    return torch.where(steps % 2 == 0, steps + 2**40, -steps - 2**40).to(wide.dtype)


def _are_same(left: dict[str, Any], right: dict[str, Any]) -> bool:
    numbers = [name for name in left if is_numeric(left[name])]
    return left.keys() == right.keys() and all(
        same_bits(as_dense(left[name]), as_dense(right[name])) for name in numbers
    )


class DerivedOutput:
    """One key, over the tensors and the result as one call has left them."""

    def __init__(self, key: str, inputs: Inputs, trial: Trial) -> None:
        self._key, self._inputs, self._trial = key, inputs, trial
        self._tensors = {name: inputs.tensors[name] for name in sorted(inputs.reads(key))}
        reads_result = RESULT in names_in(key) and RESULT not in inputs.tensors
        self._result = copy_of(trial.result) if reads_result else None
        self._parts = parts_of(RESULT, self._result) if reads_result else {}

    def _evaluate(self, replaced: Tensors, prepare: Callable[[Any], Any] = _on_host) -> Any:
        """Work the key out, with other values for some tensors or parts of the result."""
        tensors = {name: replaced.get(name, tensor) for name, tensor in self._tensors.items()}
        size_bytes = _COPIES_BYTES * sum(tensor.numel() for tensor in tensors.values())
        if not has_room("cpu", size_bytes, self._inputs.context.groups.size):
            raise NoRoom(f"working out {self._key} takes about {size_bytes / 2**30:,.1f} GiB")
        scope = self._inputs.plain_scope(prepare(tensors))
        if RESULT in names_in(self._key):
            parts = {name: replaced.get(name, part) for name, part in self._parts.items()}
            scope = scope.with_defaults({RESULT: prepare(nested_like(self._result, RESULT, parts))})
        return scope.evaluate(self._key)

    def _parts_if_any(self, replaced: Tensors) -> dict[str, Any]:
        with contextlib.suppress(BadValue):
            return parts_of(self._key, self._evaluate(replaced))
        return {}

    def _require_written(self) -> None:
        """Raise Mismatch if it reads a value that the code has not written. Not every expression would show that."""
        for name in self._tensors.keys() & set(self._inputs.outputs):
            if (marks := _unwritten(self._tensors[name])) is None:
                continue
            wide = _on_host(self._tensors[name])
            first, *others = (self._parts_if_any({name: wide.masked_fill(marks, number)}) for number in _STAND_INS)
            if not all(_are_same(first, other) for other in others):
                count = counted(int(marks.sum()), "value")
                raise Mismatch(f"the code has not written {count} of {name}, and {self._key} depends on that")

    @cached_property
    def checked_value(self) -> Any:
        """The key's value. Raises Mismatch where the outputs give it none."""
        self._require_written()
        try:
            return self._evaluate({})
        except BadValue as error:
            if isinstance(error.__cause__, IndexError):
                raise Mismatch(str(error)) from None
            raise

    @cached_property
    def _written(self) -> Tensors:
        """What the call has made of all that the key names, each as a tensor."""
        before = self._trial.before
        changed = {name: tensor for name, tensor in self._tensors.items() if not same_bits(tensor, before[name])}
        return changed | {name: as_dense(part) for name, part in self._parts.items() if is_numeric(part)}

    @cached_property
    def _idle_values(self) -> dict[str, dict[str, Any]]:
        """The key's parts after each of `IDLE_CALLS`."""
        before = {name: self._trial.before[name] for name in self._tensors}
        zeros = {name: torch.zeros_like(_on_host(tensor)) for name, tensor in self._written.items()}
        unchanged = {} if self._parts else self._parts_if_any(before)
        return dict(zip(IDLE_CALLS, (unchanged, self._parts_if_any(zeros)), strict=True))

    @cached_property
    def _sources(self) -> frozenset[str]:
        """Name the written values that the key depends on. One that reads only `result[0]` says nothing of the rest."""
        own = parts_of(self._key, self.checked_value)
        with_others = {name: self._parts_if_any({name: _scrambled(tensor)}) for name, tensor in self._written.items()}
        return frozenset(name for name, parts in with_others.items() if not _are_same(own, parts))

    def _moves(self, part: str) -> Moves | None:
        """Carry errors through the key by its derivative, so that a step such as `floor` earns nothing."""
        read = self._tensors | {name: as_dense(value) for name, value in self._parts.items() if is_numeric(value)}
        values: Tensors = {name: _on_host(tensor).clone() for name, tensor in read.items()}
        leaves = {name: tensor.requires_grad_() for name, tensor in values.items() if is_inexact(tensor.dtype)}
        try:
            with torch.enable_grad():
                key = parts_of(self._key, self._evaluate(values, lambda as_it_is: as_it_is))[part]
                if not (isinstance(key, torch.Tensor) and key.requires_grad):
                    return None
                weights = torch.ones_like(key, requires_grad=True)
                by_leaf = torch.autograd.grad(key, [*leaves.values()], weights, create_graph=True, allow_unused=True)
            named = zip(leaves, by_leaf, strict=True)
            slopes = {name: slope for name, slope in named if slope is not None and slope.requires_grad}
            sizes = {name: leaves[name].detach().abs().nan_to_num_(0, 0) for name in slopes}

            def move(signs: Iterable[torch.Tensor]) -> torch.Tensor:
                errors = [(sign * sizes[name]).to(leaves[name]) for name, sign in zip(slopes, signs, strict=True)]
                (moved,) = torch.autograd.grad(list(slopes.values()), weights, errors, retain_graph=True)
                return moved.abs().nan_to_num_(0, 0)

            draw = partial(torch.randint, 2, generator=torch.Generator().manual_seed(0), device="cpu")
            draws = [move(2 * draw(size.shape) - 1 for size in sizes.values()) for _ in range(_SCATTERED_DRAWS)]
            aligned = move(slope.detach().sgn() * (name in self._written) for name, slope in slopes.items())
        except (BadValue, RuntimeError) as error:  # torch cannot differentiate every op
            if is_out_of_memory(error):
                raise
            return None
        return Moves(torch.stack(draws).square().mean(0).sqrt(), aligned)

    def derivation(self, part: str) -> Derivation:
        read = [*self._tensors.values(), *filter(is_numeric, self._parts.values())]
        return Derivation(
            tuple(as_dense(source).dtype for source in read),
            lambda: self._sources,
            lambda: {call: parts.get(part) for call, parts in self._idle_values.items()},
            partial(self._moves, part),
        )

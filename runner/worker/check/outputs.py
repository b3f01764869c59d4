"""The outputs of a call and their expected values, in the forms in which they are compared.

They go by name, in pairs, and a chunk at a time, because float64 copies of large tensors may not fit.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.dlpack import from_dlpack

from runner.worker.inputs.bits import PACKED_FP4, Tensors, unpacked
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import is_dense, opened, to_tensor

RESULT = "result"  # the name of what a call returns
_MOST_PARTS = 1000  # of a result that is a long list of numbers
_CHUNK_VALUES = {"cpu": 2**17, "cuda": 2**22}  # on the CPU, what fits its cache; on a GPU, enough to make few waits

Change = Callable[[torch.Tensor], torch.Tensor]  # made to each input before the expected values are computed


@dataclass
class Trial:
    """One call of the code. What it wrote is in the tensors until the next."""

    before: Tensors  # the tensors as they were before the call
    result: Any
    draw: int  # which seeded the global generators


class Pair(NamedTuple):
    """One output of a call, with its expected value."""

    name: str  # a tensor's, `result`, `result 1` or `x.grad`
    actual: Any
    expected: Any
    broadcasts: bool = False  # one expected number may stand for all the values


class Mismatch(Exception):
    """An output is wrong, so that the others need not be compared."""


class Oracle(Protocol):
    """The source of the expected values for one trial: `expect`, or a reference."""

    can_widen: bool  # its values have errors of their own, which inputs in float64 would show

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        """Yield each output with its expected value. With `change`, that is for other values of the inputs."""

    def is_constant(self, name: str) -> bool:
        """Whether this expected value is plainly meant to depend on no input."""


class Slices(NamedTuple):
    """Expected values, which may be too many to hold at once. Iterating `pieces()` may compute them anew."""

    shape: tuple[int, ...]
    dim: int
    pieces: Callable[[], Iterator[tuple[int, torch.Tensor]]]  # where a slice starts along `dim`, and its values
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Slices":
        """Take a whole tensor as one slice."""
        return cls(tuple(tensor.shape), 0, lambda: iter([(0, tensor)]), tensor.dtype)

    def first(self) -> torch.Tensor:
        """Return the values of the first slice."""
        return next(self.pieces())[1]


class Chunk(NamedTuple):
    """The same short run of values from several tensors of one shape."""

    values: list[torch.Tensor]  # flat: the expected ones, and then those of each other tensor
    first: int  # the flat index of its first value within the slice
    start: int  # of the slice
    shape: tuple[int, ...]  # of the slice


def is_numeric(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float | complex)


def parts_of(name: str, value: Any) -> dict[str, Any]:
    """Split a nested value into its tensors, arrays and numbers, under the names that their pairs have."""
    value = opened(value)
    if not isinstance(value, dict | list | tuple):
        return {name: value} if is_numeric(value) else {}
    items = value.items() if isinstance(value, dict) else enumerate(value[:_MOST_PARTS])
    parts: dict[str, Any] = {}
    for key, item in items:
        parts |= parts_of(f"{name} {key}", item)
    return parts


def arrays_in(result: Any) -> list[torch.Tensor]:
    """View the dense tensors and arrays in a result as tensors over the same memory."""
    arrays = []
    for part in parts_of("", result).values():
        with contextlib.suppress(BufferError, RuntimeError, TypeError, AttributeError):
            if isinstance(part, torch.Tensor):
                arrays.append(part.data)
            elif hasattr(part, "__dlpack__") and all(stride >= 0 for stride in getattr(part, "strides", ())):
                arrays.append(from_dlpack(part))
    return [array for array in arrays if is_dense(array) and array.numel()]


def flatten_pair(pair: Pair) -> Iterator[Pair]:
    """Split a pair of nested values into pairs of single ones. Raise Mismatch if they nest differently."""
    name, actual, expected = pair.name, opened(pair.actual), opened(pair.expected)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            raise Mismatch(f"{name} should be a dict with the keys {list(expected)}")
        for key in expected:
            yield from flatten_pair(Pair(f"{name} {key}", actual[key], expected[key], pair.broadcasts))
    elif isinstance(expected, list | tuple) and not isinstance(expected, Slices):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            raise Mismatch(f"{name} should be {len(expected)} values")
        for index, both in enumerate(zip(actual, expected, strict=True)):
            yield from flatten_pair(Pair(f"{name} {index}", *both, pair.broadcasts))
    else:
        yield pair


def gradient_pairs(inputs: Inputs, expected: Tensors) -> Iterator[Pair]:
    """Pair each tensor's gradient with the expected one. No gradient is as good as one of zeros."""
    for name, gradient in expected.items():
        if name not in inputs.tensors:
            continue
        actual = inputs.tensors[name].grad
        if actual is not None or gradient.count_nonzero():
            yield Pair(f"{name}.grad", actual, gradient)


def as_dense(value: Any) -> torch.Tensor:
    """Convert an array, a number, or a sparse, nested, quantized or fp4 tensor to a plain dense tensor."""
    tensor = unpacked(to_tensor(value).detach())
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if is_dense(tensor):
        return tensor
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def expected_values(pair: Pair) -> Slices:
    """Return a pair's expected values. A single one takes the actual shape where it may."""
    if isinstance(pair.expected, Slices):
        return pair.expected
    expected = as_dense(pair.expected)
    shape = tuple(getattr(pair.actual, "shape", ()))
    if getattr(pair.actual, "is_nested", False):
        return Slices.of(expected)
    count = math.prod(shape)
    if expected.numel() == 1 and count and (count == 1 or (pair.broadcasts and not expected.dim())):
        expected = expected.reshape(()).expand(shape)
    return Slices.of(expected)


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether a dtype rounds. Packed fp4 does not count, since it is compared as the values that it unpacks to."""
    return (dtype.is_floating_point and dtype != PACKED_FP4) or dtype.is_complex


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor to complex128, float64 or int64. One of bool stays as it is."""
    if tensor.dtype == torch.bool:
        return tensor.detach()
    if tensor.is_complex():
        wide = torch.complex128
    elif tensor.is_floating_point():
        wide = torch.float64
    else:
        wide = torch.int64
    return unpacked(tensor.detach()).to(wide)


def as_floats(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor to float64, or to complex128 if it is complex."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def abs_errors(wanted: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Compute |got - wanted|. It is 0 where both are the same NaN or infinity, and infinite where only one is."""
    if not (is_inexact(wanted.dtype) or is_inexact(got.dtype)):  # float64 cannot tell large integers apart
        return (as_floats(got) - as_floats(wanted)).abs_().clamp_(min=1) * (got != wanted)
    wanted, got = as_floats(wanted), as_floats(got)
    errors = (got - wanted).abs()
    if math.isfinite(float(errors.max())):
        return errors
    alike = (got == wanted) | (got.isnan() & wanted.isnan())
    return torch.where(alike, 0, torch.where(errors.isnan(), math.inf, errors))


def chunks(expected: Slices, *others: torch.Tensor | Slices, widened: bool = True) -> Iterator[Chunk]:
    """Walk through the expected values and other tensors together, on the device of the first other one.

    `others` have the same shape, and any Slices among them the same cuts.
    """
    sources = [other.pieces() if isinstance(other, Slices) else other for other in others]
    for start, values in expected.pieces():
        parts = [values]
        for source in sources:
            if not isinstance(source, torch.Tensor):
                parts.append(next(source)[1])
            elif source.dim():
                parts.append(source.narrow(expected.dim, start, values.shape[expected.dim]))
            else:
                parts.append(source)
        device = parts[1].device if others else values.device
        size = _CHUNK_VALUES.get(device.type, _CHUNK_VALUES["cpu"])
        for index, runs in enumerate(zip(*(part.reshape(-1).split(size) for part in parts), strict=True)):
            moved = [run.to(device) for run in runs]
            if widened:
                moved = [widen(run) for run in moved]
            yield Chunk(moved, index * size, start, tuple(values.shape))

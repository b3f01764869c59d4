"""The outputs of a call and their expected values, in the forms in which they are compared.

They go by name, in pairs, and a chunk at a time, because float64 copies of large tensors may not fit.
"""

import contextlib
import enum
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from runner.errors import BadValue
from runner.units import abridged
from runner.worker.inputs.bits import PACKED_FP4, Tensors, unpacked
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import (
    has_interface,
    holds_array,
    is_dense,
    shares_memory,
    to_tensor,
    unreadable,
    view_of,
)
from runner.worker.state import Node, is_array, nodes

RESULT = "result"  # the name of what a call returns
_CHUNK_VALUES = {"cpu": 2**17, "cuda": 2**22}  # on the CPU, what fits its cache; on a GPU, enough to make few waits
_PLAIN_DATA = (str, bytes, list, tuple, deque, set, Mapping, SimpleNamespace)

Change = Callable[[torch.Tensor], torch.Tensor]  # made to each input before the expected values are computed


@dataclass
class Trial:
    """One call of the code. What it wrote is in the tensors until the next."""

    before: Tensors  # the tensors as they were before the call
    result: Any
    draw: int  # which seeded the global generators
    guessed: Collection[str] = ()  # the outputs for which `before` has only their first value, though they had others


NO_WORK = "code that does nothing"
ZEROS = "zeros"
IDLE_CALLS = (NO_WORK, ZEROS)  # the keys of `expect` prove something only if each of these would fail one


class Moves(NamedTuple):
    """How far each value of a key moves when the values that it reads are off by a small share, per unit of that."""

    scattered: torch.Tensor  # the root mean square, for errors of random signs
    aligned: torch.Tensor  # for errors in the written values that all push it one way


class Derivation(NamedTuple):
    """What a key of `expect` such as `y.sum()` is worked out from. Each function here evaluates the key again."""

    dtypes: tuple[torch.dtype, ...]  # of all that it reads, since the value is no more exact than they are
    sources: Callable[[], frozenset[str]]  # the written tensors and the parts of the result that it depends on
    idle: Callable[[], dict[str, Any]]  # its value after each of IDLE_CALLS, or None where it would have none
    moves: Callable[[], Moves | None]  # None where it has no derivative, as a count has not


class Pair(NamedTuple):
    """One output of a call, with its expected value."""

    name: str  # a tensor's, `result`, `result 1` or `x.grad`
    actual: Any
    expected: Any
    broadcasts: bool = False  # one expected number may stand for all the values
    is_returned: bool = False  # so the code chose its shape and its dtype, and not the config
    names_dtype: bool = True  # false if the expected value comes from inputs in a narrower dtype than the code's
    derived: Derivation | None = None  # where the output is an expression over others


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


class _Attributes(dict[Any, Any]):
    """The copy of an object in a result."""

    kind: type


def with_shape(value: Any) -> Any:
    """Read an array that has only an interface. Any shape of its own may lack dimensions, as for Warp's vectors."""
    return to_tensor(value) if has_interface(value) and not is_array(value) else value


def is_numeric(value: Any) -> bool:
    return isinstance(value, Slices | np.generic | int | float | complex) or holds_array(value)


def _nodes(value: Any, name: str = RESULT) -> Iterator[Node]:
    return nodes(value, name, is_leaf=is_numeric)


def _name_of(name: str, keys: Iterable[Any]) -> str:
    """Name a part of a value by the indices, keys and attributes that lead to it, as in `result cache layers 0`."""
    return " ".join([name, *map(str, keys)])


def _is_sequence(node: Node) -> bool:
    return node.members is not None and isinstance(node.value, list | tuple | deque)


def _is_leaf(node: Node) -> bool:
    """Whether the walk ends here. An object without attributes may have contents that Python does not see."""
    return not (node.members or _is_sequence(node) or isinstance(node.value, Mapping))


def is_opaque(leaf: Any) -> bool:
    """Whether a part of a result has neither values to compare nor an `==` of its own, as a handle has not."""
    is_constant = leaf is None or isinstance(leaf, type | enum.Enum | torch.dtype | torch.layout | torch.memory_format)
    has_equality = any("__eq__" in vars(kind) for kind in type(leaf).__mro__[:-1])
    return not (is_numeric(leaf) or is_constant or has_equality)


def parts_of(name: str, value: Any) -> dict[str, Any]:
    """Split a nested value into its leaves, under the names that their pairs have."""
    return {_name_of(name, node.keys()): node.value for node in _nodes(value, name) if _is_leaf(node)}


def arrays_in(result: Any) -> list[torch.Tensor]:
    """View the dense tensors and arrays in a result as tensors over the same memory."""
    arrays = []
    for node in _nodes(result):
        part = node.value
        with contextlib.suppress(BadValue, RuntimeError, TypeError, AttributeError):
            if isinstance(part, torch.Tensor):
                arrays.append(part.data)
            elif holds_array(part) and not isinstance(part, np.generic):
                arrays.append(view_of(part))
    return [array for array in arrays if is_dense(array) and array.numel()]


def views_in(name: str, value: Any, tensors: Collection[torch.Tensor]) -> set[str]:
    """Name the parts of a value that lie in the memory of these tensors."""
    return {part for part, leaf in parts_of(name, value).items() if shares_memory(arrays_in(leaf), tensors)}


def copy_of(result: Any) -> Any:
    """Copy a result as lists and dicts that nest as it does, with a clone of each array."""
    copies: dict[tuple[Any, ...], Any] = {}
    for node in _nodes(result):
        keys, value = tuple(node.keys()), node.value
        if not _is_leaf(node):
            value = [] if _is_sequence(node) else {}
            if not _is_plain_data(node.value):
                value = _Attributes()
                value.kind = _kind_of(node.value)
        elif holds_array(value):
            with contextlib.suppress(BadValue):  # it holds no numbers, which matters only if it is compared
                value = to_tensor(value).detach().clone()
        copies[keys] = value
        if keys and isinstance(holder := copies[keys[:-1]], list):
            holder.append(value)
        elif keys:
            holder[keys[-1]] = value
    return copies[()]


def flatten_pair(pair: Pair, ignored: Collection[str] = ()) -> Iterator[Pair]:
    """Split a pair of nested values into pairs of single ones.

    Raise Mismatch if they nest differently, or if a part is wider than it should be, outside what is `ignored`.
    """
    actual = {tuple(node.keys()): node for node in _nodes(pair.actual, pair.name)}
    expected = {tuple(node.keys()): node for node in _nodes(pair.expected, pair.name)}
    for keys in expected | actual:  # each comes after what holds it
        ours, theirs = actual.get(keys), expected.get(keys)
        part = pair._replace(name=_name_of(pair.name, keys), actual=None, expected=None)
        if any(f"{part.name} ".startswith(f"{entry} ") for entry in ignored):
            yield part
        elif ours is None or theirs is None:
            problem = "is missing" if ours is None else "is not in the right answer"
            raise Mismatch(f"{part.name} {problem}. If that is meant, set check.ignore: [{part.name}]")
        elif is_numeric(ours.value) != is_numeric(theirs.value) and (foreign := _foreign_kind(ours, theirs)):
            raise unreadable(foreign)
        elif not _is_leaf(theirs):
            _require_same_nesting(part.name, ours, theirs)
        elif is_opaque(theirs.value) and is_opaque(ours.value):
            yield part  # the probe of the outputs tells of it
        else:
            part = part._replace(actual=with_shape(ours.value), expected=with_shape(theirs.value))
            _require_no_wider(part)
            yield part


def _kind_of(value: Any) -> type:
    return value.kind if isinstance(value, _Attributes) else type(value)


def _is_plain_data(value: Any) -> bool:
    """Whether a value is known to be no array, and to stand for none."""
    kind = _kind_of(value)
    return value is None or is_dataclass(kind) or issubclass(kind, _PLAIN_DATA)


def _foreign_kind(*sides: Node) -> type | None:
    """Give the class of a value that may hold an array in a way that kernrig does not know."""
    return next(
        (_kind_of(node.value) for node in sides if not (is_numeric(node.value) or _is_plain_data(node.value))), None
    )


def _require_same_nesting(name: str, actual: Node, expected: Node) -> None:
    """Raise Mismatch unless both are sequences, or both hold their parts by name."""
    keys = [member.key for member in expected.members or ()]
    if _is_sequence(expected):
        if not _is_sequence(actual):
            raise Mismatch(f"{name} should be {len(keys)} values")
    elif _is_leaf(actual) or _is_sequence(actual):
        raise Mismatch(f"{name} should be a dict or an object with {abridged(list(map(str, keys)), 6) or 'no keys'}")


def _require_no_wider(pair: Pair) -> None:
    """Raise Mismatch if a returned array takes more bytes a value than the right one, and so has skipped a cast."""
    if not (pair.is_returned and pair.names_dtype and is_array(pair.actual) and is_numeric(pair.expected)):
        return
    if not hasattr(pair.expected, "dtype"):  # a Python number
        return
    ours, theirs = (
        side.dtype if isinstance(side, torch.Tensor | Slices) else to_tensor(side).dtype
        for side in (pair.actual, pair.expected)
    )
    if ours.itemsize > theirs.itemsize:
        wide, narrow = (str(dtype).removeprefix("torch.") for dtype in (ours, theirs))
        raise Mismatch(f"{pair.name} is {wide}, not {narrow}. Cast it, or let the right answer be {wide} too")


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
    """Return a pair's expected values. A single one takes the actual shape where the config decides that."""
    if isinstance(pair.expected, Slices):
        return pair.expected
    expected = as_dense(pair.expected)
    shape = tuple(getattr(pair.actual, "shape", ()))
    if getattr(pair.actual, "is_nested", False):
        return Slices.of(expected)
    count = math.prod(shape)
    stands_for_all = pair.broadcasts and not expected.dim()
    if expected.numel() == 1 and count and (stands_for_all or (count == 1 and not pair.is_returned)):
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

"""The planner's stand-in for a tensor: its shape, dtype and place in memory, and the same of its views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.dtypes import Dtype
from runner.expressions import NeedsData


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


@dataclass(slots=True, eq=False)
class TensorInfo:
    """Stands in for a tensor in expressions. What it cannot answer for sure raises NeedsData, and is left to torch."""

    shape: tuple[int, ...]
    dtype: Dtype
    fill: str | int | float
    high: int | float = 1
    requires_grad: bool = False
    low: int | float = 0
    mean_std: tuple[float, float] = (0.0, 1.0)
    strides: tuple[int, ...] | None = None  # None is contiguous
    place: str = "auto"  # or cpu, or pinned
    offset: int = 0  # of a view, in elements

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.size_bytes

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        strides = self.strides or contiguous_strides(self.shape)
        return strides if dim is None else strides[dim]

    def storage_offset(self) -> int:
        return self.offset

    def misfit(self) -> int | float | None:
        """A number that its fill asks for and its dtype cannot hold."""
        asked: tuple[int | float, ...]
        if not isinstance(self.fill, str):
            asked = (self.fill,) if math.isfinite(self.fill) or self.dtype.family == "int" else ()
        elif self.fill in ("uniform", "randint"):
            asked = (self.low, self.high - (self.fill == "randint"))
        elif self.fill == "arange":
            asked = (max(0, self.numel() - 1),)
        else:
            return None
        is_whole = self.dtype.family == "int" and not isinstance(self.fill, str)
        return next((n for n in asked if not self.dtype.least <= n <= self.dtype.most or (is_whole and n % 1)), None)

    def _with(self, dims: Sequence[tuple[int, int]], offset: int = 0) -> "TensorInfo":
        """A view with a size and a stride for each dimension, which starts `offset` further on."""
        shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
        _require(all(shape) and all(self.shape))  # torch has rules of its own for the strides of empty tensors
        return replace(self, shape=shape, strides=strides, offset=self.offset + offset)

    def _dims(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.stride(), strict=True))

    def _axis(self, dim: Any) -> int:
        _require(type(dim) is int and -len(self.shape) <= dim < len(self.shape))
        return int(dim % len(self.shape))

    def __getitem__(self, index: Any) -> "TensorInfo":
        items, dims = list(index) if type(index) is tuple else [index], self._dims()
        _require(all(type(item) in (int, slice) or item is ... for item in items))
        if (at := next((at for at, item in enumerate(items) if item is ...), None)) is not None:
            items[at : at + 1] = [slice(None)] * (len(dims) + 1 - len(items))
        _require(len(items) <= len(dims) and not any(item is ... for item in items))
        kept, offset = [], 0
        for item, (size, stride) in zip(items, dims, strict=False):
            if type(item) is int and not -size <= item < size:
                raise IndexError(f"there is no index {item} in a dimension of {size}")
            chosen = range(size)[item]
            if isinstance(chosen, range):
                _require(chosen.step > 0)
                kept.append((len(chosen), stride * chosen.step))
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
        return self._with([*kept, *dims[len(items) :]], offset)

    def narrow(self, dim: Any, start: Any, length: Any) -> "TensorInfo":
        axis = self._axis(dim)
        _require(type(start) is type(length) is int and 0 <= start <= start + length <= self.shape[axis])
        return self[(*[slice(None)] * axis, slice(start, start + length))]

    def permute(self, *order: Any, **named: Any) -> "TensorInfo":
        axes = list(map(self._axis, _listed(order)))
        _require(not named and sorted(axes) == list(range(len(self.shape))))
        return self._with([self._dims()[axis] for axis in axes])

    def transpose(self, dim0: Any, dim1: Any) -> "TensorInfo":
        order, first, second = list(range(len(self.shape))), self._axis(dim0), self._axis(dim1)
        order[first], order[second] = second, first
        return self.permute(order)

    def t(self) -> "TensorInfo":
        _require(len(self.shape) == 2)
        return self.T

    @property
    def T(self) -> "TensorInfo":
        return self._with(self._dims()[::-1])

    @property
    def mT(self) -> "TensorInfo":
        return self.transpose(-2, -1)

    def _is_packed(self) -> bool:
        return bool(self.stride() == contiguous_strides(self.shape))

    def _as(self, dtype: Dtype) -> "TensorInfo":
        old, new = self.dtype.size_bytes, dtype.size_bytes
        if old == new:
            return replace(self, dtype=dtype)
        _require(self.shape and self.stride(-1) == 1)
        *outer, (last, _) = self._dims()
        _require(not any(count * old % new for count in (last, self.offset, *(stride for _, stride in outer))))
        viewed = self._with([*((size, stride * old // new) for size, stride in outer), (last * old // new, 1)])
        return replace(viewed, dtype=dtype, offset=self.offset * old // new)

    def view(self, *form: Any, **named: Any) -> "TensorInfo":
        is_dtype = len(form) == 1 and isinstance(form[0], Dtype) and not named
        return self._as(form[0]) if is_dtype else self.reshape(*form, **named)

    def reshape(self, *form: Any, **named: Any) -> "TensorInfo":
        sizes = _listed(form)
        _require(not named and self._is_packed() and sizes.count(-1) < 2)
        _require(all(type(size) is int and (size > 0 or size == -1) for size in sizes))
        shape = [self.numel() // -math.prod(sizes) if size == -1 else size for size in sizes]
        _require(sizes and math.prod(shape) == self.numel())
        return self._with(list(zip(shape, contiguous_strides(shape), strict=True)))

    def flatten(self, *dims: Any, **named: Any) -> "TensorInfo":
        _require(not dims and not named)
        return self.reshape(-1)

    def contiguous(self, *form: Any, **named: Any) -> "TensorInfo":
        _require(not form and not named and (self._is_packed() or min(self.shape) > 1))
        return self if self._is_packed() else replace(self, strides=None, offset=0)

    def _needs_data(self, *_: object) -> Any:
        raise NeedsData

    __getattr__ = __neg__ = __pos__ = __abs__ = __invert__ = __bool__ = __index__ = __float__ = _needs_data
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __iter__ = _needs_data
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _needs_data
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _needs_data
    __and__ = __or__ = __lshift__ = __rshift__ = __rand__ = __ror__ = __rlshift__ = __rrshift__ = _needs_data


def _require(is_known: object) -> None:
    if not is_known:
        raise NeedsData


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    """torch takes sizes one by one, or as one list."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments)

"""A case's tensors and work, worked out without making the tensors.

The planner's stand-in for a tensor: its shape, dtype and place in memory, and the same of its views.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from runner.config.benchmark import Benchmark, Check, Tensor, TensorBenchmark
from runner.config.fields import as_list
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import UNKNOWN, NeedsData, Scope, whole_number
from runner.plan.datafiles import form_in
from runner.results.records import Metrics
from runner.units import as_lists, counted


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


_DEFAULT_HIGH = 100
_MAX_INT64 = 2**63 - 1


Form = tuple[tuple[int, ...], Dtype]  # the shape and dtype that a `value` or a `file` has by itself


def derive_names(benchmark: Benchmark, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with the `let` names, which resolving has put in an order that works."""
    names = {name: as_lists(value) for name, value in values.items()}
    if benchmark.let:
        scope = Scope(names)
        for name, expression in benchmark.let.items():
            names[name] = scope.evaluate(expression)
    return names


def _number(tensor: Tensor, key: str, scope: Scope, default: float) -> int | float:
    if (written := getattr(tensor, key)) is None:
        return default
    number = scope.evaluate(written)
    if isinstance(number, bool) or not isinstance(number, (int, float)) or not math.isfinite(number):
        raise BadValue(f"{key} is {shorten(number)}, but must be a number")
    return number


def _fill_of(tensor: Tensor, dtype: Dtype) -> str | int | float:
    if tensor.value is not None or tensor.file:
        return "file" if tensor.file else "value"
    if tensor.fill is not None:
        return tensor.fill
    if tensor.mean is not None or tensor.std is not None:
        return "normal"
    if dtype.family in ("int", "bool"):
        return "randint"
    return "uniform" if tensor.low is not None else "normal" if tensor.high is None else "randint"


def _bounds(tensor: Tensor, scope: Scope, fill: str | int | float, dtype: Dtype) -> tuple[int | float, int | float]:
    default = 1 if fill == "uniform" else 2 if dtype.family == "bool" else _DEFAULT_HIGH
    if tensor.low is None and tensor.high is None:
        return 0, default
    low = _number(tensor, "low", scope, 0)
    if fill == "uniform":
        high = _number(tensor, "high", scope, default)
    else:
        low = whole_number(low, tensor.low, -(2**63))
        high = default if tensor.high is None else scope.whole(tensor.high, low + 1)
    if high <= low:
        raise BadValue(f"high is {high}, but must be a number above {low}")
    if dtype.family == "int" and (high > dtype.most + 1 or low < dtype.least):
        raise BadValue(f"{f'high={high}' if high > dtype.most + 1 else f'low={low}'} does not fit {dtype}")
    return low, high


def _sizes(expression: Any, scope: Scope) -> tuple[int, ...]:
    """An item may itself be a list, as in [batch, dims]."""
    sizes: list[int] = []
    for written in as_list(expression):
        value = scope.evaluate(written)
        for size in value if isinstance(value, (list, tuple)) else (value,):
            sizes.append(whole_number(size, written))
    return tuple(sizes)


def _strides(tensor: Tensor, shape: tuple[int, ...], scope: Scope) -> tuple[int, ...] | None:
    if tensor.layout == "contiguous":
        return None
    if tensor.layout == "channels_last":
        if len(shape) not in (4, 5):
            raise BadValue(f"channels_last is for 4 or 5 dimensions, not {len(shape)}")
        first, *inner, channels = contiguous_strides((shape[0], *shape[2:], shape[1]))
        return (first, channels, *inner)
    strides = _sizes(tensor.layout, scope)
    if len(strides) != len(shape):
        raise BadValue(f"`layout` has {counted(len(strides), 'stride')}, but the shape is {list(shape)}")
    reach = 1
    for stride, size in sorted(each for each in zip(strides, shape, strict=True) if each[1] > 1):
        if stride < reach:
            cure = "To repeat values, use an argument such as x.expand(...)"
            raise BadValue(f"with the strides {list(strides)}, elements of the shape {list(shape)} overlap. {cure}")
        reach += stride * (size - 1)
    return strides


def _form(tensor: Tensor, scope: Scope, found: Form | None) -> Form:
    dtype = parse_dtype(scope.names.get("dtype", "float32") if tensor.dtype is None else scope.evaluate(tensor.dtype))
    if found is None:
        return _sizes(tensor.shape, scope), dtype
    shape = found[0] if tensor.shape is None else _sizes(tensor.shape, scope)
    ends = zip(reversed(found[0]), reversed(shape), strict=False)
    spreads = not tensor.file and len(found[0]) <= len(shape) and all(own in (1, size) for own, size in ends)
    if shape != found[0] and not spreads:
        raise BadValue(f"the {'file' if tensor.file else 'value'} has the shape {list(found[0])}, not {list(shape)}")
    follows_axis = tensor.file and "dtype" in scope.names and found[1].family == "float" and found[1].size_bytes > 1
    return shape, dtype if tensor.dtype is not None or follows_axis else found[1]


def describe_tensor(tensor: Tensor, scope: Scope, found: Form | None = None) -> TensorInfo:
    shape, dtype = _form(tensor, scope, found)
    if tensor.requires_grad and dtype.family in ("int", "bool"):
        raise BadValue(f"requires_grad needs a floating dtype, not {dtype}")
    fill = _fill_of(tensor, dtype)
    low, high = _bounds(tensor, scope, fill, dtype)
    if (std := _number(tensor, "std", scope, 1)) < 0:
        raise BadValue(f"std is {std}, which is negative")
    if fill == "randperm" and shape and shape[-1] > _whole_numbers_in(dtype):
        raise BadValue(f"randperm needs the numbers up to {shape[-1] - 1:,}, which do not all fit {dtype}")
    mean_std, strides = (_number(tensor, "mean", scope, 0), std), _strides(tensor, shape, scope)
    span = sum(stride * size for stride, size in zip(strides, shape, strict=True) if size > 1) if strides else 0
    if max(math.prod(filter(None, shape)), span, *(strides or ())) > _MAX_INT64:
        raise BadValue(f"the shape {shorten(list(shape))} or its `layout` has a size, a stride or a count beyond int64")
    return TensorInfo(shape, dtype, fill, high, bool(tensor.requires_grad), low, mean_std, strides, tensor.device)


def _whole_numbers_in(dtype: Dtype) -> int:
    """How many it holds exactly, from 0 on."""
    if dtype.family == "int":
        return int(dtype.most) + 1
    return int(2 ** {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}.get(dtype, 1))


def tensor_error(name: str, error: BadValue | NeedsData) -> BadValue:
    text = str(error) if isinstance(error, BadValue) else "a shape cannot depend on a tensor's values"
    return BadValue(text, key=("tensors", name))


def _found(tensor: Tensor, scope: Scope) -> Form | None:
    """None where only a worker can tell."""
    if tensor.file:
        return form_in(tensor.file)
    with suppress(NeedsData):
        if isinstance(value := scope.evaluate(tensor.value), TensorInfo):
            return value.shape, value.dtype
    return None


def _described(tensor: Tensor, scope: Scope) -> object:
    is_given = tensor.value is not None or tensor.file is not None
    found = _found(tensor, scope) if is_given else None
    if is_given and found is None and (tensor.shape is None or tensor.dtype is None):
        return UNKNOWN
    try:
        return describe_tensor(tensor, scope, found)
    except NeedsData:
        if not any(value is UNKNOWN for value in scope.names.values()):
            raise
        return UNKNOWN


def describe_tensors(benchmark: TensorBenchmark, names: Mapping[str, Any]) -> dict[str, Any]:
    """A TensorInfo for each, or UNKNOWN where that takes values. Each tensor's keys may use those before it."""
    names = {"rank": 0, **names} if "world_size" in names else names  # only a worker has another
    known, described = dict(names), {}
    scope = Scope(known)
    for name, tensor in benchmark.tensors.items():
        try:
            known[name] = described[name] = _described(tensor, scope)
        except (BadValue, NeedsData) as error:
            raise tensor_error(name, error) from None
    return described


def _amount(expression: Any, scope: Scope, key: tuple[str, str], meaning: str) -> int | float:
    try:
        amount = scope.evaluate(expression)
        amount = amount.item() if hasattr(amount, "item") and math.prod(amount.shape) == 1 else amount
        if isinstance(amount, bool) or not isinstance(amount, (int, float)) or not 0 <= amount < 1e300:
            raise BadValue(f"{shorten(expression)} gives {shorten(amount)}, which is not {meaning}")
    except BadValue as error:
        raise BadValue(str(error), key=key) from None
    return amount


def evaluate_work(benchmark: TensorBenchmark, scope: Scope) -> Metrics:
    return {
        name: _amount(expression, scope, ("work", name), "an amount of work")
        for name, expression in vars(benchmark.work).items()
        if expression is not None and name != "dtype"
    }


def peak_dtype(benchmark: TensorBenchmark, scope: Scope) -> str | None:
    """What `work.dtype` says."""
    if benchmark.work.dtype is None:
        return None
    try:
        value = scope.evaluate(benchmark.work.dtype)
        return "tf32" if value == "tf32" else str(parse_dtype(value))
    except BadValue as error:
        raise BadValue(str(error), key=("work", "dtype")) from None


def _tolerance(written: Any, scope: Scope, key: str) -> float | None:
    return _amount(written, scope, ("check", key), "a tolerance") if isinstance(written, str) else written


def evaluate_tolerances(check: Check, scope: Scope) -> tuple[float | None, float | None]:
    """rtol and atol. None is the default."""
    return _tolerance(check.rtol, scope, "rtol"), _tolerance(check.atol, scope, "atol")

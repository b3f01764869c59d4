"""The shapes, dtypes and strides of a case's tensors, and its work, evaluated without making a tensor."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from runner.config.benchmark import Benchmark, Tensor, TensorBenchmark
from runner.config.check import Check
from runner.config.fields import as_list
from runner.config.scalars import KeyPath
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import UNKNOWN, NeedsData, Scope, names_in, whole_number
from runner.plan.datafiles import Form, form_in
from runner.results.records import Metrics
from runner.units import as_lists, counted

_DEFAULT_HIGH = 100  # of `randint`
_MAX_INT64 = 2**63 - 1
_SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


@dataclass(slots=True, eq=False)
class TensorInfo:
    """A tensor without values, which stands in for one in expressions.

    What it cannot answer for sure raises NeedsData, and is left to torch.
    """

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

    def unrepresentable_fill(self) -> int | float | None:
        """Return a number that the fill asks for and the dtype cannot hold, if there is one."""
        asked: tuple[int | float, ...]
        if not isinstance(self.fill, str):
            asked = (self.fill,) if math.isfinite(self.fill) or self.dtype.family == "int" else ()
        elif self.fill == "uniform":
            asked = (self.low, self.high)
        elif self.fill == "randint":
            asked = (self.low, self.high - 1)
        elif self.fill == "arange":
            asked = (max(0, self.numel() - 1),)
        else:
            return None
        must_be_whole = self.dtype.family == "int" and not isinstance(self.fill, str)
        for number in asked:
            if not self.dtype.min <= number <= self.dtype.max or (must_be_whole and number % 1):
                return number
        return None

    def _view(self, dims: Sequence[tuple[int, int]], offset: int = 0) -> "TensorInfo":
        """Make a view with a size and a stride for each dimension, which starts `offset` further on."""
        shape = tuple(size for size, _ in dims)
        strides = tuple(stride for _, stride in dims)
        _require(all(shape) and all(self.shape))  # torch has rules of its own for the strides of empty tensors
        return replace(self, shape=shape, strides=strides, offset=self.offset + offset)

    def _dims(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.stride(), strict=True))

    def _axis(self, dim: Any) -> int:
        """Turn a dimension that may be negative into its index."""
        _require(type(dim) is int and -len(self.shape) <= dim < len(self.shape))
        return int(dim % len(self.shape))

    def __getitem__(self, index: Any) -> "TensorInfo":
        items = list(index) if type(index) is tuple else [index]
        dims = self._dims()
        _require(all(type(item) in (int, slice) or item is ... for item in items))
        if ... in items:
            at = items.index(...)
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
        return self._view([*kept, *dims[len(items) :]], offset)

    def narrow(self, dim: Any, start: Any, length: Any) -> "TensorInfo":
        axis = self._axis(dim)
        _require(type(start) is type(length) is int and 0 <= start <= start + length <= self.shape[axis])
        return self[(*[slice(None)] * axis, slice(start, start + length))]

    def permute(self, *order: Any, **named: Any) -> "TensorInfo":
        axes = list(map(self._axis, _listed(order)))
        _require(not named and sorted(axes) == list(range(len(self.shape))))
        return self._view([self._dims()[axis] for axis in axes])

    def transpose(self, dim0: Any, dim1: Any) -> "TensorInfo":
        first, second = self._axis(dim0), self._axis(dim1)
        order = list(range(len(self.shape)))
        order[first], order[second] = second, first
        return self.permute(order)

    def t(self) -> "TensorInfo":
        _require(len(self.shape) == 2)
        return self.T

    @property
    def T(self) -> "TensorInfo":
        return self._view(self._dims()[::-1])

    @property
    def mT(self) -> "TensorInfo":
        return self.transpose(-2, -1)

    def _is_contiguous(self) -> bool:
        return bool(self.stride() == contiguous_strides(self.shape))

    def _view_as(self, dtype: Dtype) -> "TensorInfo":
        """View the same bytes as another dtype."""
        old, new = self.dtype.size_bytes, dtype.size_bytes
        if old == new:
            return replace(self, dtype=dtype)
        _require(self.shape and self.stride(-1) == 1)
        *outer, (last, _) = self._dims()
        _require(not any(count * old % new for count in (last, self.offset, *(stride for _, stride in outer))))
        viewed = self._view([*((size, stride * old // new) for size, stride in outer), (last * old // new, 1)])
        return replace(viewed, dtype=dtype, offset=self.offset * old // new)

    def view(self, *form: Any, **named: Any) -> "TensorInfo":
        is_dtype = len(form) == 1 and isinstance(form[0], Dtype) and not named
        return self._view_as(form[0]) if is_dtype else self.reshape(*form, **named)

    def reshape(self, *form: Any, **named: Any) -> "TensorInfo":
        sizes = _listed(form)
        _require(not named and self._is_contiguous() and sizes.count(-1) < 2)
        _require(all(type(size) is int and (size > 0 or size == -1) for size in sizes))
        shape = [self.numel() // -math.prod(sizes) if size == -1 else size for size in sizes]
        _require(sizes and math.prod(shape) == self.numel())
        return self._view(list(zip(shape, contiguous_strides(shape), strict=True)))

    def flatten(self, *dims: Any, **named: Any) -> "TensorInfo":
        _require(not dims and not named)
        return self.reshape(-1)

    def contiguous(self, *form: Any, **named: Any) -> "TensorInfo":
        _require(not form and not named and (self._is_contiguous() or min(self.shape) > 1))
        return self if self._is_contiguous() else replace(self, strides=None, offset=0)

    def _needs_data(self, *_: object) -> Any:
        raise NeedsData

    __getattr__ = __neg__ = __pos__ = __abs__ = __invert__ = __bool__ = __index__ = __float__ = _needs_data
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __iter__ = _needs_data
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _needs_data
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _needs_data
    __and__ = __or__ = __lshift__ = __rshift__ = __rand__ = __ror__ = __rlshift__ = __rrshift__ = _needs_data


def _require(is_known: object) -> None:
    """Leave the expression to torch unless this holds."""
    if not is_known:
        raise NeedsData


def _listed(arguments: tuple[Any, ...]) -> list[Any]:
    """Return sizes as one list. torch takes them one by one, too."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments)


def lacks_constants(benchmark: Benchmark, expression: Any, names: Mapping[str, Any]) -> bool:
    """Whether an expression needs a constant of the code that is not among `names`, or a `let` name made from one."""
    constants = benchmark.constant_names()
    return bool(constants) and not (names_in(expression) - names.keys()).isdisjoint([*constants, *benchmark.let])


def may_hold(benchmark: Benchmark, condition: Any, names: dict[str, Any]) -> bool:
    """Whether a condition holds, or cannot be told without a constant of the code that is not among `names`."""
    try:
        return Scope(names).holds(condition)
    except BadValue:
        if lacks_constants(benchmark, condition, names):
            return True
        raise


def derive_names(benchmark: Benchmark, values: Mapping[str, Any]) -> dict[str, Any]:
    """Add the `let` names to `values`, but those that need a constant of the code which `values` has yet to get.

    Resolving has put them in an order that works.
    """
    names = {name: as_lists(value) for name, value in values.items()}
    if benchmark.let:
        scope = Scope(names)
        for name, expression in benchmark.let.items():
            try:
                names[name] = scope.evaluate(expression)
            except BadValue:
                if not lacks_constants(benchmark, expression, names):
                    raise
    return names


def _number(tensor: Tensor, key: str, scope: Scope, default: float) -> int | float:
    """Evaluate a tensor's key that must give a finite number."""
    if (written := getattr(tensor, key)) is None:
        return default
    number = scope.evaluate(written)
    if isinstance(number, bool) or not isinstance(number, (int, float)) or not math.isfinite(number):
        raise BadValue(f"{key} is {shorten(number)}, but must be a number")
    return number


def _fill_of(tensor: Tensor, dtype: Dtype) -> str | int | float:
    """Return a tensor's fill, which its other keys imply if it names none."""
    if tensor.value is not None or tensor.file:
        return "file" if tensor.file else "value"
    if tensor.fill is not None:
        return tensor.fill
    if tensor.mean is not None or tensor.std is not None:
        return "normal"
    if dtype.family in ("int", "bool"):
        return "randint"
    if tensor.low is not None:
        return "uniform"
    return "normal" if tensor.high is None else "randint"


def _bounds(tensor: Tensor, scope: Scope, fill: str | int | float, dtype: Dtype) -> tuple[int | float, int | float]:
    """Evaluate `low` and `high`."""
    if fill == "uniform":
        default = 1
    elif dtype.family == "bool":
        default = 2
    else:
        default = _DEFAULT_HIGH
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
    if dtype.family == "int" and high > dtype.max + 1:
        raise BadValue(f"high={high} does not fit {dtype}")
    if dtype.family == "int" and low < dtype.min:
        raise BadValue(f"low={low} does not fit {dtype}")
    return low, high


def _sizes(expression: Any, scope: Scope) -> tuple[int, ...]:
    """Evaluate a list of sizes. An item may itself be a list, as in [batch, dims]."""
    sizes: list[int] = []
    for written in as_list(expression):
        value = scope.evaluate(written)
        for size in value if isinstance(value, (list, tuple)) else (value,):
            sizes.append(whole_number(size, written))
    return tuple(sizes)


def _strides(tensor: Tensor, shape: tuple[int, ...], scope: Scope) -> tuple[int, ...] | None:
    """Evaluate `layout`. None is contiguous."""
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
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size <= 1:
            continue
        if stride < reach:
            cure = "To repeat values, use an argument such as x.expand(...)"
            raise BadValue(f"with the strides {list(strides)}, elements of the shape {list(shape)} overlap. {cure}")
        reach += stride * (size - 1)
    return strides


def _form(tensor: Tensor, scope: Scope, given: Form | None) -> Form:
    """Evaluate `shape` and `dtype`, which may come from a `value` or a `file` instead."""
    dtype = parse_dtype(scope.names.get("dtype", "float32") if tensor.dtype is None else scope.evaluate(tensor.dtype))
    if given is None:
        return _sizes(tensor.shape, scope), dtype
    given_shape, given_dtype = given
    shape = given_shape if tensor.shape is None else _sizes(tensor.shape, scope)
    ends = zip(reversed(given_shape), reversed(shape), strict=False)
    broadcasts = not tensor.file and len(given_shape) <= len(shape) and all(own in (1, size) for own, size in ends)
    if shape != given_shape and not broadcasts:
        source = "file" if tensor.file else "value"
        raise BadValue(f"the {source} has the shape {list(given_shape)}, not {list(shape)}")
    is_wide_float = given_dtype.family == "float" and given_dtype.size_bytes > 1
    follows_axis = tensor.file and "dtype" in scope.names and is_wide_float
    return shape, dtype if tensor.dtype is not None or follows_axis else given_dtype


def describe_tensor(tensor: Tensor, scope: Scope, given: Form | None = None) -> TensorInfo:
    """Evaluate a tensor's keys. `given` is the shape and dtype of its `value` or `file`."""
    shape, dtype = _form(tensor, scope, given)
    if tensor.requires_grad and dtype.family in ("int", "bool"):
        raise BadValue(f"requires_grad needs a floating dtype, not {dtype}")
    fill = _fill_of(tensor, dtype)
    low, high = _bounds(tensor, scope, fill, dtype)
    if (std := _number(tensor, "std", scope, 1)) < 0:
        raise BadValue(f"std is {std}, which is negative")
    if fill == "randperm" and shape and shape[-1] > _whole_numbers_in(dtype):
        raise BadValue(f"randperm needs the numbers up to {shape[-1] - 1:,}, which do not all fit {dtype}")
    mean_std = (_number(tensor, "mean", scope, 0), std)
    strides = _strides(tensor, shape, scope)
    span = sum(stride * size for stride, size in zip(strides, shape, strict=True) if size > 1) if strides else 0
    if max(math.prod(filter(None, shape)), span, *(strides or ())) > _MAX_INT64:
        raise BadValue(f"the shape {shorten(list(shape))} or its `layout` has a size, a stride or a count beyond int64")
    return TensorInfo(shape, dtype, fill, high, bool(tensor.requires_grad), low, mean_std, strides, tensor.device)


def _whole_numbers_in(dtype: Dtype) -> int:
    """Count the whole numbers that a dtype holds exactly, from 0 on."""
    if dtype.family == "int":
        return int(dtype.max) + 1
    return int(2 ** _SIGNIFICANT_BITS.get(dtype, 1))


def tensor_error(name: str, error: BadValue | NeedsData) -> BadValue:
    """Make an error that points at a tensor's key in the config."""
    text = str(error) if isinstance(error, BadValue) else "a shape cannot depend on a tensor's values"
    return BadValue(text, key=("tensors", name))


def _given_form(tensor: Tensor, scope: Scope) -> Form | None:
    """Return the shape and dtype of a tensor's `value` or `file`, or None where only a worker can tell."""
    if tensor.file:
        return form_in(tensor.file)
    with suppress(NeedsData):
        if isinstance(value := scope.evaluate(tensor.value), TensorInfo):
            return value.shape, value.dtype
    return None


def _describe_if_known(tensor: Tensor, scope: Scope) -> object:
    """Return a TensorInfo, or UNKNOWN where that takes values."""
    is_given = tensor.value is not None or tensor.file is not None
    given = _given_form(tensor, scope) if is_given else None
    if is_given and given is None and (tensor.shape is None or tensor.dtype is None):
        return UNKNOWN
    try:
        return describe_tensor(tensor, scope, given)
    except NeedsData:
        if not any(value is UNKNOWN for value in scope.names.values()):
            raise
        return UNKNOWN


def describe_tensors(benchmark: TensorBenchmark, names: Mapping[str, Any]) -> dict[str, Any]:
    """Give each tensor a TensorInfo, or UNKNOWN where that takes values. Its keys may use the tensors before it."""
    names = {"rank": 0, **names} if "world_size" in names else names  # only a worker has another
    known, described = dict(names), {}
    scope = Scope(known)
    for name, tensor in benchmark.tensors.items():
        try:
            known[name] = described[name] = _describe_if_known(tensor, scope)
        except (BadValue, NeedsData) as error:
            raise tensor_error(name, error) from None
    return described


def _amount(expression: Any, scope: Scope, key: KeyPath, meaning: str) -> int | float:
    """Evaluate an expression that must give a number from 0 up."""
    try:
        amount = scope.evaluate(expression)
        if hasattr(amount, "item") and math.prod(amount.shape) == 1:
            amount = amount.item()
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
    """Evaluate `work.dtype`, the dtype whose peak the flops are held against."""
    if benchmark.work.dtype is None:
        return None
    try:
        value = scope.evaluate(benchmark.work.dtype)
        return "tf32" if value == "tf32" else str(parse_dtype(value))
    except BadValue as error:
        raise BadValue(str(error), key=("work", "dtype")) from None


def evaluate_tolerances(check: Check, scope: Scope) -> dict[KeyPath, float]:
    """Evaluate each rtol and atol that the check sets, by its key under `check`."""
    return {
        path: _amount(written, scope, ("check", *path), "a tolerance") if isinstance(written, str) else written
        for path, written in check.written_tolerances().items()
    }

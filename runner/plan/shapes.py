"""A case's tensors and work, worked out without making the tensors."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.config.benchmark import Benchmark, Check
from runner.config.fields import as_list
from runner.config.tensors import Tensor, TensorBenchmark
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import UNKNOWN, NeedsData, Scope, whole_number
from runner.plan.datafiles import form_in
from runner.plan.tensor_info import TensorInfo, contiguous_strides
from runner.results.records import Metrics
from runner.units import as_lists, counted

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


def about_tensor(name: str, error: BadValue | NeedsData) -> BadValue:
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
            raise about_tensor(name, error) from None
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

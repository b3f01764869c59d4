"""A case's tensors and work, worked out without making the tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.config.schema import Benchmark, Tensor
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import NeedsData, Scope, whole_number
from runner.results.records import Metrics

_DEFAULT_HIGH = 100


@dataclass(frozen=True)
class TensorInfo:
    """Stands in for a contiguous tensor in expressions. Whatever needs the values raises NeedsData."""

    shape: tuple[int, ...]
    dtype: Dtype
    fill: str | int | float
    high: int
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.size_bytes

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(math.prod(self.shape[index + 1 :]) for index in range(len(self.shape)))
        return strides if dim is None else strides[dim]

    def _needs_data(self, *_: object) -> Any:
        raise NeedsData

    __getattr__ = __getitem__ = __neg__ = __abs__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_data
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _needs_data
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _needs_data
    __and__ = __or__ = __lshift__ = __rshift__ = _needs_data


def derive_names(benchmark: Benchmark, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with the `let` names, which resolving has put in an order that works."""
    names = dict(values)
    if benchmark.let:
        scope = Scope(names)
        for name, expression in benchmark.let.items():
            names[name] = scope.evaluate(expression)
    return names


def _describe(tensor: Tensor, scope: Scope) -> TensorInfo:
    sizes = scope.evaluate(tensor.shape)
    if not isinstance(sizes, list | tuple):
        sizes = [sizes]
    written = tensor.shape if isinstance(tensor.shape, list) else [tensor.shape] * len(sizes)
    shape = tuple(whole_number(size, text) for size, text in zip(sizes, written, strict=True))
    dtype = parse_dtype(scope.names.get("dtype", "float32") if tensor.dtype is None else scope.evaluate(tensor.dtype))
    exact = dtype.family in ("int", "bool")
    if tensor.requires_grad and exact:
        raise BadValue(f"requires_grad needs a floating dtype, not {dtype}")
    high = (2 if dtype.family == "bool" else _DEFAULT_HIGH) if tensor.high is None else scope.whole(tensor.high, 1)
    if dtype.family == "int" and high > 2 ** (8 * dtype.size_bytes - dtype.startswith("int")):
        raise BadValue(f"high={high} does not fit {dtype}")
    fill = tensor.fill if tensor.fill is not None else "randint" if exact or tensor.high is not None else "normal"
    return TensorInfo(shape, dtype, fill, high, tensor.requires_grad)


def describe_tensors(benchmark: Benchmark, names: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Each tensor's shape may use those before it."""
    infos: dict[str, TensorInfo] = {}
    known = dict(names)
    scope = Scope(known)
    for name, tensor in benchmark.tensors.items():
        try:
            infos[name] = known[name] = _describe(tensor, scope)
        except BadValue as error:
            raise BadValue(str(error), key=("tensors", name)) from None
        except NeedsData:
            raise BadValue("a shape cannot depend on a tensor's values", key=("tensors", name)) from None
    return infos


def evaluate_work(benchmark: Benchmark, scope: Scope) -> Metrics:
    work: Metrics = {}
    for name, expression in benchmark.work:
        if expression is not None:
            try:
                amount = scope.evaluate(expression)
                amount = amount.item() if hasattr(amount, "item") else amount
                if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount < 1e300:
                    raise BadValue(f"{shorten(expression)} gives {shorten(amount)}, which is not an amount of work")
            except BadValue as error:
                raise BadValue(str(error), key=("work", name)) from None
            work[name] = amount
    return work

"""How an expression over tensors can be worked out a slice at a time, so that its float64 values fit in memory.

The value of an `expect` expression, in float64 or int64: at once, in slices, or on the host, as memory allows.
"""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from runner.errors import BadValue
from runner.expressions import names_in, parse
from runner.worker.check.slices import Slices, widen
from runner.worker.inputs.bits import PACKED_FP4, Tensors
from runner.worker.inputs.memory import SMALL_BYTES, NoRoom, free_bytes, is_out_of_memory
from runner.worker.inputs.tensors import Inputs

_VALUE_BYTES = 8
_ELEMENTWISE_FUNCTIONS = {"abs", "ceil", "floor", "sqrt", "log2", "min", "max"}
_ELEMENTWISE = {
    "abs", "add", "addcmul", "bfloat16", "bool", "ceil", "clamp", "clamp_max", "clamp_min", "clip", "clone",
    "contiguous", "cos", "div", "double", "erf", "exp", "exp2", "expm1", "float", "floor", "half", "int", "lerp", "log",
    "log1p", "log2", "long", "masked_fill", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "relu", "round",
    "rsqrt", "sigmoid", "sign", "sin", "sqrt", "square", "sub", "tanh", "where",
}  # fmt: skip
_ALONG = {"softmax", "log_softmax", "cumsum", "cumprod"}
_REDUCING = {"sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "var", "std", "all", "any"}

Place = tuple[str, int]  # a tensor's name and one of its dimensions


class Dim(NamedTuple):
    size: int
    places: frozenset[Place]  # those that run along it


class Cut(NamedTuple):
    """Slices of the result along `dim` come from the same slices of some tensors, and the whole of the others."""

    shape: tuple[int, ...]
    dim: int
    dims: dict[str, int]
    cut_bytes: int  # of all slices together
    kept_bytes: int  # that every slice needs


class _Unknown(Exception):
    """Something that may mix any of the values."""


def _broadcast(*shapes: list[Dim]) -> list[Dim]:
    merged = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=Dim(1, frozenset())):
        if len(sizes := {dim.size for dim in dims} - {1}) > 1:
            raise _Unknown
        merged.append(Dim(max(sizes, default=1), frozenset().union(*(dim.places for dim in dims))))
    return merged[::-1]


class Analysis:
    """Follows each dimension through an expression. `known` is false if it uses anything that is not listed here."""

    def __init__(self, expression: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._mixed: set[Place] = set()  # a value of the result depends on all positions along these
        self._values: list[list[Dim]] = []
        try:
            self._result: list[Dim] | None = self._visit(parse(expression))
        except (_Unknown, IndexError, ZeroDivisionError, TypeError, ValueError):
            self._result = None
        self.known = self._result is not None

    @property
    def whole_bytes(self) -> int:
        return sum(_VALUE_BYTES * math.prod(dim.size for dim in value) for value in self._values)

    def _mix(self, *dims: Dim) -> None:
        self._mixed.update(*(dim.places for dim in dims))

    def _visit(self, node: ast.expr) -> list[Dim]:
        if not any(isinstance(part, ast.Name) and part.id in self._shapes for part in ast.walk(node)):
            return []
        self._values.append(value := self._dims_of(node))
        return value

    def _dims_of(self, node: ast.expr) -> list[Dim]:
        match node:
            case ast.Name(name):
                sizes = enumerate(self._shapes[name])
                return [Dim(size, frozenset([(name, index)] if size > 1 else [])) for index, size in sizes]
            case ast.BinOp(left, ast.MatMult(), right):
                return self._product(self._visit(left), self._visit(right))
            case ast.BinOp(left, _, right) | ast.Compare(left, [_], [right]):
                return _broadcast(self._visit(left), self._visit(right))
            case ast.UnaryOp(_, operand):
                return self._visit(operand)
            case ast.Attribute(owner, "T"):
                return self._visit(owner)[::-1]
            case ast.Attribute(owner, "mT"):
                *batch, rows, columns = self._visit(owner)
                return [*batch, columns, rows]
            case ast.Call(ast.Name(name), args) if name in _ELEMENTWISE_FUNCTIONS:
                if name not in ("min", "max") or len(args) > 1:
                    return _broadcast(*map(self._visit, args))
            case ast.Call(ast.Attribute(owner, name), args, keywords):
                return self._method(self._visit(owner), name, args, {each.arg: each.value for each in keywords})
        raise _Unknown

    def _product(self, left: list[Dim], right: list[Dim]) -> list[Dim]:
        if len(right) == 1:
            self._mix(left[-1], right[0])
            return left[:-1]
        self._mix(left[-1], right[-2])
        return [*_broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1]]

    def _method(
        self, dims: list[Dim], name: str, args: list[ast.expr], keywords: dict[str | None, ast.expr]
    ) -> list[Dim]:
        if name in _ELEMENTWISE:
            return _broadcast(dims, *map(self._visit, [*args, *keywords.values()]))
        if name == "to" and not any(map(self._visit, [*args, *keywords.values()])):
            return dims
        if name not in _ALONG | _REDUCING or len(args) > 1 or keywords.keys() - {"dim", "keepdim", "correction"}:
            raise _Unknown
        given = ast.literal_eval(args[0] if args else keywords["dim"]) if args or "dim" in keywords else ()
        along = {index % len(dims) for index in ([given] if type(given) is int else given)} or set(range(len(dims)))
        self._mix(*(dims[index] for index in along))
        if name in _ALONG:
            return dims
        keep = ast.unparse(keywords["keepdim"]).lower() if "keepdim" in keywords else "false"
        if keep not in ("true", "false"):
            raise _Unknown
        kept = [(index, dim) for index, dim in enumerate(dims) if keep == "true" or index not in along]
        return [Dim(1, frozenset()) if index in along else dim for index, dim in kept]

    def _cut(self, result: list[Dim], index: int) -> Cut | None:
        places = result[index].places
        elsewhere = self._mixed.union(*(dim.places for dim in result[:index] + result[index + 1 :]))
        if not places or places & elsewhere or len(dict(places)) < len(places):
            return None
        cut = [value for value in self._values if any(dim.places & places for dim in value)]
        cut_bytes = sum(_VALUE_BYTES * math.prod(dim.size for dim in value) for value in cut)
        return Cut(tuple(dim.size for dim in result), index, dict(places), cut_bytes, self.whole_bytes - cut_bytes)

    def best_cut(self) -> Cut | None:
        """The one whose thinnest slice takes the least memory."""
        result = self._result or []
        cuts = filter(None, (self._cut(result, index) for index in range(len(result))))
        return min(cuts, key=lambda cut: cut.kept_bytes + cut.cut_bytes / cut.shape[cut.dim], default=None)


Change = Callable[[torch.Tensor], torch.Tensor]
SLICE_BYTES = 2**30
_GUESSED_COPIES = 3  # of the inputs, for an expression whose steps are not known


def _matmul(left: Any, right: Any) -> Any:
    """A GPU has no integer product, and the host's is slow. float64 is exact while the sums stay below 2**53."""
    if all(isinstance(side, torch.Tensor) and side.dtype == torch.int64 and side.numel() for side in (left, right)):
        wide_left, wide_right = left.double(), right.double()
        if left.shape[-1] * float(wide_left.abs().max()) * float(wide_right.abs().max()) < 2**53:
            return (wide_left @ wide_right).long()
    return left @ right


class Expectation:
    def __init__(self, expression: Any, inputs: Inputs, before: Tensors) -> None:
        self._expression, self._inputs = expression, inputs
        self._used = {name: before[name] for name in sorted(inputs.reads(expression))}
        self._slice_bytes: int | None = None

    def _evaluate_on(self, place: str, tensors: Tensors, change: Change) -> Any:
        scope = self._inputs.plain_scope({name: change(tensor.to(place)) for name, tensor in tensors.items()})
        scope.operators = {**scope.operators, ast.MatMult: _matmul}
        return scope.evaluate(self._expression)

    def _evaluate(self, tensors: Tensors, needed_bytes: int, change: Change) -> Any:
        """On the case's device, and on the host if that lacks the memory or the operation."""
        context, failure = self._inputs.context, None
        for place in dict.fromkeys([context.device.name, "cpu"]):
            if place == "cpu" and needed_bytes > SMALL_BYTES and needed_bytes > free_bytes(place, context.groups.size):
                break
            try:
                return self._evaluate_on(place, tensors, change)
            except (BadValue, RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    failure = str(error)  # and not the error, which holds on to the tensors
                    if "not implemented for" not in failure:
                        raise
        if failure:
            raise BadValue(failure)
        raise NoRoom(f"working out `expect` takes about {needed_bytes / 2**30:,.1f} GiB")

    def _analyse(self) -> tuple[int, Cut | None]:
        # The analysis knows a tensor only by its own name and its own shape.
        names, groups = names_in(self._expression), self._inputs.groups
        is_plain = all(groups.get(name, [name]) == [name] for name in names)
        is_packed = any(each.dtype == PACKED_FP4 for each in self._used.values())
        if isinstance(self._expression, str) and is_plain and not is_packed:
            analysis = Analysis(self._expression, {name: tuple(tensor.shape) for name, tensor in self._used.items()})
            if analysis.known:
                return analysis.whole_bytes, analysis.best_cut()
        return _GUESSED_COPIES * 8 * sum(tensor.numel() for tensor in self._used.values()), None

    def _fitting_bytes(self, whole_bytes: int) -> int:
        """Asked once, so that every value of this expression is cut in the same places."""
        if self._slice_bytes is None:
            context, self._slice_bytes = self._inputs.context, SLICE_BYTES
            if whole_bytes > SMALL_BYTES:
                room_bytes = free_bytes(context.device.name, context.groups.size) // 4
                self._slice_bytes = min(SLICE_BYTES, max(SMALL_BYTES, room_bytes))
        return self._slice_bytes

    def value(self, change: Change = widen) -> Any:
        """What the expression gives once `change` is made to each tensor; for a large result, its Slices."""
        whole_bytes, cut = self._analyse()
        slice_bytes = self._fitting_bytes(whole_bytes)
        if cut is None or whole_bytes <= slice_bytes:
            return self._evaluate(self._used, whole_bytes, change)
        size = cut.shape[cut.dim]
        step = max(1, size * slice_bytes // cut.cut_bytes)

        def one(start: int, length: int) -> Any:
            parts = {name: self._used[name].narrow(dim, start, length) for name, dim in cut.dims.items()}
            return self._evaluate({**self._used, **parts}, cut.kept_bytes + cut.cut_bytes * length // size, change)

        def slices() -> Iterator[tuple[int, torch.Tensor]]:
            return ((start, one(start, min(step, size - start))) for start in range(0, size, step))

        return Slices(cut.shape, cut.dim, slices, one(0, 1).dtype)

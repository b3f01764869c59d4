"""How an expression over tensors can be worked out a slice at a time, so that its float64 values fit in memory."""

import ast
import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

from runner.expressions import parse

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

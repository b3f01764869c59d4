"""The expected values that `check.expect` gives.

An expression is evaluated in float64 or int64: at once, in slices, or on the host, as memory allows.
"""

import ast
import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from runner.config.check import Check
from runner.errors import BadValue
from runner.expressions import names_in, parse
from runner.worker.check.derived import DerivedOutput
from runner.worker.check.outputs import (
    RESULT,
    Change,
    Mismatch,
    Pair,
    Slices,
    Trial,
    flatten_pair,
    gradient_pairs,
    widen,
)
from runner.worker.inputs.bits import PACKED_FP4, Tensors
from runner.worker.inputs.memory import SMALL_BYTES, NoRoom, free_bytes, is_out_of_memory
from runner.worker.inputs.tensors import Inputs, Upstream

SLICE_BYTES = 2**30  # the most that evaluating one slice should take
_GUESSED_COPIES = 3  # of the inputs, for an expression whose steps are not known
_VALUE_BYTES = 8

# The functions and methods whose dimensions `Analysis` can follow.
_ELEMENTWISE_FUNCTIONS = {"abs", "ceil", "floor", "sqrt", "log2", "min", "max"}
_ELEMENTWISE = {
    "abs", "add", "addcmul", "bfloat16", "bool", "ceil", "clamp", "clamp_max", "clamp_min", "clip", "clone",
    "contiguous", "cos", "div", "double", "erf", "exp", "exp2", "expm1", "float", "floor", "half", "int", "lerp", "log",
    "log1p", "log2", "long", "masked_fill", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "relu", "round",
    "rsqrt", "sigmoid", "sign", "sin", "sqrt", "square", "sub", "tanh", "where",
}  # fmt: skip
_ALONG_A_DIM = {"softmax", "log_softmax", "cumsum", "cumprod"}
_REDUCING = {"sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "var", "std", "all", "any"}

_TensorDim = tuple[str, int]  # a tensor's name and one of its dimensions


class _Dim(NamedTuple):
    """One dimension of a value within an expression."""

    size: int
    sources: frozenset[_TensorDim]  # the tensors' dimensions that run along it


class Cut(NamedTuple):
    """A way to evaluate an expression in slices.

    Slices of the result along `dim` come from the same slices of some tensors, and the whole of the others.
    """

    shape: tuple[int, ...]
    dim: int
    dims: dict[str, int]  # the dimension along which each of those tensors is cut
    cut_bytes: int  # of all slices together
    kept_bytes: int  # that every slice needs


class _Unknown(Exception):
    """The expression has something that may mix any of the values."""


def _bytes_of(values: list[list[_Dim]]) -> int:
    return sum(_VALUE_BYTES * math.prod(dim.size for dim in value) for value in values)


def _broadcast(*shapes: list[_Dim]) -> list[_Dim]:
    merged = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=_Dim(1, frozenset())):
        sizes = {dim.size for dim in dims} - {1}
        if len(sizes) > 1:
            raise _Unknown
        merged.append(_Dim(max(sizes, default=1), frozenset().union(*(dim.sources for dim in dims))))
    return merged[::-1]


class Analysis:
    """The memory that an expression takes, and how it can be cut, found by following each dimension through it.

    `known` is false if it uses anything that is not listed here.
    """

    def __init__(self, expression: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._mixed: set[_TensorDim] = set()  # a value of the result depends on all positions along these
        self._values: list[list[_Dim]] = []  # the dimensions of each intermediate value
        try:
            self._result: list[_Dim] | None = self._visit(parse(expression))
        except (_Unknown, IndexError, ZeroDivisionError, TypeError, ValueError):
            self._result = None
        self.known = self._result is not None

    @property
    def whole_bytes(self) -> int:
        """The memory of all intermediate values together."""
        return _bytes_of(self._values)

    def _mix(self, *dims: _Dim) -> None:
        self._mixed.update(*(dim.sources for dim in dims))

    def _visit(self, node: ast.expr) -> list[_Dim]:
        """Return the dimensions of a node's value, which has none if it uses no tensor."""
        if not any(isinstance(part, ast.Name) and part.id in self._shapes for part in ast.walk(node)):
            return []
        value = self._dims_of(node)
        self._values.append(value)
        return value

    def _dims_of(self, node: ast.expr) -> list[_Dim]:
        match node:
            case ast.Name(name):
                sizes = enumerate(self._shapes[name])
                return [_Dim(size, frozenset([(name, index)] if size > 1 else [])) for index, size in sizes]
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
                return self._method(
                    self._visit(owner), name, args, {keyword.arg: keyword.value for keyword in keywords}
                )
        raise _Unknown

    def _product(self, left: list[_Dim], right: list[_Dim]) -> list[_Dim]:
        if len(right) == 1:
            self._mix(left[-1], right[0])
            return left[:-1]
        self._mix(left[-1], right[-2])
        return [*_broadcast(left[:-2], right[:-2]), *left[-2:-1], right[-1]]

    def _method(
        self, dims: list[_Dim], name: str, args: list[ast.expr], keywords: dict[str | None, ast.expr]
    ) -> list[_Dim]:
        if name in _ELEMENTWISE:
            return _broadcast(dims, *map(self._visit, [*args, *keywords.values()]))
        if name == "to" and not any(map(self._visit, [*args, *keywords.values()])):
            return dims
        if name not in _ALONG_A_DIM | _REDUCING or len(args) > 1 or keywords.keys() - {"dim", "keepdim", "correction"}:
            raise _Unknown
        dim_argument = args[0] if args else keywords.get("dim")
        given = () if dim_argument is None else ast.literal_eval(dim_argument)
        indices = [given] if type(given) is int else given
        along = {index % len(dims) for index in indices} or set(range(len(dims)))
        self._mix(*(dims[index] for index in along))
        if name in _ALONG_A_DIM:
            return dims
        keepdim = ast.unparse(keywords["keepdim"]).lower() if "keepdim" in keywords else "false"
        if keepdim == "true":
            return [_Dim(1, frozenset()) if index in along else dim for index, dim in enumerate(dims)]
        if keepdim == "false":
            return [dim for index, dim in enumerate(dims) if index not in along]
        raise _Unknown

    def _cut(self, result: list[_Dim], index: int) -> Cut | None:
        """Make the cut along one dimension of the result, if its slices are independent."""
        sources = result[index].sources
        elsewhere = self._mixed.union(*(dim.sources for dim in result[:index] + result[index + 1 :]))
        if not sources or sources & elsewhere or len(dict(sources)) < len(sources):
            return None
        cut = [value for value in self._values if any(dim.sources & sources for dim in value)]
        cut_bytes = _bytes_of(cut)
        return Cut(tuple(dim.size for dim in result), index, dict(sources), cut_bytes, self.whole_bytes - cut_bytes)

    def best_cut(self) -> Cut | None:
        """Choose the cut whose thinnest slice takes the least memory."""
        result = self._result or []
        cuts = filter(None, (self._cut(result, index) for index in range(len(result))))
        return min(cuts, key=lambda cut: cut.kept_bytes + cut.cut_bytes / cut.shape[cut.dim], default=None)


def _matmul(left: Any, right: Any) -> Any:
    """Multiply matrices, and integer ones in float64 where that is exact: while the sums stay below 2**53.

    A GPU has no integer product, and the host's is slow.
    """
    if all(isinstance(side, torch.Tensor) and side.dtype == torch.int64 and side.numel() for side in (left, right)):
        wide_left, wide_right = left.double(), right.double()
        if left.shape[-1] * float(wide_left.abs().max()) * float(wide_right.abs().max()) < 2**53:
            return (wide_left @ wide_right).long()
    return left @ right


class _Expectation:
    """One expression of `expect`, over the tensors as they were before a call."""

    def __init__(self, expression: Any, inputs: Inputs, before: Tensors) -> None:
        self._expression, self._inputs = expression, inputs
        self._used = {name: before[name] for name in sorted(inputs.reads(expression))}
        self._slice_bytes: int | None = None

    def _evaluate_on(self, place: str, tensors: Tensors, change: Change) -> Any:
        scope = self._inputs.plain_scope({name: change(tensor.to(place)) for name, tensor in tensors.items()})
        scope.operators = {**scope.operators, ast.MatMult: _matmul}
        return scope.evaluate(self._expression)

    def _evaluate(self, tensors: Tensors, needed_bytes: int, change: Change) -> Any:
        """Evaluate on the case's device, or on the host if that lacks the memory or the operation."""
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
        """Estimate the memory that evaluating at once takes, and find a cut if there is one."""
        # The analysis knows a tensor only by its own name and its own shape.
        groups = self._inputs.groups
        is_plain = all(groups.get(name, [name]) == [name] for name in names_in(self._expression))
        is_packed = any(tensor.dtype == PACKED_FP4 for tensor in self._used.values())
        if isinstance(self._expression, str) and is_plain and not is_packed:
            analysis = Analysis(self._expression, {name: tuple(tensor.shape) for name, tensor in self._used.items()})
            if analysis.known:
                return analysis.whole_bytes, analysis.best_cut()
        return _GUESSED_COPIES * _VALUE_BYTES * sum(tensor.numel() for tensor in self._used.values()), None

    def _choose_slice_bytes(self, whole_bytes: int) -> int:
        """Choose the size of a slice, once, so that every value of this expression is cut in the same places."""
        if self._slice_bytes is None:
            context = self._inputs.context
            self._slice_bytes = SLICE_BYTES
            if whole_bytes > SMALL_BYTES:
                room_bytes = free_bytes(context.device.name, context.groups.size) // 4
                self._slice_bytes = min(SLICE_BYTES, max(SMALL_BYTES, room_bytes))
        return self._slice_bytes

    def value(self, change: Change) -> Any:
        """Evaluate with `change` made to each tensor. A large result comes as Slices."""
        whole_bytes, cut = self._analyse()
        slice_bytes = self._choose_slice_bytes(whole_bytes)
        if cut is None or whole_bytes <= slice_bytes:
            return self._evaluate(self._used, whole_bytes, change)
        size = cut.shape[cut.dim]
        step = max(1, size * slice_bytes // cut.cut_bytes)

        def evaluate_slice(start: int, length: int) -> Any:
            parts = {name: self._used[name].narrow(dim, start, length) for name, dim in cut.dims.items()}
            return self._evaluate({**self._used, **parts}, cut.kept_bytes + cut.cut_bytes * length // size, change)

        def slices() -> Iterator[tuple[int, torch.Tensor]]:
            return ((start, evaluate_slice(start, min(step, size - start))) for start in range(0, size, step))

        return Slices(cut.shape, cut.dim, slices, evaluate_slice(0, 1).dtype)


class ExpectOracle:
    """The outputs of one trial, paired with what `expect` gives."""

    can_widen = False

    def __init__(self, check: Check, inputs: Inputs, trial: Trial) -> None:
        self._check = check
        self._inputs = inputs
        self._trial = trial
        self._expectations: dict[str, _Expectation] = {}
        self._derived = {key: DerivedOutput(key, inputs, trial) for key in check.derived_keys}

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return change(widen(tensor)) if change else widen(tensor)

        for name, expression in self._check.expect.items():
            if derived := self._derived.get(name):
                pair = Pair(name, derived.checked_value, self._expected(name, expression, widened), broadcasts=True)
                yield from (part._replace(derived=derived.derivation(part.name)) for part in flatten_pair(pair))
                continue
            actual = self._inputs.tensors.get(name, self._trial.result)
            if name in self._inputs.tensors or not isinstance(expression, list):
                yield from self._pairs_of(name, actual, expression, widened)
                continue
            items = list(actual) if isinstance(actual, list | tuple) else [actual]
            if len(items) != len(expression):
                raise Mismatch(f"{name} should be {len(expression)} values")
            for index, (item, item_expression) in enumerate(zip(items, expression, strict=True)):
                yield from self._pairs_of(f"{name} {index}", item, item_expression, widened)
        if self._inputs.upstream and RESULT in self._check.expect:
            yield from gradient_pairs(self._inputs, self._gradients(self._inputs.upstream, widened))

    def is_constant(self, name: str) -> bool:
        return name in self._inputs.tensors and not self._inputs.reads(self._check.expect[name])

    def _expected(self, name: str, expression: Any, change: Change) -> Any:
        if name not in self._expectations:
            self._expectations[name] = _Expectation(expression, self._inputs, self._trial.before)
        return self._expectations[name].value(change)

    def _pairs_of(self, name: str, actual: Any, expression: Any, change: Change) -> Iterator[Pair]:
        expected = self._expected(name, expression, change)
        is_declared = name in self._inputs.tensors  # and so its shape is not the code's choice
        broadcasts = is_declared or isinstance(expected, int | float | complex)
        yield from flatten_pair(Pair(name, actual, expected, broadcasts, not is_declared), self._check.ignore)

    def _gradients(self, upstream: Upstream, change: Change) -> Tensors:
        """Differentiate the expression for the result, which is evaluated whole for this."""
        inputs, expression = self._inputs, self._check.expect[RESULT]
        leaves = {
            name: change(self._trial.before[name].to(inputs.context.device.name, copy=True))
            for name in inputs.reads(expression)
        }
        for name, leaf in leaves.items():
            leaf.requires_grad_(inputs.tensors[name].requires_grad)
        upstream.send_back(inputs.plain_scope(leaves).evaluate(expression))
        return {name: leaf.grad for name, leaf in sorted(leaves.items()) if leaf.grad is not None}

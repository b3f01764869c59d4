"""The expression language of `let`, `where`, `shape`, `args` and the rest."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

from runner.dtypes import DTYPES, Dtype, parse_dtype
from runner.errors import BadValue, shorten, suggest
from runner.tensor_maps import tensor_map
from runner.units import SIZE_PATTERN, fit_ranks, parse_number, refuse_ambiguous

MAX_LENGTH = 2_000
MAX_DEPTH = 50
UNKNOWN = object()  # stands for a name that only a worker has a value for
_MAX_BITS = 4_096
_MAX_ITEMS = 10_000
_STRING_OR_SIZE = re.compile(rf"""'[^']*'|"[^"]*"|(?<![\w.]){SIZE_PATTERN}\b""", re.IGNORECASE | re.ASCII)
_NODES = (
    ast.Constant, ast.Name, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call,
    ast.Subscript, ast.Slice, ast.Attribute, ast.List, ast.Tuple,
)  # fmt: skip
_SYNTAX = (*_NODES, ast.keyword, ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop)


class NeedsData(Exception):
    """Raised by a stand-in for a tensor when an expression asks for more than its shape and dtype."""


def _elementwise(method: str, plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make a function that applies `plain` to a number, and the method of that name to a tensor."""
    return lambda value: plain(value) if isinstance(value, (int, float)) else getattr(value, method)()


def _extreme(plain: Callable[..., Any], pairwise: str, bound: str) -> Callable[..., Any]:
    """Make `min` or `max` for any mix of numbers and tensors."""

    def extreme(*values: Any) -> Any:
        tensors = [value for value in values if hasattr(value, "shape")]
        if not tensors:
            return plain(*values)
        if len(values) == 1:
            return getattr(tensors[0], plain.__name__)()
        result = tensors[0]
        for value in values:
            result = getattr(result, pairwise)(value) if hasattr(value, "shape") else result.clamp(**{bound: value})
        return result

    return extreme


def _dtype_of(value: Any) -> Dtype:
    return parse_dtype(getattr(value, "dtype", value))


def _total(of_one: Callable[[Any], int], value: Any) -> int:
    """Sum a quantity over a tensor, or over all those in a list or mapping."""
    if not isinstance(value, (list, tuple, dict)):
        return of_one(value)
    items = value.values() if isinstance(value, dict) else value
    return sum(
        _total(of_one, item) for item in items if isinstance(item, (list, tuple, dict)) or hasattr(item, "shape")
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": _elementwise("ceil", math.ceil),
    "floor": _elementwise("floor", math.floor),
    "sqrt": _elementwise("sqrt", math.sqrt),
    "log2": _elementwise("log2", math.log2),
    "abs": abs,
    "min": _extreme(min, "minimum", "max"),
    "max": _extreme(max, "maximum", "min"),
    "cdiv": lambda a, b: int(-(-a // b)),
    "next_pow2": lambda n: 1 << max(0, math.ceil(n) - 1).bit_length(),
    "sizeof": lambda value: _dtype_of(value).size_bytes,
    "numel": partial(_total, lambda tensor: math.prod(tensor.shape)),
    "nbytes": partial(_total, lambda tensor: math.prod(tensor.shape) * _dtype_of(tensor).size_bytes),
    "ctype": lambda value: _dtype_of(value).ctype,
    "tensor_map": tensor_map,
    "fit_ranks": fit_ranks,
}
_KEYWORDS = {"tensor_map": ("box", "swizzle", "l2_promotion", "padding")}
CONSTANTS: dict[str, Any] = {**DTYPES, "true": True, "false": False, "null": None, "inf": math.inf}


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and (abs(base).bit_length() - 1) * exponent > _MAX_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


def _shift(value: Any, bits: Any) -> Any:
    if isinstance(bits, int) and bits > _MAX_BITS:
        raise OverflowError("the shift is too large")
    return value << bits


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        if left.bit_length() + right.bit_length() > _MAX_BITS:
            raise OverflowError("the product is too large")
    elif isinstance(left, (str, list, tuple)) or isinstance(right, (str, list, tuple)):
        items, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(times, int) and len(repr(items)) * times > _MAX_ITEMS:
            raise OverflowError("the repetition is too long")
    return left * right


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, (str, list, tuple)) and len(repr(left)) + len(repr(right)) > _MAX_ITEMS:
        raise OverflowError("the sum is too long")
    return left + right


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        raise TypeError("text has no remainder")
    return left % right


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _power,
    ast.Mod: _modulo,
    ast.LShift: _shift,
    ast.RShift: operator.rshift,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def _size_literal(match: re.Match[str]) -> str:
    """Turn a size such as 4MiB into its number, and leave a string as it is."""
    return match[0] if match[1] is None else str(parse_number(match[0]))


def _check_syntax(node: ast.AST, text: str, depth: int = 0) -> None:
    """Refuse what Python can parse but the language does not have."""
    if depth > MAX_DEPTH:
        raise BadValue(f"the expression {shorten(text)} nests more than {MAX_DEPTH} deep")
    if not isinstance(node, _SYNTAX):
        raise BadValue(f"{shorten(text)}: {type(node).__name__} is not part of the expression language")
    if isinstance(node, ast.BitXor):
        raise BadValue(f"{shorten(text)}: '^' is not a power. Write **")
    if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
        raise BadValue(f"{shorten(text)}: only public attributes can be used")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        if (name := node.func.id) not in _FUNCTIONS:
            raise BadValue(f"{shorten(text)}: unknown function '{name}'. {suggest(name, _FUNCTIONS)}")
        allowed = _KEYWORDS.get(name, ())
        for keyword in node.keywords:
            if keyword.arg not in allowed:
                offer = suggest(keyword.arg, allowed)
                raise BadValue(f"{shorten(text)}: {name} has no keyword '{keyword.arg}'. {offer}".strip())
    for child in ast.iter_child_nodes(node):
        _check_syntax(child, text, depth + 1)


@lru_cache(maxsize=4096)
def parse(text: str) -> ast.expr:
    """Parse an expression into Python's syntax tree. Raises BadValue."""
    if len(text) > MAX_LENGTH:
        raise BadValue(f"the expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    refuse_ambiguous(text)
    source = " ".join(_STRING_OR_SIZE.sub(_size_literal, text).splitlines()).strip()
    try:
        tree = ast.parse((source.lstrip("0") or "0") if source.isdigit() else source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        hint = f"is not an expression ({getattr(error, 'msg', 'too deeply nested')})"
        if text.count("(") != text.count(")") or text.count("[") != text.count("]"):
            hint = "has an unclosed bracket. Inside [...] or {...} YAML splits a call at its comma: put it in quotes"
        raise BadValue(f"{shorten(text)} {hint}") from None
    _check_syntax(tree, text)
    return tree


def names_in(expression: object) -> set[str]:
    """The names that an expression, or a list or mapping of them, reads."""
    if isinstance(expression, Mapping):
        expression = list(expression.values())
    if isinstance(expression, (list, tuple)):
        return {name for item in expression for name in names_in(item)}
    if not isinstance(expression, str):
        return set()
    nodes = list(ast.walk(parse(expression)))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in called}


def calls_in(expression: object, function: str) -> list[ast.Call]:
    """The calls of one function in an expression, or in a list or mapping of them."""
    if isinstance(expression, Mapping):
        expression = list(expression.values())
    if isinstance(expression, (list, tuple)):
        return [call for item in expression for call in calls_in(item, function)]
    if not isinstance(expression, str) or function not in expression:
        return []
    calls = (node for node in ast.walk(parse(expression)) if isinstance(node, ast.Call))
    return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == function]


def check_names(expression: object, known: Iterable[str]) -> None:
    """Refuse an expression that reads a name which is neither known nor a constant."""
    known = set(known)
    for name in sorted(names_in(expression) - known - CONSTANTS.keys()):
        quoting = f" Text needs quotes of its own: \"'{name}'\"." if name.isalpha() and len(name) > 2 else ""
        raise BadValue(f"unknown name '{name}'. {suggest(name, known)}{quoting}")


class Scope:
    """The names that expressions are evaluated against.

    `native` turns a Dtype into torch's where it is passed to a tensor's method.
    """

    def __init__(self, names: Mapping[str, Any], native: Callable[[Any], Any] = lambda value: value) -> None:
        self.operators = _OPERATORS
        self.names = names
        self._native = native

    def evaluate(self, expression: Any) -> Any:
        """Evaluate an expression.

        Text is an expression, lists and mappings are taken item by item, and anything else stands for itself.
        """
        if not isinstance(expression, str):
            if isinstance(expression, (list, tuple)):
                return [self.evaluate(item) for item in expression]
            if isinstance(expression, dict):
                return {key: self.evaluate(item) for key, item in expression.items()}
            return expression
        if expression in self.names:  # most are just a name
            return self._known(expression)
        tree = parse(expression)
        try:
            return self._eval(tree)
        except (BadValue, NeedsData):
            raise
        except Exception as error:
            raise BadValue(f"{shorten(expression)} cannot be evaluated: {error}") from error

    def with_defaults(self, names: Mapping[str, Any]) -> "Scope":
        """A scope that also has `names`, where this one has nothing by the same name."""
        return Scope({**names, **self.names}, self._native)

    def holds(self, condition: Any) -> bool:
        """Whether a condition is true. A list holds if all of its items do."""
        value = self.evaluate(condition)
        return all(value) if isinstance(value, (list, tuple)) else bool(value)

    def whole(self, expression: Any, minimum: int = 0) -> int:
        """Evaluate an expression that must give a whole number."""
        return whole_number(self.evaluate(expression), expression, minimum)

    def _known(self, name: str) -> Any:
        if (value := self.names[name]) is UNKNOWN:
            raise NeedsData
        return value

    def _eval(self, node: ast.AST) -> Any:
        return _HANDLERS[type(node)](self, node)

    def _eval_constant(self, node: ast.Constant) -> Any:
        return node.value

    def _eval_list(self, node: ast.List) -> list[Any]:
        return [self._eval(item) for item in node.elts]

    def _eval_tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._eval(item) for item in node.elts)

    def _eval_unaryop(self, node: ast.UnaryOp) -> Any:
        return self.operators[type(node.op)](self._eval(node.operand))

    def _eval_binop(self, node: ast.BinOp) -> Any:
        return self.operators[type(node.op)](self._eval(node.left), self._eval(node.right))

    def _eval_boolop(self, node: ast.BoolOp) -> Any:
        for part in node.values[:-1]:
            value = self._eval(part)
            if bool(value) == isinstance(node.op, ast.Or):
                return value
        return self._eval(node.values[-1])

    def _eval_compare(self, node: ast.Compare) -> Any:
        left, outcome = self._eval(node.left), True
        for comparison, part in zip(node.ops, node.comparators, strict=True):
            if not outcome:
                break
            right = self._eval(part)
            left, outcome = right, self.operators[type(comparison)](left, right)
        return outcome

    def _eval_ifexp(self, node: ast.IfExp) -> Any:
        return self._eval(node.body if self._eval(node.test) else node.orelse)

    def _eval_subscript(self, node: ast.Subscript) -> Any:
        return self._eval(node.value)[self._eval(node.slice)]

    def _eval_slice(self, node: ast.Slice) -> slice:
        return slice(*(None if part is None else self._eval(part) for part in (node.lower, node.upper, node.step)))

    def _eval_name(self, node: ast.Name) -> Any:
        if node.id in self.names:
            return self._known(node.id)
        if node.id in CONSTANTS:
            return CONSTANTS[node.id]
        raise BadValue(f"unknown name '{node.id}'. {suggest(node.id, self.names)}")

    def _eval_attribute(self, node: ast.Attribute) -> Any:
        owner = self._eval(node.value)
        if isinstance(owner, Mapping):  # counters.l1_hit_rate
            if node.attr not in owner:
                raise BadValue(f"unknown name '{ast.unparse(node)}'. {suggest(node.attr, owner)}")
            return owner[node.attr]
        if not hasattr(owner, "shape") and not isinstance(owner, tuple):
            raise TypeError(f"only tensors have attributes such as .{node.attr}")
        return getattr(owner, node.attr)

    def _eval_call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name):
            named = {str(keyword.arg): self._eval(keyword.value) for keyword in node.keywords}
            return _FUNCTIONS[node.func.id](*map(self._eval, node.args), **named)
        keywords = {str(keyword.arg): self._native(self._eval(keyword.value)) for keyword in node.keywords}
        return self._eval(node.func)(*(self._native(self._eval(argument)) for argument in node.args), **keywords)


_HANDLERS: dict[type, Any] = {node: getattr(Scope, f"_eval_{node.__name__.lower()}") for node in _NODES}


def whole_number(value: Any, expression: object, minimum: int = 0) -> int:
    """Convert an expression's value to an int. 4.0 passes and 4.5 does not: rounding is the user's decision."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        advice = " Round it with //, ceil() or floor()" if isinstance(value, float) else ""
        raise BadValue(f"{shorten(expression)} gives {shorten(value)}, which is not a whole number.{advice}")
    if value < minimum:
        raise BadValue(f"{shorten(expression)} gives {value}, but must be at least {minimum}")
    return value

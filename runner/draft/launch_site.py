"""A place where a file launches its own kernel, whose arithmetic is a better guess than any rule of thumb."""

import ast
import re
from collections.abc import Callable
from typing import Any

from runner.errors import BadValue
from runner.expressions import Scope, names_in

AS_LAUNCHED = "guess: as the file launches it"
_FUNCTIONS = {
    r"c(eil)?_?div\w*|i?div_?(up|ceil)": "cdiv",
    r"next_pow(er_of_)?2": "next_pow2",
    r"ceilf?": "ceil",
    r"min": "min",
    r"max": "max",
}
_MAX_DEPTH = 20


class _Unknown(Exception):
    """The expression needs something that only the running program has."""


def parse(text: str) -> ast.expr | None:
    try:
        return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError):
        return None


class LaunchSite:
    """Turns the expressions round a launch into a config's."""

    def __init__(self, assigned: Callable[[str], ast.expr | None], divides_whole: bool = False) -> None:
        """`assigned` gives the value of a variable there. `divides_whole` is for C++, where / drops the remainder."""
        self._assigned, self._divides_whole = assigned, divides_whole
        self._names: dict[str, str] = {}

    def passes(self, argument: ast.expr | None, name: str) -> None:
        """Note that an argument of the launch is what the draft calls `name`."""
        if argument and not isinstance(argument, ast.Constant):
            self._names.setdefault(ast.unparse(argument), name)

    def expression(self, node: ast.expr | None) -> Any:
        """Translate an expression, or a list of them. What needs no name is worked out, and None is for failure."""
        try:
            return self._written(self._translate(node, 0, self._divides_whole))
        except (_Unknown, BadValue):
            return None

    def _written(self, node: ast.expr) -> Any:
        if isinstance(node, ast.List):
            items = list(map(self._written, node.elts))
            while len(items) > 1 and items[-1] == 1:
                items.pop()
            return items[0] if len(items) == 1 else items
        text = ast.unparse(node)
        value = text if names_in(text) else Scope({}).evaluate(text)
        return text if isinstance(value, str) else value

    def _translate(self, node: ast.expr | None, depth: int, is_whole: bool) -> ast.expr:
        if node is None or depth > _MAX_DEPTH:
            raise _Unknown

        def inner(part: ast.expr | None, is_whole: bool = is_whole) -> ast.expr:
            return self._translate(part, depth + 1, is_whole)

        if name := self._names.get(ast.unparse(node)):
            return ast.Name(name)
        match node:
            case ast.Constant(value=int() | float() | str()):
                return node
            case ast.Name(name):
                return inner(self._assigned(name))
            case ast.Subscript(ast.Name(), ast.Constant(str(name))):  # Triton's meta["BLOCK"]
                return ast.Name(name)
            case ast.Lambda(body=body) | ast.Call(ast.Attribute(attr="constexpr"), [body]):
                return inner(body)
            case ast.Tuple(items) | ast.List(items) | ast.Call(ast.Name("dim3"), items) if items:
                return ast.List(list(map(inner, items)))
            case ast.Attribute(owner, "x" | "y" | "z" as axis) if isinstance(sizes := inner(owner), ast.List):
                return [*sizes.elts, ast.Constant(1), ast.Constant(1)]["xyz".index(axis)]
            case ast.UnaryOp(ast.USub() as sign, operand):
                return ast.UnaryOp(sign, inner(operand))
            case ast.BinOp(left, operator, right):
                drops = is_whole and isinstance(operator, ast.Div) and "." not in ast.unparse(node).replace(".x", "")
                return ast.BinOp(inner(left), ast.FloorDiv() if drops else operator, inner(right))
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), arguments, []):
                for spellings, function in _FUNCTIONS.items():
                    if re.fullmatch(spellings, called.lower()):
                        given = [inner(argument, is_whole and function != "ceil") for argument in arguments]
                        if function == "cdiv" and len(given) == 2:  # YAML would want quotes round its comma
                            function, given = "ceil", [ast.BinOp(given[0], ast.Div(), given[1])]
                        return ast.Call(ast.Name(function), given, [])
        raise _Unknown

"""What a Python file shows without being run, so that `plan` can refuse a name that is plainly wrong."""

import ast
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from runner.errors import suggest

_BINDS_UNSEEN = ("globals", "exec", "setattr", "vars", "__getattr__", "*")


@lru_cache(maxsize=256)
def _parsed(text: bytes) -> ast.Module | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # the worker will say what is wrong with it
        return None


def _names_bound(tree: ast.Module) -> list[str]:
    """Anywhere in the file, once for each time. Names that are only read count if they could bind others."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Store) or node.id in _BINDS_UNSEEN):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
    return names


def mistake_in(reference: str, offered: Collection[str] | None = None) -> str | None:
    """`offered` has the names that the function may declare, if it takes its arguments by name."""
    place, _, name = reference.rpartition(":")
    try:
        tree = _parsed(Path(place).read_bytes()) if place.endswith(".py") else None
    except OSError:
        return None
    if tree is None or set(bound := _names_bound(tree)).intersection(_BINDS_UNSEEN):
        return None
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    if (first := name.partition(".")[0]) not in bound:
        return f"{Path(place).name} has no '{first}'. {suggest(first, defined)}"
    function = defined.get(name)
    if offered is None or not isinstance(function, ast.FunctionDef) or function.decorator_list or bound.count(name) > 1:
        return None
    parameters = function.args
    required = parameters.args[: len(parameters.args) - len(parameters.defaults)]
    required += [
        each for each, default in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if not default
    ]
    for each in (each.arg for each in required if each.arg not in offered):
        return f"{name} asks for '{each}', which is no axis and no name under `let`. {suggest(each, offered)}"
    return None

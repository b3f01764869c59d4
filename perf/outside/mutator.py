"""Planting one fault in a function of an installed package, by changing its syntax tree at run time."""

import ast
import contextlib
import gc
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

Place = tuple[str, int]  # a function's file and its first line


def _both_ways(*pairs: tuple[Any, Any]) -> dict[Any, Any]:
    return dict(pairs) | {second: first for first, second in pairs}


_OPERATORS = {ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult, ast.USub: ast.UAdd} | _both_ways(
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.BitAnd, ast.BitOr),
    (ast.And, ast.Or),
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
)
_SWAPS = "add/sub mul/div addcmul/addcdiv sum/mean maximum/minimum amax/amin max/min sin/cos floor/ceil sqrt/rsqrt"
_SWAPS += " exp/expm1 log/log1p lt/le gt/ge eq/ne logical_and/logical_or triu/tril sigmoid/tanh"
_NAMED_OPERATORS = {
    form.format(old): form.format(new)
    for old, new in _both_ways(*(pair.split("/") for pair in _SWAPS.split())).items()
    for form in ("{}", "{}_", "_foreach_{}", "_foreach_{}_")
}
_TAKE_DIMENSIONS = {"size", "transpose", "squeeze", "unsqueeze", "flatten", "narrow", "select", "range", "arange"}


class Mutation(NamedTuple):
    """One change to one function."""

    file: str
    first_line: int
    number: int  # among the function's changes
    kind: str
    text: str  # for the reader


class _Change(NamedTuple):
    kind: str
    old: ast.AST
    new: ast.AST


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    return type(node)(**dict(ast.iter_fields(node)) | fields)


def _dimensions_in(node: ast.AST) -> list[Any]:
    """Return the children of a node that are dimensions, indices or bounds."""
    match node:
        case ast.keyword(arg="dim" | "axis"):
            return [node.value]
        case ast.Slice():
            return [bound for bound in (node.lower, node.upper) if bound]
        case ast.Subscript(value=ast.Attribute(attr="shape"), slice=index) if not isinstance(index, ast.Slice):
            return [index]
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=args):
            return [arg for arg in args if name in _TAKE_DIMENSIONS or getattr(arg, "id", "") in ("dim", "axis")]
    return []


def _changes_to(node: ast.AST) -> Iterator[_Change]:
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) | ast.UnaryOp(op=op) if type(op) in _OPERATORS:
            yield _Change("operator", node, _with(node, op=_OPERATORS[type(op)]()))
        case ast.Compare(ops=[op]) if type(op) in _OPERATORS:
            yield _Change("operator", node, _with(node, ops=[_OPERATORS[type(op)]()]))
        case ast.Call(func=ast.Attribute(attr=name)) if name in _NAMED_OPERATORS:
            yield _Change("operator", node, _with(node, func=_with(node.func, attr=_NAMED_OPERATORS[name])))
        case ast.Constant(value=bool(value)):
            yield _Change("constant", node, ast.Constant(not value))
        case ast.Constant(value=int(value)):
            yield from (_Change("constant", node, ast.Constant(value + step)) for step in (1, -1))
        case ast.Constant(value=float(value)):
            yield from (_Change("constant", node, ast.Constant(value * factor or factor - 1)) for factor in (2, 1.1))
    for dimension in _dimensions_in(node):
        if not isinstance(dimension, ast.Starred):
            for op in (ast.Add(), ast.Sub()):
                yield _Change("dimension", dimension, ast.BinOp(dimension, op, ast.Constant(1)))
    match node:
        case ast.Assign() | ast.AugAssign() | ast.Expr(value=ast.Call()):
            yield _Change("statement", node, ast.Pass())


@cache
def _functions() -> dict[Place, list[FunctionType]]:
    """Index the functions that exist. Several share their code if one factory has made them."""
    index, was_frozen = defaultdict(list), gc.get_freeze_count()
    gc.unfreeze()  # or get_objects would leave out all that is frozen
    for value in gc.get_objects():
        if type(value) is FunctionType and value.__code__.co_name != "<lambda>":
            index[value.__code__.co_filename, value.__code__.co_firstlineno].append(value)
    if was_frozen:
        gc.freeze()
    return dict(index)


def index_functions() -> None:
    """Note the functions that can be mutated. Call it once their modules are imported."""
    _functions.cache_clear()
    _functions()


def _parse(place: Place) -> tuple[ast.FunctionDef, list[_Change]]:
    lines, start = inspect.getsourcelines(_functions()[place][0].__code__)
    is_indented = lines[0][0].isspace()
    tree = ast.parse(("if True:\n" if is_indented else "") + "".join(lines))
    ast.increment_lineno(tree, start - 1 - is_indented)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return definition, [change for part in definition.body for node in ast.walk(part) for change in _changes_to(node)]


@cache
def _mutations_of(place: Place) -> list[tuple[int, Mutation]]:
    """List a function's mutations, each with its line."""
    definition, changes = _parse(place)
    mutations = []
    for number, (kind, old, new) in enumerate(changes):
        text = f"{definition.name}, line {old.lineno}: {ast.unparse(old)[:70]} -> {ast.unparse(new)[:70]}"
        mutations.append((old.lineno, Mutation(*place, number, kind, text)))
    return mutations


def reached_mutations(call: Callable[[], object], folders: tuple[str, ...]) -> list[Mutation]:
    """List the mutations on the lines that a call runs, in the files whose paths contain one of `folders`."""
    lines: dict[str, set[int]] = defaultdict(set)
    places = set()

    def trace(frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if event == "call" and not any(folder in code.co_filename for folder in folders):
            return None
        places.add((code.co_filename, code.co_firstlineno))
        lines[code.co_filename].add(frame.f_lineno)
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(tracer)
    known = sorted(place for place in places if place in _functions())
    return [mutation for place in known for line, mutation in _mutations_of(place) if line in lines[place[0]]]


def shuffled(mutations: list[Mutation], generator: random.Random) -> Iterator[Mutation]:
    """Draw mutations without repeats: first a kind, and then one of that kind."""
    by_kind = defaultdict(list)
    for mutation in mutations:
        by_kind[mutation.kind].append(mutation)
    while left := [group for group in by_kind.values() if group]:
        group = generator.choice(left)
        yield group.pop(generator.randrange(len(group)))


def _compile(mutation: Mutation) -> CodeType:
    place = (mutation.file, mutation.first_line)
    definition, changes = _parse(place)
    _, old, new = changes[mutation.number]

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.copy_location(new, old) if node is old else self.generic_visit(node)

    Replace().visit(definition)
    # A function takes only code with the same free variables, so all are declared outside it and named inside.
    original = _functions()[place][0].__code__
    free = ", ".join(original.co_freevars)
    definition.body += ast.parse(f"if False: [{free}]").body
    definition.decorator_list, definition.name = [], "mutant"
    tree = ast.parse(f"def outer({free}): pass")
    tree.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(tree), mutation.file, "exec")
    for name in ("outer", "mutant"):
        code = next(constant for constant in code.co_consts if getattr(constant, "co_name", None) == name)
    return code.replace(co_name=original.co_name)


def planter(mutation: Mutation) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Make a context in which the function has the fault, for all its callers."""
    functions, code = _functions()[mutation.file, mutation.first_line], _compile(mutation)
    original = functions[0].__code__

    @contextlib.contextmanager
    def planted() -> Iterator[None]:
        try:
            for function in functions:
                function.__code__ = code
            yield
        finally:
            for function in functions:
                function.__code__ = original

    return planted

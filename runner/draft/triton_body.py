"""What a Triton kernel does with its parameters, which have no types to tell it."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from runner.draft.python import PythonFile, last_name, parameters_of

_POINTER_MAKERS = ("make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous")
ACCESSES = {"load", "store", "atomic"}
_POSITIONS = {"program_id", "arange", "range"}
_TAKE_INDICES = ("range", "arange", "static_range", "cdiv", "zeros", "full", *_POINTER_MAKERS)


def assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name that is assigned to, with the value."""
    for node in ast.walk(scope):
        match node:
            case ast.For(ast.Name(name), value):
                yield name, value
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                yield from zip(map(ast.unparse, names), values, strict=False)
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                yield name, value


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class Body:
    """What a kernel, with the functions of its file that it calls, does with each parameter."""

    def __init__(self, file: PythonFile, function: ast.FunctionDef, callers: tuple[str, ...] = ()) -> None:
        self._parameters = [parameter.name for parameter in parameters_of(function)]
        self._assigned = list(assignments(function))
        self._nodes = [node for statement in function.body for node in ast.walk(statement)]
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        # Of a pointer: load, store, atomic or indices. Of any other: index, arange, dtype or flag.
        self.uses: dict[str, set[str]] = defaultdict(set)
        self.ranks: dict[str, int] = {}  # of the parameters that are tensor descriptors
        self.names = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        self.has_dot = any(last_name(call) == "dot" for call in self._calls)
        for call in self._calls:
            called = last_name(call)
            if called in file.functions.keys() - {function.name, *callers} and isinstance(call.func, ast.Name):
                callee = Body(file, file.functions[called], (*callers, function.name))
                self.has_dot |= callee.has_dot
                for parameter, argument in bind(call, callee._parameters).items():
                    self._note(argument, *callee.uses[parameter])
                    if parameter in callee.ranks:
                        self.ranks[ast.unparse(argument)] = callee.ranks[parameter]
            else:
                self._note_call(call, called)
        for node in self._nodes:
            if isinstance(node, ast.Compare) and any(map(self._is_position, [node.left, *node.comparators])):
                self._note_indices(node)
            if isinstance(node, ast.AugAssign) and any(self.uses[root] & ACCESSES for root in self._roots(node.target)):
                self._note_indices(node.value)
            if isinstance(node, ast.If | ast.IfExp):
                tests = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
                for test in tests:
                    self.uses[ast.unparse(test).removeprefix("not ")].add("flag")

    def _note_call(self, call: ast.Call, called: str) -> None:
        arguments = _arguments(call)
        owner = getattr(call.func, "value", None)
        if arguments and (called in ("load", "store") or called.startswith("atomic_")):
            use = called.partition("_")[0]
            for address in (arguments[0], *(keyword.value for keyword in call.keywords if keyword.arg == "mask")):
                self._note_indices(address)
            if owner and self._roots(owner):
                self._note(owner, use)
                if ast.unparse(owner) in self._parameters and isinstance(arguments[0], ast.List):
                    self.ranks[ast.unparse(owner)] = len(arguments[0].elts)
            else:
                self._note(arguments[0], use)
        elif called in _TAKE_INDICES:
            self._note_indices(call)
            for argument in arguments * (called == "arange"):
                self.uses[ast.unparse(argument)].add("arange")
        for argument in [*call.args * (called == "to"), *(one.value for one in call.keywords if one.arg == "dtype")]:
            self.uses[ast.unparse(argument)].add("dtype")

    def _values_of(self, name: str) -> list[ast.expr]:
        return [value for target, value in self._assigned if target == name]

    def _is_position(self, node: ast.expr) -> bool:
        """Whether a value is worked out from the program's place, and from nothing that it loads."""
        reached = [node]
        for value in reached:  # which grows
            names = {inner.id for inner in ast.walk(value) if isinstance(inner, ast.Name)}
            reached += [assigned for name, assigned in self._assigned if name in names and assigned not in reached]
        called = {last_name(inner) for value in reached for inner in ast.walk(value) if isinstance(inner, ast.Call)}
        return "load" not in called and bool(called & _POSITIONS)

    def _note_indices(self, node: ast.AST) -> None:
        """Note what an address, a bound or a mask is worked out from: names, and pointers to indices."""
        if isinstance(node, ast.Call) and last_name(node) == "load" and node.args:
            self._note(node.args[0], "indices")
        elif isinstance(node, ast.Name) and "index" not in self.uses[node.id]:
            self.uses[node.id].add("index")
            for value in self._values_of(node.id):
                self._note_indices(value)
        else:
            for child in ast.iter_child_nodes(node):
                self._note_indices(child)

    def _note(self, pointer: ast.expr, *uses: str) -> None:
        for root in self._roots(pointer):
            self.uses[root].update(uses)

    def _roots(self, node: ast.expr, seen: frozenset[str] = frozenset()) -> list[str]:
        """The parameters that an address may start from. In a sum that is the first which is added as it is."""
        match node:
            case ast.Name(name) if name in self._parameters:
                return [name]
            case ast.Name(name) if name not in seen:
                return [root for value in self._values_of(name) for root in self._roots(value, seen | {name})]
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                first, second = self._roots(left, seen), self._roots(right, seen)
                return second if not first or any("ptr" in root.lower() for root in second) else first
            case ast.Subscript(value):
                return self._roots(value, seen)
            case ast.Call() if last_name(node) in _POINTER_MAKERS and _arguments(node):
                return self._roots(_arguments(node)[0], seen)
        return []

    def steps(self, tiles: list[str]) -> list[str | None]:
        """The tile that each dimension's program id is multiplied by, or None where a program has a row."""
        steps: dict[int, str | None] = {}
        products = [node for node in self._nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
        for call in self._calls:
            axis = next(iter(_arguments(call)), None)
            if last_name(call) == "program_id" and isinstance(axis, ast.Constant) and axis.value in (0, 1, 2):
                ids = {name for name, value in self._assigned if call in ast.walk(value)}
                for product in products:
                    for index, factor in ((product.left, product.right), (product.right, product.left)):
                        if ast.unparse(factor) in tiles and (call in ast.walk(index) or ast.unparse(index) in ids):
                            steps[int(str(axis.value))] = ast.unparse(factor)
                steps.setdefault(int(str(axis.value)), None)
        return [steps.get(axis) for axis in range(max(steps, default=-1) + 1)]

    def compared_with(self, name: str) -> ast.expr | None:
        """The first value that a parameter is tested to be."""
        tests = (node for node in self._nodes if isinstance(node, ast.Compare) and ast.unparse(node.left) == name)
        return next(
            (test.comparators[0] for test in tests if isinstance(test.ops[0], ast.Eq | ast.Is | ast.IsNot)), None
        )


def bind(call: ast.Call, names: list[str]) -> dict[str, ast.expr]:
    """Name the arguments of a call, of a function whose parameters have these names."""
    return dict(zip(names, call.args, strict=False)) | {one.arg: one.value for one in call.keywords if one.arg}

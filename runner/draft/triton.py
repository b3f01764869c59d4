"""Drafts for Triton kernels. Their parameters have no types, so each is judged by what the kernel does with it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.draft.draft import GUESS, STRIDE, Draft, Line, usual_number
from runner.draft.launch_site import AS_LAUNCHED, LaunchSite
from runner.draft.python import INDICES, Parameter, PythonFile, last_name, parameters_of
from runner.expressions import names_in

_POINTER_MAKERS = ("make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous")
_TILE = re.compile(r"block|tile|chunk|^B[A-Z]$", re.IGNORECASE)
_SETTINGS = {r"group_(size_)?m": 8, r"\w*stages|\w*unroll\w*": 2, r"split_?k": 1, r"num_sms?": "sm_count"}
_FLAG = re.compile(r"(is|has|use|even|do|return|store)_", re.IGNORECASE)
_BOX = [64, 64]


def _assignments(scope: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                are_paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                pairs = zip(target.elts, node.value.elts, strict=False) if are_paired else [(target, node.value)]  # type: ignore[attr-defined]
                yield from ((name.id, value) for name, value in pairs if isinstance(name, ast.Name))


class _Body:
    """What a kernel, with the functions of its file that it calls, does with each parameter."""

    def __init__(self, file: PythonFile, function: ast.FunctionDef, callers: tuple[str, ...] = ()) -> None:
        self._parameters = [parameter.name for parameter in parameters_of(function)]
        self._assigned = list(_assignments(function))
        self.nodes = [node for statement in function.body for node in ast.walk(statement)]
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.uses: dict[str, set[str]] = defaultdict(set)  # load, store, atomic, descriptor, arange, dtype or flag
        self.has_dot = any(last_name(call) == "dot" for call in self.calls)
        for call in self.calls:
            called = last_name(call)
            if called in file.functions.keys() - {function.name, *callers} and isinstance(call.func, ast.Name):
                callee = _Body(file, file.functions[called], (*callers, function.name))
                self.has_dot |= callee.has_dot
                for parameter, argument in _bind(call, callee._parameters).items():
                    self._note(argument, *callee.uses[parameter])
            else:
                self._note_call(call, called)
        for node in self.nodes:
            if isinstance(node, ast.If | ast.IfExp):
                tests = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
                for test in tests:
                    self.uses[ast.unparse(test).removeprefix("not ")].add("flag")

    def _note_call(self, call: ast.Call, called: str) -> None:
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        owner = getattr(call.func, "value", None)
        if arguments and (called in ("load", "store") or called.startswith("atomic_")):
            use = called.partition("_")[0]
            if owner and self._roots(owner):
                self._note(owner, use, *["descriptor"] * (ast.unparse(owner) in self._parameters))
            else:
                self._note(arguments[0], use)
        elif called == "arange":
            for node in ast.walk(call):
                self.uses[getattr(node, "id", "")].add("arange")
        for argument in [*call.args * (called == "to"), *(one.value for one in call.keywords if one.arg == "dtype")]:
            self.uses[ast.unparse(argument)].add("dtype")

    def _note(self, pointer: ast.expr, *uses: str) -> None:
        for root in self._roots(pointer):
            self.uses[root].update(uses)

    def _roots(self, node: ast.expr, seen: frozenset[str] = frozenset()) -> list[str]:
        """The parameters that an address may start from. In a sum that is the first which is added as it is."""
        match node:
            case ast.Name(name) if name in self._parameters:
                return [name]
            case ast.Name(name) if name not in seen:
                values = (value for target, value in self._assigned if target == name)
                return [root for value in values for root in self._roots(value, seen | {name})]
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                first, second = self._roots(left, seen), self._roots(right, seen)
                return second if not first or any("ptr" in root.lower() for root in second) else first
            case ast.Subscript(value):
                return self._roots(value, seen)
            case ast.Call() if last_name(node) in _POINTER_MAKERS:
                return self._roots([*node.args, *(keyword.value for keyword in node.keywords)][0], seen)
        return []

    def steps(self, tiles: list[str]) -> list[str | None]:
        """The tile that each dimension's program id is multiplied by, or None where a program has a row."""
        steps: dict[int, str | None] = {}
        products = [node for node in self.nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
        for call in self.calls:
            axis = [*call.args, *(keyword.value for keyword in call.keywords), None][0]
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
        tests = (node for node in self.nodes if isinstance(node, ast.Compare) and ast.unparse(node.left) == name)
        return next(
            (test.comparators[0] for test in tests if isinstance(test.ops[0], ast.Eq | ast.Is | ast.IsNot)), None
        )


def _bind(call: ast.Call, names: list[str]) -> dict[str, ast.expr]:
    return dict(zip(names, call.args, strict=False)) | {one.arg: one.value for one in call.keywords if one.arg}


def _chosen_by_decorators(file: PythonFile, kernel: ast.FunctionDef) -> set[str]:
    """The parameters that an autotuner or a heuristic gives their values."""
    defined: dict[str, ast.AST] = {**dict(_assignments(ast.Module(file.statements, []))), **file.functions}
    chosen: set[str] = set()
    for decorator in kernel.decorator_list:
        if last_name(decorator) in ("autotune", "heuristics") and isinstance(decorator, ast.Call):
            given = _bind(decorator, ["configs"])
            reached: list[ast.AST] = [given.get("configs") or given.get("values") or decorator]
            for node in reached:  # which grows
                names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
                reached += [defined[name] for name in names & defined.keys() if defined[name] not in reached]
            nodes = [inner for node in reached for inner in ast.walk(node)]
            keys = [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys]
            own = {str(key.value) for key in keys if isinstance(key, ast.Constant)}
            own |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
            tiles = {parameter.name for parameter in parameters_of(kernel) if _TILE.search(parameter.name)}
            chosen |= own or tiles  # the configs come from another file
    return chosen


def _launch_in(file: PythonFile, kernel: ast.FunctionDef) -> tuple[LaunchSite, ast.expr | None, dict[str, ast.expr]]:
    """The file's first launch of a kernel, with its grid and its arguments."""
    top = ast.Module([node for node in file.statements if isinstance(node, ast.Assign | ast.AnnAssign)], [])
    values = {name: value.args[0] if last_name(value) == "constexpr" else value for name, value in _assignments(top)}  # type: ignore[attr-defined]
    for scope in (*(node for node in ast.walk(file.tree) if isinstance(node, ast.FunctionDef)), file.tree):
        for call in ast.walk(scope):
            match call:
                case ast.Call(ast.Subscript(ast.Name(kernel.name), grid)):
                    local: dict[str, ast.expr | None] = {}
                    if isinstance(scope, ast.FunctionDef):
                        local = {parameter.name: parameter.default for parameter in parameters_of(scope)}
                        local |= _assignments(scope)
                    names = [parameter.name for parameter in parameters_of(kernel)]
                    return LaunchSite({**values, **local}.get), grid, _bind(call, names)
    return LaunchSite(values.get), None, {}


class _Drafter:
    """Makes the draft of one kernel."""

    def __init__(self, file: PythonFile, name: str, folder: Path) -> None:
        kernel = file.functions[name]
        self.draft = Draft("triton", folder)
        self.draft.keys["call"] = Line(f"{self.draft.path(file.path)}:{name}")
        self._body = _Body(file, kernel)
        self._site, self._grid, self._passed = _launch_in(file, kernel)
        self._parameters = parameters_of(kernel)
        self._chosen = _chosen_by_decorators(file, kernel)
        self._tiles = [
            parameter.name
            for parameter in self._parameters
            if "constexpr" in parameter.annotation and _TILE.search(parameter.name)
        ]

    def _tensor(self, name: str) -> str:
        uses = self._body.uses[name]
        fill = "zeros" if "atomic" in uses else "output" if "store" in uses and "load" not in uses else None
        dtype = (
            "int32" if INDICES.search(name) else self.draft.dtype_axis("float16" if self._body.has_dot else "float32")
        )
        name = self.draft.tensor(re.sub(r"(?i)(?<=\w)_ptrs?$", "", name), dtype=dtype, fill=fill)
        if "store" in uses and not fill:
            self.draft.outputs.append(name)
        return f"tensor_map({name}, {_BOX})" if "descriptor" in uses else name

    def _setting(self, parameter: Parameter) -> Line | None:
        """Guess a parameter that is neither a tensor, a tile nor a size. None if it may be one of the last two."""
        name, uses = parameter.name, self._body.uses[parameter.name]
        if "dtype" in uses or "dtype" in name.lower():
            return Line("float32", GUESS)
        if STRIDE.search(name) or name in self._tiles:
            return None
        launched = self._site.expression(self._passed.get(name))
        is_constant = "constexpr" in parameter.annotation
        if isinstance(launched, bool | float) or (is_constant and launched is not None and not names_in(launched)):
            return Line(launched, AS_LAUNCHED)
        if (default := self._site.expression(parameter.default)) is not None:
            return Line(default, "its default")
        if "flag" in uses or _FLAG.match(name):
            return Line(False, GUESS)
        if is_constant and (tested := self._body.compared_with(name)):
            return Line(self._site.expression(tested), f"{GUESS}: a value that the kernel tests for")
        values = [value for names, value in _SETTINGS.items() if re.fullmatch(names, name.lower())]
        values += [usual_number(name), 1.0 if re.search(r"fp\d|float", parameter.annotation) else None]
        return next((Line(value, GUESS) for value in values if value is not None), None)

    def _tile(self, parameter: Parameter, launched: Any, steps: list[str | None]) -> Line:
        name = parameter.name
        if launched is not None:
            return Line(launched, AS_LAUNCHED)
        if (default := self._site.expression(parameter.default)) is not None:
            return Line(default, "its default")
        if self._body.has_dot or (len(self._tiles) > 1 and name in steps) or len(self._tiles) > 2:
            return Line(32, GUESS)
        if None in steps and name not in steps:
            return Line(f"next_pow2({self.draft.sizes[-1]})", f"{GUESS}: a whole row")
        return Line(1024, GUESS)

    def _add_grid(self, steps: list[str | None]) -> None:
        draft, grid = self.draft, self._site.expression(self._grid)
        known = {*draft.sizes, *(parameter.name for parameter in self._parameters)}
        if grid is not None and names_in(grid) & {*draft.sizes} and names_in(grid) <= known:
            line = Line(grid, AS_LAUNCHED)
        elif draft.is_matmul and len(steps) == 1 and len(self._tiles) > 1:
            tiled = zip(draft.sizes_called("mn"), self._tiles, strict=False)
            line = Line(" * ".join(f"ceil({size} / {tile})" for size, tile in tiled), f"{GUESS}: a block for each tile")
        else:
            line = draft.grid(steps)
        draft.section("launch")["grid"] = line

    def fill(self) -> Draft:
        draft, body = self.draft, self._body
        given = [parameter for parameter in self._parameters if parameter.name not in self._chosen]
        lines: dict[str, Line] = {}
        for parameter in given:
            name, is_constant = parameter.name, "constexpr" in parameter.annotation
            is_named_so = re.search(r"(?i)(^|_)ptr|pointer|tensor", f"{name} {parameter.annotation}")
            if (
                not is_constant
                and (body.uses[name] & {"load", "store", "atomic"} or is_named_so)
                and not STRIDE.search(name)
            ):
                lines[name] = Line(self._tensor(name))
            elif setting := self._setting(parameter):
                lines[name] = setting if is_constant else Line(draft.add("let", name, *setting))
            elif name not in self._tiles:
                lines[name] = Line(draft.size(name, _BOX[0]) if "arange" in body.uses[name] else draft.integer(name))
                self._site.passes(self._passed.get(name), lines[name].value)
        steps = body.steps(self._tiles)
        launched = {name: self._site.expression(self._passed.get(name)) for name in self._tiles}
        for name in self._tiles:
            self._site.passes(self._passed.get(name), name)
        self._add_grid(steps)
        if any("descriptor" in uses for uses in body.uses.values()):
            draft.grid([1, 1])  # which sees to it that tensors have two dimensions, as the box has

        args: list[Any] = []
        for parameter in given:
            name = parameter.name
            if "constexpr" not in parameter.annotation and self._parameters.index(parameter) == len(args):
                args.append(lines[name].value)
                continue
            draft.section("kwargs")[name] = lines.get(name) or self._tile(parameter, launched[name], steps)
        draft.keys["args"] = Line(args)
        return draft


def draft_triton(file: PythonFile, name: str, folder: Path) -> Draft:
    """Draft the benchmark of a @triton.jit kernel."""
    return _Drafter(file, name, folder).fill()

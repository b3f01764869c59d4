"""Drafts for Triton kernels. The file is read and never run."""

import ast
import re
from collections import Counter
from pathlib import Path
from typing import Any

from runner.draft.draft import GUESS, ITS_DEFAULT, STRIDE, TILE, Draft, Line, Use, usual_number
from runner.draft.launch_site import AS_LAUNCHED, LaunchSite
from runner.draft.python import INDICES, SIZE, Parameter, PythonFile, last_name, parameters_of
from runner.draft.triton_body import ACCESSES, Body, assignments, bind
from runner.expressions import names_in

_SETTINGS = {r"group_(size_)?m": 8, r"\w*stages|\w*unroll\w*": 2, r"split_?k": 1, r"num_sms?": "sm_count"}
_FLAG = re.compile(r"(is|has|use|even|do|return|store)_", re.IGNORECASE)
_SIDE = 32  # of a tile that has several dimensions


def _chosen_by_decorators(file: PythonFile, kernel: ast.FunctionDef) -> set[str]:
    """The parameters that an autotuner or a heuristic gives their values."""
    defined: dict[str, ast.AST] = {**dict(assignments(ast.Module(file.statements, []))), **file.functions}
    chosen: set[str] = set()
    for decorator in kernel.decorator_list:
        if last_name(decorator) in ("autotune", "heuristics") and isinstance(decorator, ast.Call):
            given = bind(decorator, ["configs"])
            reached: list[ast.AST] = [given.get("configs") or given.get("values") or decorator]
            for node in reached:  # which grows
                names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
                reached += [defined[name] for name in names & defined.keys() if defined[name] not in reached]
            nodes = [inner for node in reached for inner in ast.walk(node)]
            keys = [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys]
            own = {str(key.value) for key in keys if isinstance(key, ast.Constant)}
            own |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
            tiles = {parameter.name for parameter in parameters_of(kernel) if TILE.search(parameter.name)}
            chosen |= own or tiles  # the configs come from another file
    return chosen


def _set_once(scope: ast.Module | ast.FunctionDef) -> dict[str, ast.expr | None]:
    """The names that a scope binds. Only one that is bound once, and not in a loop's head, has a value."""
    parameters = parameters_of(scope) if isinstance(scope, ast.FunctionDef) else []
    own: list[ast.AST] = [*scope.body]
    for node in own:  # which grows
        own += () if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda) else ast.iter_child_nodes(node)
    stores = (node for node in own if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store))
    counts = Counter(ast.unparse(node).partition("[")[0] for node in stores)
    counts.update(parameter.name for parameter in parameters)
    shared = {name for node in ast.walk(scope) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    plain = ast.Module([node for node in own if isinstance(node, ast.Assign | ast.AnnAssign)], [])
    values = {**{parameter.name: parameter.default for parameter in parameters}, **dict(assignments(plain))}
    return {name: values.get(name) if count == 1 and name not in shared else None for name, count in counts.items()}


def _launch_in(file: PythonFile, kernel: ast.FunctionDef) -> tuple[LaunchSite, ast.expr | None, dict[str, ast.expr]]:
    """The file's first launch of a kernel, with its grid and its arguments."""
    values = _set_once(file.tree)
    functions = [node for node in ast.walk(file.tree) if isinstance(node, ast.FunctionDef)]
    for call in (node for scope in (*functions, file.tree) for node in ast.walk(scope)):
        match call:
            case ast.Call(ast.Subscript(ast.Name(kernel.name), grid)):
                for function in functions:  # the outermost first
                    values |= _set_once(function) if call in ast.walk(function) else {}
                names = [parameter.name for parameter in parameters_of(kernel)]
                return LaunchSite(values.get), grid, bind(call, names)
    return LaunchSite(values.get), None, {}


class _Drafter:
    """Makes the draft of one kernel."""

    def __init__(self, file: PythonFile, name: str, folder: Path) -> None:
        kernel = file.functions[name]
        self.draft = Draft("triton", folder)
        self.draft.keys["call"] = Line(f"{self.draft.path(file.path)}:{name}")
        self._body = Body(file, kernel)
        self._site, self._grid, self._passed = _launch_in(file, kernel)
        self._parameters = parameters_of(kernel)
        self._chosen = _chosen_by_decorators(file, kernel)
        self._tiles = [
            parameter.name
            for parameter in self._parameters
            if "constexpr" in parameter.annotation and TILE.search(parameter.name)
        ]

    def _is_pointer(self, parameter: Parameter) -> bool:
        is_named_so = re.search(r"(?i)(^|_)ptr|pointer|tensor", f"{parameter.name} {parameter.annotation}")
        is_used_so = self._body.uses[parameter.name] & ACCESSES
        return bool(is_used_so or is_named_so) and not STRIDE.search(parameter.name)

    def _tensor(self, name: str) -> str:
        uses, rank = self._body.uses[name], self._body.ranks.get(name, 0)
        use: Use = "read" if "store" not in uses else "changed in place" if "load" in uses else "written"
        floats = "float16" if self._body.has_dot else "float32"
        has_indices = "indices" in uses or (INDICES.search(name) and use != "written")
        dtype = "int32" if has_indices else self.draft.dtype_axis(floats)
        name = self.draft.tensor(
            re.sub(r"(?i)(?<=\w)_ptrs?$", "", name),
            "added to" if "atomic" in uses else use,
            (["dtype"] if dtype == "int32" else []) + (["box"] if rank else []),
            rank=rank,
            dtype=dtype,
        )
        return f"tensor_map({name}, {([1] * rank + [_SIDE] * 2)[-rank:]})" if rank else name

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
            return Line(default, ITS_DEFAULT)
        if "flag" in uses or _FLAG.match(name):
            return Line(False, GUESS)
        if is_constant and (tested := self._body.compared_with(name)):
            return Line(self._site.expression(tested), f"{GUESS}: a value that the kernel tests for")
        values = [value for names, value in _SETTINGS.items() if re.fullmatch(names, name.lower())]
        values.append(usual_number(name))
        if "float" in parameter.annotation or ("index" not in uses and name in self._body.names):
            values.append(1024 if SIZE.fullmatch(name.lower()) else 1.0)
        return next((Line(value, GUESS) for value in values if value is not None), None)

    def _tile(self, parameter: Parameter, launched: Any, steps: list[str | None]) -> Line:
        name = parameter.name
        if launched is not None:
            return Line(launched, AS_LAUNCHED)
        if (default := self._site.expression(parameter.default)) is not None:
            return Line(default, ITS_DEFAULT)
        if self._body.has_dot or (len(self._tiles) > 1 and name in steps) or len(self._tiles) > 2:
            return Line(_SIDE, GUESS)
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
            if not is_constant and self._is_pointer(parameter):
                lines[name] = Line(self._tensor(name))
            elif setting := self._setting(parameter):
                lines[name] = setting if is_constant else Line(draft.add("let", name, *setting))
            elif name not in self._tiles:
                is_in_dot = body.has_dot and "arange" in body.uses[name]  # as a head's dimension is
                lines[name] = Line(draft.size(name, 64) if is_in_dot else draft.integer(name))
                self._site.passes(self._passed.get(name), lines[name].value)
        steps = body.steps(self._tiles)
        launched = {name: self._site.expression(self._passed.get(name)) for name in self._tiles}
        for name in self._tiles:
            self._site.passes(self._passed.get(name), name)
        self._add_grid(steps)

        args: list[Any] = []
        for parameter in given:
            name = parameter.name
            is_named = name in lines and not lines[name].comment  # its value is under `axes`, `let` or `tensors`
            if is_named and self._parameters.index(parameter) == len(args):
                args.append(lines[name].value)
                continue
            draft.section("kwargs")[name] = lines.get(name) or self._tile(parameter, launched[name], steps)
        draft.keys["args"] = Line(args)
        return draft


def draft_triton(file: PythonFile, name: str, folder: Path) -> Draft:
    """Draft the benchmark of a @triton.jit kernel."""
    return _Drafter(file, name, folder).fill()

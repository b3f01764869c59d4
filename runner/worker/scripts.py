"""Loading a Triton kernel from a script, without the lines that run the script's own tests and benchmarks.

The file runs one top-level statement at a time. A statement is left out if it launches a kernel, fails, or uses what
one that was left out would have made. It is never left out if it could change what the kernel is made of or reads.
"""

import __future__

import ast
import dis
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from runner import triton_internals
from runner.errors import BadValue
from runner.installed import file_of
from runner.results.warnings import CaseWarning, warning
from runner.worker.loaded_code import is_users
from runner.worker.state import PLAIN, nodes

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DECLARATIONS = (*_FUNCTIONS, ast.Import, ast.ImportFrom)
_LAUNCHING = ("warmup", "best_config", "do_bench", "do_bench_cudagraph")  # beside kernel[grid](...)
_UNTRACEABLE = {"globals", "vars", "exec", "eval", "setattr"}
_IMMUTABLE_TYPES = ("constexpr", "dtype", "device")  # of Triton and torch
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def _global_names(code: CodeType, operations: Collection[str], nested: bool) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    inner = (constant for constant in code.co_consts if nested and isinstance(constant, CodeType))
    return names.union(*(_global_names(constant, operations, nested) for constant in inner))


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a statement, but not the bodies of the functions that it defines."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, _FUNCTIONS) and child in node.body):
            yield from _run_at_once(child)


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _names_among(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _changed_in_place(node: ast.AST) -> set[str]:
    """The name at the root of what a node assigns to, as in `a.b[0] = 1`, or of the environment that it updates."""
    is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    sets_variable = isinstance(node, ast.Attribute) and _last_name(node.value) == "environ" and node.attr != "get"
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _names_among([node]) if is_store or sets_variable else set()


class _Statement:
    """A top-level statement, with what it and the functions in it do to the module's names."""

    def __init__(self, node: ast.stmt, code: CodeType) -> None:
        self.node, self.code = node, code
        whole, at_once = list(ast.walk(node)), list(_run_at_once(node))
        self.binds = _global_names(code, ("STORE_NAME", "DELETE_NAME", "STORE_GLOBAL"), nested=False)
        self.rebinds = _global_names(code, ("STORE_GLOBAL", "DELETE_GLOBAL"), nested=True)
        self.reads = _global_names(code, ("LOAD_NAME", "LOAD_GLOBAL"), nested=True)
        self.reads_at_once = self.reads & _names_among(at_once)
        bodies = [part for inner in whole if isinstance(inner, _FUNCTIONS) for part in inner.body]
        bodies += [inner.body for inner in whole if isinstance(inner, ast.Lambda)]  # type: ignore[misc]
        self.defines_code = bool(bodies)
        self.reads_later = self.reads & _names_among(inner for body in bodies for inner in ast.walk(body))
        self.stores = self.reads & set().union(*map(_changed_in_place, whole))
        self.calls = not isinstance(node, _FUNCTIONS) and any(isinstance(inner, ast.Call) for inner in at_once)
        stops = (isinstance(inner, ast.Raise | ast.Assert) or _last_name(inner) == "exit" for inner in at_once)
        self.is_guard = any(stops)
        self.is_augmented = any(isinstance(inner, ast.AugAssign) for inner in at_once)
        self.is_for_main = isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS
        self.is_untraceable = bool(self.reads & _UNTRACEABLE) or "*" in {getattr(part, "name", "") for part in whole}
        launches = [inner.func for inner in whole if isinstance(inner, ast.Call)]
        launches = [inner for inner in launches if isinstance(inner, ast.Subscript)]
        launches += [inner for inner in whole if isinstance(inner, ast.expr) and _last_name(inner) in _LAUNCHING]
        self.launches = bool(launches)
        launched = {getattr(inner, "value", None) for inner in launches}
        self.handles = self.reads & _names_among(inner for inner in whole if inner not in launched)


def _statements(source: bytes, path: str) -> list[_Statement]:
    flags, statements = 0, []
    for index, node in enumerate(ast.parse(source, path).body):
        if index and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue  # compiled alone, a text would become the module's docstring
        code = compile(ast.Module([node], []), path, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        statements.append(_Statement(node, code))
    return statements


def _is_immutable(value: object) -> bool:
    """Whether only an assignment to one of its attributes could change a value."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    is_plain = isinstance(value, numbers.Number | str | bytes | range | type | ModuleType | None)
    return is_plain or inspect.isroutine(value) or type(value).__name__ in _IMMUTABLE_TYPES


class _Script:
    """One run of a file, for the sake of a kernel and of other names in it."""

    def __init__(self, statements: list[_Statement], module: ModuleType, wanted: Sequence[str]) -> None:
        self._statements, self._module, self._values = statements, module, vars(module)
        self._kernel = wanted[0]
        self._sources, self._live = self._needs_of(wanted)
        self._kernel_sources, self._kernel_live = self._needs_of(wanted[:1])
        self._missing: set[str] = set()  # names that a statement which was left out would have set or filled
        self.left_out: dict[_Statement, BaseException | None] = {}

    def _needs_of(self, names: Sequence[str]) -> tuple[set[str], set[str]]:
        """All that these names are made from, and the part of it that is read only once they are called."""
        makers = self._behind(names, lambda _: True)
        sources = set(names).union(*(maker.reads for maker in makers))
        return sources, set(names).union(*(maker.reads_later for maker in makers))

    def _behind(self, names: Iterable[str], follows: Callable[[str], bool]) -> set[_Statement]:
        """The statements that set these names, those that set what they read, and so on."""
        reached: set[_Statement] = set()
        while names := set(filter(follows, names)):
            new = {other for other in self._statements if (other.binds | other.rebinds) & names} - reached
            reached |= new
            names = set().union(*(other.reads for other in new))
        return reached

    def _is_kernel(self, name: str) -> bool:
        return triton_internals.is_kernel(self._values.get(name))

    def _code_run_by(self, statement: _Statement) -> set[_Statement]:
        """A statement, and those whose functions it may call. A kernel's body changes nothing in Python."""
        called = self._behind(statement.reads_at_once, lambda name: not self._is_kernel(name))
        own = set() if isinstance(statement.node, _FUNCTIONS) else {statement}
        return own | {other for other in called if statement.calls and other.defines_code}

    def _users_module_of(self, name: str) -> ModuleType | None:
        """The other module of the user's that a name's value is, or comes from."""
        value = self._values.get(name)
        value = triton_internals.python_function(value) if self._is_kernel(name) else value
        owner = value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))
        return owner if owner is not self._module and (path := file_of(owner)) and is_users(path) else None

    def _may_change_sources(self, statement: _Statement, code: set[_Statement]) -> bool:
        """Whether a statement could change in place what the wanted names are made from, or a library's setting."""
        if not (statement.calls or statement.stores or statement.is_untraceable or statement.is_augmented):
            return False
        sources = self._sources & self._values.keys()
        aliased = self._behind(statement.reads_at_once, lambda name: not self._is_kernel(name))
        reads = set().union(*(other.reads for other in code | aliased))
        handled = set().union(*(other.handles for other in code | aliased))
        stores = set().union(*(other.stores for other in code))
        imported = {name for other in self._statements if isinstance(other.node, _DECLARATIONS) for name in other.binds}
        return (
            any(other.is_untraceable for other in code)
            or bool(stores & (sources | imported))
            or any(name in handled for name in reads & sources if self._is_kernel(name))
            or any(not (self._is_kernel(name) or _is_immutable(self._values[name])) for name in reads & sources)
            or (any(map(self._users_module_of, sources)) and any(map(self._users_module_of, reads)))
        )

    def _required(self) -> set[_Statement]:
        """The statements that set a name which is needed after them."""
        names, required = set(self._live), set()
        for statement in reversed(self._statements):
            if self._sets(statement) & names:
                required.add(statement)
                names |= statement.reads.union(*(other.reads for other in self._code_run_by(statement)))
        return required

    def _sets(self, statement: _Statement) -> set[str]:
        return statement.binds.union(*(other.rebinds for other in self._code_run_by(statement) if statement.calls))

    def _kernel_state(self) -> object:
        """A summary of what the kernel is made from. A kernel's own caches are not in it, since launches fill them."""
        names = sorted(self._kernel_sources & self._values.keys())
        modules = [vars(module) for module in map(self._users_module_of, names) if module]
        values = [
            *(self._values[name] for name in names),
            *(own[name] for own in modules for name in own if name[:2] != "__"),
        ]
        reads_variables = bool({"os", "environ"} & self._kernel_sources)
        variables = {name: text for name, text in os.environ.items() if reads_variables or name.startswith("TRITON_")}
        data = [value for value in values if not triton_internals.is_kernel(value)]
        parts = [node.value for value in data for node in nodes(value)]
        return variables, [repr(part) if type(part) in PLAIN else id(part) for part in parts]

    def _refuse_assignments(self, statement: _Statement, code: set[_Statement]) -> None:
        """Refuse a part of the script's own run that assigns to what the kernel reads."""
        assigned = (self._sets(statement) - {self._kernel}).union(*(other.stores for other in code))
        if changed := assigned & self._kernel_live - {"os"}:
            raise _unknown(statement, f"changes {min(changed)} as a part of the script's own run")

    def _leave_out(self, statement: _Statement, error: BaseException | None = None) -> None:
        self.left_out[statement] = error
        unset = self._sets(statement)
        held = statement.reads_at_once & self._values.keys() - self._sources
        self._missing |= unset | {name for name in held if hasattr(type(self._values[name]), "shape")}
        for name in unset:  # so that nothing can use an earlier value in its place
            self._values.pop(name, None)

    def _execute(self, statement: _Statement, may_fail: bool) -> None:
        try:
            exec(statement.code, self._values)
            self._missing -= statement.binds
        except (Exception, SystemExit) as error:
            if not may_fail:
                raise
            self._leave_out(statement, error)

    def run(self) -> None:
        required = self._required()
        last_required = max((other.node.lineno for other in required), default=0)
        # A value that is computed may depend on any line above it, as through a random generator or a file.
        last_computed = max((other.node.lineno for other in required if other.calls), default=0)
        has_launched = False  # the kernel, so that it has had its author's values
        for statement in self._statements:
            code, line = self._code_run_by(statement), statement.node.lineno
            reads = statement.reads_at_once.union(*(other.reads for other in code))
            launches = statement.calls and any(other.launches for other in code)
            has_launched |= launches and self._kernel in reads & self._values.keys()
            has_launched &= self._kernel not in statement.binds
            if has_launched or statement.is_for_main:
                self._refuse_assignments(statement, code)
            is_needed = statement in required or self._may_change_sources(statement, code)
            if statement.is_for_main:
                self._execute(statement, may_fail=False)  # for its `else`
                if is_needed:
                    self.left_out[statement] = None
            elif (lacks := reads & self._missing) and is_needed:
                cause = next(filter(None, self.left_out.values()), None)
                problem = f"may bear on the kernel, and needs {min(lacks)} from a line that was left out"
                raise _unknown(statement, problem + (f" ({cause})" if cause else "")) from cause
            elif lacks or (launches and not is_needed and line > last_computed):
                self._leave_out(statement)
            else:
                before = has_launched and is_needed and self._kernel_state()
                self._execute(statement, may_fail=not (is_needed or (statement.is_guard and line < last_required)))
                if before and before != self._kernel_state():
                    raise _unknown(statement, "changes what the kernel reads as a part of the script's own run")


def _unknown(statement: _Statement, problem: str) -> BadValue:
    where = f"line {statement.node.lineno} of {Path(statement.code.co_filename).name}"
    return BadValue(f"{where} {problem}, so the kernel's values are not known. Set them once, above any launch")


class ScriptLoader(SourceFileLoader):
    """Loads a file for the `wanted` names in it, the kernel first, and adds to `warnings` what it has left out."""

    def __init__(self, name: str, path: str, wanted: Sequence[str], warnings: list[CaseWarning]) -> None:
        super().__init__(name, path)
        self._wanted, self._warnings = wanted, warnings

    def exec_module(self, module: ModuleType) -> None:
        self.get_code(module.__name__)  # which records the file among the code that was run
        statements = _statements(self.get_data(self.path), self.path)
        script = _Script(statements, module, self._wanted)
        script.run()
        if script.left_out:
            self._warnings.append(_describe(statements, script.left_out, Path(self.path).name))


def _describe(statements: list[_Statement], left_out: dict[_Statement, Any], name: str) -> CaseWarning:
    """Name the lines that were left out, with neighbours as one range, and the first error among them."""
    spans: list[list[int]] = []
    for before, statement in zip([None, *statements], statements, strict=False):
        if statement in left_out:
            start = spans.pop()[0] if before in left_out else statement.node.lineno
            spans.append([start, statement.node.end_lineno or start])
    lines = ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in spans)
    errors = (
        f". Line {statement.node.lineno} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        for statement, error in left_out.items()
        if error
    )
    return warning("script_left_out", name=name, lines=lines, error=next(errors, ""))

"""Loading a Triton kernel from a script, without the lines that run the script's own tests and benchmarks.

The file runs one top-level statement at a time. A statement is left out if it launches a kernel, fails, or uses what
one that was left out would have made. It is never left out if it could change what the kernel is made of or reads.
What is under `__main__` cannot run, so there the same suspicion is a refusal. A script is also refused if it changes
what the kernel reads once it has begun to launch it, even if it then restores that.
"""

import __future__

import ast
import dis
import importlib.util
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from runner import triton_internals
from runner.errors import BadValue
from runner.installed import file_of
from runner.results.warnings import CaseWarning, warning
from runner.worker.loaded_code import is_users
from runner.worker.state import PLAIN, TooLarge, nodes

HAD_TO_RUN = "kernrig cannot leave out"  # how the note on a statement's error begins

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DECLARATIONS = (*_FUNCTIONS, ast.Import, ast.ImportFrom)
_LAUNCHING = ("warmup", "best_config", "do_bench", "do_bench_cudagraph")  # beside kernel[grid](...)
_CHANGING_METHODS = ("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "reverse")
_UNTRACEABLE = {"globals", "locals", "exec", "eval", "setattr", "delattr"}
_WAYS_TO_NAMES = ("modules", "__globals__", "f_globals")
_WAYS_TO_ATTRIBUTES = ("vars", "__dict__", "__setattr__", "__init__")
_CONSTEXPRS_OWN = "value"  # the attribute that is feared where the code does not show which it sets
_IMMUTABLE_TYPES = ("constexpr", "dtype", "device")  # of Triton and torch
_MAIN_CURE = "Move that code, or name the kernel as module:name to take those of a plain import"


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
    """The name at the root of what a node changes, as in `a.b[0] = 1`, `a.append(1)` or `os.environ.update()`."""
    is_store = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    sets_variable = isinstance(node, ast.Attribute) and _last_name(node.value) == "environ" and node.attr != "get"
    is_store |= isinstance(node, ast.Attribute) and node.attr in _CHANGING_METHODS
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _names_among([node]) if is_store or sets_variable else set()


def _reaches_names(node: ast.AST) -> bool:
    """Whether a node may give a module's names, as `sys.modules` and `vars()` do."""
    if isinstance(node, ast.Call):
        return _last_name(node.func) == "vars" and not node.args
    return isinstance(node, ast.Attribute) and node.attr in _WAYS_TO_NAMES


def _attribute_set_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return node.attr
    return _CONSTEXPRS_OWN if _last_name(node) in _WAYS_TO_ATTRIBUTES else None


def _looked_up_by(node: ast.AST) -> list[ast.expr]:
    """What a node only looks into, as in `a.get(b)`, `a[b]` or `b in a`."""
    match node:
        case ast.Attribute(value, "get") | ast.Subscript(value, _, ast.Load()):
            return [value]
    return node.comparators if isinstance(node, ast.Compare) else []


def _imported_by(node: ast.AST) -> list[str]:
    """The top-level packages that a node imports. A relative import gives an empty name."""
    if isinstance(node, ast.ImportFrom):
        return ["" if node.level else str(node.module).partition(".")[0]]
    return [alias.name.partition(".")[0] for alias in node.names] if isinstance(node, ast.Import) else []


def _is_users_package(name: str) -> bool:
    if not name:
        return True
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    places = spec and (spec.submodule_search_locations or ([spec.origin] if spec.has_location else []))
    return any(is_users(str(place)) for place in places or ())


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
        self.texts = {inner.value for inner in whole if isinstance(inner, ast.Constant) and type(inner.value) is str}
        self.imports = {name for inner in whole for name in _imported_by(inner)}
        self.imports_all = "*" in {getattr(inner, "name", "") for inner in whole}
        self.is_untraceable = bool(self.reads & _UNTRACEABLE) or any(map(_reaches_names, whole))
        self.is_untraceable |= self.imports_all or "__main__" in self.imports
        self.attributes = set(filter(None, map(_attribute_set_by, whole)))  # which it sets, of whatever object
        self.changes_without_calls = bool(self.stores or self.imports or self.attributes)
        looked_up = {part for inner in whole for part in _looked_up_by(inner)}
        self.sets_variables = any(_last_name(inner) in ("environ", "putenv") for inner in {*whole} - looked_up)
        launches = [inner.func for inner in whole if isinstance(inner, ast.Call)]
        launches = [inner for inner in launches if isinstance(inner, ast.Subscript)]
        launches += [inner for inner in whole if isinstance(inner, ast.expr) and _last_name(inner) in _LAUNCHING]
        self.launches = bool(launches)
        launched = {getattr(inner, "value", None) for inner in launches}
        launched |= {inner.func for inner in whole if isinstance(inner, ast.Call)}
        self.handles = self.reads & _names_among({*whole} - launched)  # which it does more with than launch or call


def _statements(source: bytes, path: str) -> list[_Statement]:
    flags, statements = 0, []
    for index, node in enumerate(ast.parse(source, path).body):
        if index and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue  # compiled alone, a text would become the module's docstring
        code = compile(ast.Module([node], []), path, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        statements.append(_Statement(node, code))
    return statements


def _is_immutable(value: object, attributes: set[str]) -> bool:
    """Whether a value is safe from code that has it, and that sets only these attributes of anything."""
    if isinstance(value, tuple | frozenset):
        return all(_is_immutable(item, attributes) for item in value)
    if isinstance(value, type) or inspect.isroutine(value):
        module = str(getattr(value, "__module__", ""))
        if module in sys.modules and not ((path := file_of(sys.modules[module])) and is_users(path)):
            return True  # a library's, whereas a method may change a class of the user's
    if inspect.isroutine(value) or type(value).__name__ in _IMMUTABLE_TYPES:
        return attributes.isdisjoint(dir(value))
    return isinstance(value, numbers.Number | str | bytes | range | ModuleType | None)


class _Script:
    """One run of a file, for the sake of a kernel and of other names in it."""

    def __init__(self, statements: list[_Statement], module: ModuleType, wanted: Sequence[str]) -> None:
        self._statements, self._module, self._values = statements, module, vars(module)
        self._kernel = wanted[0]
        self._sources, self._live = self._needs_of(wanted)
        self._kernel_sources, self._kernel_live = self._needs_of(wanted[:1])
        self._taken: list[tuple[str, object]] = []  # what the kernel was made from, whose names may be used again
        self._standing: list[_Statement] = []  # those that have run, unless a later one has replaced all their names
        self._missing: set[str] = set()  # names that a statement which was left out would have set or filled
        self.left_out: dict[_Statement, BaseException | None] = {}

    def _needs_of(self, names: Sequence[str]) -> tuple[set[str], set[str]]:
        """All that these names are made from, and the part of it that is read only once they are called."""
        makers = self._behind(names, lambda _: True)
        sources = set(names).union(*(maker.reads for maker in makers))
        return sources, set(names).union(*(maker.reads_later for maker in makers))

    def _behind(
        self, names: Iterable[str], follows: Callable[[str], bool], among: Iterable[_Statement] | None = None
    ) -> set[_Statement]:
        """The statements that set these names, those that set what they read, and so on."""
        reached: set[_Statement] = set()
        among = self._statements if among is None else among
        while names := set(filter(follows, names)):
            new = {other for other in among if (other.binds | other.rebinds) & names} - reached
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

    def _now(self, names: Iterable[str]) -> list[tuple[str, object]]:
        return [(name, self._values[name]) for name in sorted(names) if name in self._values]

    def _imports_users_code(self, statements: Iterable[_Statement]) -> bool:
        return any(map(_is_users_package, set().union(*(other.imports for other in statements))))

    def _may_change(self, statement: _Statement, sources: list[tuple[str, object]]) -> str | None:
        """Which of these values a statement could change in place, under any name."""
        code, names = self._code_run_by(statement), {name for name, _ in sources}
        if any(other.is_untraceable for other in code):
            return "any name"
        if not (statement.calls or statement.is_augmented or any(other.changes_without_calls for other in code)):
            return None
        above = {*self._standing, *self.left_out, statement}
        aliased = code & above | self._behind(statement.reads_at_once, lambda name: not self._is_kernel(name), above)
        handled = set().union(*(other.handles for other in aliased))
        reads = handled | {name for other in aliased for name in other.reads if not self._is_kernel(name)}
        if any(other.sets_variables for other in aliased):
            is_tritons = any(text.startswith("TRITON_") for other in aliased for text in other.texts)
            if is_tritons or names & {"os", "environ", "getenv"}:
                return "the environment"
        # The code in another file is not read, so it may do anything to what it has made or is given.
        is_unread = self._imports_users_code(aliased) or any(map(self._users_module_of, reads))
        if is_unread:
            makers = self._behind(names, lambda _: True) | {other for other in self._statements if other.imports_all}
            if self._imports_users_code(makers) or any(map(self._users_module_of, names)):
                return "another file that the kernel uses"
        attributes = set([_CONSTEXPRS_OWN] if is_unread else []).union(*(other.attributes for other in code))
        mutable = [(name, value) for name, value in sources if not _is_immutable(value, attributes)]
        held = [value for _, value in self._now(reads)] if mutable else []
        with suppress(TooLarge):  # which may hold any of them
            reached = {id(node.value) for node in nodes(held, is_leaf=triton_internals.is_kernel)}
            mutable = [(name, value) for name, value in mutable if id(value) in reached]
        return mutable[0][0] if mutable else None

    def _why_needed(self, statement: _Statement, needed_after: set[str]) -> str | None:
        """How a statement bears on what the wanted names are made from, or on a library's settings."""
        if names := self._sets(statement) & needed_after:
            return f"sets {min(names)}"
        imported = {name for other in self._statements if isinstance(other.node, _DECLARATIONS) for name in other.binds}
        stores = set().union(*(other.stores for other in self._code_run_by(statement)))
        if names := stores & (self._sources & self._values.keys() | imported):
            return f"changes something in {min(names)}"
        changed = self._may_change(statement, self._now(self._sources))
        return changed and f"may change {changed}"

    def _needed_after(self, live: set[str]) -> dict[_Statement, set[str]]:
        """The names that are still to be read after each statement, for the sake of these."""
        names, needed = live, {}
        for statement in reversed(self._statements):
            needed[statement] = names
            if self._sets(statement) & names:
                names = names.union(statement.reads, *(other.reads for other in self._code_run_by(statement)))
        return needed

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
        data += [part for value in data if isinstance(value, type) for part in vars(value).values()]
        parts = [node.value for value in data for node in nodes(value)]
        parts += [node.value for part in parts if type(part).__name__ == "constexpr" for node in nodes(part.value)]
        return variables, [repr(part) if type(part) in PLAIN else id(part) for part in parts]

    @contextmanager
    def _states_at_launches(self, may_launch: bool) -> Iterator[list[object]]:
        """Collect the kernel's state at each of its launches, whichever file makes it and under whatever name."""
        states: list[object] = []

        def note(frame: FrameType, event: str, _: object) -> None:
            is_run = event == "call" and frame.f_code.co_name == "run"
            if is_run and frame.f_locals.get("self") is self._values.get(self._kernel):
                states.append(self._kernel_state())

        with ExitStack() as undo:
            if may_launch and self._is_kernel(self._kernel):
                undo.callback(sys.setprofile, sys.getprofile())
                sys.setprofile(note)
            yield states

    def _refuse_launchers_that_assign(self) -> None:
        """Refuse a function that sets what the kernel reads and launches it, unless the script has launched it."""
        names = {name for name, value in self._now(self._kernel_live) if not isinstance(value, ModuleType)}
        definitions = [other for other in self._statements if other.defines_code]
        functions = {name for other in definitions for name in other.binds if not self._is_kernel(name)}
        for statement in definitions:
            code = {statement} | self._behind(statement.reads, functions.__contains__, definitions)
            assigned = set().union(*(other.rebinds | other.stores for other in code)) & names - {self._kernel}
            if assigned and any(other.launches and self._kernel in other.reads for other in code):
                raise _unknown(statement, f"changes {min(assigned)} in a function that launches the kernel")

    def _assigned(self, statement: _Statement, names: set[str]) -> str | None:
        """The first of the kernel's names that a statement assigns to. Changes to `os` are those of the environment."""
        stores = (other.stores for other in self._code_run_by(statement))
        return min((self._sets(statement) - {self._kernel}).union(*stores) & names - {"os"}, default=None)

    def _refuse_if_main_may_change(self, statement: _Statement, needed_after: set[str]) -> None:
        """Refuse code for `__main__` that might have given the kernel other values."""
        changed = self._kernel if self._kernel in self._sets(statement) else self._assigned(statement, needed_after)
        if changed := changed or self._may_change(statement, [*self._taken, *self._now(needed_after)]):
            raise _unknown(statement, f"is for `__main__`, which never runs, but may change {changed}", _MAIN_CURE)

    def _leave_out(self, statement: _Statement, error: BaseException | None = None) -> None:
        self.left_out[statement] = error
        unset = self._sets(statement)
        held = statement.reads_at_once & self._values.keys() - self._sources
        self._missing |= unset | {name for name in held if hasattr(type(self._values[name]), "shape")}
        for name in unset:  # so that nothing can use an earlier value in its place
            self._values.pop(name, None)

    def _execute(self, statement: _Statement, purpose: str | None) -> None:
        """Run a statement. One that has no `purpose` is left out if it fails."""
        try:
            exec(statement.code, self._values)
            self._missing -= statement.binds
            fresh = statement.binds - statement.reads if isinstance(statement.node, ast.Assign) else set()
            self._standing = [
                *(other for other in self._standing if other.defines_code or other.binds - fresh),
                statement,
            ]
        except (Exception, SystemExit) as error:
            if purpose:
                error.add_note(f"{HAD_TO_RUN} {_place(statement)}, since it {purpose}")
                raise
            self._leave_out(statement, error)

    def run(self) -> None:
        needed, kernel_needs = self._needed_after(self._live), self._needed_after(self._kernel_live)
        required = [other for other in self._statements if self._sets(other) & needed[other]]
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
            if is_for_main := any("__main__" in other.texts for other in code):
                self._refuse_if_main_may_change(statement, kernel_needs[statement])
            if has_launched and (assigned := self._assigned(statement, self._kernel_live)):
                raise _unknown(statement, f"changes {assigned} as a part of the script's own run")
            if self._sets(statement) & kernel_needs[statement]:
                self._taken += self._now(reads)
            need = self._why_needed(statement, needed[statement])
            if is_for_main and isinstance(statement.node, ast.If) and "__main__" in ast.unparse(statement.node.test):
                self._execute(statement, "has a part for imports")
                if need:
                    self.left_out[statement] = None
            elif (lacks := reads & self._missing) and need:
                cause = next(filter(None, self.left_out.values()), None)
                problem = f"{need}, and needs {min(lacks)} from a line that was left out"
                raise _unknown(statement, problem + (f" ({cause})" if cause else "")) from cause
            elif lacks or (launches and not need and line > last_computed):
                self._leave_out(statement)
            else:
                before = [self._kernel_state()] if has_launched and need else []
                may_stop = statement.is_guard and line < last_required
                stops = "may stop the script before the kernel is made" if may_stop else ""
                with self._states_at_launches(may_launch=bool(need) and statement.calls) as launched_with:
                    self._execute(statement, need or stops)
                has_launched |= bool(launched_with)
                if (states := before + launched_with) and states.count(self._kernel_state()) < len(states):
                    raise _unknown(statement, "changes what the kernel reads as a part of the script's own run")
        if not has_launched:
            self._refuse_launchers_that_assign()


def _place(statement: _Statement) -> str:
    return f"line {statement.node.lineno} of {Path(statement.code.co_filename).name}"


def _unknown(statement: _Statement, problem: str, cure: str = "Set them once, above any launch") -> BadValue:
    return BadValue(f"{_place(statement)} {problem}, so the kernel's values are not known. {cure}")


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

"""Importing the user's functions that a benchmark names.

Each function has an import scope: the folders in which its imports look first, and the modules that they gave. So a
call and its reference can each have a `utils.py`, and a side of `ab` takes its modules from its own checkout.
"""

import ast
import contextlib
import copy
import hashlib
import importlib
import importlib.abc
import importlib.util
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from runner.config.fields import PICKLE_SUFFIX
from runner.errors import MissingName, did_you_mean, likely
from runner.installed import file_of, is_standard_library
from runner.protocol import SCRATCH_VARIABLE
from runner.results.warnings import CaseWarning, warning
from runner.trees import Tree
from runner.worker.graph_caches import GraphCaches
from runner.worker.importlib_internals import load_by_content
from runner.worker.loaded_code import CodeOrigins, is_users
from runner.worker.parcels import Parcels
from runner.worker.process_state import ProcessState
from runner.worker.scripts import ScriptLoader

_IMPORTED_LATE = ("triton", "cupy")  # libraries of kernrig's that are not yet in sys.modules


@dataclass
class ImportScope:
    """Where a function's imports look, and the modules that they have given."""

    first: tuple[str, ...]  # folders that win over what is installed
    last: tuple[str, ...] = ()  # folders that serve only what is not installed
    path: list[str] = field(default_factory=list)  # its sys.path, which its code may change
    parked: dict[str, ModuleType] = field(default_factory=dict)  # its modules, while another scope is in use


class _SharedLoader(importlib.abc.Loader):
    """Gives a module that another scope has loaded, so that a file which both import runs once."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _is_package(spec: ModuleSpec) -> bool:
    """Whether a spec is of a regular package, with an __init__.py."""
    return spec.origin is not None and spec.submodule_search_locations is not None


def _entries_of(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def _may_have_submodules(name: str) -> bool:
    return not file_of(module := sys.modules[name]) or "__path__" in object.__getattribute__(module, "__dict__")


def _importing_globals() -> dict[str, Any]:
    """The globals of the code that asks for a module."""
    frame = sys._getframe()
    while frame.f_back:
        package = _top_level(frame.f_globals.get("__name__") or "")
        if frame.f_globals is not globals() and "importlib" not in package:
            break
        frame = frame.f_back
    return frame.f_globals


def _spec_at(name: str, place: str) -> ModuleSpec | None:
    """The spec of the module, package or namespace package at a path."""
    if os.path.isfile(place):
        return importlib.util.spec_from_file_location(name, place)
    if os.path.isfile(start := os.path.join(place, "__init__.py")):
        return importlib.util.spec_from_file_location(name, start, submodule_search_locations=[place])
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [place]
    return spec


def _checked_out(tree: Tree | None, paths: Iterable[str]) -> list[str]:
    """Map the paths that lie in the working tree into the checkout, and keep the others."""
    return [(tree and tree.in_checkout(path)) or path for path in paths]


def _in_checkout(tree: Tree, name: str, spec: ModuleSpec) -> ModuleSpec:
    """Replace a module of the working tree with the checkout's. An editable install's finder leads to the former."""
    if spec.origin is None:
        spec.submodule_search_locations = _checked_out(tree, spec.submodule_search_locations or ())
    elif spec.has_location and (place := tree.in_checkout(spec.origin)):
        place = os.path.dirname(place) if _is_package(spec) else place
        own = _spec_at(name, place) if os.path.exists(place) else PathFinder.find_spec(name, [os.path.dirname(place)])
        if own is None:  # or the next finder would lead to the working tree
            raise ModuleNotFoundError(f"No module named '{name}' in this revision", name=name)
        return own
    return spec


def _linked_modules(name: str, top: Path) -> str | None:
    """Link a file or a package into a folder under this name, so that a child can import it, and return that folder."""
    if not (scratch := os.environ.get(SCRATCH_VARIABLE)):
        return None
    links = Path(scratch, "modules")
    links.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        (links / (f"{name}.py" if top.is_file() else name)).symlink_to(top)
    return str(links)


def _show_to_children(name: str, top: Path) -> None:
    """Put a module of the checkout on PYTHONPATH. A child's finders would lead to the working tree."""
    folder = str(top.parent) if top.name.partition(".")[0] == name else _linked_modules(name, top)
    folders = dict.fromkeys([*os.environ.get("PYTHONPATH", "").split(os.pathsep), folder])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


class _ScopeFinder(importlib.abc.MetaPathFinder):
    """The import hook that keeps the scopes, and resolves each import in the active one."""

    def __init__(self) -> None:
        self.active = ImportScope((), path=list(sys.path))
        self.tree: Tree | None = None
        self.aliases: dict[str, str] = {}  # names for files and folders whose own name is taken
        self.loaders: dict[str, ScriptLoader] = {}  # by the module's name, in place of Python's own
        self.libraries = {*map(_top_level, sys.modules), *_IMPORTED_LATE} - sys.stdlib_module_names - {"__main__"}
        self._scopes: dict[object, ImportScope] = {}
        self._is_users: dict[str, bool] = {}  # for each top-level name that was imported here
        self._asked: set[str] = set()  # those and the user's submodules, which spares each case a walk of sys.modules
        self._standard = [entry for entry in sys.path if is_standard_library(entry)]
        self._installed = [entry for entry in sys.path if entry not in self._standard]

    def take_from(self, tree: Tree) -> None:
        """Move into a checkout: the working folder, the variables and the search path, which children inherit."""
        if tree == self.tree:
            return
        self.tree = tree
        if folder := tree.in_checkout(os.getcwd()):
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
        given = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
        for name, value in os.environ.items():
            if not name.startswith("KERNRIG_") and tree.root in value:
                os.environ[name] = tree.relocated(value)
        editable = filter(tree.in_checkout, self._installed)
        folders = _checked_out(tree, (*given, *tree.import_roots, *editable))
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))
        # torch keeps these by name alone, so the sides would overwrite each other's.
        os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(tree.checkout, ".torch_extensions")
        sys.path[:] = self.active.path = _checked_out(tree, sys.path)

    def _hides_a_library(self, folder: str) -> bool:
        names = {f"{name}.py" for name in self.libraries}.intersection(_entries_of(folder))
        return any(os.path.isfile(f"{folder}/{name}") for name in names)

    def scope_for(self, first: tuple[str, ...], last: tuple[str, ...]) -> ImportScope:
        """The scope that has these folders, which is made on first use."""
        if tree := self.tree:
            first = tuple(dict.fromkeys(_checked_out(tree, (*first, *tree.import_roots))))
        if (first, last) not in self._scopes:
            # Children get this path and no finder, so a torch.py must not come first on it.
            late = [folder for folder in first if self._hides_a_library(folder)]
            early = [folder for folder in first if folder not in late]
            installed = _checked_out(self.tree, self._installed)
            path = dict.fromkeys([*self._standard, *early, *installed, *late, *last, *sys.path])
            self._scopes[first, last] = ImportScope(first, last, list(path))
        return self._scopes[first, last]

    def enter(self, scope: ImportScope) -> None:
        """Make a scope the active one: swap sys.path, and the user's modules in sys.modules."""
        left = self.active
        if scope is left:
            return
        swapped = {name for name, own in self._is_users.items() if own or PathFinder.find_spec(name, scope.first)}
        swapped = (swapped - self.libraries) | set(map(_top_level, scope.parked))
        names = swapped & sys.modules.keys()
        if any(map(_may_have_submodules, names)):  # a walk of all modules costs more than many a call
            names = {name for name in list(sys.modules) if _top_level(name) in swapped}
        left.parked = {name: sys.modules.pop(name) for name in names}
        left.path = list(sys.path)
        sys.path[:] = scope.path
        sys.modules.update(scope.parked)
        scope.parked = {}
        self.active = scope

    def find_outside_scope(self, name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
        """What Python would find without the folders of the active scope."""
        own = (*self.active.first, *self.active.last)
        searched = path
        if path is None:
            searched = [entry for entry in sys.path if entry not in own or entry in self._installed]
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, searched if finder is PathFinder else path)):
                return spec
        return None

    def _choose(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Choose between the user's own module of a name and an installed one. Namespace packages are merged."""
        if path is None:  # what the code itself has put in front stays there
            ours = [*itertools.takewhile(lambda entry: entry not in self._standard, sys.path), *self.active.first]
        else:
            ours = [entry for entry in path if is_users(entry)]
        own = PathFinder.find_spec(name, ours)
        if own is not None and _is_package(own):
            return own
        other = self.find_outside_scope(name, path and [entry for entry in path if entry not in ours])
        if other is None:
            return own or PathFinder.find_spec(name, path)
        if path is None:
            importer = _importing_globals()
            library_asks = _top_level(importer.get("__name__") or "") in self.libraries - {"runner"}
            if library_asks and not is_users(other.origin or ""):
                self.libraries.add(name)
            # A lone sympy.py is no copy of what torch asks for, and a file does not mean itself.
            if name in self.libraries or (own and own.origin and own.origin == importer.get("__file__")):
                return other
        if own is None or own.origin:
            return own or other
        if other.submodule_search_locations is None:  # a mere folder does not hide a module
            return other
        merged = copy.copy(other)
        places = [*(own.submodule_search_locations or ()), *other.submodule_search_locations]
        merged.submodule_search_locations = list(dict.fromkeys(places))
        return merged

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        top = _top_level(name)
        if top in sys.stdlib_module_names or (path is not None and not self._is_users.get(top)):
            return None
        self._asked.add(name)
        spec = _spec_at(name, self.aliases[name]) if name in self.aliases else self._choose(name, path)
        if spec is None:
            return None
        if self.tree:
            elsewhere, spec = spec, _in_checkout(self.tree, name, spec)
            if path is None and spec is not elsewhere and spec.origin:
                _show_to_children(name, Path(spec.origin).parent if _is_package(spec) else Path(spec.origin))
        if spec.origin is None and spec.submodule_search_locations is not None:
            # As a list, or Python would work it out anew from sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        if path is None:
            locations = spec.submodule_search_locations or [spec.origin or ""]
            self._is_users[name] = self._is_users.get(name) or any(map(is_users, locations))
        for scope in self._scopes.values():
            if spec.origin and file_of(scope.parked.get(name)) == spec.origin and target is None:
                return ModuleSpec(name, _SharedLoader(scope.parked[name]), origin=spec.origin)
        spec.loader = self.loaders.pop(name, spec.loader)
        return spec

    def users_modules(self) -> Iterator[ModuleType]:
        """The user's modules that are loaded, in any scope."""
        names = [name for name in tuple(self._asked) if self._is_users.get(_top_level(name))]
        for modules in (sys.modules, *(scope.parked for scope in self._scopes.values())):
            for name in names:
                module = modules.get(name)
                path = file_of(module)
                if module is not None and path and is_users(path):
                    yield module


class _ImportLayout(NamedTuple):
    """How a file is imported."""

    top: Path  # the file itself, or the outermost folder of its package
    inner: tuple[str, ...]  # the parts of the module's name below `top`
    first: tuple[str, ...]  # as in ImportScope
    last: tuple[str, ...]


@cache
def _layout_of(file: Path) -> _ImportLayout:
    """Work out how to import a file, from its relative imports and the packages round it."""
    tree = ast.parse(file.read_bytes(), file)
    level = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parents[min(level, len(file.parents)) - 1] if level else file
    while (root.parent / "__init__.py").is_file() and root.parent != root:
        root = root.parent
    first = []
    # The files inside a package are named with no thought of what they might hide, so their folder comes last.
    if not (file.parent / "__init__.py").is_file():
        first.append(str(file.parent))
    if (root / "__init__.py").is_file():
        first.append(str(root.parent))
    last = tuple(folder for folder in (str(file.parent), str(root.parent)) if folder not in first)
    if not level:  # with no relative import it can do without its package, and is spared the __init__.py
        return _ImportLayout(file, (), tuple(first), last)
    inner = tuple(part for part in file.with_suffix("").relative_to(root).parts if part != "__init__")
    return _ImportLayout(root, inner, tuple(first), last)


class UserCode:
    """The user's code in this process: it loads functions, and records their origins and their state."""

    def __init__(self) -> None:
        self.origins = CodeOrigins()
        self.parcels = Parcels()
        self._graph_caches = GraphCaches()
        self._finder = _ScopeFinder()
        self.state = ProcessState(self._finder.users_modules)
        self._modules: dict[Path, Any] = {}
        self._resolved: set[str] = set()
        self._shadowed: dict[int, list[CaseWarning]] = {}
        self._left_out: list[CaseWarning] = []

    def take_from(self, tree: Tree | None) -> None:
        """Import from a revision's checkout from now on, if there is one."""
        if tree:
            self._finder.take_from(tree)

    def _note_file(self, path: str, source: bytes, code: CodeType) -> None:
        self.origins.note_file(path, source, code)
        self._graph_caches.note_code(source)

    def _is_free(self, name: str, top: Path) -> bool:
        """Whether importing this name gives `top`, and hides nothing."""
        if "." in name or name in sys.stdlib_module_names or name in self._finder.libraries:
            return False
        if not (spec := self._finder.find_spec(name)):
            return False
        if top.is_dir():
            return next(iter(spec.submodule_search_locations or ()), None) == str(top)
        other = self._finder.find_outside_scope(name)
        return spec.origin == str(top) and (other is None or other.origin in (None, spec.origin))

    def _alias(self, top: Path) -> str:
        """Make up a name under which a file or folder can be imported, since its own is taken."""
        name = re.sub(r"\W", "_", f"_kernrig_{top.stem}_{hashlib.sha256(bytes(top)).hexdigest()[:8]}")
        self._finder.aliases[name] = str(top)
        if links := _linked_modules(name, top):
            sys.path.append(links)
        return name

    def install_hooks(self) -> None:
        if self._finder not in sys.meta_path:
            sys.meta_path.insert(0, self._finder)
            load_by_content(is_users, self._note_file)

    def _scope_of(self, reference: str, folder: str | None) -> ImportScope:
        """The scope of a function. The first call installs the import hook."""
        self.install_hooks()
        path = reference.rpartition(":")[0]
        beside = [folder] if folder else []
        if not path.endswith(".py"):
            return self._finder.scope_for(tuple(beside), ())
        layout = _layout_of(Path(path))
        return self._finder.scope_for(tuple(dict.fromkeys([*layout.first, *beside])), layout.last)

    def _note_shadowed(self, scope: ImportScope) -> None:
        """Warn of packages beside the YAML that came too late, because kernrig itself uses one of that name."""
        if id(scope) in self._shadowed:
            return
        warnings = self._shadowed[id(scope)] = []
        names = self._finder.libraries & sys.modules.keys()
        for name in sorted(names.intersection(itertools.chain(*map(_entries_of, scope.first)))):
            spec = PathFinder.find_spec(name, scope.first)
            used = file_of(sys.modules[name])
            if spec and _is_package(spec) and used and not os.path.samefile(str(spec.origin), used):
                path = os.path.dirname(str(spec.origin))
                warnings.append(warning("shadowed", name=name, path=path, used=os.path.dirname(used)))

    def _resolve(self, reference: str, only: Sequence[str]) -> Any:
        """Import what a reference names, in the active scope."""
        self._note_shadowed(self._finder.active)
        path, _, name = reference.rpartition(":")
        if path.endswith(PICKLE_SUFFIX):
            self._graph_caches.note_code(os.fsencode(path))  # which is named by its content
            return self.parcels.open(Path(path))
        sys.argv = [path or reference]  # the worker's own arguments would fail a script's parser
        if not path.endswith(".py"):
            self.origins.note_names([_top_level(reference.replace(":", "."))])
            return pkgutil.resolve_name(reference)
        if (file := Path(path)) not in self._modules:
            top, inner, *_ = _layout_of(file)
            own = top.name if top.is_dir() else top.stem
            module = ".".join([own if self._is_free(own, top) else self._alias(top), *inner])
            if only and module not in sys.modules:
                self._finder.loaders[module] = ScriptLoader(module, path, only, self._left_out)
            self._modules[file] = importlib.import_module(module)
        loaded = self._modules[file]
        first = name.partition(".")[0]
        if not hasattr(loaded, first):
            hint = f". {did_you_mean(meant)}" if (meant := likely(first, dir(loaded))) else ""
            raise MissingName(f"{file.name} has no '{first}'{hint}", name=first, obj=None if meant else loaded)
        return reduce(getattr, name.split("."), loaded)

    def load(self, reference: str, folder: str | None, is_first: bool = True, only: Sequence[str] = ()) -> Any:
        """Load `file.py:name`, `package.module:name` or a dotted name, and leave its scope active.

        What lies in `folder` wins over what is installed. `is_first` says that none of the user's code has run in this
        case yet. With `only`, a file may be a script, of which a kernel and further names are wanted.
        """
        self._finder.enter(self._scope_of(reference, folder))
        function = self._resolve(reference, only)
        if is_first:
            self.state.begin()  # what an import does, it does for every case alike
        elif reference not in self._resolved:
            self._resolved.add(reference)
            self.state.add_modules()
        return function

    def modules(self) -> list[ModuleType]:
        """The user's modules that are loaded, in any scope."""
        return list(self._finder.users_modules())

    @property
    def scope(self) -> ImportScope:
        return self._finder.active

    @contextlib.contextmanager
    def temporary_scope(self, scope: ImportScope | None = None) -> Iterator[None]:
        """Enter a scope, if one is given, and afterwards return to the one that was active."""
        before = self._finder.active
        self._finder.enter(scope or before)
        try:
            yield
        finally:
            self._finder.enter(before)

    @contextlib.contextmanager
    def load_temporarily(self, reference: str, folder: str | None) -> Iterator[Any]:
        """Load a second function, whose scope is active for as long as the block lasts."""
        with self.temporary_scope():
            yield self.load(reference, folder, is_first=False)

    def warnings(self) -> list[CaseWarning]:
        shadowed = itertools.chain.from_iterable(self._shadowed.values())
        return [*shadowed, *self._left_out, *self.parcels.warnings, *self._graph_caches.warnings()]


@cache
def user_code() -> UserCode:
    """The one UserCode of this process."""
    return UserCode()

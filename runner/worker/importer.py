"""Where the imports of a function look first, and keeping those of two functions apart.

Finding the functions that a benchmark names.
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
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from runner.config.fields import PICKLE_SUFFIX
from runner.errors import did_you_mean, likely
from runner.installed import is_standard_library
from runner.pickling import unpack
from runner.protocol import SCRATCH_VARIABLE
from runner.results.warnings import CaseWarning, warning
from runner.trees import Tree
from runner.worker.importlib_internals import load_by_content
from runner.worker.loaded_code import CodeOrigins, file_of, is_users
from runner.worker.process_state import State

_IMPORTED_LATE = ("triton", "cupy")


@dataclass
class ImportScope:
    first: tuple[str, ...]  # folders that win over what is installed
    last: tuple[str, ...] = ()
    path: list[str] = field(default_factory=list)  # its sys.path, which its code may change
    parked: dict[str, ModuleType] = field(default_factory=dict)  # its modules, while another home is in use


class _Shared(importlib.abc.Loader):
    """A file that both homes import runs once."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


def top_of(name: str) -> str:
    return name.partition(".")[0]


def is_package(spec: ModuleSpec) -> bool:
    return spec.origin is not None and spec.submodule_search_locations is not None


def _importer() -> dict[str, Any]:
    """The globals of the code that asks for a module."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals is globals() or "importlib" in top_of(frame.f_globals.get("__name__") or "")
    ):
        frame = frame.f_back
    return frame.f_globals


def _spec_at(name: str, place: str) -> ModuleSpec | None:
    if os.path.isfile(place):
        return importlib.util.spec_from_file_location(name, place)
    if os.path.isfile(start := os.path.join(place, "__init__.py")):
        return importlib.util.spec_from_file_location(name, start, submodule_search_locations=[place])
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [place]
    return spec


def _is_ignored(path: str) -> bool:
    asked = subprocess.run(["git", "check-ignore", "--quiet", path], cwd=os.path.dirname(path), capture_output=True)
    return asked.returncode == 0


def _came_later(tree: Tree, spec: ModuleSpec) -> bool:
    """Whether a revision's own code asks for a module that only the working tree has, as for an optional backend.

    What git ignores is lent even so, since a build has made it.
    """
    if not (spec.origin and spec.has_location and tree.in_checkout(spec.origin)):
        return False
    asking = _importer().get("__file__")
    return isinstance(asking, str) and tree.owns(asking) and not _is_ignored(spec.origin)


class ImportScopes(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.active = ImportScope((), path=list(sys.path))
        self.tree: Tree | None = None
        self.aliases: dict[str, str] = {}  # names for files and folders whose own name is taken
        self.libraries = {*map(top_of, sys.modules), *_IMPORTED_LATE} - sys.stdlib_module_names - {"__main__"}
        self._homes: dict[object, ImportScope] = {}
        self._found: dict[str, bool] = {}  # the names that were imported here, and whether each is the user's
        self._asked: set[str] = set()  # those and the user's submodules, which spares each case a walk of sys.modules
        self._standard = [entry for entry in sys.path if is_standard_library(entry)]
        self._installed = [entry for entry in sys.path if entry not in self._standard]

    def take_from(self, tree: Tree) -> None:
        """Relative paths and child processes lead into the checkout too."""
        if tree == self.tree:
            return
        self.tree = tree
        if folder := tree.in_checkout(os.getcwd()):
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        editable = filter(tree.in_checkout, self._installed)
        folders = (tree.in_checkout(each) or each for each in (*given, *tree.import_roots, *editable))
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))

    def home(self, first: tuple[str, ...], last: tuple[str, ...]) -> ImportScope:
        if tree := self.tree:
            own = [tree.in_checkout(each) or each for each in (*first, *tree.import_roots)]
            first = tuple(dict.fromkeys(own))
            # The working tree comes last, and so serves only what the revision lacks.
            last = tuple(dict.fromkeys([*last, *filter(None, map(tree.in_working_tree, own))]))
        if (first, last) not in self._homes:
            # Children get this path and no finder, so a torch.py must not come first on it.
            late = [each for each in first if any(os.path.isfile(f"{each}/{name}.py") for name in self.libraries)]
            early = [each for each in first if each not in late]
            installed = [(self.tree and self.tree.in_checkout(each)) or each for each in self._installed]
            path = dict.fromkeys([*self._standard, *early, *installed, *late, *last, *sys.path])
            self._homes[first, last] = ImportScope(first, last, list(path))
        return self._homes[first, last]

    def enter(self, home: ImportScope) -> None:
        if home is (left := self.active):
            return
        theirs = {name for name, own in self._found.items() if own or PathFinder.find_spec(name, home.first)}
        theirs = theirs - self.libraries | set(map(top_of, home.parked))
        left.parked = {name: sys.modules.pop(name) for name in list(sys.modules) if top_of(name) in theirs}
        left.path, sys.path[:] = list(sys.path), home.path
        sys.modules.update(home.parked)
        self.active, home.parked = home, {}

    def elsewhere(self, name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
        """What Python would find without the folders of this home."""
        own = (*self.active.first, *self.active.last)
        searched = (
            [entry for entry in sys.path if entry not in own or entry in self._installed] if path is None else path
        )
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, searched if finder is PathFinder else path)):
                return spec
        return None

    def _choose(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if path is None:  # what the code itself has put in front stays there
            ours = [*itertools.takewhile(lambda entry: entry not in self._standard, sys.path), *self.active.first]
        else:
            ours = [entry for entry in path if is_users(entry)]
        own = PathFinder.find_spec(name, ours)
        if own is not None and is_package(own):
            return own
        other = self.elsewhere(name, path and [entry for entry in path if entry not in ours])
        if other is None:
            return own or PathFinder.find_spec(name, path)
        if path is None:
            importer = _importer()
            if top_of(importer.get("__name__") or "") in self.libraries - {"runner"} and not is_users(
                other.origin or ""
            ):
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

    def _of_revision(
        self, tree: Tree, name: str, path: Sequence[str] | None, spec: ModuleSpec | None
    ) -> ModuleSpec | None:
        """However the working tree's module was found, as through an editable install, the revision's replaces it."""
        if spec is None:
            folders = list(filter(None, map(tree.in_working_tree, path or ())))
            return PathFinder.find_spec(name, folders) if folders else None
        if spec.origin is None:
            places = list(spec.submodule_search_locations or ())
            spec.submodule_search_locations = [tree.in_checkout(each) or each for each in places]
            return spec
        if not (place := tree.in_checkout(spec.origin) if spec.has_location else None):
            return spec
        place = os.path.dirname(place) if is_package(spec) else place
        if os.path.isfile(place) or os.path.isfile(os.path.join(place, "__init__.py")):
            return _spec_at(name, place)
        return PathFinder.find_spec(name, [os.path.dirname(place)]) or spec

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if top_of(name) in sys.stdlib_module_names or (path is not None and not self._found.get(top_of(name))):
            return None
        self._asked.add(name)
        spec = _spec_at(name, self.aliases[name]) if name in self.aliases else self._choose(name, path)
        if self.tree:
            spec = self._of_revision(self.tree, name, path, spec)
            if spec and _came_later(self.tree, spec):
                if path is None:  # or the next finder would lead to the working tree
                    raise ModuleNotFoundError(f"No module named '{name}' in this revision", name=name)
                return None
        if spec is None:
            return None
        if spec.origin is None and spec.submodule_search_locations is not None:
            # As a list, or Python would work it out anew from sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        if path is None:
            self._found[name] = self._found.get(name) or any(
                map(is_users, spec.submodule_search_locations or [spec.origin or ""])
            )
        for home in self._homes.values():
            if spec.origin and file_of(home.parked.get(name)) == spec.origin and target is None:
                return ModuleSpec(name, _Shared(home.parked[name]), origin=spec.origin)
        return spec

    def users_modules(self) -> Iterator[ModuleType]:
        names = [name for name in tuple(self._asked) if self._found.get(top_of(name))]
        for modules in (sys.modules, *(home.parked for home in self._homes.values())):
            for name in names:
                if (module := modules.get(name)) is not None and (path := file_of(module)) and is_users(path):
                    yield module


class _Place(NamedTuple):
    """How a file is imported."""

    top: Path  # the file itself, or the outermost folder of its package
    inner: tuple[str, ...]
    first: tuple[str, ...]
    last: tuple[str, ...]


@cache
def _place_of(file: Path) -> _Place:
    tree = ast.parse(file.read_bytes(), file)
    level = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parents[min(level, len(file.parents)) - 1] if level else file
    while (root.parent / "__init__.py").is_file() and root.parent != root:
        root = root.parent
    # The files inside a package are named with no thought of what they might hide.
    is_plain = not (file.parent / "__init__.py").is_file()
    first = [file.parent] * is_plain + [root.parent] * (root / "__init__.py").is_file()
    last = tuple(str(each) for each in (file.parent, root.parent) if each not in first)
    # A file that can do without its package is spared the package's __init__.py.
    top = root if level else file
    inner = tuple(part for part in file.with_suffix("").relative_to(root).parts if part != "__init__") if level else ()
    return _Place(top, inner, tuple(map(str, first)), last)


class Code:
    """The user's code in this process."""

    def __init__(self) -> None:
        self.origins, self._homes = CodeOrigins(), ImportScopes()
        self.state = State(self._homes.users_modules)
        self._modules: dict[Path, Any] = {}
        self._resolved: set[str] = set()
        self._shadowed: dict[int, list[CaseWarning]] = {}

    def take_from(self, tree: Tree | None) -> None:
        if tree:
            self._homes.take_from(tree)

    def _is_free(self, name: str, top: Path) -> bool:
        """Whether importing this name gives `top`, and hides nothing."""
        if "." in name or name in sys.stdlib_module_names or name in self._homes.libraries:
            return False
        if not (found := self._homes.find_spec(name)):
            return False
        if top.is_dir():
            return next(iter(found.submodule_search_locations or ()), None) == str(top)
        other = self._homes.elsewhere(name)
        return found.origin == str(top) and (other is None or other.origin in (None, found.origin))

    def _alias(self, top: Path) -> str:
        name = re.sub(r"\W", "_", f"_kernrig_{top.stem}_{hashlib.sha256(bytes(top)).hexdigest()[:8]}")
        self._homes.aliases[name] = str(top)
        if scratch := os.environ.get(SCRATCH_VARIABLE):  # so that a spawned child can import it too
            (links := Path(scratch, "modules")).mkdir(exist_ok=True)
            with contextlib.suppress(OSError):
                (links / (name + ".py" * top.is_file())).symlink_to(top)
            sys.path.append(str(links))
        return name

    def _home_of(self, reference: str, folder: str | None) -> ImportScope:
        if self._homes not in sys.meta_path:
            sys.meta_path.insert(0, self._homes)
            load_by_content(is_users, self.origins.note_file)
        path, beside = reference.rpartition(":")[0], [folder] if folder else []
        if not path.endswith(".py"):
            return self._homes.home(tuple(beside), ())
        place = _place_of(Path(path))
        return self._homes.home(tuple(dict.fromkeys([*place.first, *beside])), place.last)

    def _note_shadowed(self, home: ImportScope) -> None:
        """Packages beside the YAML that came too late, because kernrig itself uses one of that name."""
        if id(home) not in self._shadowed:
            found = self._shadowed[id(home)] = []
            for name in sorted(self._homes.libraries & sys.modules.keys()):
                spec, used = PathFinder.find_spec(name, home.first), file_of(sys.modules[name])
                if spec and is_package(spec) and used and not os.path.samefile(str(spec.origin), used):
                    folders = map(os.path.dirname, (str(spec.origin), used))
                    found.append(warning("shadowed", name=name, **dict(zip(("path", "used"), folders, strict=True))))

    def _resolve(self, reference: str) -> Any:
        self._note_shadowed(self._homes.active)
        path, _, name = reference.rpartition(":")
        if path.endswith(PICKLE_SUFFIX):
            return unpack(Path(path))
        if not path.endswith(".py"):
            self.origins.note_names([top_of(reference.replace(":", "."))])
            return pkgutil.resolve_name(reference)
        if (file := Path(path)) not in self._modules:
            top, inner, *_ = _place_of(file)
            own = top.name if top.is_dir() else top.stem
            module = ".".join([own if self._is_free(own, top) else self._alias(top), *inner])
            self._modules[file] = importlib.import_module(module)
        loaded, first = self._modules[file], name.partition(".")[0]
        if not hasattr(loaded, first) and (meant := likely(first, dir(loaded))):
            raise AttributeError(f"{file.name} has no '{first}'. {did_you_mean(meant)}")
        return reduce(getattr, name.split("."), loaded)

    def load(self, reference: str, folder: str | None, is_first: bool = True) -> Any:
        """`file.py:name`, `package.module:name` or a dotted name. What lies in `folder` wins over what is installed.

        `is_first` says that none of the user's code has run in this case yet.
        """
        self._homes.enter(self._home_of(reference, folder))
        function = self._resolve(reference)
        if is_first:
            self.state.begin()  # what an import does, it does for every case alike
        elif reference not in self._resolved:
            self._resolved.add(reference)
            self.state.add_modules()
        return function

    @property
    def home(self) -> ImportScope:
        return self._homes.active

    @contextlib.contextmanager
    def away(self, home: ImportScope | None = None) -> Iterator[None]:
        """The modules that were in force are so again afterwards."""
        before = self._homes.active
        self._homes.enter(home or before)
        try:
            yield
        finally:
            self._homes.enter(before)

    @contextlib.contextmanager
    def beside(self, reference: str, folder: str | None) -> Iterator[Any]:
        """A second function, which has its own modules for as long as this lasts."""
        with self.away():
            yield self.load(reference, folder, is_first=False)

    def warnings(self) -> list[CaseWarning]:
        return [each for found in self._shadowed.values() for each in found]


@cache
def process_code() -> Code:
    return Code()

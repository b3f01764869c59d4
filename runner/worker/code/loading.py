"""Finding the functions that a benchmark names."""

import ast
import contextlib
import hashlib
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from functools import cache, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.fields import PARCEL_SUFFIX
from runner.errors import did_you_mean, likely
from runner.parcels import unpack
from runner.protocol import SCRATCH_VARIABLE
from runner.results.warnings import CaseWarning, warning
from runner.trees import Tree
from runner.worker.code.homes import Home, Homes, is_package, top_of
from runner.worker.code.importlib_internals import load_by_content
from runner.worker.code.origins import CodeOrigins, file_of, is_users
from runner.worker.code.state import State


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
        self.origins, self._homes = CodeOrigins(), Homes()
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

    def _home_of(self, reference: str, folder: str | None) -> Home:
        if self._homes not in sys.meta_path:
            sys.meta_path.insert(0, self._homes)
            load_by_content(is_users, self.origins.note_file)
        path, beside = reference.rpartition(":")[0], [folder] if folder else []
        if not path.endswith(".py"):
            return self._homes.home(tuple(beside), ())
        place = _place_of(Path(path))
        return self._homes.home(tuple(dict.fromkeys([*place.first, *beside])), place.last)

    def _note_shadowed(self, home: Home) -> None:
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
        if path.endswith(PARCEL_SUFFIX):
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
    def home(self) -> Home:
        return self._homes.active

    @contextlib.contextmanager
    def away(self, home: Home | None = None) -> Iterator[None]:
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

"""Pickling a function of the caller's process, so that a worker can make it anew."""

import contextlib
import functools
import io
import linecache
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from runner import triton_internals
from runner.errors import BadValue
from runner.installed import is_installed, is_standard_library


def _is_library(path: str | None) -> bool:
    return path is None or is_installed(path) or is_standard_library(path)


def _decorated(name: str, options: dict[str, Any], function: Any) -> Any:
    """Apply the decorator of this name to a function. Stored pickles call this as they are loaded."""
    return pkgutil.resolve_name(name)(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that also takes Triton kernels and cached functions, and notes the user's source lines."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}  # Triton compiles from these, and tracebacks show them

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and not _is_library(value.co_filename):
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        if hasattr(type(value), "cache_info"):  # which would be pickled by its name
            path = getattr(sys.modules.get(value.__module__), "__file__", "")
            if not _is_library(path):
                return _decorated, ("functools.lru_cache", value.cache_parameters(), value.__wrapped__)
        if triton_internals.is_kernel(value):
            # A kernel holds locks and compiled code. It is decorated again, as the worker's TRITON_INTERPRET says.
            return _decorated, tuple(triton_internals.outermost_decoration(value))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """An unpickler that also reads the functions of unfinished runs from when this module had another name."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(__name__ if module == "runner.parcels" else module, name)


def _modules_by_value(value: Any) -> list[ModuleType]:
    """The module that defines a function, and any of the user's that a worker could not find by its name."""
    function = value.func if isinstance(value, functools.partial) else value
    defining = getattr(function, "__module__", None)
    modules = []
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if type(module) is not ModuleType or name == "__main__" or package == "runner":
            continue
        path = vars(module).get("__file__")
        if _is_library(path) or not str(path).endswith(".py") or module.__name__ != name:
            continue
        if name == defining or not PathFinder.find_spec(package):
            modules.append(module)
    return modules


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    """Have cloudpickle take these modules by value within the block."""
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _packed(value: Any, modules: list[ModuleType]) -> bytes:
    """Two pickles in a row: the search path with the source lines, and then the value."""
    body = io.BytesIO()
    pickler = _Pickler(body)
    with _by_value(modules):
        pickler.dump(value)
    search_path = [os.path.abspath(entry) for entry in sys.path]
    return pickle.dumps((search_path, pickler.sources)) + body.getvalue()


def pack(value: Any) -> bytes:
    """Pickle a function by value, with the globals that it uses. If those cannot be pickled, it goes by its name."""
    modules = _modules_by_value(value)
    try:
        return _packed(value, modules)
    except Exception as error:
        with contextlib.suppress(Exception):
            if all(PathFinder.find_spec(module.__name__.partition(".")[0]) for module in modules):
                return _packed(value, [])
        cure = "Make such things inside it, or in a `setup`. In place of torch.compile(f), pass f and compile='default'"
        raise BadValue(f"it cannot be sent to a worker: {error}. {cure}") from None


def unpack(path: Path) -> Any:
    """Load what `pack` has made, after restoring the caller's search path and source lines."""
    with path.open("rb") as file:
        search_path, sources = pickle.load(file)
        sys.path += [entry for entry in search_path if entry not in sys.path]
        for name, lines in sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return _Unpickler(file).load()

"""A function of the caller's process as a file, from which a worker makes it anew."""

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
    return pkgutil.resolve_name(name)(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}  # Triton compiles from these, and tracebacks show them

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType) and not _is_library(value.co_filename):
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        if hasattr(type(value), "cache_info") and not _is_library(
            getattr(sys.modules.get(value.__module__), "__file__", "")
        ):
            return _decorated, ("functools.lru_cache", value.cache_parameters(), value.__wrapped__)
        if triton_internals.is_kernel(value):
            # A kernel holds locks and compiled code. It is decorated again, as the worker's TRITON_INTERPRET says.
            return _decorated, tuple(triton_internals.outermost_decoration(value))
        return super().reducer_override(value)


def _own_modules(value: Any) -> list[ModuleType]:
    """The module that defines it, and any of the user's that a worker could not find by its name."""
    inner = value.func if isinstance(value, functools.partial) else value
    found = []
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if (
            name != "__main__"
            and name.partition(".")[0] != "runner"
            and not _is_library(path)
            and str(path).endswith(".py")
        ):
            is_lost = not PathFinder.find_spec(name.partition(".")[0])
            found += (
                [module] if module.__name__ == name and (is_lost or name == getattr(inner, "__module__", None)) else []
            )
    return found


@contextlib.contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _packed(value: Any, modules: list[ModuleType]) -> bytes:
    pickler = _Pickler(body := io.BytesIO())
    with _by_value(modules):
        pickler.dump(value)
    search_path = [os.path.abspath(entry) for entry in sys.path]
    return pickle.dumps((search_path, pickler.sources)) + body.getvalue()


def pack(value: Any) -> bytes:
    """It goes as it is now, with the variables that it uses. If those cannot be pickled, it goes by its name."""
    modules = _own_modules(value)
    try:
        return _packed(value, modules)
    except Exception as error:
        with contextlib.suppress(Exception):
            if all(PathFinder.find_spec(module.__name__.partition(".")[0]) for module in modules):
                return _packed(value, [])
        cure = "Make such things inside it, or in a `setup`. In place of torch.compile(f), pass f and compile='default'"
        raise BadValue(f"it cannot be sent to a worker: {error}. {cure}") from None


def unpack(path: Path) -> Any:
    with path.open("rb") as file:
        search_path, sources = pickle.load(file)
        sys.path += [entry for entry in search_path if entry not in sys.path]
        for name, lines in sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return pickle.load(file)

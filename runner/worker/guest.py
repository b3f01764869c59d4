"""The script that starts a worker in the Python that `runtime.python` names.

It is run as a file, since kernrig may not be installed there. Of our own environment that Python gets kernrig, and the
few libraries that only kernrig uses, where it has none of its own.
"""

from __future__ import annotations

import importlib.abc
import importlib.util
import json
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_LENT = {
    "annotated_types", "backports", "backports.zstd", "cloudpickle", "elftools", "ijson", "memray", "nvtx", "psutil",
    "pydantic", "pydantic_core", "pynvml", "ruamel", "safetensors", "threadpoolctl", "typing_inspection", "xopen",
}  # fmt: skip
_NEVER_LENT = ("torch", "numpy")


def _importing_package() -> str:
    """The top-level package of the code whose import is being resolved."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class Lender(importlib.abc.MetaPathFinder):
    """Finds kernrig's own dependencies on the supervisor's sys.path.

    It comes after the environment's own finders, and answers only to kernrig and to what it has lent.
    """

    def __init__(self, path: list[str]) -> None:
        self._path = path
        self.lent: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name not in _LENT or _importing_package() not in ("runner", *self.lent):
            return None
        folders = [os.path.join(folder, *name.split(".")[:-1]) for folder in self._path]  # for a shared namespace
        if (spec := PathFinder.find_spec(name, folders)) and spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)  # or sys.path would decide it
        self.lent.add(name)
        return spec


def _import_kernrig() -> None:
    """Import this copy of kernrig, whichever the environment has, since the worker must speak its protocol."""
    package_folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = PathFinder.find_spec("runner", [os.path.dirname(package_folder)])
    assert spec is not None and spec.loader is not None
    sys.modules["runner"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["runner"])


def _set_up(supervisor: dict[str, Any]) -> str | None:
    """Make kernrig importable in this Python. Gives the reason if it cannot run a worker, and otherwise None."""
    install = f"Install with: {sys.executable} -m pip install"
    if list(sys.version_info[:2]) != supervisor["python"]:
        if sys.version_info < (3, 11):  # noqa: UP036
            return f"{sys.executable} is Python {sys.version_info[0]}.{sys.version_info[1]}, and workers need 3.11"
        try:
            from runner.version import __version__ as installed_version
        except ImportError:
            installed_version = None  # type: ignore[assignment]
        needed = supervisor["kernrig"]
        if installed_version == needed:
            return None
        return f"a Python of another version needs kernrig {needed} too. {install} KERNRIG, its wheel or folder"
    if missing := [name for name in _NEVER_LENT if not importlib.util.find_spec(name)]:
        return f"workers need {' and '.join(missing)}. {install} {' '.join(missing)}"
    sys.meta_path.append(Lender(supervisor["path"]))
    _import_kernrig()
    try:
        importlib.import_module("runner.protocol")
    except ImportError as error:
        return f"a library there is too old ({str(error)[:60]}). {install} -U pydantic typing-extensions"
    return None


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    if problem := _set_up(json.loads(sys.argv.pop(1))):
        sys.exit(f"runtime.python: {problem}")
    runpy.run_module("runner.worker", run_name="__main__", alter_sys=True)

"""Detecting whether a case has left something in its process that the next one could notice."""

import builtins
import contextlib
import gc
import logging
import operator
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.installed import file_of, is_installed, is_kernrigs
from runner.worker import torch_internals

OWN_THREAD = "kernrig-heartbeat"
_DEPTH = 4  # to which nested values are followed
_MAX_ITEMS = 256  # that are looked at in a long container
_MONITORING_TOOLS = 6
OFTEN_PATCHED = (builtins, np, torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.distributed)
_THREAD_CLOCK = 6  # Linux's low bits of the clock of a thread's CPU time
_PLAIN = (int, float, complex, str, bytes, type(None))
_OWN_LIBRARIES = ("torch", "numpy", "cupy")  # whose caches and private variables kernrig's own calls change


def foreign_threads() -> list[threading.Thread]:
    """The Python threads that are not kernrig's own.

    Native pools such as OpenMP's are not among them. Those spin after every call, with nothing to do.
    """
    current = threading.current_thread()
    return [thread for thread in threading.enumerate() if thread is not current and thread.name != OWN_THREAD]


def thread_cpu_ns(native_id: int) -> int:
    """The CPU time of one of this process's threads, or 0 if it has ended."""
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(~native_id << 3 | _THREAD_CLOCK)
    return 0


def has_living_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def process_settings() -> list[object]:
    """A snapshot of the settings of the process, of Python, of NumPy and of torch, but for the variables."""
    settings: list[object] = [
        foreign_threads(),
        has_living_children(),
        os.sched_getaffinity(0),
        gc.isenabled(),
        gc.get_threshold(),
        sys.getswitchinterval(),
        sys.gettrace(),
        sys.getprofile(),
        np.geterr(),
        torch_internals.global_state(),
    ]
    if sys.version_info >= (3, 12):  # where profilers and debuggers are tools of sys.monitoring
        settings.extend(map(sys.monitoring.get_tool, range(_MONITORING_TOOLS)))
    with contextlib.suppress(OSError):
        settings.append(os.getcwd())
    return settings


def _fingerprint(value: Any, seen: set[int], depth: int = _DEPTH) -> object:
    """A summary of a value that differs if the value has changed. It runs none of the value's own code."""
    value_type = type(value)
    if value_type in _PLAIN:
        return hash(value) if value == value else None
    if depth == 0 or id(value) in seen or issubclass(value_type, ModuleType):
        return id(value)
    seen.add(id(value))
    parts: Iterable[object]
    if issubclass(value_type, torch.Tensor):
        return id(value), torch_internals.changes_to(value)
    if value_type is np.ndarray:
        return id(value), value.flat[:: value.size // _MAX_ITEMS + 1].tobytes()
    if value_type in (staticmethod, classmethod):
        return _fingerprint(value.__func__, seen, depth)
    if hasattr(value_type, "cache_info") and value_type.__module__ == "functools":
        return id(value), value.cache_info().currsize
    if issubclass(value_type, dict):
        size, parts = dict.__len__(value), dict.values(value)
    elif value_type in (list, tuple, set, deque):
        size, parts = len(value), value
    elif value_type is FunctionType:
        cells = gc.get_referents(*value.__closure__ or ())
        size, parts = 0, [vars(value), value.__defaults__, *cells]
    elif issubclass(value_type, type):
        size, parts = 0, [item for name, item in vars(value).items() if not name.startswith("__")]
    else:
        try:
            size, parts = 0, [object.__getattribute__(value, "__dict__")]
        except AttributeError:
            return id(value)
    return id(value), size, [_fingerprint(part, seen, depth - 1) for part in list(islice(parts, _MAX_ITEMS))]


def _module_fingerprint(module: ModuleType) -> dict[str, object]:
    """The fingerprints of a module's own variables and classes.

    A class from elsewhere is left out, since it may fill caches that bear on nothing.
    """

    def is_own(name: str, value: Any) -> bool:
        is_foreign = issubclass(type(value), type) and value.__module__ != module.__name__
        return not (name.startswith("__") or is_foreign or type(value) is ModuleType)

    seen: set[int] = set()
    return {name: _fingerprint(value, seen) for name, value in list(vars(module).items()) if is_own(name, value)}


def _settings_in(module: ModuleType, is_own_library: bool) -> dict[str, object]:
    """The fingerprints of an installed module's variables, but for the logs and caches that any call fills."""
    values = dict(vars(module))
    if is_own_library:
        return {name: repr(value) for name, value in values.items() if type(value) in _PLAIN and name[:1] != "_"}
    return {
        name: fingerprint
        for name, fingerprint in _module_fingerprint(module).items()
        if not (hasattr(type(values.get(name)), "cache_info") or issubclass(type(values.get(name)), logging.Logger))
    }


def package_state(names: Collection[str]) -> dict[object, object]:
    """A snapshot of the variables of the installed packages among `names`, and of the GPU's current stream.

    Of the libraries that kernrig calls itself, only the modules among `names` are read.
    """
    state: dict[object, object] = {"stream": torch.cuda.is_initialized() and torch.cuda.current_stream().cuda_stream}
    for name, module in list(sys.modules.items()):
        parts = name.split(".")
        is_own = parts[0] in _OWN_LIBRARIES
        path = file_of(module) if parts[-1 if is_own else 0] in names else None
        if path and is_installed(path) and not is_kernrigs(path):
            try:
                state |= {(name, key): value for key, value in _settings_in(module, is_own).items()}
            except RuntimeError:  # a thread changes them at this very moment
                state[name] = object()
    return state


def any_alive(references: list[weakref.ref[Any]]) -> bool:
    """Whether any of these objects is held by more than a cycle of garbage."""
    if any(reference() is not None for reference in references):
        gc.collect()
    return any(reference() is not None for reference in references)


class ProcessState:
    """A snapshot of the process's settings, of what is often monkeypatched, and of the user's modules."""

    def __init__(self, users_modules: Callable[[], Iterable[ModuleType]]) -> None:
        self.is_wanted = True  # false where no other case will have this process
        self._users_modules = users_modules
        self._settings: list[object] = []
        self._members: list[list[object]] = []
        self._fingerprints: dict[int, object] = {}
        self._changed: list[weakref.ref[Any]] = []

    def note_changed(self, value: object) -> None:
        """Take note that kernrig has changed an object of the user's, which counts if that outlives the case."""
        self._changed.append(weakref.ref(value))

    def take_changed(self) -> list[weakref.ref[Any]]:
        """Hand over the objects of `note_changed`, which then no longer count here."""
        changed, self._changed = self._changed, []
        return changed

    def accept(self) -> None:
        """Take the snapshot anew, also of the user's modules."""
        self._fingerprints.clear()
        self.begin()

    def begin(self) -> None:
        """Take the snapshot."""
        if not self.is_wanted:
            return
        self._settings = [dict(os.environ), *process_settings()]
        self._members = [list(vars(owner).values()) for owner in OFTEN_PATCHED]
        self.add_modules()

    def add_modules(self) -> None:
        """Add the user's modules that have just been imported, as they are now."""
        for module in self._users_modules():
            if id(module) not in self._fingerprints:
                self._fingerprints[id(module)] = _module_fingerprint(module)

    def has_changed(self) -> bool:
        """Whether anything differs from the snapshot.

        A module that was imported in the middle of a call counts, since nothing is known of how it began.
        """
        if any_alive(self._changed):
            return True
        self._changed.clear()
        for owner, members in zip(OFTEN_PATCHED, self._members, strict=True):
            now = list(vars(owner).values())  # in which a replaced member keeps its place, and a new one comes last
            if len(now) < len(members) or not all(map(operator.is_, now, members)):
                return True
        try:
            modules = self._users_modules()
            if [dict(os.environ), *process_settings()] != self._settings:
                return True
            return any(self._fingerprints.get(id(module)) != _module_fingerprint(module) for module in modules)
        except RuntimeError:  # a thread changes them at this very moment
            return True

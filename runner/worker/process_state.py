"""Whether a case has left something in its process that the next one could notice.

Python threads that are still at work after the call that gave them that work has returned.
"""

import builtins
import contextlib
import gc
import operator
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.worker import torch_internals

OWN_THREAD = "kernrig-heartbeat"
_LOOK_S = 0.002
_BUSY_S = 0.0002  # of a core, more than a pool takes to tidy up after a job
_LOOKS = 2
# A thread whose innermost frame is in one of these waits for work.
_WAITING = ("threading.py", "queue.py", "selectors.py", "futures/thread.py", "multiprocessing/connection.py")


def foreign_threads() -> list[threading.Thread]:
    """Native pools such as OpenMP's are not among them. Those spin after every call, with nothing to do."""
    current = threading.current_thread()
    return [each for each in threading.enumerate() if each is not current and each.name != OWN_THREAD]


def _cpu_s(thread: threading.Thread) -> float:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9
    return 0.0


def _state(thread: threading.Thread) -> str:
    """`waiting`, `job` if it runs an executor's job, or else `running`."""
    frame = innermost = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        if frame.f_code.co_name == "run" and frame.f_code.co_filename.endswith("futures/thread.py"):
            return "job"
        frame = frame.f_back
    return "waiting" if innermost is None or innermost.f_code.co_filename.endswith(_WAITING) else "running"


def _busy_after(call: Callable[[], object]) -> list[str]:
    running = {thread for thread in foreign_threads() if _state(thread) == "running"}  # it may sleep for ever
    known = set(foreign_threads())
    call()
    began = {thread: _cpu_s(thread) for thread in foreign_threads()}
    os.sched_yield()
    time.sleep(_LOOK_S)

    def is_busy(thread: threading.Thread) -> bool:
        if not thread.is_alive():
            return thread not in known
        state = _state(thread)
        woken = state == "job" or (state == "running" and thread not in running)
        return woken or _cpu_s(thread) - began[thread] > _BUSY_S

    return [thread.name for thread in began if is_busy(thread)]


def busy_thread(call: Callable[[], object], any_rank: Callable[[object], bool]) -> str | None:
    """The name of one. This makes calls of its own, but only if the code has started a thread."""
    names: list[str] = []
    for look in range(_LOOKS):
        if not any_rank(names if look else foreign_threads()):
            return None
        names = _busy_after(call)
    return next(iter(names), None)


_DEPTH = 4
_LOOKED_AT = 256  # items of a long container
_OFTEN_PATCHED = (builtins, np, torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.distributed)
_PLAIN = (int, float, complex, str, bytes, type(None))


def has_living_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _settings() -> list[object]:
    found: list[object] = [
        dict(os.environ),
        foreign_threads(),
        has_living_children(),
        os.sched_getaffinity(0),
        gc.isenabled(),
        gc.get_threshold(),
        sys.getswitchinterval(),
        sys.gettrace(),
        sys.getprofile(),
        _flushes_denormals(),
        np.geterr(),
        torch.get_num_threads(),
        torch.get_num_interop_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        [(torch.is_autocast_enabled(place), torch.get_autocast_dtype(place)) for place in ("cpu", "cuda")],
        torch_internals.global_state(),
    ]
    with contextlib.suppress(OSError):
        found.append(os.getcwd())
    return found


def _outline(value: Any, seen: set[int], depth: int = _DEPTH) -> object:
    """Something that differs if the value has changed. It runs none of the value's own code."""
    kind = type(value)
    if kind in _PLAIN:
        return hash(value) if value == value else None
    if depth == 0 or id(value) in seen or issubclass(kind, ModuleType):
        return id(value)
    seen.add(id(value))
    parts: Iterable[object]
    if issubclass(kind, torch.Tensor):
        return id(value), torch_internals.changes_to(value)
    if kind is np.ndarray:
        return id(value), value.flat[:: value.size // _LOOKED_AT + 1].tobytes()
    if kind in (staticmethod, classmethod):
        return _outline(value.__func__, seen, depth)
    if hasattr(kind, "cache_info") and kind.__module__ == "functools":
        return id(value), value.cache_info().currsize
    if issubclass(kind, dict):
        size, parts = dict.__len__(value), dict.values(value)
    elif kind in (list, tuple, set, deque):
        size, parts = len(value), value
    elif kind is FunctionType:
        cells = gc.get_referents(*value.__closure__ or ())
        size, parts = 0, [vars(value), value.__defaults__, *cells]
    elif issubclass(kind, type):
        size, parts = 0, [item for name, item in vars(value).items() if not name.startswith("__")]
    else:
        try:
            size, parts = 0, [object.__getattribute__(value, "__dict__")]
        except AttributeError:
            return id(value)
    return id(value), size, [_outline(part, seen, depth - 1) for part in list(islice(parts, _LOOKED_AT))]


def _outline_of(module: ModuleType) -> object:
    """Its own variables and classes. A class from elsewhere may fill caches that bear on nothing."""

    def is_own(name: str, value: Any) -> bool:
        is_foreign = isinstance(value, type) and value.__module__ != module.__name__
        return not (name.startswith("__") or is_foreign or type(value) is ModuleType)

    seen: set[int] = set()
    return {name: _outline(value, seen) for name, value in list(vars(module).items()) if is_own(name, value)}


class State:
    def __init__(self, users_modules: Callable[[], Iterable[ModuleType]]) -> None:
        self._users_modules = users_modules
        self._settings: list[object] = []
        self._members: list[list[object]] = []
        self._outlines: dict[int, object] = {}

    def begin(self) -> None:
        self._settings = _settings()
        self._members = [list(vars(each).values()) for each in _OFTEN_PATCHED]
        self.add_modules()

    def add_modules(self) -> None:
        """Take those that have just been imported as they are now."""
        for module in self._users_modules():
            if id(module) not in self._outlines:
                self._outlines[id(module)] = _outline_of(module)

    def has_changed(self) -> bool:
        """A module that was imported in the middle of a call counts, since nothing is known of how it began."""
        for owner, members in zip(_OFTEN_PATCHED, self._members, strict=True):
            now = list(vars(owner).values())  # in which a replaced member keeps its place, and a new one comes last
            if len(now) < len(members) or not all(map(operator.is_, now, members)):
                return True
        try:
            modules = self._users_modules()
            return _settings() != self._settings or any(
                self._outlines.get(id(each)) != _outline_of(each) for each in modules
            )
        except RuntimeError:  # a thread changes them at this very moment
            return True

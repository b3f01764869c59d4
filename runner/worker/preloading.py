"""Importing installed packages in a fork server, in the order and under the conditions in which a worker did.

launch/preloads.py chooses them. Here a worker logs its imports, and a server repeats them and verifies each.
It stops at the first that starts CUDA or a thread, leaves a file open, changes torch, or loads a module of the user's.
"""

import contextlib
import ctypes
import hashlib
import importlib
import importlib.abc
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch

from runner.installed import file_of, is_installed, is_kernrigs
from runner.plan.notes import leave_note
from runner.worker.loaded_code import PRELOADED, is_users, is_users_library, mapped_libraries
from runner.worker.process_state import OFTEN_PATCHED, process_settings

_CUDA_NOT_INITIALIZED = 3
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # PyArrow's, which pandas imports. A child does without it.


def _digest(variables: dict[str, str]) -> str:
    """Sum up what an import could read: the variables that differ from these, the folder and the default dtype."""
    state = (
        sorted(os.environ.items() ^ variables.items()),
        os.path.realpath("/proc/self/cwd"),
        torch.get_default_dtype(),
    )
    return hashlib.sha256(repr(state).encode()).hexdigest()[:8]


def _is_within_installed_module() -> bool:
    """Whether an installed module is being imported."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    paths = (code.co_filename for code in codes if code.co_name == "<module>")
    return any(is_installed(path) and not is_kernrigs(path) for path in paths)


class ImportLog(importlib.abc.MetaPathFinder):
    """An import hook that finds nothing, and logs what is asked for in a worker's first case."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._outermost: dict[str, tuple[str, list[str]]] = {}  # each with its digest, and what it has imported
        self._inner: list[str] = []
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if _is_within_installed_module():
            self._inner.append(name)
        elif name not in self._outermost:
            self._inner = []
            self._outermost[name] = _digest(self._variables), self._inner

    def close(self) -> None:
        """Stop, and leave the log for the host. It ends where an installed package imports a module of the user's."""
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        steps: list[tuple[str, str | None, str]] = []
        for outer, (digest, inner) in self._outermost.items():
            # One that was not there counts too, since a later file of the user's may have its name.
            files = {name: file_of(sys.modules.get(name)) for name in (outer, *inner)}
            if any(path and is_users(path) for name, path in files.items() if name != outer):
                break
            if outer in sys.modules:
                steps += [(name, path, digest if name == outer else "") for name, path in files.items()]
        leave_note("imports", steps)


@cache
def import_log() -> ImportLog:
    """The one log of this process, which begins with the first call."""
    return ImportLog()


def _in_a_fork(condition: Callable[[], bool]) -> bool:
    """Whether a condition holds in a forked process, or fails there."""
    with warnings.catch_warnings(action="ignore"):  # of threads
        child = os.fork()
    if child == 0:
        try:
            os._exit(condition())
        finally:
            os._exit(1)
    return bool(os.waitpid(child, 0)[1])


def _has_threads() -> bool:
    """Whether there is a thread that a forked worker would lack. BLAS ends its own for a fork, and starts them anew."""

    def others() -> list[str]:
        names = []
        for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read().strip())
        return [name for name in names if name not in _FORK_SAFE_THREADS]

    if others():
        _in_a_fork(bool)
    return threading.active_count() > 1 or bool(others())


def _has_touched_cuda() -> bool:
    """Whether CUDA refuses to start in a forked worker, as it does once this process has started it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return _in_a_fork(lambda: driver.cuInit(0) == _CUDA_NOT_INITIALIZED)


class _Traces:
    """What an import must leave as it is, since a worker that would not have made it could tell."""

    def __init__(self) -> None:
        self._members = [dict(vars(owner)) for owner in OFTEN_PATCHED]
        self._settings = self._read()

    def _read(self) -> object:
        return process_settings(), os.listdir("/proc/self/fd"), sys.stdout, sys.stderr, torch.cuda.is_initialized()

    def _is_patched(self) -> bool:
        """Whether a function of torch or NumPy has been replaced. Dynamo wraps some of torch's own."""
        now = zip(OFTEN_PATCHED, self._members, strict=True)
        new = [vars(owner).get(name) for owner, old in now for name in old if vars(owner).get(name) is not old[name]]
        files = (getattr(getattr(value, "__code__", None), "co_filename", "") for value in new)
        return not all(path.startswith(os.path.dirname(torch.__file__) + os.sep) for path in files)

    def are_left(self) -> bool:
        return _has_threads() or self._read() != self._settings or self._is_patched()


def preload(steps: Sequence[tuple[str, str | None, str]]) -> int | None:
    """Make a worker's imports, as long as this process is as that was. A step with no digest is part of the last.

    Returns None if this process is still fit to fork workers, and otherwise the number of steps that did no harm.
    """
    variables, traces, before, libraries = dict(os.environ), _Traces(), set(sys.modules), mapped_libraries()
    starts = [index for index, (_, _, digest) in enumerate(steps) if digest]
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        name, path, digest = steps[start]
        if digest != _digest(variables):
            break
        if name in sys.modules or not path or is_users(path):
            continue
        known = set(sys.modules)
        try:
            importlib.import_module(name)
        except BaseException:  # the worker will raise it itself
            return start
        files = {new: file_of(module) for new, module in list(sys.modules.items()) if new not in known}
        is_other = any(files.get(inner, its) != its for inner, its, _ in steps[start:end])
        if is_other or any(map(is_users, filter(None, files.values()))) or traces.are_left():
            return start
    if _has_touched_cuda() or any(map(is_users_library, mapped_libraries() - libraries)):
        return 0
    PRELOADED.update(sys.modules.keys() - before)
    return None

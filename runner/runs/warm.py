"""Keeping the fork servers and MLflow's client from one command to the next, within one process.

They serve again only while new ones would be the same: with the same variables, folder and limits, and the same code.
"""

import atexit
import contextlib
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from runner.carry.baseline import FreshProcess
from runner.launch.host import LocalHost
from runner.launch.runtime import worker_environment
from runner.mlflow.publisher import Spare

_INHERITED = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed", "Mems_allowed")  # lines of a process's status
_LIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]
_in_use: ContextVar["Warm | None"] = ContextVar("warm", default=None)


class Warm:
    """The processes that outlast a command. One command at a time can use them."""

    def __init__(self) -> None:
        self.spare = Spare()
        self._host: LocalHost | None = None
        self._fresh: FreshProcess | None = None
        self._conditions: object = None
        self._lock = threading.Lock()

    def conditions(self) -> object:
        """Describe what a process would inherit from this one."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        status = [
            line for line in Path("/proc/thread-self/status").read_text().splitlines() if line.startswith(_INHERITED)
        ]
        limits = list(map(resource.getrlimit, _LIMITS))
        folder = os.path.realpath("/proc/self/cwd"), os.stat(".").st_ino
        return variables, folder, status, limits, os.getpriority(os.PRIO_PROCESS, 0), sys.executable

    @property
    def host(self) -> LocalHost:
        self._host = self._host or LocalHost()
        return self._host

    @contextlib.contextmanager
    def fresh(self) -> Iterator[FreshProcess]:
        """Lend the process that gives baselines. It forgets its answers, since the user's modules may be edited."""
        self._fresh = self._fresh or FreshProcess(worker_environment({}))
        self._fresh.begin()
        try:
            yield self._fresh
        except KeyboardInterrupt:  # an answer may be on its way
            self._fresh.close()
            raise

    def refresh(self) -> None:
        """End whatever is no longer as a new process would be."""
        conditions = self.conditions()
        if self._conditions != conditions:
            self.close()
        elif self._host and not self._host.refresh():
            self._close_helpers()
        self._conditions = conditions

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the commands within the block use these processes. If another command is, they start their own."""
        is_free = self._lock.acquire(blocking=False)
        token = _in_use.set(self if is_free else None)
        try:
            if is_free:
                self.refresh()
            yield
        finally:
            _in_use.reset(token)
            if is_free:
                self._lock.release()

    def _close_helpers(self) -> None:
        self.spare.close()
        fresh, self._fresh = self._fresh, None
        if fresh:
            fresh.close()

    def close(self) -> None:
        self._close_helpers()
        host, self._host = self._host, None
        if host:
            host.close()


_of_process: dict[int, Warm] = {}  # by pid, so that a forked child neither uses nor ends its parent's


def of_this_process() -> Warm:
    return _of_process.setdefault(os.getpid(), Warm())


def warm_in_use() -> Warm | None:
    """The processes that the present command may use and must leave, if there are any."""
    return _in_use.get()


atexit.register(lambda: of_this_process().close())
os.register_at_fork(after_in_child=lambda: _in_use.set(None))

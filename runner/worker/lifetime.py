"""Tying the life of a process to its parent's, so that none of ours or of the user's code is left behind."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with(parent: int, death_signal: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux signal this process when its parent ends.

    The default is SIGKILL, since a rank that is stopped or blocked in a collective acts on no other signal.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, death_signal)
    if os.getppid() != parent:  # it died before the line above
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, even if it has a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_children(spared: Collection[int] = ()) -> None:
    """Kill all children but those in `spared`. Their own children are adopted as they end, and are the next to go."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # there is none, which psutil would read all of /proc to learn
        return
    while children := [child.pid for child in psutil.Process().children() if child.pid not in spared]:
        ended = []
        for pid in children:
            with contextlib.suppress(OSError):  # one may run as another user
                os.kill(pid, signal.SIGKILL)
                ended.append(pid)
        for pid in ended:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        if not ended:
            return


def end_all(*_: object) -> NoReturn:
    """Kill all descendants, and exit. It is a signal handler."""
    end_children()
    os._exit(1)


def run_keeper(command: Sequence[str]) -> NoReturn:
    """Run a command, end what it leaves behind, and end as it did."""
    adopt_orphans()
    signal.signal(signal.SIGTERM, end_all)
    signal.signal(signal.SIGINT, end_all)
    code = subprocess.call(command)
    end_children()
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no other action
            signal.signal(-code, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":  # as a script it needs no more of kernrig, so the command's environment stays as it is
    die_with(int(sys.argv[1]), signal.SIGTERM)
    run_keeper(sys.argv[2:])

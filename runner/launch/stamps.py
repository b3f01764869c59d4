"""Stamps of the files that a fork server has loaded, which tell whether a new server would load the same."""

import os
import time
from typing import NamedTuple

from runner.installed import is_installed

_TICK_NS = 10_000_000  # by which a file's time may lag behind the clock


class Stamp(NamedTuple):
    """A file's status, which any write or rename changes."""

    changed_ns: int
    inode: int
    size: int


def stamp_of(path: str) -> Stamp | None:
    """Give a file's stamp, or None if it is not there."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return Stamp(status.st_ctime_ns, status.st_ino, status.st_size)


def file_time_ns() -> int:
    """Give a time that no file which changes from now on can be older than."""
    return time.time_ns() - _TICK_NS


def _entries(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return set()


class Stamps:
    """The state of what a process has imported, and of the folders in which it looked for that."""

    def __init__(self, began_ns: int, files: list[str], folders: list[str], names: list[str]) -> None:
        """Take the stamps. The process began at `began_ns`, and `names` are its top-level modules."""
        self._folders, self._names = folders, set(names)
        self._listing = self._list()
        # These decide what is installed, and where an editable package lies.
        records = [path for path in self._listing if path.endswith((".pth", ".dist-info"))]
        self._stamps = {path: stamp_of(path) for path in (*files, *records)}
        self._is_unsure = any(stamp and stamp.changed_ns >= began_ns for stamp in self._stamps.values())

    def _list(self) -> set[str]:
        """List all that is installed, and of any other folder what an import could have found there."""
        paths = set()
        for folder in self._folders:
            takes_all = is_installed(folder)
            names = (name for name in _entries(folder) if takes_all or name.partition(".")[0] in self._names)
            paths |= {os.path.join(folder, name) for name in names}
        return paths

    def hold(self) -> bool:
        """Whether nothing has changed since the process began."""
        is_same = all(stamp_of(path) == stamp for path, stamp in self._stamps.items())
        return is_same and not self._is_unsure and self._list() == self._listing

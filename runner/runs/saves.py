"""Noticing when some files are saved, in place or by renaming another file over them, and when they are gone."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from inotify_simple import INotify, flags

from runner.errors import ConfigError
from runner.launch.stamps import Stamp, file_time_ns, stamp_of
from runner.plan.sources import hash_file

_WRITTEN = flags.CLOSE_WRITE | flags.MOVED_TO
_EVENTS = _WRITTEN | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.DELETE_SELF | flags.MOVE_SELF
_QUIET_MS = 15  # an editor may take several steps to save, and may save several files
_HALF_SAVED_S = 1.0  # for which a file may be missing or empty, between an editor's steps
_MOST_WAITS = 20  # for quiet, in a folder that is always being written to
_SOURCES = (
    ".py", ".yaml", ".yml", ".cu", ".cuh", ".h", ".hpp", ".inl", ".cpp", ".cc", ".csv", ".json", ".safetensors",
)  # fmt: skip


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Raise the sysctls fs.inotify.max_user_watches and max_user_instances"
        raise ConfigError(f"Linux lets kernrig watch no more folders ({error.strerror}). {cure}") from None


class Saves:
    """A watch on the files of one pass after another.

    Their folders are watched, since a rename replaces the file. An event only says when to look at the files' stamps.
    """

    def __init__(self) -> None:
        with _explained():
            self._inotify = INotify()
        self._began_ns = file_time_ns()
        self._stamps: dict[str, object] = {}  # of each file, as the pass found it
        self._hashes: dict[str, tuple[object, str]] = {}  # each with the stamp that it was made at
        self._folders: dict[int, str] = {}
        self._open_folders: set[Path] = set()

    def __enter__(self) -> "Saves":
        return self

    def __exit__(self, *_: object) -> None:
        self._inotify.close()

    @property
    def files(self) -> list[str]:
        return list(self._stamps)

    def begin(self, files: Iterable[str | Path]) -> None:
        """Begin a pass, for which these files are as they are now."""
        self._began_ns = file_time_ns()
        self._stamps = {path: stamp_of(path) for path in map(os.path.abspath, files)}
        for path, stamp in self._stamps.items():
            if path not in self._hashes or self._hashes[path][0] != stamp:
                self._hashes[path] = stamp, hash_file(path)
        self._watch_folders()

    def add(self, files: Iterable[str | Path]) -> None:
        """Add files that the pass has read. One that has changed since that began counts as saved."""
        for path in set(map(os.path.abspath, files)) - self._stamps.keys():
            stamp = stamp_of(path)
            if stamp and self._began_ns <= stamp.changed_ns <= time.time_ns():
                self._stamps[path], self._hashes[path] = None, (None, "")
            else:
                self._stamps[path], self._hashes[path] = stamp, (stamp, hash_file(path))
        self._watch_folders()

    def keep_only(self, files: Iterable[str | Path]) -> None:
        """Forget the files that only earlier passes have read."""
        wanted = set(map(os.path.abspath, files))
        self._stamps = {path: stamp for path, stamp in self._stamps.items() if path in wanted}

    def _watch(self, folder: Path) -> None:
        """Watch a folder, or the nearest above it while it is gone."""
        with _explained():
            for place in (folder, *folder.parents):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    self._folders[self._inotify.add_watch(place, _EVENTS)] = str(place)
                    return

    def _watch_folders(self) -> None:
        for folder in {Path(place).parent for path in self._stamps for place in (path, os.path.realpath(path))}:
            self._watch(folder)

    def _read(self) -> list[str]:
        """Read events until it is quiet, and return the files that were written or renamed into place."""
        written = []
        for _ in range(_MOST_WAITS):
            if not (events := self._inotify.read(_QUIET_MS)):
                break
            for event in events:
                if event.mask & _WRITTEN and event.wd in self._folders:
                    written.append(os.path.join(self._folders[event.wd], event.name))
        self._watch_folders()
        return written

    def _changed(self) -> dict[str, Stamp | None]:
        """Give the new stamps of the files that have changed. One that is missing or empty is waited for."""
        deadline = time.monotonic() + _HALF_SAVED_S
        while True:
            changed = {path: now for path, stamp in self._stamps.items() if (now := stamp_of(path)) != stamp}
            left_s = deadline - time.monotonic()
            if left_s <= 0 or all(stamp and stamp.size for stamp in changed.values()):
                return changed
            if select.select([self._inotify], [], [], left_s)[0]:
                self._read()

    def _edited(self) -> list[str]:
        """List the files whose contents the pass did not begin with. Its code may well write one anew, unchanged."""
        edited = []
        for path, stamp in self._changed().items():
            if stamp and hash_file(path) == self._hashes[path][1]:
                self._stamps[path] = stamp
            elif stamp:
                edited.append(path)
        return edited

    @contextlib.contextmanager
    def calling_on_edit(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` from another thread if a file is edited within the block. That sleeps until an event comes."""
        stop, stop_end = os.pipe()

        def follow() -> None:
            while not self._edited():
                if stop in select.select([self._inotify, stop], [], [])[0]:
                    return
                self._read()
            action()

        follower = threading.Thread(target=follow, name="kernrig-watch", daemon=True)
        follower.start()
        try:
            yield
        finally:
            os.write(stop_end, b"\n")
            follower.join()
            os.close(stop)
            os.close(stop_end)

    def end(self, any_source_in: Iterable[Path] = ()) -> list[str]:
        """End a pass, and list the files that were edited during it.

        Until the next, any file of code or data in the folders of `any_source_in` counts as well.
        """
        self._open_folders = set(any_source_in)
        for folder in self._open_folders:
            self._watch(folder)
        self._inotify.read(0)  # what the pass itself has written is no save
        self._watch_folders()
        return self._edited()

    def wait(self, on_gone: Callable[[list[str]], None]) -> list[str]:
        """Wait for a save, even of the same contents, and return the files. One that was gone and is back counts."""
        written: set[str] = set()
        while True:
            changed = self._changed()
            if gone := [path for path, stamp in changed.items() if not stamp]:
                self._stamps |= dict.fromkeys(gone)
                on_gone(gone)
            if saved := [path for path, stamp in changed.items() if stamp] or sorted(written):
                return saved
            select.select([self._inotify], [], [])
            written = {
                path for path in self._read() if Path(path).parent in self._open_folders and path.endswith(_SOURCES)
            }

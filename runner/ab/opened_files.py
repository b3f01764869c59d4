"""The files that are opened in some folders, as Linux tells it: by any process, in any language."""

import contextlib
import errno
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from inotify_simple import INotify, flags

from runner.errors import ConfigError

_POLL_MS = 20
_LIMITS = {errno.ENOSPC: "max_user_watches", errno.EMFILE: "max_user_instances"}


@contextlib.contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _LIMITS:
            raise
        cure = f"Raise the sysctl fs.inotify.{_LIMITS[error.errno]}, or list large folders of data under `shared`"
        raise ConfigError(f"Linux lets kernrig watch no more folders, to see which files a side uses. {cure}") from None


class OpenedFiles(contextlib.AbstractContextManager["OpenedFiles"]):
    """A watch on folders."""

    def __init__(self) -> None:
        with _within_limits():
            self._inotify = INotify()
        self._folders: dict[int, Path] = {}

    def __exit__(self, *_: object) -> None:
        self._inotify.close()

    def watch(self, top: Path, enters: Callable[[Path], bool]) -> list[Path]:
        """Watch a folder and those beneath it that `enters` picks, and list them."""
        watched = []
        for folder, inner, _ in os.walk(top):
            inner[:] = [name for name in inner if name != ".git" and enters(Path(folder, name))]
            with contextlib.suppress(FileNotFoundError, PermissionError), _within_limits():
                self._folders[self._inotify.add_watch(folder, flags.OPEN)] = Path(folder)
                watched.append(Path(folder))
        return watched

    @contextlib.contextmanager
    def recording(self) -> Iterator[set[str]]:
        """Collect the paths that are opened while the block lasts. Bytecode stands for its source."""
        opened: set[str] = set()
        is_over, is_incomplete = threading.Event(), threading.Event()

        def read(timeout_ms: int) -> None:
            for event in self._inotify.read(timeout_ms):
                if event.mask & flags.Q_OVERFLOW:
                    is_incomplete.set()
                elif event.name and not event.mask & flags.ISDIR:
                    path = str(self._folders[event.wd] / event.name)
                    with contextlib.suppress(ValueError):
                        path = importlib.util.source_from_cache(path)
                    opened.add(path)

        def follow() -> None:
            while not is_over.is_set():
                read(_POLL_MS)
            read(0)

        self._inotify.read(0)
        reader = threading.Thread(target=follow, daemon=True)  # Linux queues only so many events
        reader.start()
        try:
            yield opened
        finally:
            is_over.set()
            reader.join()
        for folder in {Path(path).parent for path in opened}:  # the next process will open only the bytecode
            self.watch(folder / "__pycache__", lambda _: False)
        if is_incomplete.is_set():
            raise ConfigError("too many files were opened at once. Raise the sysctl fs.inotify.max_queued_events")

"""The working tree's files: those that are its revision, and the surroundings that every side gets."""

import filecmp
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.ab.build_record import remove
from runner.ab.git import git
from runner.installed import is_installed
from runner.mlflow.address import ARTIFACTS_FOLDER, DATABASE_FILE
from runner.plan.sources import cache_root, hash_file
from runner.results.folder import is_named_as_a_run
from runner.runs.functions import FUNCTIONS_FOLDER

# Surroundings are copied up to these totals, so that a side which writes to them harms nothing. The rest is linked.
_COPIED_FILES = 5000
_COPIED_BYTES = 256 << 20
_NEVER_COPIED = (".git", "__pycache__")
_SPARSE = "S"  # git's tag for a file that a sparse checkout leaves out


def is_binary(path: str | Path) -> bool:
    """Whether a file is a compiled program, library or object."""
    return _starts_with(path, b"\x7fELF")


def is_script(path: str | Path) -> bool:
    return _starts_with(path, b"#!")


def _starts_with(path: str | Path, magic: bytes) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):  # a pipe would block
            with open(path, "rb") as file:
                return file.read(len(magic)) == magic
    return False


def is_apart(path: Path) -> bool:
    """Whether an untracked entry is no part of a project: it is of a Python environment, or kernrig has written it."""
    name = path.name
    if is_installed(name) or name.endswith((".egg-info", ".dist-info")):
        return True
    if name in (ARTIFACTS_FOLDER, FUNCTIONS_FOLDER) or name.lstrip(".").startswith(DATABASE_FILE):
        return True
    if is_named_as_a_run(path) or (name.startswith("kernrig-") and str(path.parent) == tempfile.gettempdir()):
        return True
    is_environment = os.path.exists(path / "pyvenv.cfg") or os.path.exists(path / "conda-meta")
    return is_environment or str(path) == os.path.abspath(cache_root())


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder / name for name in os.listdir(folder) if name not in _NEVER_COPIED)
    except PermissionError:  # no side could read it either
        return []


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def files_under(top: Path, stops_apart: bool = False) -> Iterator[Path]:
    """Yield the files and links under `top`, or `top` itself. With `stops_apart`, what `is_apart` counts as a file."""
    if not _is_folder(top) or (stops_apart and is_apart(top)):
        yield top
        return
    for entry in _entries(top):
        yield from files_under(entry, stops_apart)


def _size(top: Path) -> tuple[int, int]:
    """The files and the bytes that a copy would take, counted no further than the limit of copies."""
    files = size = 0
    for path in files_under(top, stops_apart=True):
        if not is_apart(path):
            files, size = files + 1, size + path.lstat().st_size
        if files > _COPIED_FILES:
            break
    return files, size


def is_same_file(one: Path, other: Path) -> bool:
    """Whether two files have the same contents, or two links the same target."""
    try:
        if one.is_symlink() or other.is_symlink():
            return one.readlink() == other.readlink()
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


class WorkingTree:
    """A survey of the working tree, with its submodules. Only git and the files decide it, and no setting does."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.names: set[str] = set()  # of its revision: the tracked files, and those that could be added
        self.untracked: set[str] = set()  # among those
        self._sparse: set[str] = set()
        self._tracked_folders: set[Path] = set()
        self._ignored: list[Path] = []
        self._survey(root)
        self._linked = self._too_large(self._ignored)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def _survey(self, repository: Path) -> None:
        def listed(*options: str) -> list[str]:
            return list(filter(None, git(repository, "ls-files", "-z", *options).split("\0")))

        tags = {repository / entry[2:]: entry[0] for entry in listed("-t")}
        self._sparse |= {self._name(path) for path, tag in tags.items() if tag == _SPARSE}
        self._tracked_folders |= {folder for parent in {path.parent for path in tags} for folder in parent.parents}
        self._tracked_folders |= {path.parent for path in tags}
        ignored = {repository / name for name in listed("--others", "--ignored", "--exclude-standard", "--directory")}

        unread = _entries(repository)
        for path in unread:  # which grows
            is_tracked = path in tags or path in self._tracked_folders
            if not is_tracked and (path in ignored or self._is_no_source(path)):
                self._ignored.append(path)
            elif not _is_folder(path):
                self.names.add(self._name(path))
                self.untracked.update([] if is_tracked else [self._name(path)])
            elif path in tags and (path / ".git").exists():
                self._survey(path)
            else:
                unread += _entries(path)

    def _is_no_source(self, path: Path) -> bool:
        """Whether an untracked entry counts as ignored, as a product of a build or a set of data would be."""
        if path.is_symlink():
            return is_apart(path) or not path.resolve().is_relative_to(self.root)
        if is_apart(path) or not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            return True
        return is_binary(path) or (path.parent in self._tracked_folders and bool(self._too_large([path])))

    @staticmethod
    def _too_large(entries: list[Path]) -> set[Path]:
        """The entries that lie beyond the limit of copies, when the smallest are taken first."""
        sizes = {path: _size(path) for path in entries}
        files_left, bytes_left = _COPIED_FILES, _COPIED_BYTES
        large = set()
        for path, (files, size) in sorted(sizes.items(), key=lambda item: item[1][1]):
            if files > files_left or size > bytes_left:
                large.add(path)
            else:
                files_left, bytes_left = files_left - files, bytes_left - size
        return large

    def is_apart(self, path: Path) -> bool:
        """Whether a path under the root is in an entry that `is_apart`."""
        entries = (entry for entry in (path, *path.parents) if entry not in self._tracked_folders)
        return self._name(path) not in self.names and any(map(is_apart, entries))

    def lay_over(self, checkout: Path) -> str:
        """Turn a checkout of HEAD into a copy of the working tree's revision, and return a digest of the edits."""
        edits: list[tuple[str, object]] = []
        for path in list(files_under(checkout)):
            if (name := str(path.relative_to(checkout))) not in self.names and name not in self._sparse:
                path.unlink()
                edits.append((name, None))
                while (path := path.parent) != checkout and not os.listdir(path):
                    path.rmdir()  # or it would be a namespace package
        for name in sorted(self.names):
            path, copy = self.root / name, checkout / name
            is_program = os.access(path, os.X_OK)
            if not is_same_file(path, copy) or is_program != os.access(copy, os.X_OK):
                remove(copy)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
                edits.append((name, (is_program, os.readlink(copy) if copy.is_symlink() else hash_file(copy))))
        return hashlib.sha256(repr(edits).encode()).hexdigest() if edits else ""

    def surround(self, checkout: Path) -> dict[str, int]:
        """Give a checkout the untracked files that it lacks, and its neighbours. Return each copy's time by name."""
        copies = {}
        for top in (*self._ignored, *(self.root / name for name in sorted(self.untracked))):
            for path in self._pieces(top, checkout):
                copy = checkout / self._name(path)
                above = copy.parents[: len(copy.parts) - len(checkout.parts) - 1]
                if os.path.lexists(copy) or any(os.path.lexists(folder) and not _is_folder(folder) for folder in above):
                    continue
                copy.parent.mkdir(parents=True, exist_ok=True)
                if path.is_symlink() and path.resolve().is_relative_to(self.root):
                    copy.symlink_to(checkout / self._name(path.resolve()))
                elif top in self._linked or path.is_symlink() or is_apart(path) or not _can_copy(path):
                    copy.symlink_to(path)
                else:
                    copies[self._name(path)] = Path(shutil.copy2(path, copy)).stat().st_mtime_ns
        for path in _entries(self.root.parent):  # so that ../data is found
            if path != self.root and not os.path.lexists(link := checkout.parent / path.name):
                link.symlink_to(path)
        return copies

    def _pieces(self, top: Path, checkout: Path) -> Iterator[Path]:
        """Split an entry into what is copied or linked. A folder that the checkout has too is merged with that."""
        is_whole = top in self._linked and not _is_folder(checkout / self._name(top))
        if is_whole or not _is_folder(top) or is_apart(top):
            yield top
        elif top in self._linked:
            yield from _entries(top)
        else:
            yield from files_under(top, stops_apart=True)


def _can_copy(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK)

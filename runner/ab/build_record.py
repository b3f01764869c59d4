"""The record of a build: what it depended on and what it left, by which a new one is known to be the same."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from runner.ab.strace import Trace, Use
from runner.results.writer import write_atomically

_ABSENT = "absent"
_BYTECODE = "__pycache__"  # it follows from sources, which Python looks at too


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def settings_of(environment: Mapping[str, str]) -> dict[str, str]:
    """Name and digest all that a build is given besides files. The machine's boot stands for its hardware."""
    status = Path("/proc/self/status").read_text(errors="replace").splitlines()
    settings = {
        "the machine, or its boot,": Path("/proc/sys/kernel/random/boot_id").read_text(),
        "the host's name": os.uname().nodename,
        "the number of cores": len(os.sched_getaffinity(0)),
        "the user or the umask": [line for line in status if line.startswith(("Uid", "Gid", "Groups", "Umask"))],
        **{f"the variable {name}": value for name, value in environment.items()},
    }
    return {name: digest(name, value) for name, value in settings.items()}


def _version(status: os.stat_result) -> str:
    """Tell one version of a file from another. The ctime shows also a change that keeps the size and the mtime."""
    if stat.S_ISDIR(status.st_mode):
        return f"{status.st_mode:o}"
    return f"{status.st_mode:o} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _state(path: str) -> str:
    """The version of what is at a path, and of what that links to."""
    state = _ABSENT
    with contextlib.suppress(OSError):
        state = _version(os.lstat(path))
        status = os.stat(path)
        state += f" {_version(status)} {os.path.realpath(path) if stat.S_ISDIR(status.st_mode) else ''}"
    return state


def _listing(folder: str) -> str:
    try:
        return digest(sorted(set(os.listdir(folder)) - {_BYTECODE}))
    except OSError:
        return _ABSENT


def _is_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and os.path.dirname(path).endswith(f"/{_BYTECODE}")


def _is_of_the_machine(path: str) -> bool:
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def _changed_since(path: str, start_ns: int, is_listed: bool) -> bool:
    """Whether a path that was there at `start_ns` has changed since, or a link on the way to it has."""
    try:
        for status in (os.lstat(path), *(os.lstat(above) for above in Path(path).parents if above.is_symlink())):
            if status.st_ctime_ns > start_ns and (is_listed or not stat.S_ISDIR(status.st_mode)):
                return True
        return os.path.isfile(path) and os.stat(path).st_ctime_ns > start_ns
    except OSError:
        return True


def _walk(home: Path) -> Iterator[tuple[str, str]]:
    """Yield each path under `home` with its version, folders before what is in them. No link is followed."""
    for folder, folders, files in os.walk(home):
        for name in (*folders, *files):
            path = os.path.join(folder, name)
            yield path, _version(os.lstat(path))


def remove(path: str | Path) -> None:
    """Remove a file, a link or a folder as far as possible, also where a build has made folders read-only."""
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        os.chmod(path, stat.S_IRWXU)
        for inner, _ in _walk(Path(path)):
            if stat.S_ISDIR(os.lstat(inner).st_mode):
                os.chmod(inner, stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)


@dataclass
class Record:
    """A finished build. `home` is the private parent of its checkout."""

    home: str
    settings: dict[str, str]
    left: dict[str, str]  # the version of each path under `home`
    gap: str | None  # what the build did that cannot be accounted for
    inputs: dict[str, str] = field(default_factory=dict)  # the state of each path outside that it used
    listings: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, home: Path, settings: dict[str, str], trace: Trace | None, start_ns: int) -> "Record":
        """Record a build that began at `start_ns` and has just ended."""
        # Workers write their own bytecode over that of a build, which is no change to it.
        left = {path: version for path, version in _walk(home) if not _is_bytecode(path)}
        record = cls(str(home), settings, left, trace.gap if trace else "was not traced")
        if trace and not record.gap:
            record._add_inputs(trace, start_ns)
        return record

    @classmethod
    def read(cls, file: Path) -> "Record | None":
        try:
            return cls(**json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, file: Path) -> None:
        write_atomically(file, json.dumps(vars(self)))

    def _add_inputs(self, trace: Trace, start_ns: int) -> None:
        """Keep the state of each path outside. That must be the state which the build found, or one that it made."""
        inside = f"{self.home}/"
        first_uses: dict[str, Use | None] = {}  # one file can have several paths
        for path, use in trace.paths.items():
            if _is_of_the_machine(path):
                continue
            real = os.path.realpath(path)
            if f"{real}/".startswith(inside) or _is_of_the_machine(real) or _BYTECODE in real.split("/"):
                continue
            self.inputs[path] = _state(path)
            if os.path.normpath(path).startswith(inside):  # through a link, which the build may have made
                continue
            if any(first_uses.get(str(above)) is Use.ABSENT and not above.exists() for above in Path(real).parents):
                continue  # it came and went with its folder
            if use is None or first_uses.setdefault(real, use) is not use:
                continue
            if use is Use.ABSENT and os.path.exists(path):
                self.gap = f"saw {real} appear while it ran"
            elif use is Use.PRESENT and _changed_since(path, start_ns, real in trace.listed):
                self.gap = f"saw {real} change while it ran"
            elif Path(path).is_fifo():
                self.gap = f"used the pipe {real}"
        used = set(map(os.path.realpath, self.inputs))
        self.listings = {folder: _listing(folder) for folder in trace.listed & used}

    def restore(self) -> str | None:
        """Remove what has been added to the build's folders. Say what else has changed in them, if anything has."""
        home = Path(self.home)
        try:
            for path, _ in _walk(home):
                if path not in self.left:
                    remove(path)
            now = dict(_walk(home))
        except OSError as error:
            return f"its files cannot be read: {error.strerror}"
        changed = [path for path in {**self.left, **now} if now.get(path) != self.left.get(path)]
        return f"its {os.path.relpath(changed[0], home)} was changed after the build" if changed else None

    def difference(self, settings: Mapping[str, str]) -> str | None:
        """Say why a new build might differ from this one. None means that it would be the same."""
        if self.gap:
            return f"the last build {self.gap}"
        for name in {**self.settings, **settings}:
            if settings.get(name) != self.settings.get(name):
                return f"{name} has changed"
        for path, state in self.inputs.items():
            if (now := _state(path)) != state:
                return f"{path} {'is new' if state == _ABSENT else 'is gone' if now == _ABSENT else 'has changed'}"
        for folder, listing in self.listings.items():
            if _listing(folder) != listing:
                return f"{folder} has other files"
        return None

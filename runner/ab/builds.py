"""Running the command of --build in a checkout, and the cache of built checkouts.

A build is reused only if a new one would be the same. strace shows what it depends on outside its checkout.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.ab.build_record import Record, digest, remove, settings_of
from runner.ab.git import GitError, git, plain_environment
from runner.ab.strace import can_trace, read_trace, traced
from runner.errors import ConfigError
from runner.launch.runtime import under_keeper
from runner.plan.sources import CACHE_KEPT_S, cache_root, hash_file
from runner.redaction import redact_shell_command, redact_text, remember
from runner.results.writer import writing

_LOG_LINES = 10
_RECORD = "record.json"  # written once the build is whole
_OWNER_ONLY = 0o700  # a checkout can hold untracked files, and whatever a build makes of its environment
_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")  # they differ from one command to the next, so no build gets ours


class BuildFailed(ConfigError):
    """The command of --build failed for a revision."""


@dataclass(frozen=True)
class Build:
    """A built checkout, and the output of its build."""

    folder: Path
    log: Path
    is_reused: bool


def _run(command: Sequence[str], folder: Path, environment: Mapping[str, str], log: Path) -> int:
    """Run a command with its output redacted into `log`, and return its exit code."""
    process = subprocess.Popen(
        under_keeper(command),
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    with process, writing(log):
        try:
            log.unlink(missing_ok=True)
            log.touch(0o600)
            with log.open("w", encoding="utf-8", buffering=1) as file:
                file.writelines(map(redact_text, process.stdout or ()))
        except BaseException:
            process.terminate()
            raise
    return process.returncode


def _copy_checkout(source: Path, target: Path) -> Path:
    """Copy a checkout with its mtimes. git would take the copied files for edited ones, so it is shown them."""
    shutil.copytree(source, target, symlinks=True)
    for store in target.rglob(".git"):
        with contextlib.suppress(GitError):
            git(store.parent, "--git-dir=.git", "update-index", "-q", "--refresh", is_long=True)
    return target


def _forget_unused(folder: Path) -> None:
    """Remove the builds that no command has used for long."""
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # it is in use, or is somebody else's
            if entry.stat().st_mtime < time.time() - CACHE_KEPT_S:
                with FileLock(entry.with_suffix(".lock"), timeout=0):
                    remove(entry)


class Builds:
    """The builds of one command of kernrig's. `command` is the shell command that builds a checkout."""

    def __init__(self, command: str, notice: Callable[[str], None]) -> None:
        self._command = command
        self._notice = notice
        self._environment = {name: value for name, value in plain_environment().items() if name not in _OF_THE_SHELL}
        self._held: set[Path] = set()
        self._current: set[str] = set()  # the homes of the builds that this command has made or confirmed
        self._can_trace: bool | None = None
        remember(os.environ)
        redact_shell_command(command)  # so that its secrets are known in its output

    @contextlib.contextmanager
    def built(self, source: Path, key: str, label: str) -> Iterator[Build]:
        """Build a copy of the checkout `source`, or reuse one. No other caller gets it while the block lasts.

        `key` stands for the checkout's files, commit and tags. It is built where it stays, since builds store paths.
        """
        cache = cache_root().resolve() / "revisions"
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
        lender = hash_file(source / ".git/objects/info/alternates")  # another clone's objects may be gone
        with self._claimed(cache / digest(key, source.name, lender, self._command), label) as entry:
            record, log = Record.read(entry / _RECORD), entry.with_suffix(".log")
            reason = record and self._why_not(record)
            is_reused = record is not None and not reason
            if record and is_reused:
                self._notice(f"reusing the cached build of {label}")
            else:
                self._notice(f"building {label} again, since {reason}" if reason else f"building {label}")
                _forget_unused(cache)
                record = self._build(source, entry, label)
            self._current.add(record.home)
            with writing(entry):
                entry.touch()
                log.touch(0o600)
            try:
                yield Build(Path(record.home, source.name), log, is_reused)
            finally:
                with contextlib.suppress(OSError):  # the next user tries again
                    record.restore()  # so that no copy of an ignored file, such as .env, stays in the cache

    def _why_not(self, record: Record) -> str | None:
        """Make a cached build as it was left, and say why it cannot be used, if it cannot."""
        if (changed := record.restore()) or record.home in self._current:
            return changed
        return record.difference(settings_of(self._environment))

    @contextlib.contextmanager
    def _claimed(self, wanted: Path, label: str) -> Iterator[Path]:
        """Lock a place in the cache. A command that holds another never waits, so two cannot deadlock."""
        places = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count())
        for entry in (place for place in places if place not in self._held):
            lock = FileLock(entry.with_suffix(".lock"))
            with writing(entry), contextlib.suppress(Timeout):
                lock.acquire(timeout=0)
            if not lock.is_locked and not self._held:
                self._notice(f"waiting for another command that uses the build of {label}")
                lock.acquire()
            if lock.is_locked:
                break
            self._notice(f"note: another command uses a build of {label}, so this one takes its own")
        self._held.add(entry)
        try:
            yield entry
        finally:
            self._held.remove(entry)
            lock.release()

    def _build(self, source: Path, entry: Path, label: str, may_trace: bool = True) -> Record:
        """Build in a new folder, which no process left by an earlier attempt can write to."""
        log, output = entry.with_suffix(".log"), entry / "trace"
        remove(entry)
        try:
            with writing(entry):
                entry.mkdir(_OWNER_ONLY, exist_ok=True)
                home = Path(tempfile.mkdtemp(prefix="tree-", dir=entry))
                folder = _copy_checkout(source, home / source.name)
            is_traced = may_trace and self._has_strace(output)
            shell = ["/bin/sh", "-c", self._command]
            settings, start_ns = settings_of(self._environment), time.time_ns()
            code = _run(traced(shell, output) if is_traced else shell, folder, self._environment, log)
            with writing(entry):
                trace = read_trace(output, folder) if is_traced else None
                output.unlink(missing_ok=True)
            if trace and trace.is_hindered():
                self._notice(f"note: the build of {label} cannot run under strace, so it starts again without")
                return self._build(source, entry, label, may_trace=False)
            if code:
                end = "\n".join(log.read_text(encoding="utf-8").splitlines()[-_LOG_LINES:])
                raise BuildFailed(f"--build exited with {code} for {label}. Its log is {log}, and ends:\n{end}")
            with writing(entry):
                record = Record.of(home, settings, trace, start_ns)
            record.write(entry / _RECORD)
            return record
        except BaseException:
            remove(entry)
            raise

    def _has_strace(self, output: Path) -> bool:
        if self._can_trace is None:
            self._can_trace = can_trace(output)
            if not self._can_trace:
                self._notice("note: strace is missing or may not trace here. With it, kernrig could reuse builds")
        return self._can_trace

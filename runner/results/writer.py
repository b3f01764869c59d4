"""Write run folders, so that they hold no secret, and a kill at any moment leaves them readable."""

import contextlib
import fcntl
import filecmp
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.errors import ConfigError, StorageError
from runner.redaction import redact, redact_text
from runner.results.folder import (
    LATEST,
    LOCK_FILE,
    PROVISIONAL_SUFFIX,
    RESULTS_FILE,
    RUN_FILE,
    SWEEP_FILE,
    Run,
    Samples,
    is_json,
    list_folders,
    open_sweep,
    stored_id,
)
from runner.results.records import Result, RunInfo, SweepInfo


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with writing(path):
        try:
            draft.write_text(text, encoding="utf-8", errors="replace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def append_log(path: Path, text: str) -> None:
    """Add text to a log, with its secrets redacted."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(redact_text(text))


def new_folder(output_dir: Path) -> Path:
    """Make an empty folder whose name is a new id: unique, and in order of time (UTC)."""
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")[:-3]
    path = output_dir.resolve() / f"{stamp}-{secrets.token_hex(2)}"
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if os.path.lexists(path):  # another run has drawn the same id
            return new_folder(output_dir)
        raise ConfigError(f"cannot write to {output_dir}: {error.strerror}. Choose another output_dir=") from None
    return path


def _is_copy(copy: Path, original: Path) -> bool:
    """Whether `original` has every file of `copy`, with the same contents."""
    files = (path.relative_to(copy) for path in copy.rglob("*") if not path.is_dir())
    return all((original / name).is_file() and filecmp.cmp(copy / name, original / name, False) for name in files)


def _clear_away(latest: Path, suffix: str) -> None:
    """Move `latest` out of the way, where a copy that followed links has made a folder of it.

    It is deleted only if its run has all that it holds.
    """
    original = latest.with_name(stored_id(latest) or LATEST)
    if not original.exists():
        latest.rename(original)
    elif original != latest and _is_copy(latest, original):
        shutil.rmtree(latest)
    else:
        latest.rename(latest.with_name(f".{LATEST}.before-{suffix}"))


def mark_latest(folder: Path) -> None:
    """Point the link `latest` at a folder beside it."""
    latest, draft = folder.with_name(LATEST), folder.with_name(f".{LATEST}.{folder.name}")
    try:
        if latest.is_dir() and not latest.is_symlink():
            _clear_away(latest, folder.name)
        draft.symlink_to(folder.name)
        draft.replace(latest)
    except OSError as error:
        draft.unlink(missing_ok=True)
        if latest.is_dir():  # with none, as where there are no links, `latest` is found by its id
            raise ConfigError(
                f"cannot move {latest}, which would stand for an older run: {error.strerror}. "
                "Remove it, or choose another output_dir="
            ) from None


def discard(folder: Path) -> None:
    """Remove a folder in which nothing was measured. `latest` goes back to the newest that is left."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.with_name(LATEST).resolve() == folder:
        folder.with_name(LATEST).unlink()
        if left := list_folders(folder.parent):
            mark_latest(left[-1])


def write_sweep(folder: Path, command: list[str], paired: bool = False) -> None:
    info = SweepInfo(id=folder.name, command=redact(command), paired=paired)
    write_atomically(folder / SWEEP_FILE, info.model_dump_json(indent=2) + "\n")


def note_failure(folder: Path, sentence: str | None) -> None:
    """Store why a sweep's command fails, for a reason that its jobs do not show. None takes that back."""
    if (info := open_sweep(folder)) and info.failure != sentence:
        info = info.model_copy(update={"failure": sentence})
        write_atomically(folder / SWEEP_FILE, info.model_dump_json(indent=2) + "\n")


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a run folder. The kernel drops the lock when its holder dies, so there are no stale locks."""
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    with writing(folder):
        try:
            lock.acquire()
        except Timeout:
            raise ConfigError(f"{folder} is in use by a run that is still going") from None
    try:
        yield
    finally:
        lock.release()


def in_use(folder: Path) -> bool:
    """Whether a running process has locked a folder. This only reads, so it works on somebody else's run too."""
    try:
        with (folder / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def file_stem(case: str, host: str, device: str, round_number: int) -> str:
    """A short, safe and unique name for the files of one result."""
    digest = hashlib.sha256(repr((case, host, device, round_number)).encode()).hexdigest()[:10]
    readable = re.sub(r"[^A-Za-z0-9=]+", "_", case).strip("_")[:100]
    return f"{readable}-{digest}"


def _provisional_file(folder: Path, result: Result) -> Path:
    return folder / f"{file_stem(*result.key)}{PROVISIONAL_SUFFIX}"


def keep_provisional(folder: Path, result: Result) -> None:
    """Store a result that stands in for a long case until that has its own."""
    write_atomically(_provisional_file(folder, result), result.redacted().model_dump_json())


class RunWriter:
    """Writes the folder of one run, or of one job of a sweep. Results are only ever appended."""

    def __init__(self, path: Path, info: RunInfo) -> None:
        self.path = path
        self.info = info

    @classmethod
    def create(cls, path: Path, run_id: str, **fields: Any) -> "RunWriter":
        """Lay out the folder of a pending run. `fields` are those of RunInfo."""
        writer = cls(path, RunInfo(id=run_id, status="pending", started=time.time(), **fields))
        with writing(path):
            for name in ("samples", "logs", "traces"):
                (path / name).mkdir(parents=True, exist_ok=True)
            (path / RESULTS_FILE).touch()
        writer.update()
        return writer

    @classmethod
    def reopen(cls, run: Run) -> "RunWriter":
        """Open a run to add to it. A torn last line is mended, or the next result would be glued to it."""
        path = run.path / RESULTS_FILE
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            whole, newline, tail = file.read().rpartition(b"\n")
            if is_json(tail):
                file.write(b"\n")
            else:
                file.truncate(len(whole + newline))
        return cls(run.path, run.info)

    def keep_text(self, name: str, text: str) -> None:
        """Store a further file in the folder."""
        with writing(self.path):
            (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, text)

    def update(self, **changes: Any) -> None:
        """Change fields of run.json."""
        self.info = self.info.model_copy(update=changes).redacted()
        write_atomically(self.path / RUN_FILE, self.info.model_dump_json(indent=2) + "\n")

    def append(self, result: Result, samples: Samples | None = None) -> Result:
        """Store a result and its samples in place of any provisional one, and return it as it was stored."""
        result = result.redacted()
        if samples is not None:
            name = f"samples/{file_stem(*result.key)}.json"
            with writing(self.path / name):
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.path / name).write_text(samples.model_dump_json())
            result = result.model_copy(update={"samples_file": name})
        with writing(self.path / RESULTS_FILE), (self.path / RESULTS_FILE).open("ab") as file:
            file.write(result.model_dump_json().encode() + b"\n")
        with writing(self.path):
            for host in filter(None, (result.host, result.replaces_host)):
                _provisional_file(self.path, result.model_copy(update={"host": host})).unlink(missing_ok=True)
        return result

    def snapshot(self) -> Run:
        """The run as it is now, for reading."""
        return Run(self.path, self.info)

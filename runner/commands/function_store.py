"""The pickled functions of `runner.bench`, which can hold anything that the caller's process held."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from runner.commands.finished import is_over
from runner.config.fields import PARCEL_SUFFIX
from runner.errors import ConfigError
from runner.results.folder import LOCK_FILE, Run, list_folders, open_runs
from runner.results.writer import writing

FUNCTIONS_FOLDER = ".functions"  # under output_dir, where `resume` finds them too


def store_function(output_dir: Path, name: str, content: bytes) -> Path:
    """Its file goes by its contents, so the same function is kept once."""
    path = output_dir / FUNCTIONS_FOLDER / hashlib.sha256(content).hexdigest()[:16] / f"{name}{PARCEL_SUFFIX}"
    if not path.exists():
        with writing(path):
            path.parent.mkdir(0o700, exist_ok=True)
            (unfinished := path.with_suffix(f".{os.getpid()}")).touch(0o600)
            unfinished.write_bytes(content)
            unfinished.replace(path)
    return path


def functions_of(run: Run) -> list[Path]:
    return [Path(path) for path in run.info.sources if path.endswith(PARCEL_SUFFIX)]


def _has_cases_left(run: Run) -> bool:
    was_stopped = run.info.status == "failed" and run.info.config.get("fail_fast")
    return not is_over(run) or was_stopped or any(result.given_up for result in run.results)


def _forget_unneeded(output_dir: Path) -> None:
    unneeded = {path.name: path for path in (output_dir / FUNCTIONS_FOLDER).iterdir() if path.is_dir()}
    is_last = True  # the last run's failures can still be retried
    for folder in reversed(list_folders(output_dir)) if unneeded else ():
        with contextlib.suppress(ConfigError):  # a damaged run cannot be resumed
            for run in open_runs(folder):
                used = {path.parent.name for path in functions_of(run)}
                if used & unneeded.keys() and (_has_cases_left(run) or (is_last and run.info.status == "failed")):
                    unneeded = {name: path for name, path in unneeded.items() if name not in used}
                is_last &= not used
    for path in unneeded.values():
        shutil.rmtree(path, ignore_errors=True)  # the next command tries again


@contextlib.contextmanager
def using_functions(output_dir: Path) -> Iterator[None]:
    """The last command to leave removes the functions that no unfinished run needs."""
    with writing(folder := output_dir / FUNCTIONS_FOLDER):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        with contextlib.suppress(BlockingIOError):  # another command is at work
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _forget_unneeded(output_dir)
        os.close(lock)

"""Checkouts that last as long as a command, and built ones that are kept for the next."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.errors import ConfigError
from runner.plan.sources import CACHE_KEPT_S, cache_root
from runner.results.writer import writing
from runner.revisions.export import digest_of, export, lay_over, uncommitted
from runner.revisions.git import Repository, plain_environment
from runner.trees import BORROWED, RENAMED

WORKING_TREE = "."
_LOG_LINES = 10


class BuildFailed(ConfigError):
    """The command of --build failed for a revision."""


@dataclass(frozen=True)
class Checkout:
    folder: Path
    build_log: Path | None = None


def _run_build(command: str, folder: Path, log: Path) -> int:
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, shell=True, cwd=folder, env=plain_environment(), start_new_session=True, **streams
        )  # type: ignore[call-overload]
        try:
            return int(process.wait())
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise


def _give_back(checkout: Path) -> None:
    for listed in (checkout / BORROWED, checkout / RENAMED):
        with contextlib.suppress(OSError):
            for name in filter(None, listed.read_text().split("\0")):
                Path(name).unlink(missing_ok=True)
            listed.unlink()


def _forget_unused(folder: Path) -> None:
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):
            if entry.stat().st_mtime < time.time() - CACHE_KEPT_S:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


class Checkouts:
    def __init__(
        self, repository: Repository, build: str | None, output_dir: Path, notice: Callable[[str], None]
    ) -> None:
        self._repository, self._build, self._output_dir, self._notice = repository, build, output_dir, notice
        self._open: dict[str, Checkout] = {}

    @contextlib.contextmanager
    def _built(self, build: str, commit: str, changed: list[Path]) -> Iterator[Checkout]:
        """It is built where it stays, since builds store their paths."""
        root, folder = self._repository.root, cache_root().resolve() / "revisions"
        key = hashlib.sha256(os.fsencode(f"{root}\0{build}\0{digest_of(changed)}")).hexdigest()[:12]
        entry = folder / f"{commit[:12]}-{key}"
        checkout, is_whole = Checkout(entry / "tree", entry.with_suffix(".log")), entry / "built"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self._notice(f"waiting for another command that uses {commit[:12]}")
            lock.acquire()
        try:
            if not is_whole.exists():
                _forget_unused(folder)
                shutil.rmtree(entry, ignore_errors=True)
                export(root, commit, checkout.folder, self._notice)
                lay_over(root, changed, checkout.folder)
                self._notice(f"building {'the working tree' if changed else self._repository.subject(commit)}")
                if code := _run_build(build, checkout.folder, log := entry.with_suffix(".log")):
                    end = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
                    raise BuildFailed(
                        f"--build exited with {code} for {commit[:12]}. Its log is {log}, and ends:\n{end}"
                    )
                is_whole.touch()
            for path in (entry, entry.with_suffix(".log")):
                path.touch()
            _give_back(checkout.folder)
            yield checkout
        finally:
            if not is_whole.exists():
                shutil.rmtree(entry, ignore_errors=True)
            lock.release()

    @contextlib.contextmanager
    def _made(self, revision: str) -> Iterator[Checkout]:
        root = self._repository.root
        if self._build:
            changed = uncommitted(root, self._output_dir) if revision == WORKING_TREE else []
            commit = self._repository.commit("HEAD") if revision == WORKING_TREE else revision
            if revision == WORKING_TREE and not changed:
                with self.of(commit) as checkout:
                    yield checkout
            else:
                with self._built(self._build, commit, changed) as checkout:
                    yield checkout
        elif revision == WORKING_TREE:
            yield Checkout(root)
        else:
            with tempfile.TemporaryDirectory(prefix=f"kernrig-{revision[:12]}-", ignore_cleanup_errors=True) as folder:
                export(root, revision, Path(folder).resolve(), self._notice)
                yield Checkout(Path(folder).resolve())

    @contextlib.contextmanager
    def of(self, revision: str) -> Iterator[Checkout]:
        """`revision` is a commit's full hash, or the working tree. That is built in a copy, and stays as it is."""
        if revision in self._open:
            yield self._open[revision]
            return
        with self._made(revision) as self._open[revision]:
            try:
                yield self._open[revision]
            finally:
                del self._open[revision]

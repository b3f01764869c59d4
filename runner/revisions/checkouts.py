"""Checkouts that last as long as a command, and built ones that are kept for the next."""

import contextlib
import hashlib
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.errors import ConfigError
from runner.execute.scratch import scratch_folder
from runner.execute.variables import kept
from runner.plan.sources import CACHE_KEPT_S, cache_root
from runner.redaction import redact_shell_command, redact_text, remember
from runner.results.writer import writing
from runner.revisions.export import digest_of, export, lay_over, uncommitted
from runner.revisions.git import Repository, plain_environment
from runner.trees import BORROWED, RENAMED

WORKING_TREE = "."
_LOG_LINES = 10
_BUILT = "built"  # a link to the tree, once that is whole
_OWNER_ONLY = 0o700  # a checkout can hold untracked files, and whatever a build makes of its environment


class BuildFailed(ConfigError):
    """The command of --build failed for a revision."""


@dataclass(frozen=True)
class Checkout:
    folder: Path
    build_log: Path | None = None


def _run_build(command: str, folder: Path, log: Path) -> int:
    remember(os.environ)
    redact_shell_command(command)  # so that its secrets are known in its output
    process = subprocess.Popen(
        kept(["/bin/sh", "-c", command]),
        cwd=folder,
        env=plain_environment(),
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


def _give_back(checkout: Path) -> None:
    for listed in (checkout / BORROWED, checkout / RENAMED):
        if listed.exists():
            for name in filter(None, listed.read_text().split("\0")):
                Path(name).unlink(missing_ok=True)
            listed.unlink()


def _forget_unused(folder: Path) -> None:
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # it is in use, or is somebody else's
            if entry.stat().st_mtime < time.time() - CACHE_KEPT_S:
                with FileLock(entry.with_suffix(".lock"), timeout=0):
                    if entry.is_dir():
                        (entry / _BUILT).unlink(missing_ok=True)  # first, or half a tree could pass for a whole one
                        shutil.rmtree(entry)
                    else:
                        entry.unlink()


class Checkouts:
    def __init__(
        self, repository: Repository, build: str | None, output_dir: Path, notice: Callable[[str], None]
    ) -> None:
        self._repository, self._build, self._output_dir, self._notice = repository, build, output_dir, notice
        self._open: dict[str, Checkout] = {}

    @contextlib.contextmanager
    def _claimed(self, wanted: Path, commit: str) -> Iterator[Path]:
        """A place in the cache for this command alone. One that holds another never waits, so two cannot deadlock."""
        for number in itertools.count():
            entry = wanted.with_name(f"{wanted.name}-{number}")
            lock = FileLock(entry.with_suffix(".lock"))
            with writing(entry), contextlib.suppress(Timeout):
                lock.acquire(timeout=0)
            if not lock.is_locked and not self._open:
                self._notice(f"waiting for another command that uses {commit[:12]}")
                lock.acquire()
            if lock.is_locked:
                break
            self._notice(f"note: another command uses a build of {commit[:12]}, so this one takes its own")
        try:
            yield entry
        finally:
            lock.release()

    def _build_in(self, entry: Path, build: str, commit: str, changed: list[Path]) -> None:
        """Each attempt has a new folder, which nothing that is left of an earlier one can write to."""
        root, log = self._repository.root, entry.with_suffix(".log")
        shutil.rmtree(entry, ignore_errors=True)
        try:
            with writing(entry):
                entry.mkdir(_OWNER_ONLY, exist_ok=True)
                tree = Path(tempfile.mkdtemp(prefix="tree-", dir=entry))
            export(root, commit, tree, self._notice)
            lay_over(root, changed, tree)
            self._notice(f"building {'the working tree' if changed else self._repository.subject(commit)}")
            if code := _run_build(build, tree, log):
                end = "\n".join(log.read_text(encoding="utf-8").splitlines()[-_LOG_LINES:])
                raise BuildFailed(f"--build exited with {code} for {commit[:12]}. Its log is {log}, and ends:\n{end}")
            with writing(entry):
                (entry / _BUILT).symlink_to(tree.name)
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise

    @contextlib.contextmanager
    def _built(self, build: str, commit: str, changed: list[Path]) -> Iterator[Checkout]:
        """It is built where it stays, since builds store their paths."""
        folder = cache_root().resolve() / "revisions"
        key = hashlib.sha256(os.fsencode(f"{self._repository.root}\0{build}\0{digest_of(changed)}")).hexdigest()[:12]
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with self._claimed(folder / f"{commit[:12]}-{key}", commit) as entry:
            if not (entry / _BUILT).exists():
                _forget_unused(folder)
                self._build_in(entry, build, commit, changed)
            checkout = Checkout((entry / _BUILT).resolve(), entry.with_suffix(".log"))
            with writing(entry):
                for path in (entry, entry.with_suffix(".log")):
                    path.touch()
                _give_back(checkout.folder)
            yield checkout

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
            with scratch_folder(f"kernrig-{revision[:12]}-") as folder:
                export(root, revision, folder, self._notice)
                yield Checkout(folder)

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

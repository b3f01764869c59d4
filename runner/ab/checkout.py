"""Checkouts of revisions, and jobs that take their files from one.

A checkout lasts as long as a command. One that --build has built is kept in the cache for the next.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from runner.ab.export import export
from runner.ab.git import Repository, digest_of, lay_over, plain_environment, uncommitted
from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.job import Job, variants_of
from runner.config.paths import path_in, texts_of
from runner.config.schema import Config
from runner.config.stored import benchmarks_in, dump_config
from runner.errors import ConfigError
from runner.launch.multinode.handshake import with_paths
from runner.launch.runtime import scratch_folder, under_keeper
from runner.plan.sources import CACHE_KEPT_S, cache_root, files_of
from runner.redaction import redact_shell_command, redact_text, remember
from runner.results.writer import writing
from runner.trees import BORROWED, RENAMED, Tree
from runner.units import abridged

WORKING_TREE = "."
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_LOG_LINES = 10
_BUILT = "built"  # a link to the tree, once that is whole
_OWNER_ONLY = 0o700  # a checkout can hold untracked files, and whatever a build makes of its environment


class BuildFailed(ConfigError):
    """The command of --build failed for a revision."""


@dataclass(frozen=True)
class Side:
    """One side of a comparison: its job, and the log of the build of its revision."""

    job: Job
    build_log: Path | None = None


@dataclass(frozen=True)
class _Checkout:
    folder: Path
    build_log: Path | None = None


def _run_build(command: str, folder: Path, log: Path) -> int:
    """Run the command of --build with its output redacted into `log`, and return its exit code."""
    remember(os.environ)
    redact_shell_command(command)  # so that its secrets are known in its output
    process = subprocess.Popen(
        under_keeper(["/bin/sh", "-c", command]),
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
    """Remove the files that an earlier command copied into a built checkout."""
    for listed in (checkout / BORROWED, checkout / RENAMED):
        if listed.exists():
            for name in filter(None, listed.read_text().split("\0")):
                Path(name).unlink(missing_ok=True)
            listed.unlink()


def _forget_unused(folder: Path) -> None:
    """Remove the builds that no command has used for long."""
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
    """The checkouts of one command. `build` is the shell command that builds each, if there is one."""

    def __init__(
        self, repository: Repository, build: str | None, output_dir: Path, notice: Callable[[str], None]
    ) -> None:
        self.repository = repository
        self._build = build
        self._output_dir = output_dir
        self._notice = notice
        self._open: dict[str, _Checkout] = {}

    @contextlib.contextmanager
    def side(self, job: Job, revision: str) -> Iterator[Side]:
        """Check out a revision, and give `job` its code. `revision` is a commit's full hash, or the working tree."""
        label = "the copy of the working tree" if revision == WORKING_TREE else revision[:12]
        with self._shared(revision) as checkout:
            if revision != WORKING_TREE:
                _follow_renames(checkout.folder, self.repository.renamed_since(revision))
            yield Side(
                _relocated_job(job, self.repository.root, checkout.folder, label, self._notice), checkout.build_log
            )

    @contextlib.contextmanager
    def _claimed(self, wanted: Path, commit: str) -> Iterator[Path]:
        """Lock a place in the cache. A command that holds another never waits, so two cannot deadlock."""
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
        """Export and build a commit, in a new folder that no process left by an earlier attempt can write to."""
        root, log = self.repository.root, entry.with_suffix(".log")
        shutil.rmtree(entry, ignore_errors=True)
        try:
            with writing(entry):
                entry.mkdir(_OWNER_ONLY, exist_ok=True)
                tree = Path(tempfile.mkdtemp(prefix="tree-", dir=entry))
            export(root, commit, tree, self._notice)
            lay_over(root, changed, tree)
            self._notice(f"building {'the working tree' if changed else self.repository.subject(commit)}")
            if code := _run_build(build, tree, log):
                end = "\n".join(log.read_text(encoding="utf-8").splitlines()[-_LOG_LINES:])
                raise BuildFailed(f"--build exited with {code} for {commit[:12]}. Its log is {log}, and ends:\n{end}")
            with writing(entry):
                (entry / _BUILT).symlink_to(tree.name)
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise

    @contextlib.contextmanager
    def _built(self, build: str, commit: str, changed: list[Path]) -> Iterator[_Checkout]:
        """Take a build from the cache, or make it there. It is built where it stays, since builds store their paths."""
        folder = cache_root().resolve() / "revisions"
        key = hashlib.sha256(os.fsencode(f"{self.repository.root}\0{build}\0{digest_of(changed)}")).hexdigest()[:12]
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with self._claimed(folder / f"{commit[:12]}-{key}", commit) as entry:
            if not (entry / _BUILT).exists():
                _forget_unused(folder)
                self._build_in(entry, build, commit, changed)
            checkout = _Checkout((entry / _BUILT).resolve(), entry.with_suffix(".log"))
            with writing(entry):
                for path in (entry, entry.with_suffix(".log")):
                    path.touch()
                _give_back(checkout.folder)
            yield checkout

    @contextlib.contextmanager
    def _made(self, revision: str) -> Iterator[_Checkout]:
        """Make a checkout. With --build, the working tree is built in a copy, and stays as it is."""
        root = self.repository.root
        if self._build:
            changed = uncommitted(root, self._output_dir) if revision == WORKING_TREE else []
            commit = self.repository.commit("HEAD") if revision == WORKING_TREE else revision
            if revision == WORKING_TREE and not changed:
                with self._shared(commit) as checkout:
                    yield checkout
            else:
                with self._built(self._build, commit, changed) as checkout:
                    yield checkout
        elif revision == WORKING_TREE:
            yield _Checkout(root)
        else:
            with scratch_folder(f"kernrig-{revision[:12]}-") as folder:
                export(root, revision, folder, self._notice)
                yield _Checkout(folder)

    @contextlib.contextmanager
    def _shared(self, revision: str) -> Iterator[_Checkout]:
        """Make a checkout, or use the one of that revision that is open already."""
        if revision in self._open:
            yield self._open[revision]
            return
        with self._made(revision) as self._open[revision]:
            try:
                yield self._open[revision]
            finally:
                del self._open[revision]


def _import_roots(root: Path, home: Path) -> tuple[str, ...]:
    """List the folders that hold packages in a flat or a src layout, for the YAML's project and for the top."""
    above = [folder for folder in (home, *home.parents) if folder.is_relative_to(root)]
    projects = [
        folder for folder in above if folder == root or any((folder / name).is_file() for name in _PROJECT_FILES)
    ]
    return tuple(str(folder) for project in projects for folder in (project / "src", project))


def _named_files(benchmark: Benchmark) -> list[Path]:
    """List the files that a benchmark's keys name, without those that they include."""
    paths = []
    for _, target, text in texts_of(benchmark):
        if target is not PathTo.FOLDER and (path := path_in(text, target)):
            paths.append(Path(path))
    for other in benchmark.embedded:
        paths += _named_files(other)
    return paths


def _lacking(job: Job, tree: Tree) -> list[Path]:
    """The files that the config needs and the revision lacks. A worker finds what Python imports by itself."""
    lacking: dict[Path, None] = {}
    for benchmark in (variant for whole in job.config.bench.values() for variant in variants_of(whole).values()):
        named = _named_files(benchmark)
        for path in files_of(benchmark):
            if not (copy := tree.in_checkout(str(path))) or os.path.lexists(copy):
                continue
            # A header that has only moved must not hide the revision's own.
            if path in named or (path.suffix != ".py" and not any(Path(tree.checkout).rglob(path.name))):
                lacking[path] = None
    return list(lacking)


def _relocated_config(config: Config, tree: Tree) -> Config:
    """Point the paths of a config at the checkout, also those inside compiler options and variables."""
    in_text = re.compile(re.escape(tree.root) + r"(?=/|$|[\s:])[^\s:]*")

    def in_checkout(path: re.Match[str]) -> str:
        return path[0].replace(tree.root, tree.checkout) if tree.in_checkout(path[0]) else path[0]

    def text(value: Any) -> Any:
        return in_text.sub(in_checkout, value) if isinstance(value, str) else value

    data = dump_config(config)
    for benchmark in benchmarks_in(data):
        benchmark.update(with_paths(benchmark, lambda _, path: tree.in_checkout(path) or path))
        if "options" in benchmark:
            benchmark["options"] = list(map(text, benchmark["options"]))
        for name, value in benchmark["env"].items():
            # A worker maps PYTHONPATH itself, so that both sides can be forked from one server.
            if name in ("PATH", "LD_LIBRARY_PATH") or (name != "PYTHONPATH" and os.path.exists(str(text(value)))):
                benchmark["env"][name] = text(value)
    return Config.model_validate(data)


def _copy(copies: Mapping[Path, Path], listed: Path) -> None:
    """Copy files into a checkout. They are written in `listed` first, so that they are removed whatever happens."""
    with listed.open("a") as file:
        file.write("".join(f"{copy}\0" for copy in copies.values()))
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def _follow_renames(checkout: Path, renamed: Mapping[str, str]) -> None:
    """Copy renamed files to today's names, by which the config knows them. Else they would be lent from today."""
    copies = {checkout / old: checkout / new for new, old in renamed.items()}
    _copy({old: new for old, new in copies.items() if _can_stand_as(old, new)}, checkout / RENAMED)


def _can_stand_as(old: Path, new: Path) -> bool:
    """Whether a copy of `old` may be put at `new`. It must not hide a package or a module of the revision's."""
    if not old.is_file() or os.path.lexists(new) or any(folder.is_file() for folder in new.parents):
        return False
    is_same_module = [part for part in old.parts if part != "src"] == [part for part in new.parts if part != "src"]
    hides = is_same_module or new.with_suffix("").is_dir() or Path(f"{new.parent}.py").exists()
    return not (new.suffix == ".py" and hides)


def _relocated_job(job: Job, root: Path, checkout: Path, label: str, notice: Callable[[str], None]) -> Job:
    """Make a job of the working tree take its files from a checkout, which is lent those that it lacks."""
    tree = Tree(str(root), str(checkout), _import_roots(root, job.home))
    if checkout == root:
        return replace(job, tree=tree)
    copies = {path: Path(str(tree.in_checkout(str(path)))) for path in _lacking(job, tree)}
    _copy(copies, checkout / BORROWED)
    if copies:
        names = abridged([copy.relative_to(checkout) for copy in copies.values()], 5)
        notice(f"note: {label} lacks {names}, so the working tree's is used")
    return replace(job, config=_relocated_config(job.config, tree), home=checkout, tree=tree)

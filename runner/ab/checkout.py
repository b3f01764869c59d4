"""Checkouts that last as long as a command, and built ones that are kept for the next.

Writing out a commit, with its submodules, as a repository of its own that borrows the user's objects.

A job of the working tree, with its files taken from a checkout.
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

from runner.ab.git import GitError, Repository, git, plain_environment
from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.job import Job, variants_of
from runner.config.paths import path_in, texts_of
from runner.config.schema import Config
from runner.config.stored import benchmarks_in, dump_config
from runner.errors import ConfigError
from runner.launch.multinode.handshake import with_paths
from runner.launch.runtime import scratch_folder, under_keeper
from runner.plan.sources import CACHE_KEPT_S, cache_root, files_of, hash_file
from runner.redaction import redact_shell_command, redact_text, remember
from runner.results.writer import writing
from runner.trees import BORROWED, RENAMED, Tree
from runner.units import abridged

_SUBMODULE = "160000"
_WHOLE_TREE = ("core.sparseCheckout=false", "core.splitIndex=false", "index.sparse=false", "submodule.recurse=false")


def _git_folder(folder: Path, which: str = "--git-common-dir") -> Path:
    return Path(folder, git(folder, "rev-parse", which))


def _submodules(target: Path, commit: str) -> Iterator[tuple[str, str, str]]:
    """Each one's path, name and commit."""
    names = {}
    with contextlib.suppress(GitError):
        listed = git(target, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
        pairs = (entry.partition("\n") for entry in listed.split("\0") if entry)
        names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in pairs}
    for entry in git(target, "ls-tree", "-r", "-z", commit).split("\0"):
        if entry.startswith(_SUBMODULE):
            facts, _, path = entry.partition("\t")
            yield path, names.get(path, path), facts.split()[2]


def _export(store: Path, working: Path, commit: str, target: Path, notice: Callable[[str], None]) -> None:
    """`store` is the git folder that has the objects, and `working` the place of its working tree, if it has one."""
    source = (f"--git-dir={store}", f"--work-tree={target}")
    target.mkdir(parents=True, exist_ok=True)
    git(
        target,
        "init",
        "--quiet",
        "--template=",
        f"--object-format={git(target, *source, 'rev-parse', '--show-object-format')}",
    )
    own = target / ".git"
    (own / "objects/info/alternates").write_text(f"{store / 'objects'}\n")
    if (store / "shallow").is_file():
        shutil.copy(store / "shallow", own)
    # The user's repository does the reading, since it knows its filters and where to fetch what a partial clone lacks.
    settings = (word for setting in _WHOLE_TREE for word in ("-c", setting))
    index = {"GIT_INDEX_FILE": str(own / "index")}
    git(target, *source, *settings, "read-tree", "-u", "--reset", commit, env=index, is_long=True)
    (own / "HEAD").write_text(f"{commit}\n")
    tags = git(target, *source, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (own / "packed-refs").write_text(tags and f"{tags}\n", errors="surrogateescape")  # builds take versions from them
    for path, name, wanted in _submodules(target, commit):
        inner = _git_folder(working / path) if (working / path / ".git").exists() else store / "modules" / name
        if not inner.is_dir():
            notice(f"note: the submodule {path} is not set up, so it is empty. See `git submodule update --init`")
            continue
        try:
            git(target, f"--git-dir={inner}", f"--work-tree={target}", "cat-file", "-e", f"{wanted}^{{commit}}")
        except GitError:
            cure = f"git --git-dir={inner} fetch origin {wanted}"
            raise ConfigError(f"the submodule {path} lacks the commit {wanted[:12]}. Mend that with: {cure}") from None
        _export(inner, working / path, wanted, target / path, notice)


def export(root: Path, commit: str, target: Path, notice: Callable[[str], None]) -> None:
    _export(_git_folder(root).resolve(), root, commit, target, notice)


def uncommitted(root: Path, left_out: Path) -> list[Path]:
    """The files in which the working tree differs from its commit, without those that git ignores."""
    listed = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    paths: list[Path] = []
    for path in (root / entry[3:] for entry in listed.split("\0") if entry):
        if (path / ".git").exists():  # a submodule, which may be at another commit too
            paths += [
                *(path / name for name in git(path, "ls-files", "-z").split("\0") if name),
                *uncommitted(path, left_out),
            ]
        elif (
            not path.is_relative_to(left_out)
            and "__pycache__" not in path.parts
            and "-packages" not in str(path.relative_to(root))
        ):
            paths.append(path)
    return paths


def digest_of(paths: list[Path]) -> str:
    return hashlib.sha256(os.fsencode(repr([(str(path), hash_file(path)) for path in paths]))).hexdigest()[:12]


def lay_over(root: Path, paths: list[Path], target: Path) -> None:
    for path in paths:
        copy = target / path.relative_to(root)
        if not copy.is_dir() or copy.is_symlink():
            copy.unlink(missing_ok=True)
        if path.is_file() or path.is_symlink():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy, follow_symlinks=False)
            if not copy.is_symlink():
                copy.chmod(copy.stat().st_mode & 0o700)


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


_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def _import_roots(root: Path, home: Path) -> tuple[str, ...]:
    """Where a flat layout and a src layout have their packages, for the project that holds the YAML and for the top."""
    above = [folder for folder in (home, *home.parents) if folder.is_relative_to(root)]
    projects = [
        folder for folder in above if folder == root or any((folder / name).is_file() for name in _PROJECT_FILES)
    ]
    return tuple(str(each) for folder in projects for each in (folder / "src", folder))


def _named(benchmark: Benchmark) -> list[Path]:
    own = [
        Path(path)
        for _, target, text in texts_of(benchmark)
        if target is not PathTo.FOLDER and (path := path_in(text, target))
    ]
    return own + [path for other in benchmark.embedded for path in _named(other)]


def _lacking(job: Job, tree: Tree) -> list[Path]:
    """The files that the config needs and the revision lacks. A worker finds what Python imports by itself."""
    lacking: dict[Path, None] = {}
    for benchmark in (each for whole in job.config.bench.values() for each in variants_of(whole).values()):
        named = _named(benchmark)
        for path in files_of(benchmark):
            if not (copy := tree.in_checkout(str(path))) or os.path.lexists(copy):
                continue
            # A header that has only moved must not hide the revision's own.
            if path in named or (path.suffix != ".py" and not any(Path(tree.checkout).rglob(path.name))):
                lacking[path] = None
    return list(lacking)


def _relocated(config: Config, tree: Tree) -> Config:
    in_text = re.compile(re.escape(tree.root) + r"(?=/|$|[\s:])(?![^\s:]*-packages)")

    def text(value: Any) -> Any:
        return in_text.sub(lambda _: tree.checkout, value) if isinstance(value, str) else value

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
    """They are listed first, so that they are removed whatever happens."""
    with listed.open("a") as file:
        file.write("".join(f"{copy}\0" for copy in copies.values()))
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def follow_renames(checkout: Path, renamed: Mapping[str, str]) -> None:
    """The config knows a file by today's name. Without this, the revision would be lent today's file."""
    copies = {checkout / old: checkout / new for new, old in renamed.items()}
    _copy({old: new for old, new in copies.items() if _can_stand_as(old, new)}, checkout / RENAMED)


def _can_stand_as(old: Path, new: Path) -> bool:
    """The copy must not hide a package or a module of the revision's, which may hold more than was renamed."""
    if not old.is_file() or os.path.lexists(new) or any(folder.is_file() for folder in new.parents):
        return False
    is_same_module = [part for part in old.parts if part != "src"] == [part for part in new.parts if part != "src"]
    hides = is_same_module or new.with_suffix("").is_dir() or Path(f"{new.parent}.py").exists()
    return not (new.suffix == ".py" and hides)


def relocated(job: Job, root: Path, checkout: Path, label: str, notice: Callable[[str], None]) -> Job:
    tree = Tree(str(root), str(checkout), _import_roots(root, job.home))
    if checkout == root:
        return replace(job, tree=tree)
    copies = {path: Path(str(tree.in_checkout(str(path)))) for path in _lacking(job, tree)}
    _copy(copies, checkout / BORROWED)
    if copies:
        names = abridged([copy.relative_to(checkout) for copy in copies.values()], 5)
        notice(f"note: {label} lacks {names}, so the working tree's is used")
    return replace(job, config=_relocated(job.config, tree), home=checkout, tree=tree)

"""Checkouts: a directory for each side, which is whole before any worker starts.

It has the side's own files, what --build makes of them, and then the working tree's untracked files.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.ab.build_record import digest
from runner.ab.builds import Builds
from runner.ab.export import export
from runner.ab.git import Repository, git
from runner.ab.provenance import installed_from
from runner.ab.side import Directory, Side
from runner.ab.side_config import side_in
from runner.ab.working_tree import WorkingTree, files_under
from runner.config.job import Job, variants_of
from runner.launch.runtime import scratch_folder
from runner.results.writer import writing
from runner.trees import name_under
from runner.units import abridged

WORKING_TREE = "."


class Checkouts:
    """The checkouts of one command. `build` is the shell command that builds each, if there is one."""

    def __init__(self, repository: Repository, build: str | None, notice: Callable[[str], None]) -> None:
        self.repository = repository
        self._builds = Builds(build, notice) if build else None
        self._notice = notice
        self._working_tree = WorkingTree(repository.root)
        self._open: dict[str, Directory] = {}
        self._installed: set[str] = set()

    @contextlib.contextmanager
    def side(self, job: Job, revision: str) -> Iterator[Side]:
        """Check out a revision, and give `job` its code. `revision` is a commit's full hash, or the working tree."""
        with self._shared(revision) as directory:
            if self._builds:
                self._tell_of_installs(directory, job)
            yield side_in(directory, job)

    def _tell_of_installs(self, directory: Directory, job: Job) -> None:
        """Warn once of each package that a build has installed, which outlasts the command."""
        variants = (variant for bench in job.config.bench.values() for variant in variants_of(bench).values())
        pythons = {python for variant in variants if (python := variant.runtime.python)}
        for name in sorted(installed_from(directory.path, pythons) - self._installed):
            self._installed.add(name)
            self._notice(
                f"warning: --build has installed {name} from a checkout, so install your own again afterwards. "
                "A side does not import what is installed. Name the folder of its package in env.PYTHONPATH, "
                "unless that is the project's top or src"
            )

    def in_place(self, job: Job) -> Side:
        """The working tree where it lies, to hold a revision against. Its untracked products were made for it."""
        tree = self._working_tree
        return Side(job, Directory(tree.root, tree.names - tree.untracked, tree))

    @contextlib.contextmanager
    def _shared(self, revision: str) -> Iterator[Directory]:
        """Make a checkout, or use the one of that revision that is open already."""
        if revision in self._open:
            yield self._open[revision]
            return
        with self._made(revision) as self._open[revision]:
            try:
                yield self._open[revision]
            finally:
                del self._open[revision]

    @contextlib.contextmanager
    def _made(self, revision: str) -> Iterator[Directory]:
        """Make a checkout. The working tree is copied too, so that both sides lie alike and no edit reaches them."""
        root = self.repository.root
        commit = self.repository.commit("HEAD") if revision == WORKING_TREE else revision
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder(f"kernrig-{commit[:12]}-"))
            path = scratch / (root.name.replace(os.pathsep, "_") or "root")  # a colon would split PYTHONPATH
            with writing(path):
                export(root, commit, path, self._notice)
                edits = self._working_tree.lay_over(path) if revision == WORKING_TREE else ""
                names = {str(file.relative_to(path)) for file in files_under(path)}
                _keep_links_inside(path, names, root)
                _date_alike(path, names - (self._working_tree.untracked if revision == WORKING_TREE else set()))
            if revision == WORKING_TREE and (untracked := sorted(self._working_tree.untracked)):
                self._notice(f"note: {abridged(untracked, 3)}: not tracked and not ignored, so part of the side `.`")
            directory = Directory(path, names, self._working_tree)
            if self._builds:
                # Builds take their versions from tags, also from those of submodules.
                tags = [git(store.parent, "for-each-ref", "refs/tags") for store in sorted(path.glob("**/.git"))]
                key = digest(root, commit, edits, tags)
                label = "the working tree" if edits else self.repository.subject(commit)
                build = stack.enter_context(self._builds.built(path, key, label))
                directory.path, directory.build_log = build.folder, build.log
                directory.is_reused = build.is_reused
            with writing(directory.path):
                directory.copies = self._working_tree.surround(directory.path)
            yield directory


def _keep_links_inside(folder: Path, names: set[str], root: Path) -> None:
    """Turn each link into the working tree into one to the same place in the checkout."""
    for link in filter(Path.is_symlink, (folder / name for name in names)):
        if link.readlink().is_absolute() and (target := name_under(os.path.realpath(link), root)):
            link.unlink()
            link.symlink_to(os.path.relpath(folder / target, link.parent))


def _date_alike(folder: Path, names: set[str]) -> None:
    """Give files one time, so that whatever a build has made is newer, and no untracked product is."""
    now_ns = time.time_ns() - 20_000_000  # files are stamped by a clock that lags by a tick
    for name in names:
        os.utime(folder / name, ns=(now_ns, now_ns), follow_symlinks=False)

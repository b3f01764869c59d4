"""The guard of a comparison: each side must account for the files that it used, or the case fails."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.ab.code_check import Audit, CodeCheck
from runner.ab.opened_files import OpenedFiles
from runner.ab.side import Directory, Side
from runner.ab.used_files import LoadedSources, search_path
from runner.ab.working_tree import is_apart, is_binary, is_same_file
from runner.config.paths import path_in, texts_of
from runner.installed import OWN_FOLDERS, is_system_file
from runner.plan.case import Case
from runner.trees import name_under
from runner.units import abridged

_SECOND_LOOKS = 2


class Guard(contextlib.AbstractContextManager["Guard"]):
    """The watch on two sides' files, and their audits. In a bisection, side B must not be lent more than side A."""

    def __init__(self, sides: Sequence[Side], is_bisecting: bool = False) -> None:
        self._sides = sides
        self._is_bisecting = is_bisecting
        self._shared = [Path(path).resolve() for side in sides for path in side.job.config.shared]
        self._watch: OpenedFiles | None = None
        self._project: set[Path] = set()  # the watched folders that are not the environment's
        self._search_path: set[str] = set()
        self._audits: dict[tuple[Path, Path], Audit] = {}

    def __exit__(self, *_: object) -> None:
        if self._watch:
            self._watch.__exit__()

    def recording(self, cases: Sequence[Case | None]) -> contextlib.AbstractContextManager[set[str]]:
        """Note the files that are opened while one side of this case is measured."""
        old, new = cases
        has_audit = old and new and self._audit(old, new)
        return self._watch.recording() if has_audit and self._watch else contextlib.nullcontext(set())

    def check(self, sources: Sequence[LoadedSources], again: Callable[[int], set[str]]) -> CodeCheck:
        """Audit what the sides used for a case, or side A alone. `again` measures a side, and says what it opened.

        An editor or another command may open a file at any time. So a problem that rests on such a file must repeat.
        """
        outcome = self._check(sources)
        private = [replace(side, opened={path for path in side.opened if self._is_its(side, path)}) for side in sources]
        for _ in range(_SECOND_LOOKS):
            if outcome.problem and not self._check(private).problem:
                sources = [
                    replace(side, opened=private[number].opened | (side.opened & again(number)))
                    for number, side in enumerate(sources)
                ]
                outcome = self._check(sources)
        for number in range(len(sources)):
            if not outcome.problem and (stale := self._stale_caches(number, outcome.may_be_caches, again)):
                outcome.problem = (
                    f"side {'AB'[number]} makes {abridged(stale, 3)} itself, and not as the working tree has it. "
                    "Delete that cache, or list it under `shared`"
                )
        return outcome

    def _stale_caches(self, number: int, names: set[str], again: Callable[[int], set[str]]) -> list[str]:
        """Run a side without some of the working tree's files, and list those that it then writes in another way."""
        directory = self._sides[number].directory
        if not directory or not (copies := sorted(names & directory.copies.keys())):
            return []
        with tempfile.TemporaryDirectory(dir=directory.path.parent) as folder:
            aside = {
                name: (directory.path / name).rename(Path(folder, str(index))) for index, name in enumerate(copies)
            }
            try:
                again(number)
                made = [name for name in copies if (directory.path / name).is_file()]
                return [name for name in made if not is_same_file(directory.path / name, aside[name])]
            finally:
                for name, copy in aside.items():
                    copy.replace(directory.path / name)

    def _is_its(self, sources: LoadedSources, path: str) -> bool:
        """Whether a file counts as a side's if it was opened only once. A child may have kept what it made of it."""
        if sources.programs and Path(path).parent in self._project:
            return True
        return any(name_under(path, side.job.tree.checkout) for side in self._sides if side.job.tree)

    def _check(self, sources: Sequence[LoadedSources]) -> CodeCheck:
        sources = [self._with_children(side) for side in sources]
        old, new = sources[0], sources[-1]
        audit = self._audit(old.case, new.case)
        check = audit.check(sources, self._is_bisecting) if audit else CodeCheck(is_identical=True)
        check.is_identical &= not check.problem and old.identity() == new.identity()
        return check

    def why_not_new(self, old: Case, new: Case) -> str | None:
        """Say why a case whose code side A lacks cannot pass as a new one, if that is so."""
        audit = self._audit(old, new)
        return audit.why_not_new(old) if audit else None

    def _with_children(self, sources: LoadedSources) -> LoadedSources:
        """Count what was opened in the environment as used by a side's child processes, if it has started any."""
        if not sources.programs:
            return replace(sources, opened={path for path in sources.opened if Path(path).parent in self._project})
        files = [path for path in sources.opened if path.endswith(".py") or is_binary(path)]
        opened = {path: tail for folder in self._search_path for path in files if (tail := name_under(path, folder))}
        return replace(sources, modules={**opened, **sources.modules})

    def _audit(self, old: Case, new: Case) -> Audit | None:
        """The audit of the directories that a case's sides come from, if they are two. They are watched from now on."""
        directories = [side.directory for side in self._sides if side.directory]
        paths = (directories[0].path, directories[1].path) if directories else _folders_of_sides(old, new)
        if paths is None:
            return None
        if paths not in self._audits:
            watch = self._watch = self._watch or OpenedFiles()
            for checkout in (side.job.tree.checkout for side in self._sides if side.job.tree):
                self._project.update(watch.watch(Path(checkout), lambda _: True))
            if tree := directories and directories[0].working_tree:
                self._project.update(
                    watch.watch(tree.root, lambda path: not (tree.is_apart(path) or path in self._shared))
                )
            directories = directories or self._folders_in_common(watch, paths)
            self._watch_environment(watch, (old, new), directories[0].names | directories[1].names)
            self._audits[paths] = Audit(self._sides, directories, self._shared)
        return self._audits[paths]

    def _watch_environment(self, watch: OpenedFiles, cases: Sequence[Case], names: set[str]) -> None:
        """Watch where a child process could find an installed copy of the project's programs or packages."""
        for folder in {*os.get_exec_path(), *(folder for case in cases for folder in search_path(case, "PATH"))}:
            if os.path.isabs(folder) and not is_system_file(folder + os.sep):
                watch.watch(Path(folder).resolve(), lambda _: False)
        packages = {Path(name).parent for name in names if name.endswith("/__init__.py")}
        folders = {*OWN_FOLDERS, *(folder for case in cases for folder in search_path(case))}
        for folder in map(os.path.realpath, folders):
            self._search_path.add(folder)
            for name in {package.name for package in packages if package.parent not in packages}:
                watch.watch(Path(folder, name), lambda _: True)

    def _folders_in_common(self, watch: OpenedFiles, tops: tuple[Path, Path]) -> list[Directory]:
        """Watch what two folders of the user's both have, and describe that. Without git, the rest is no project's."""
        names: set[str] = set()

        def has_twin(top: Path, other: Path) -> Callable[[Path], bool]:
            return lambda path: (other / path.relative_to(top)).is_dir() and not is_apart(path)

        for top, other in (tops, tops[::-1]):
            folders = watch.watch(top, has_twin(top, other))
            self._project.update(folders)
            for folder in folders:
                if folder.name != "__pycache__":
                    files = (str(path.relative_to(top)) for path in folder.iterdir() if not is_apart(path))
                    names |= {name for name in files if (top / name).is_file() and (other / name).is_file()}
        return [Directory(top, names) for top in tops]


def _folders_of(case: Case) -> Iterator[Path]:
    """The folders that a case takes code from: the YAML's, those of the files that it names, and its search path."""
    if case.benchmark.folder:
        yield Path(case.benchmark.folder)
    for _, target, text in texts_of(case.benchmark):
        if (path := path_in(text, target)) and os.path.isfile(path):
            yield Path(path).parent
    yield from map(Path, search_path(case))


def _folders_of_sides(old: Case, new: Case) -> tuple[Path, Path] | None:
    """Find the two copies of a project that the sides come from: old and new, for old/bench and new/bench."""
    for left, right in zip(map(Path.resolve, _folders_of(old)), map(Path.resolve, _folders_of(new)), strict=False):
        if left != right:
            while left.name == right.name:
                left, right = left.parent, right.parent
            return left, right
    return None

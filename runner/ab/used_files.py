"""What a side of a comparison used for a case, sorted by whose it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.ab.side import Directory
from runner.ab.working_tree import is_binary, is_same_file, is_script
from runner.config.stored import dump_benchmark
from runner.installed import is_installed
from runner.plan.case import Case
from runner.plan.kind import kind_of
from runner.plan.sources import files_of, hash_file
from runner.protocol import LoadedCode
from runner.results.definitions import by_name, definition
from runner.trees import name_under


@dataclass(frozen=True)
class LoadedSources:
    """The code that one side loaded for a case, and the files that were opened meanwhile."""

    case: Case
    seed: int
    files: Mapping[str, str]  # the user's: each one's hash, by its path
    packages: Mapping[str, str]  # each one's version, by its name
    modules: Mapping[str, str]  # every module's path, with the part of it that its name gives
    libraries: frozenset[str]
    programs: frozenset[str]
    own_opened: frozenset[str]  # by the workers' word
    opened: set[str]  # by any process, in the folders that were watched

    @classmethod
    def of(cls, case: Case, seed: int, reports: Sequence[LoadedCode], watched: set[str]) -> "LoadedSources":
        """Put together what the case compiles and what its ranks have reported."""
        files = {str(path): hash_file(path) for path in files_of(case.benchmark) if path.suffix != ".py"}
        packages: dict[str, str] = {}
        modules: dict[str, str] = {}
        for report in reports:
            files |= report.files
            packages |= report.packages
            modules |= {os.path.realpath(path): tail for path, tail in report.modules.items()}
        libraries = frozenset(path for report in reports for path in report.libraries)
        opened = frozenset(path for report in reports for path in report.opened)
        programs = frozenset(path for report in reports for path in report.programs)
        return cls(case, seed, files, packages, modules, libraries, programs, opened, watched)

    def code(self) -> set[str]:
        """The real paths of the files that it imported, linked, compiled or started."""
        compiled = (
            str(path) for path in kind_of(self.case.benchmark).files(self.case.benchmark) if path.suffix != ".py"
        )
        imported = (path for path in self.files if path.endswith(".py"))
        return set(map(os.path.realpath, (*imported, *compiled, *self.modules, *self.libraries, *self.programs)))

    def identity(self) -> tuple[object, ...]:
        """What is equal for two sides that ran the same code with the same settings."""
        case = self.case
        dumped = dump_benchmark(case.benchmark, with_variants=False)
        keys = definition(dumped, ("axes", "points", "env", "check", "work", "metrics"))
        # The search path chooses the code, and what it chose is known unless that counts as installed.
        env = dict(case.env)
        if not any(map(is_installed, search_path(case))):
            env.pop("PYTHONPATH", None)
        values = {name: value for name, value in case.values.items() if name not in (*case.env, "env.PYTHONPATH")}
        return keys, values, env, case.slots, self.seed, by_name(self.files), self.packages


def search_path(case: Case, variable: str = "PYTHONPATH") -> list[str]:
    entries = (case.env.get(variable) or "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if entry]


@dataclass
class UsedFiles:
    """The files that a side used. Those of the project are given by their names, and others by their paths."""

    own: set[str] = field(default_factory=set)  # its revision's, and what its build or its code made of those
    lent: set[str] = field(default_factory=set)
    untracked: set[str] = field(default_factory=set)  # the working tree's, as they lay there
    code: set[str] = field(default_factory=set)  # among all those, what was run and not only read
    outside: set[str] = field(default_factory=set)  # code
    strays: dict[str, str] = field(default_factory=dict)  # another version of an own file, and that file's name

    @property
    def names(self) -> set[str]:
        return self.own | self.lent | self.untracked


def sort_files(sources: LoadedSources, own: Directory, other: Directory) -> UsedFiles:
    """Sort all that a side loaded or opened by the place where it lies."""
    used = UsedFiles()
    working_tree = own.working_tree
    places = sorted({own.path, other.path, *([working_tree.root] if working_tree else [])}, reverse=True)
    code = sources.code()
    # Sides in two folders may share a harness, or name a file of the other's as their reference.
    asked_for = set() if working_tree else set(map(os.path.realpath, files_of(sources.case.benchmark)))
    for path in sorted({*code, *sources.own_opened, *sources.opened, *map(os.path.realpath, sources.files)}):
        place = next(filter(Path(path).is_relative_to, places), None)  # the innermost, as one may hold another
        is_code = path in code or path.endswith(".py") or is_binary(path) or is_script(path)
        if place is None or (working_tree and place == working_tree.root and working_tree.is_apart(Path(path))):
            used.outside.update([path] if is_code and os.path.isfile(path) and path not in asked_for else [])
            continue
        name = str(name_under(path, place))
        mine = own.path / name
        if not os.path.isfile(path) or (place != own.path and path in asked_for):
            continue
        if place != own.path and mine.is_file() and not is_same_file(mine.resolve(), Path(path)):
            used.strays[path] = name
        elif name in own.lent:
            used.lent.add(name)
        elif name in own.names or (mine.is_file() and _is_made(own, name)):
            used.own.add(name)
        elif working_tree:
            used.untracked.add(name)
        used.code.update([name] if is_code else [])
    return used


def _is_made(directory: Directory, name: str) -> bool:
    """Whether a file that is not the revision's was written in its directory, by the build or by the code."""
    path = directory.path / name
    return path.resolve().is_relative_to(directory.path) and directory.copies.get(name) != path.stat().st_mtime_ns

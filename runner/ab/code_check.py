"""The check that each side of a comparison ran its own code. `same` must not come from measuring one version twice."""

import filecmp
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from runner.config.job import Job
from runner.config.paths import path_in, texts_of
from runner.config.stored import dump_benchmark
from runner.installed import is_installed
from runner.plan.case import Case
from runner.plan.sources import files_of, hash_file
from runner.protocol import LoadedCode
from runner.results.definitions import by_name, definition
from runner.trees import Tree
from runner.units import abridged

IDENTICAL = "both sides run the same code with the same settings"
SAME_MODULES = "both sides load the same code, so only data or child processes can differ"

_COMPILED = (".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_CODE = (".py", ".so", *_COMPILED)
_QUOTED_NAME = re.compile(r"""[\w.-]*\.\w+(?=["'])""")
_QUOTED_PATH = re.compile(r"""(?<=["'])/[^"'\\]+""")
_GENERATED_FOLDERS = ("__pycache__", "node_modules")
_FOLDERS_WITHOUT_PACKAGES = ("test", "tests", "docs", "examples", "benchmarks")
_WALK_S = 5.0

_Folders = tuple[Path, Path]  # the copies of one project that sides A and B come from


@dataclass(frozen=True)
class LoadedSources:
    """The code that one side loaded for a case."""

    case: Case
    seed: int
    files: Mapping[str, str]  # each one's hash, by its path
    packages: Mapping[str, str]  # each one's version, by its name

    @classmethod
    def of(cls, case: Case, seed: int, reports: Sequence[LoadedCode]) -> "LoadedSources":
        """Put together what the case compiles and what its ranks have reported."""
        files = {str(path): hash_file(path) for path in files_of(case.benchmark) if path.suffix != ".py"}
        packages: dict[str, str] = {}
        for report in reports:
            files |= report.files
            packages |= report.packages
        return cls(case, seed, files, packages)

    def is_same_as(self, other: "LoadedSources") -> bool:
        """Whether both sides ran the same code with the same settings."""
        return self._identity() == other._identity()

    def quoted_names(self) -> frozenset[str]:
        """The names of files that its Python code has in quotes, and so may read, build or run by itself."""
        names: set[str] = set()
        for path in self.files:
            if path.endswith(".py"):
                with suppress(OSError):
                    names.update(_QUOTED_NAME.findall(Path(path).read_text(errors="replace")))
        return frozenset(names - set(map(os.path.basename, self.files)))

    def given_paths(self) -> set[str]:
        """The absolute paths among its axes and arguments."""
        keys = dump_benchmark(self.case.benchmark, with_variants=False)
        given = [self.case.values, *(keys.get(name) for name in ("args", "kwargs", "init", "let"))]
        return set(_QUOTED_PATH.findall(repr(given)))

    def _identity(self) -> tuple[object, ...]:
        case = self.case
        dumped = dump_benchmark(case.benchmark, with_variants=False)
        keys = definition(dumped, ("axes", "points", "env", "check", "work", "metrics"))
        # The search path chooses the code, and what it chose is known unless that counts as installed.
        env = dict(case.env)
        if not any(map(is_installed, _search_path(case))):
            env.pop("PYTHONPATH", None)
        values = {name: value for name, value in case.values.items() if name not in (*case.env, "env.PYTHONPATH")}
        return keys, values, env, case.slots, self.seed, by_name(self.files), self.packages


BothSides = tuple[LoadedSources, LoadedSources]


@dataclass
class CodeCheck:
    """What the check found for one case."""

    problem: str | None = None  # why its sides cannot be compared
    remarks: list[str] = field(default_factory=list)
    is_identical: bool = False
    why_new: str | None = None  # why side A may have run no code of its own


def check_folders(cases: Sequence[BothSides]) -> list[CodeCheck]:
    """Check each case of two sides that lie in folders of their own, or in the same one."""
    differing_files = cache(_differing_files)
    checks = [CodeCheck() for _ in cases]
    unloaded: list[list[str]] = [[] for _ in cases]
    for index, (old, new) in enumerate(cases):
        folders = _folders_of_sides(old.case, new.case)
        if folders and (problem := _loaded_other_sides_file(folders, (old, new))):
            checks[index].problem = f"{problem}. Put the side's folder in env.PYTHONPATH, or beside the YAML"
        elif old.is_same_as(new):
            quoted = new.quoted_names()
            unloaded[index] = differing_files(folders, quoted) if folders else []
            checks[index].is_identical = not _may_be_read(unloaded[index], quoted)
    if all(check.is_identical for check in checks):
        cure = "If an installed copy was used, set env.PYTHONPATH for each side"
        for check, names in zip(checks, unloaded, strict=True):
            if names:
                difference = f"Their folders differ in {abridged(names, 3)}, which neither loaded"
                check.problem = f"{IDENTICAL}. {difference}. {cure}"
    return checks


def check_revisions(cases: Sequence[BothSides], jobs: Sequence[Job], is_bisecting: bool) -> list[CodeCheck]:
    """Check each case of two revisions. Identical sides pass, since revisions may differ in what a case never uses."""
    old_tree, new_tree = (job.tree for job in jobs)
    assert old_tree and new_tree
    trees = old_tree, new_tree
    checkouts = Path(old_tree.checkout), Path(new_tree.checkout)
    changed_configs = _changed_configs(jobs[0], old_tree, checkouts)
    changed_code = _differing_files(checkouts, ()) if cases else []
    dropped_files = cache(_dropped_files)

    checks = []
    for sides in cases:
        check = CodeCheck()
        borrowed: list[set[str]] = []
        for name, tree, sources in zip("AB", trees, sides, strict=True):
            if problem := _used_working_trees_file(tree, sources):
                check.problem = f"side {name} {problem}"
            names = {tree.name_of(path) for path in sources.files if tree.is_borrowed(path)}
            if names:
                check.remarks.append(f"side {name} lacks {abridged(sorted(names), 5)}, so the working tree's is used")
            borrowed.append(names)
        # A file that was lent to side A alone may be a renamed one, which git knows only while half of it is left.
        lent_to_old = frozenset(borrowed[0] - borrowed[1])
        check.why_new = _why_new(sides, trees, dropped_files(checkouts, lent_to_old) if lent_to_old else [])
        if changed_configs:
            configs = abridged(changed_configs, 3)
            check.remarks.append(f"the revisions differ in {configs}, but both use the working tree's")
        # A commit of a branch that began before the code existed would seem as slow as the working tree.
        if is_bisecting and (lent_to_new := borrowed[1] - borrowed[0]):
            check.problem = f"it lacks {abridged(sorted(lent_to_new), 3)}"
        if not check.problem and (unused := _never_loaded(changed_code, sides, old_tree.root)):
            difference = f"the revisions differ in {abridged(unused, 3)}"
            cure = "Build each revision with --build, or name the folder of its package in env.PYTHONPATH"
            check.problem = f"{difference}, but both sides ran one build or installed copy. {cure}"
        # Workers report no file from a folder of packages, even where the revisions have their own.
        is_vendored = any(
            is_installed(folder) and old_tree.in_checkout(folder) for folder in _search_path(sides[0].case)
        )
        check.is_identical = not check.problem and not is_vendored and sides[0].is_same_as(sides[1])
        checks.append(check)
    return checks


def _search_path(case: Case) -> list[str]:
    entries = (case.env.get("PYTHONPATH") or "").split(os.pathsep)
    return [str(Path(entry).absolute()) for entry in entries if entry]


def _folders_of(case: Case) -> Iterator[Path]:
    """The folders that a case takes code from: the YAML's, those of the files that it names, and its search path."""
    if case.benchmark.folder:
        yield Path(case.benchmark.folder)
    for _, target, text in texts_of(case.benchmark):
        if (path := path_in(text, target)) and os.path.isfile(path):
            yield Path(path).parent
    yield from map(Path, _search_path(case))


def _folders_of_sides(old: Case, new: Case) -> _Folders | None:
    """Find the two copies of a project that the sides come from: old and new, for old/bench and new/bench."""
    for left, right in zip(_folders_of(old), _folders_of(new), strict=False):
        if left.resolve() != right.resolve():
            while left.name == right.name:
                left, right = left.parent, right.parent
            return left, right
    return None


def _differs(folders: _Folders, name: str) -> bool:
    """Whether both folders have this file, with other contents."""
    try:
        return not filecmp.cmp(folders[0] / name, folders[1] / name, shallow=False)
    except OSError:
        return False


def _walk(top: Path, enters: Callable[[str], bool]) -> Iterator[str]:
    """Yield the project's own files under `top`, relative to it, for a limited time."""
    deadline_s = time.monotonic() + _WALK_S
    for folder, inner, names in os.walk(top):
        place = os.path.relpath(folder, top)
        own = [name for name in inner if not (name.startswith(".") or name in _GENERATED_FOLDERS or is_installed(name))]
        inner[:] = sorted(name for name in own if enters(os.path.join(place, name)))
        for name in sorted(names):
            yield os.path.normpath(os.path.join(place, name))
        if time.monotonic() > deadline_s:
            return


def _differing_files(folders: _Folders, quoted: Collection[str]) -> list[str]:
    """List the files that differ between the folders, if they are code or have one of the `quoted` names."""
    paths = _walk(folders[0], lambda folder: (folders[1] / folder).is_dir())
    relevant = (path for path in paths if path.endswith(_CODE) or os.path.basename(path) in quoted)
    return [path for path in relevant if _differs(folders, path)]


def _dropped_files(folders: _Folders, like: Collection[str]) -> list[str]:
    """List the files that only the first folder has, if they have the suffix of one of `like`."""
    suffixes = tuple({Path(name).suffix for name in like} - {""})
    paths = _walk(folders[0], lambda _: True)
    return [path for path in paths if path.endswith(suffixes) and not (folders[1] / path).exists()]


def _may_be_read(differing: Sequence[str], quoted: Collection[str]) -> bool:
    """Whether code that quotes these names may read one of the `differing` files by itself."""
    builds = any(name.endswith(_COMPILED) for name in quoted)  # and so reads headers that it does not name
    return any(os.path.basename(path) in quoted or (builds and path.endswith(_COMPILED)) for path in differing)


def _loaded_other_sides_file(folders: _Folders, sides: BothSides) -> str | None:
    """Describe a side that has run the other's version of a file in place of its own, if one has."""
    for side, own, other, sources in zip("AB", folders, reversed(folders), sides, strict=True):
        for path in map(Path, sources.files):
            # One folder may lie inside the other, as a worktree does.
            if not path.is_relative_to(other) or (path.is_relative_to(own) and own.is_relative_to(other)):
                continue
            name = str(path.relative_to(other))
            if str(own / name) in sources.files or not _differs(folders, name):
                continue
            if path not in files_of(sources.case.benchmark):  # it may ask for that very file, as for a reference
                return f"side {side} loaded {path}, and not its own {own / name}"
    return None


def _used_working_trees_file(tree: Tree, sources: LoadedSources) -> str | None:
    """Describe how a revision has used the working tree's version of a file that it has too, if it has."""
    for path, digest in sources.files.items():
        own = tree.in_checkout(os.path.realpath(path))  # a link in the checkout may lead back
        if own and os.path.isfile(own) and hash_file(own) != digest:
            return f"loaded the working tree's {path}, and not its own. Find the file from `__file__`"
    for path in filter(os.path.isfile, sources.given_paths()):
        own = tree.in_checkout(path)
        if own and os.path.isfile(own) and hash_file(own) != hash_file(path):
            return f"is given the working tree's {path}, and not its own. Give a path relative to the working folder"
    return None


def _never_loaded(differing: Sequence[str], sides: BothSides, root: str) -> list[str]:
    """List the `differing` files that should have had a bearing on the case, and had none.

    They are those of a package that was imported from elsewhere, and the sources of a library that both sides share.
    """
    installed = {name.lower().replace("-", "_") for side in sides for name in side.packages}
    shared = [Path(path) for path in sides[0].files.keys() & sides[1].files.keys()]
    installed |= {path.parent.name for path in shared if path.name == "__init__.py" and not path.is_relative_to(root)}
    shares_library = any(path.suffix == ".so" for path in shared)

    def has_installed_copy(path: str) -> bool:
        parts = Path(path).parts
        if not path.endswith(".py") or parts[0] in _FOLDERS_WITHOUT_PACKAGES:
            return False
        return any(folder in installed for folder in parts[:-1][:2])

    return [path for path in differing if has_installed_copy(path) or (shares_library and path.endswith(_COMPILED))]


def _why_new(sides: BothSides, trees: tuple[Tree, Tree], dropped: Sequence[str]) -> str | None:
    """Say why `same` would tell nothing of side A's code, if that is so. The code may be in one of `dropped`."""
    old_files, new_files = map(_own_files, trees, sides)
    if new_files and not old_files:
        return "side A has none of its code"
    loaded = set(map(trees[0].name_of, old_files))
    unused = [name for name in dropped if name not in loaded]
    return f"side A's code may be in {abridged(unused, 3)}, which it did not load" if unused else None


def _own_files(tree: Tree, sources: LoadedSources) -> list[str]:
    """The loaded files that are the revision's own, and are not empty."""
    return [path for path in sources.files if tree.owns(path) and os.path.isfile(path) and os.path.getsize(path)]


def _changed_configs(job: Job, tree: Tree, checkouts: _Folders) -> list[str]:
    """List the job's YAML files and tables that differ between the revisions."""
    paths = [*(file.path for _, file in job.origins.files), *job.point_files]
    names = {tree.name_of(str(path)) for path in paths if Path(path).is_relative_to(tree.root)}
    return sorted(name for name in names if _differs(checkouts, name))

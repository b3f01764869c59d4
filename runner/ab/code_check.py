"""The audit of a comparison: what each side used, held against the files in which the sides differ."""

import ast
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from runner.ab.provenance import Provenance
from runner.ab.side import Directory, Side
from runner.ab.used_files import LoadedSources, UsedFiles, sort_files
from runner.ab.working_tree import files_under, is_binary, is_same_file
from runner.plan.case import Case
from runner.trees import name_under
from runner.units import abridged

IDENTICAL = "both sides run the same code with the same settings"
_MAY_NEED_BUILD = ". If the case should run what is built from that, give --build"
_OWN_PACKAGES = "Name the folder of its package in env.PYTHONPATH"


@dataclass
class CodeCheck:
    """What the guard says of one case."""

    problem: str | None = None  # why its sides cannot be compared
    remarks: list[str] = field(default_factory=list)
    is_identical: bool = False
    why_new: str | None = None  # why side A may have run no code of its own
    may_be_caches: set[str] = field(default_factory=set)  # untracked files that the sides' own code may have written


class Audit:
    """Two directories, and the accounting for what their sides used."""

    def __init__(self, sides: Sequence[Side], directories: Sequence[Directory], shared: Sequence[Path]) -> None:
        self._sides = sides
        self._directories = directories
        self._old, self._new = directories
        self._shared = shared
        self._tree = self._new.working_tree
        self._configs = sides[0].configs | sides[1].configs
        self._names = self._old.names | self._new.names

    @cached_property
    def _differing(self) -> set[str]:
        """The files that the sides do not both have with the same contents."""
        both = self._old.names & self._new.names
        same = {name for name in both if is_same_file(self._old.path / name, self._new.path / name)}
        return self._names - same

    @cached_property
    def _provenance(self) -> Provenance:
        homes = [self._old.path, self._new.path, *([self._tree.root] if self._tree else [])]
        return Provenance(self._new.path, self._new.names, homes)

    def check(self, sources: Sequence[LoadedSources], is_bisecting: bool) -> CodeCheck:
        """Audit both sides, or side A alone against a working tree that is taken to use the same files."""
        old = sort_files(sources[0], self._old, self._new)
        new = sort_files(sources[1], self._new, self._old) if sources[1:] else replace(old, lent=set())
        sources, used = (sources[0], sources[-1]), (old, new)
        check = CodeCheck(remarks=list(self._remarks(sources[0].case, used)))
        check.is_identical = old.names == new.names and all(
            is_same_file((self._old.path / name).resolve(), (self._new.path / name).resolve()) for name in old.names
        )
        if check.is_identical and (unused := self._differing - self._configs):
            advice = _MAY_NEED_BUILD if self._tree and not self._new.build_log else ""
            check.remarks.append(f"the case used nothing that the sides differ in: {_listed(unused)}{advice}")
        untracked = {name for name in old.untracked | new.untracked if not self._is_declared(name)}
        if untracked and self._differing - self._configs:
            check.may_be_caches = {name for name in untracked if not _is_version_stamp(name)}
        check.problem = next(self._problems(sources, used), None)
        if is_bisecting and new.lent - old.lent:  # a branch that began before the code would seem as slow as today
            check.problem = f"it lacks {_listed(new.lent - old.lent)}"
        if not check.problem and (lent := old.lent - new.lent):
            has_no_code = not any((self._old.path / name).stat().st_size for name in old.own & old.code)
            if has_no_code or self._gone or self._dropped(old.own):
                check.why_new = "side A has none of its code" if has_no_code else f"side A lacks {_listed(lent)}"
                if why := self.why_not_new(sources[0].case, old.own):
                    check.problem = f"side A lacks {_listed(lent)}, {why}"
        return check

    def _remarks(self, case: Case, used: Sequence[UsedFiles]) -> Iterator[str]:
        for letter, side, files in zip("AB", self._sides, used, strict=True):
            if side.remark:
                yield side.remark
            if side.directory and side.directory.is_reused:
                yield f"side {letter} reuses a cached build"
            if case.bench in side.redefined:
                yield f"side {letter} uses its own definition of {case.bench}"
            if files.lent:
                yield f"side {letter} lacks {_listed(files.lent, 5)}, so the working tree's is used"
        if not any(case.bench in side.redefined for side in self._sides):
            both = self._configs & self._old.names & self._new.names
            if changed := {name for name in both if not is_same_file(self._old.path / name, self._new.path / name)}:
                yield f"the revisions differ in {_listed(changed)}, but both use the working tree's"
        if self._gone:
            yield f"only side A's YAML has {_listed(self._gone)}, which is not measured"
        if untracked := used[0].untracked | used[1].untracked:
            yield f"the sides share the working tree's {_listed(untracked)}"

    def _problems(self, sources: Sequence[LoadedSources], used: Sequence[UsedFiles]) -> Iterator[str]:
        """Yield each thing that the sides cannot account for, with its cure."""
        for letter, own, loaded, files in zip("AB", self._directories, sources, used, strict=True):
            for path, name in files.strays.items():
                if self._tree:
                    cure = "Find the file from `__file__` or from the working folder"
                    yield f"side {letter} used the working tree's {name}, and not its own. {cure}"
                elif name not in files.own:
                    cure = "Put the side's folder in env.PYTHONPATH, or beside the YAML"
                    yield f"side {letter} loaded {path}, and not its own {own.path / name}. {cure}"
            if added := {name for name in files.untracked & self._names if not self._is_declared(name)}:
                cure = "`git add` it if it is part of the change, or else let git ignore it"
                yield f"side {letter} used {_listed(added)}, which only the other side has. {cure}"
            for package, copy in self._copied_packages(loaded, files).items():
                if changed := {name for name in self._differing - files.own if name_under(name, package)}:
                    copied = f"side {letter} ran the copy in {copy}"
                    yield f"the sides differ in {_listed(changed)}, but {copied}. {_OWN_PACKAGES}"
        if (products := self._products(sources, used)) and (feeding := self._may_feed(used)):
            build = "Let --build make it in each checkout" if self._tree else "Build it anew in each side's folder"
            yield (
                f"the sides share {_listed(products)}, which may be made from {_listed(feeding)}, in which they "
                f"differ. {build}, or list it under `shared` if it does not depend on them"
            )

    def _copied_packages(self, sources: LoadedSources, used: UsedFiles) -> dict[str, str]:
        """Map each package or module of the project that was imported from elsewhere to that place."""
        copies = {}
        for path, tail in sources.modules.items():
            if path in used.outside and not self._is_declared(path):
                top = tail.partition("/")[0]
                for folder in self._folders_with(tail):
                    copies[folder + top] = path.removesuffix(tail) + top
        return copies

    def _folders_with(self, tail: str) -> Iterator[str]:
        """Yield the folders, with their slash, from which a module at `tail` would be one of the project's files."""
        for name in self._by_last_part[os.path.basename(tail)]:
            folder = name.removesuffix(tail)
            if f"/{name}".endswith(f"/{tail}") and f"{folder}__init__.py" not in self._names:
                yield folder

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._names:
            index[os.path.basename(name)].append(name)
        return index

    def _products(self, sources: Sequence[LoadedSources], used: Sequence[UsedFiles]) -> set[str]:
        """The files that the sides used, that a build may have made, and that were not made for each side."""
        old, new = used
        untracked = old.untracked | new.untracked
        products = untracked & (old.code | new.code)
        products |= self._made_data(untracked - products, used)
        if self._defines(sources[0].case):
            products |= old.lent - new.lent
        for name in old.own & new.own & old.code:
            if is_binary(self._new.path / name) and not self._is_up_to_date(name):
                products.add(name)
        for package, copy in self._copied_packages(sources[1], new).items():
            if os.path.isdir(copy) and not self._provenance.is_of_another_project(copy):
                files = files_under(Path(copy))  # whoever uses them, and however
                products |= {str(path) for path in files if f"{package}/{name_under(path, copy)}" not in self._names}
        for path in old.outside & new.outside:
            tail = sources[1].modules.get(path)
            is_projects_file = tail and next(self._folders_with(tail), None) is not None
            if not is_projects_file and not self._provenance.is_foreign(path):
                products.add(path)
        return {path for path in products if not (self._is_declared(path) or _is_version_stamp(path))}

    def _is_up_to_date(self, name: str) -> bool:
        """Whether a binary among the sides' own files is each side's: they differ in it, or made it last."""
        if not is_same_file(self._old.path / name, self._new.path / name):
            return True
        return all(
            name not in own.names or _times(own.path, [name])[0] > max(_times(own.path, self._differing), default=0)
            for own in self._directories
        )

    def _made_data(self, names: set[str], used: Sequence[UsedFiles]) -> set[str]:
        """Pick the untracked data that may be generated: it is newer than a difference, or another file names it."""
        if not (names and self._tree):
            return set()
        # What --build has left unmade is taken for data, such as a download, unless there is a recipe for it.
        edits = [] if self._old.build_log else _times(self._tree.root, self._differing - self._configs)
        newer = {name for name in names if edits and max(_times(self._tree.root, [name]), default=0) >= min(edits)}
        return newer | self._named_elsewhere(names - newer, used)

    def _may_feed(self, used: Sequence[UsedFiles]) -> set[str]:
        """The differences that a build may depend on: all but those which only the case itself reads."""
        differing = self._differing - self._configs
        seen = {
            name
            for name in differing
            if all(name in files.own for own, files in zip(self._directories, used, strict=True) if name in own.names)
        }
        return (differing - seen) or self._named_elsewhere(seen, used)

    def _named_elsewhere(self, names: Collection[str], used: Sequence[UsedFiles]) -> set[str]:
        """Pick the files whose stems stand in a file that the case did not use, such as a Makefile, or in its name."""
        patterns = {name: re.compile(rb"\b%b\b" % re.escape(os.fsencode(_stem(name)))) for name in names}
        named: set[str] = set()
        for own, files in zip(self._directories, used, strict=True):
            for other in own.names - files.own - self._configs if patterns else ():
                if os.path.basename(other) != ".gitignore" and (own.path / other).is_file():
                    text = os.fsencode(f"{os.path.basename(other)}\n") + (own.path / other).read_bytes()
                    named |= {name for name in patterns.keys() - named if patterns[name].search(text)}
        return named

    def _is_declared(self, path: str) -> bool:
        """Whether the user has listed a file under `shared`. A name stands for that file in each of its places."""
        places = [self._tree.root] if self._tree else [self._old.path, self._new.path]
        return any((place / path).resolve().is_relative_to(shared) for place in places for shared in self._shared)

    def _defines(self, case: Case) -> bool:
        """Whether side A's own YAML has a case's benchmark."""
        label = case.values["variant"]
        return (case.bench, None if label is None else str(label)) in (self._sides[0].defined or ())

    @cached_property
    def _gone(self) -> set[str]:
        """The benchmarks and variants that only side A's YAML has."""
        old, new = (side.defined for side in self._sides)
        gone = old - new if old and new else ()
        return {f"{name}[variant={label}]" if label else name for name, label in gone}

    def why_not_new(self, case: Case, used: Collection[str] = ()) -> str | None:
        if self._defines(case):
            return "though its own YAML has the case"
        if self._gone:
            return f"and its own YAML has {_listed(self._gone)}, which may be this case under its old name"
        if self._sides[0].defined is None and (dropped := self._dropped(used)):
            return f"and its code may be in {_listed(dropped)}. Commit the YAML with each revision"
        return None

    def _dropped(self, used: Collection[str]) -> set[str]:
        """The files and the functions that side A has and side B lacks, where renamed code would have been."""
        dropped = self._old.names - self._new.names - set(used)
        for name in self._differing & self._old.names & self._new.names:
            if name.endswith(".py"):
                gone = _definitions(self._old.path / name) - _definitions(self._new.path / name)
                dropped |= {f"{name}:{function}" for function in gone}
        return dropped


def _listed(names: Collection[str], most: int = 3) -> str:
    return abridged(sorted(names), most)


def _stem(name: str) -> str:
    path = Path(name)
    return path.parent.name if path.name == "__init__.py" else path.stem


def _is_version_stamp(path: str) -> bool:
    """Whether a file is the one that packaging tools write a version into. It differs for every commit."""
    return Path(path).stem.strip("_") == "version"


def _times(folder: Path, names: Collection[str]) -> list[int]:
    """When those of these files that exist were written."""
    return [(folder / name).stat().st_mtime_ns for name in names if (folder / name).exists()]


def _definitions(file: Path) -> set[str]:
    """The names of the functions and classes in a Python file."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        return {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return set()

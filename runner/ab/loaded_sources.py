"""Whether the sides of `ab` really run the code in which they differ."""

import filecmp
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.config.paths import path_in, texts_of
from runner.config.stored import dump_benchmark
from runner.plan.case import Case
from runner.plan.sources import files_of, hash_file
from runner.protocol import LoadedCode
from runner.results.definitions import by_name, definition
from runner.trees import Tree

Trees = tuple[Path, Path]
_COMPILED = (".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_CODE = (".py", ".so", *_COMPILED)
_QUOTED_NAME = re.compile(r"""[\w.-]*\.\w+(?=["'])""")
_NOT_THEIR_OWN = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_NO_PACKAGES = ("test", "tests", "docs", "examples", "benchmarks")
_SEARCH_S = 5.0


@dataclass(frozen=True)
class LoadedSources:
    """What one side ran for a case."""

    case: Case
    seed: int
    files: Mapping[str, str]
    packages: Mapping[str, str]

    @classmethod
    def of(cls, case: Case, seed: int, reports: Sequence[LoadedCode]) -> "LoadedSources":
        files = {str(path): hash_file(path) for path in files_of(case.benchmark) if path.suffix != ".py"}
        files |= {path: digest for report in reports for path, digest in report.files.items()}
        return cls(case, seed, files, {name: version for each in reports for name, version in each.packages.items()})

    def _identity(self) -> tuple[object, ...]:
        case, dumped = self.case, dump_benchmark(self.case.benchmark, with_variants=False)
        keys = definition(dumped, ("axes", "points", "env", "check", "work", "metrics"))
        # The search path chooses the code, and what it chose is known unless that counts as installed.
        env = {name: value for name, value in case.env.items() if name != "PYTHONPATH" or "-packages" in str(value)}
        values = {
            name: value for name, value in case.values.items() if name not in case.env and name != "env.PYTHONPATH"
        }
        return keys, values, env, case.slots, self.seed, by_name(self.files), self.packages

    def mentioned(self) -> frozenset[str]:
        """The names of files that its Python code has in quotes, and so may read, build or run by itself."""
        names: set[str] = set()
        for path in (path for path in self.files if path.endswith(".py")):
            with suppress(OSError):
                names.update(_QUOTED_NAME.findall(Path(path).read_text(errors="replace")))
        return frozenset(names - set(map(os.path.basename, self.files)))

    def given_paths(self) -> set[str]:
        """The whole paths among its axes and arguments."""
        keys = dump_benchmark(self.case.benchmark, with_variants=False)
        given = [self.case.values, *(keys.get(name) for name in ("args", "kwargs", "init", "let"))]
        return set(re.findall(r"""(?<=["'])/[^"'\\]+""", repr(given)))

    def names(self, path: Path) -> bool:
        """Whether the benchmark asks for this very file, as for a reference from the other side."""
        return path in files_of(self.case.benchmark)

    def is_same_as(self, other: "LoadedSources") -> bool:
        return self._identity() == other._identity()


def _folders(case: Case) -> Iterator[Path]:
    if case.benchmark.folder:
        yield Path(case.benchmark.folder)
    for _, target, text in texts_of(case.benchmark):
        if (path := path_in(text, target)) and os.path.isfile(path):
            yield Path(path).parent
    yield from (Path(entry).absolute() for entry in (case.env.get("PYTHONPATH") or "").split(os.pathsep) if entry)


def trees_of(old: Case, new: Case) -> Trees | None:
    """The two copies of a project that the sides come from: old and new, for old/bench and new/bench."""
    for left, right in zip(_folders(old), _folders(new), strict=False):
        if left.resolve() != right.resolve():
            while left.name == right.name:
                left, right = left.parent, right.parent
            return left, right
    return None


def differs(trees: Trees, name: str) -> bool:
    try:
        return not filecmp.cmp(trees[0] / name, trees[1] / name, shallow=False)
    except OSError:  # only one has it
        return False


def may_be_read(differing: Sequence[str], mentioned: Collection[str]) -> bool:
    builds = any(name.endswith(_COMPILED) for name in mentioned)  # and so reads headers that it does not name
    return any(os.path.basename(path) in mentioned or (builds and path.endswith(_COMPILED)) for path in differing)


def _files_in(tree: Path, enters: Callable[[str], bool]) -> Iterator[str]:
    deadline_s = time.monotonic() + _SEARCH_S
    for folder, inner, names in os.walk(tree):
        place = os.path.relpath(folder, tree)
        inner[:] = sorted(
            name
            for name in inner
            if not name.startswith(".") and name not in _NOT_THEIR_OWN and enters(os.path.join(place, name))
        )
        yield from (os.path.normpath(os.path.join(place, name)) for name in sorted(names))
        if time.monotonic() > deadline_s:
            return


def differing_files(trees: Trees, mentioned: Collection[str]) -> list[str]:
    """Those that both trees have with other contents, if they are code or have one of these names."""
    paths = _files_in(trees[0], lambda folder: (trees[1] / folder).is_dir())
    return [
        path for path in paths if (path.endswith(_CODE) or os.path.basename(path) in mentioned) and differs(trees, path)
    ]


def strayed(trees: Trees, sides: Sequence[LoadedSources]) -> str | None:
    """Tells of a side that has run the other's version of a file in place of its own."""
    for side, own, other, ran in zip("AB", trees, reversed(trees), sides, strict=True):
        for path in map(Path, ran.files):
            # One tree may lie inside the other, as a worktree does.
            if path.is_relative_to(other) and not (path.is_relative_to(own) and own.is_relative_to(other)):
                name = str(path.relative_to(other))
                if str(own / name) not in ran.files and differs(trees, name) and not ran.names(path):
                    return f"side {side} loaded {path}, and not its own {own / name}"
    return None


def dropped_files(trees: Trees, like: Collection[str]) -> list[str]:
    """Those that only the first tree has, if they end like one of these."""
    endings = tuple({Path(name).suffix for name in like} - {""})
    return [
        path
        for path in _files_in(trees[0], lambda _: True)
        if path.endswith(endings) and not (trees[1] / path).exists()
    ]


def never_loaded(differing: Sequence[str], sides: Sequence[LoadedSources]) -> list[str]:
    """Of the files in which two revisions differ, those that should have had a bearing on the case and had none.

    They are those of a package that was imported from elsewhere, and the sources of a library that both sides share.
    """
    installed = {name.lower().replace("-", "_") for side in sides for name in side.packages}
    shared = any(path.endswith(".so") for path in sides[0].files.keys() & sides[1].files.keys())

    def is_installed(path: str) -> bool:
        parts = Path(path).parts
        return (
            path.endswith(".py")
            and any(part in installed for part in parts[:2] if part != parts[-1])
            and parts[0] not in _NO_PACKAGES
        )

    return [path for path in differing if is_installed(path) or (shared and path.endswith(_COMPILED))]


def strayed_from(tree: Tree, ran: LoadedSources) -> str | None:
    """Tells of a revision that has run the working tree's version of a file that it has too, as by its whole path."""
    for path in ran.files:
        if (own := tree.in_checkout(path)) and os.path.isfile(own) and hash_file(own) != ran.files[path]:
            return f"loaded the working tree's {path}, and not its own. Find the file from `__file__`"
    for path in filter(os.path.isfile, ran.given_paths()):
        if (own := tree.in_checkout(path)) and os.path.isfile(own) and hash_file(own) != hash_file(path):
            return f"is given the working tree's {path}, and not its own. Give a path relative to the working folder"
    return None

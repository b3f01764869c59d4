"""The source files that a config measures, and their hashes, by which a change is noticed.

Includes and imports are found by reading. Conditions are ignored, so this finds too many, never too few.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.job import variants_of
from runner.config.paths import path_in, texts_of
from runner.config.schema import Config
from runner.plan.kind import kind_of
from runner.protocol import SCRATCH_VARIABLE, KernelSource, Source

UNREADABLE = "missing"  # stored in place of a file's hash
CACHE_KEPT_S = 30 * 24 * 3600  # how long an unused entry stays under `cache_root`
_NAMED_INCLUDE = re.compile(rb'(?:#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_COMPUTED_INCLUDE = re.compile(rb'#[ \t]*include\b[ \t]*[^"< \t\r\n]')


class Scanned(NamedTuple):
    """The hash of a C++ text, and the names that it includes."""

    digest: str
    quoted: frozenset[str]  # these are looked for beside the file first
    names: frozenset[str]
    computed: bool  # a macro names a file, which only a compiler can follow


def scan_text(text: bytes) -> Scanned:
    includes = [(mark, os.fsdecode(name)) for mark, name in _NAMED_INCLUDE.findall(text)]
    return Scanned(
        digest=hashlib.sha256(text).hexdigest(),
        quoted=frozenset(name for mark, name in includes if mark == b'"'),
        names=frozenset(name for _, name in includes),
        computed=bool(_COMPUTED_INCLUDE.search(text)),
    )


@lru_cache(maxsize=20_000)
def _scan_version(path: str, _version: tuple[int, ...]) -> Scanned:
    with open(path, "rb") as file:
        return scan_text(file.read())


def scan(path: str) -> Scanned:
    """Scan a C++ file, unless this version of it is cached. Raises OSError.

    The ctime shows every change to a file, also one that keeps its size and its mtime.
    """
    status = os.stat(path)
    return _scan_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def locate(name: str, folders: Iterable[str]) -> str | None:
    """Find a file in the first folder that has it."""
    for folder in folders:
        path = os.path.join(folder, name)
        if os.path.isfile(path):
            return path
    return None


def included_files(files: Sequence[str], code: str, folders: Sequence[str]) -> list[str]:
    """List `files`, and all that they or `code` include, however indirectly.

    Only files under `folders`, or beside the file that includes them, are found.
    """
    known = {os.path.realpath(path): path for path in files}
    unread = [(os.path.dirname(path), scan(path)) for path in files] + [("", scan_text(code.encode()))]
    searched: set[str] = set()
    while unread:
        beside, scanned = unread.pop()
        paths = [locate(name, [beside]) for name in sorted(scanned.quoted) if beside]
        paths += [locate(name, folders) for name in sorted(scanned.names - searched)]
        searched |= scanned.names
        for path in filter(None, paths):
            if (real := os.path.realpath(path)) not in known:
                known[real] = path
                unread.append((os.path.dirname(path), scan(path)))
    return list(known.values())


def include_folders(source: Source) -> list[str]:
    """List the user's own include folders, in the order in which they are searched."""
    source_folders = [os.path.dirname(path) for path in source.files] or [source.folder or ""]
    named = [option[2:] for option in source.options if option.startswith("-I")]
    return list(dict.fromkeys(filter(None, [*source_folders, *named])))


def split_entry(written: str) -> tuple[str, str | None]:
    """Split an entry into its name and, if it is written as `name(float*, int)`, its parameters."""
    match = re.fullmatch(r"([^(<]*(?:<.*?>)?)\s*\((.*)\)", written.strip(), re.DOTALL)
    return (match[1].strip(), match[2]) if match else (written, None)


def own_files(source: Source) -> list[str]:
    """List the user's files: those named, and the headers beside them or under an -I folder. Raises OSError."""
    code = source.code if isinstance(source, KernelSource) else ""
    return included_files(source.files, code, include_folders(source))


def cache_root() -> Path:
    """Return the folder that keeps what is built from sources."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KERNRIG_CACHE") or Path(cache_home, "kernrig"))


def is_cached_by_content(path: str) -> bool:
    """Whether a file lies in a cache that is keyed by the sources: kernrig's, Triton's or Inductor's."""
    named = map(os.environ.get, ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", SCRATCH_VARIABLE))
    if any(Path(path).is_relative_to(os.path.realpath(folder)) for folder in (cache_root(), *named) if folder):
        return True
    return any(part == ".triton" or part.startswith("torchinductor_") for part in Path(path).parts)


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 of a file, or UNREADABLE if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return UNREADABLE


def module_files(folder: Path, dotted: str) -> Iterator[Path]:
    """Yield the files under `folder` that importing this name runs."""
    parts = [part for part in dotted.split(".") if part]
    for length in range(1, len(parts) + 1):
        base = folder.joinpath(*parts[:length])
        yield from (path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file())


def imported_by(path: Path, folders: list[Path]) -> Iterator[Path]:
    """Yield the files under `folders` that a Python file imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):  # the worker will say what is wrong with it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            module = getattr(node, "module", None) or ""
            searched = path.parents[level - 1 : level] if level else folders
            for folder in searched:
                for alias in node.names:
                    yield from module_files(folder, f"{module}.{alias.name}")


def _named_files(benchmark: Benchmark) -> list[Path]:
    """List the files that a benchmark's keys name, and the Python files that those import from beside them."""
    folders = [Path(benchmark.folder)] if benchmark.folder else []
    files: list[Path] = []
    others: list[Path] = []
    for _, target, text in texts_of(benchmark):
        path = path_in(text, target)
        if path is None and benchmark.folder:
            files += module_files(Path(benchmark.folder), text.rpartition(":")[0] or text)
        elif path and path.endswith(".py"):
            files.append(Path(path))
            folders.append(Path(path).parent)
        elif path and target is not PathTo.FOLDER:
            others.append(Path(path))
    for file in files:  # which grows
        files += [imported for imported in dict.fromkeys(imported_by(file, folders)) if imported not in files]
    return files + others


def files_of(benchmark: Benchmark) -> list[Path]:
    """List all files that a benchmark depends on, with those of the benchmarks that it embeds."""
    embedded = [path for other in benchmark.embedded for path in files_of(other)]
    return [*_named_files(benchmark), *kind_of(benchmark).files(benchmark), *embedded]


def hash_sources(config: Config) -> dict[str, str]:
    """Hash every file that the config's benchmarks depend on, by path."""
    paths: list[Path] = []
    for declared in config.bench.values():
        for benchmark in variants_of(declared).values():
            paths += files_of(benchmark)
    return {str(path): hash_file(path) for path in dict.fromkeys(paths)}


def changed_sources(recorded: dict[str, str]) -> list[str]:
    """List the files that no longer have the recorded hash."""
    return [path for path, digest in recorded.items() if hash_file(path) != digest]

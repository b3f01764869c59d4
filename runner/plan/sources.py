"""The files of code that a config measures, so that a change to them is noticed.

Which files C++ code includes, found by reading it. Conditions are ignored, so this finds too many, never too few.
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
from runner.config.merge import variants_of
from runner.config.paths import path_in, texts_of
from runner.config.schema import Config
from runner.plan.kind import kind_of
from runner.protocol import KernelSource, Source

_NAMED = re.compile(rb'(?:#[ \t]*include(?:_next)?|__has_include(?:_next)?[ \t]*\()[ \t]*(["<])([^">\n]+)[">]')
_COMPUTED = re.compile(rb'#[ \t]*include\b[ \t]*[^"< \t\r\n]')


class Scanned(NamedTuple):
    digest: str
    quoted: frozenset[str]  # these are looked for beside the file first
    names: frozenset[str]
    computed: bool  # a macro names a file, which only a compiler can follow


def scan_text(text: bytes) -> Scanned:
    found = [(mark, os.fsdecode(name)) for mark, name in _NAMED.findall(text)]
    return Scanned(
        digest=hashlib.sha256(text).hexdigest(),
        quoted=frozenset(name for mark, name in found if mark == b'"'),
        names=frozenset(name for _, name in found),
        computed=bool(_COMPUTED.search(text)),
    )


@lru_cache(maxsize=20_000)
def _scan_version(path: str, _version: tuple[int, ...]) -> Scanned:
    with open(path, "rb") as file:
        return scan_text(file.read())


def scan(path: str) -> Scanned:
    """Raises OSError. The ctime shows every change to a file, also one that keeps its size and its mtime."""
    status = os.stat(path)
    return _scan_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def locate(name: str, folders: Iterable[str]) -> str | None:
    return next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)


def included_files(files: Sequence[str], code: str, folders: Sequence[str]) -> list[str]:
    """`files`, and all under `folders` or beside a file that they or `code` include, however indirectly."""
    known = {os.path.realpath(path): path for path in files}
    unread = [(os.path.dirname(path), scan(path)) for path in files] + [("", scan_text(code.encode()))]
    searched: set[str] = set()
    while unread:
        beside, scanned = unread.pop()
        found = [locate(name, [beside]) for name in sorted(scanned.quoted) if beside]
        found += [locate(name, folders) for name in sorted(scanned.names - searched)]
        searched |= scanned.names
        for path in filter(None, found):
            if (real := os.path.realpath(path)) not in known:
                known[real] = path
                unread.append((os.path.dirname(path), scan(path)))
    return list(known.values())


def include_folders(source: Source) -> list[str]:
    """The user's own, in the order in which they are searched."""
    homes = [os.path.dirname(path) for path in source.files] or [source.folder or ""]
    named = [option[2:] for option in source.options if option.startswith("-I")]
    return list(dict.fromkeys(filter(None, [*homes, *named])))


def own_files(source: Source) -> list[str]:
    """The user's files: those that are named, and the headers beside them or under an -I folder. Raises OSError."""
    return included_files(
        source.files, source.code if isinstance(source, KernelSource) else "", include_folders(source)
    )


CACHE_KEPT_S = 30 * 24 * 3600


def cache_root() -> Path:
    """Where what is built from sources is kept."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KERNRIG_CACHE") or Path(home, "kernrig"))


def hash_file(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "missing"


def _module_files(folder: Path, dotted: str) -> Iterator[Path]:
    """The files under `folder` that importing this name runs."""
    parts = [part for part in dotted.split(".") if part]
    for length in range(1, len(parts) + 1):
        base = folder.joinpath(*parts[:length])
        yield from (path for path in (base.with_suffix(".py"), base / "__init__.py") if path.is_file())


def _imported_by(path: Path, folders: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # the worker will say what is wrong with it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for folder in path.parents[level - 1 : level] if level else folders:
                for alias in node.names:
                    yield from _module_files(folder, f"{module}.{alias.name}")


def _named_files(benchmark: Benchmark) -> list[Path]:
    """The files that its keys name, and whatever Python files those import from beside them."""
    folders = [Path(benchmark.folder)] if benchmark.folder else []
    files: list[Path] = []
    others: list[Path] = []
    for _, target, text in texts_of(benchmark):
        path = path_in(text, target)
        if path is None and benchmark.folder:
            files += _module_files(Path(benchmark.folder), text.rpartition(":")[0] or text)
        elif path and path.endswith(".py"):
            files.append(Path(path))
            folders.append(Path(path).parent)
        elif path and target is not PathTo.FOLDER:
            others.append(Path(path))
    for file in files:  # which grows
        files += [found for found in dict.fromkeys(_imported_by(file, folders)) if found not in files]
    return files + others


def files_of(benchmark: Benchmark) -> list[Path]:
    embedded = [path for other in benchmark.embedded for path in files_of(other)]
    return [*_named_files(benchmark), *kind_of(benchmark).files(benchmark), *embedded]


def hash_sources(config: Config) -> dict[str, str]:
    paths: list[Path] = []
    for whole in config.bench.values():
        for benchmark in variants_of(whole).values():
            paths += files_of(benchmark)
    return {str(path): hash_file(path) for path in dict.fromkeys(paths)}


def changed_sources(recorded: dict[str, str]) -> list[str]:
    return [path for path, digest in recorded.items() if hash_file(path) != digest]

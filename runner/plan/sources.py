"""The files of code that a config measures, so that a change to them is noticed."""

import ast
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.paths import path_in, texts_of
from runner.config.resolve import variants_of
from runner.config.schema import Config
from runner.plan.kind import kind_of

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

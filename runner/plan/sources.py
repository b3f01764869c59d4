"""The files of code that a config measures, so that a change to them is noticed."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from runner.config.resolve import variants_of
from runner.config.schema import Benchmark, Config
from runner.plan.kernels import source_files


def hash_file(path: str | Path) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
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


def _python_files(benchmark: Benchmark) -> list[Path]:
    """The files that it names, and whatever they import from beside them."""
    folders = [Path(benchmark.folder)] if benchmark.folder else []
    files: list[Path] = []
    for reference in filter(
        None, (benchmark.call, benchmark.setup, benchmark.check.reference if benchmark.check else None)
    ):
        place = reference.rpartition(":")[0]
        if place.endswith(".py"):
            files.append(Path(place))
            folders.append(Path(place).parent)
        elif benchmark.folder:
            files += _module_files(Path(benchmark.folder), place or reference)
    for path in files:  # which grows
        files += [found for found in dict.fromkeys(_imported_by(path, folders)) if found not in files]
    return files


def hash_sources(config: Config) -> dict[str, str]:
    paths: list[Path] = []
    for whole in config.bench.values():
        for benchmark in variants_of(whole).values():
            paths += [*_python_files(benchmark), *(source_files(benchmark) if benchmark.kind == "cuda" else ())]
    return {str(path): hash_file(path) for path in dict.fromkeys(paths)}


def changed_sources(recorded: dict[str, str]) -> list[str]:
    return [path for path, digest in recorded.items() if hash_file(path) != digest]

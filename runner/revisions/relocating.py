"""A job of the working tree, with its files taken from a checkout."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.paths import path_in, texts_of
from runner.config.resolve import Job, variants_of
from runner.config.schema import Config
from runner.config.stored import benchmarks_in, dump_config
from runner.execute.agreement import with_paths
from runner.plan.sources import files_of
from runner.trees import BORROWED, RENAMED, Tree
from runner.units import abridged

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def _import_roots(root: Path, home: Path) -> tuple[str, ...]:
    """Where a flat layout and a src layout have their packages, for the project that holds the YAML and for the top."""
    above = [folder for folder in (home, *home.parents) if folder.is_relative_to(root)]
    projects = [
        folder for folder in above if folder == root or any((folder / name).is_file() for name in _PROJECT_FILES)
    ]
    return tuple(str(each) for folder in projects for each in (folder / "src", folder))


def _named(benchmark: Benchmark) -> list[Path]:
    own = [
        Path(path)
        for _, target, text in texts_of(benchmark)
        if target is not PathTo.FOLDER and (path := path_in(text, target))
    ]
    return own + [path for other in benchmark.embedded for path in _named(other)]


def _lacking(job: Job, tree: Tree) -> list[Path]:
    """The files that the config needs and the revision lacks. A worker finds what Python imports by itself."""
    lacking: dict[Path, None] = {}
    for benchmark in (each for whole in job.config.bench.values() for each in variants_of(whole).values()):
        named = _named(benchmark)
        for path in files_of(benchmark):
            if not (copy := tree.in_checkout(str(path))) or os.path.lexists(copy):
                continue
            # A header that has only moved must not hide the revision's own.
            if path in named or (path.suffix != ".py" and not any(Path(tree.checkout).rglob(path.name))):
                lacking[path] = None
    return list(lacking)


def _relocated(config: Config, tree: Tree) -> Config:
    in_text = re.compile(re.escape(tree.root) + r"(?=/|$|[\s:])(?![^\s:]*-packages)")

    def text(value: Any) -> Any:
        return in_text.sub(lambda _: tree.checkout, value) if isinstance(value, str) else value

    data = dump_config(config)
    for benchmark in benchmarks_in(data):
        benchmark.update(with_paths(benchmark, lambda _, path: tree.in_checkout(path) or path))
        if "options" in benchmark:
            benchmark["options"] = list(map(text, benchmark["options"]))
        for name, value in benchmark["env"].items():
            # A worker maps PYTHONPATH itself, so that both sides can be forked from one server.
            if name in ("PATH", "LD_LIBRARY_PATH") or (name != "PYTHONPATH" and os.path.exists(str(text(value)))):
                benchmark["env"][name] = text(value)
    return Config.model_validate(data)


def _copy(copies: Mapping[Path, Path], listed: Path) -> None:
    """They are listed first, so that they are removed whatever happens."""
    with listed.open("a") as file:
        file.write("".join(f"{copy}\0" for copy in copies.values()))
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def follow_renames(checkout: Path, renamed: Mapping[str, str]) -> None:
    """The config knows a file by today's name. Without this, the revision would be lent today's file."""
    copies = {checkout / old: checkout / new for new, old in renamed.items()}
    _copy({old: new for old, new in copies.items() if _can_stand_as(old, new)}, checkout / RENAMED)


def _can_stand_as(old: Path, new: Path) -> bool:
    """The copy must not hide a package or a module of the revision's, which may hold more than was renamed."""
    if not old.is_file() or os.path.lexists(new) or any(folder.is_file() for folder in new.parents):
        return False
    is_same_module = [part for part in old.parts if part != "src"] == [part for part in new.parts if part != "src"]
    hides = is_same_module or new.with_suffix("").is_dir() or Path(f"{new.parent}.py").exists()
    return not (new.suffix == ".py" and hides)


def relocated(job: Job, root: Path, checkout: Path, label: str, notice: Callable[[str], None]) -> Job:
    tree = Tree(str(root), str(checkout), _import_roots(root, job.home))
    if checkout == root:
        return replace(job, tree=tree)
    copies = {path: Path(str(tree.in_checkout(str(path)))) for path in _lacking(job, tree)}
    _copy(copies, checkout / BORROWED)
    if copies:
        names = abridged([copy.relative_to(checkout) for copy in copies.values()], 5)
        notice(f"note: {label} lacks {names}, so the working tree's is used")
    return replace(job, config=_relocated(job.config, tree), home=checkout, tree=tree)

"""A job as a revision runs it: with the revision's own definitions of code, and with paths into its checkout."""

import difflib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.ab.provenance import PROJECT_FILES
from runner.ab.side import Directory, Side, VariantName
from runner.ab.working_tree import files_under
from runner.config.benchmark import Benchmark, spec_of
from runner.config.fields import PathTo
from runner.config.job import Job, variants_of
from runner.config.paths import path_in, texts_of
from runner.config.schema import Config
from runner.config.settings import Settings
from runner.config.stored import benchmarks_in, dump_config
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.launch.multinode.handshake import with_paths
from runner.plan.kind import kind_of
from runner.plan.sources import imported_by, module_files
from runner.results.writer import writing
from runner.trees import Tree, name_under

Data = dict[str, Any]

_RENAMED_LIKENESS = 0.5
_READ_AT_START = ("LD_LIBRARY_PATH", "LD_PRELOAD")  # a worker maps all other variables itself
_METHOD_KEYS = {*Settings.model_fields, "require", "description"} - {"env"}
_GRID_KEYS = ("axes", "points", "where", "x")
# These say what a case works on and how it is judged. All other keys say which code runs, and how it is built.
_WORKLOAD_KEYS = {*_GRID_KEYS, *("let", "metrics", "check", "tensors", "args", "kwargs", "init", "inputs", "work")}
_WORKLOAD_KEYS |= {"reset", "on_invalid", "folder", "variants"}


def side_in(directory: Directory, job: Job) -> Side:
    """Make the side that runs `job` in a checkout."""
    assert directory.working_tree
    root = directory.working_tree.root
    tree = Tree(str(root), str(directory.path), _import_roots(root, job.home))
    data = _relocated(job.config, tree)
    own, bare = _own_jobs(job, directory, tree)
    redefined = _take_definitions(data, _variants_in(_relocated(own.config, tree))) if own else []
    whole = bare or own  # overrides may select some benchmarks
    defined = frozenset(_variants_in(dump_config(whole.config))) if whole else None
    config = Config.model_validate(data)
    with writing(directory.path):
        _lend(config, directory, tree)

    paths = [*(file.path for _, file in job.origins.files), *job.point_files]
    configs = {name for path in paths if (name := name_under(path, root))}
    configs |= {old for name in configs if (old := _name_in(directory, name))}
    job = replace(job, config=config, home=directory.path, tree=tree)
    return Side(job, directory, defined, frozenset(configs), tuple(redefined))


def _name_in(directory: Directory, name: str) -> str | None:
    """The name that a file of the working tree has in a revision, if the revision has it.

    A file counts as renamed if one that has since gone shares half of its lines. git would miss an untracked one.
    """
    tree = directory.working_tree
    if name in directory.names or not tree:
        return name

    def lines(path: Path) -> list[str]:
        return path.read_text(encoding="latin-1").splitlines() if path.is_file() else []

    matcher = difflib.SequenceMatcher(b=lines(tree.root / name))
    likeness = {}
    for old in sorted(directory.names - tree.names):
        if Path(old).suffix == Path(name).suffix:
            matcher.set_seq1(lines(directory.path / old))
            likeness[old] = matcher.quick_ratio(), Path(old).name == Path(name).name
    best = max(likeness, key=likeness.__getitem__, default=None)
    return best if best and likeness[best][0] >= _RENAMED_LIKENESS else None


def _import_roots(root: Path, home: Path) -> tuple[str, ...]:
    """List the folders that hold packages in a flat or a src layout, for the YAML's project and for the top."""
    above = [folder for folder in (home, *home.parents) if folder.is_relative_to(root)]
    projects = [
        folder for folder in above if folder == root or any((folder / name).is_file() for name in PROJECT_FILES)
    ]
    return tuple(str(folder) for project in projects for folder in (project / "src", project))


def _relocated(config: Config, tree: Tree) -> Data:
    """Dump a config with its paths leading into the checkout."""
    data = dump_config(config)
    for benchmark in benchmarks_in(data):
        benchmark.update(with_paths(benchmark, lambda _, path: tree.in_checkout(path) or path))
        if "options" in benchmark:
            benchmark["options"] = [tree.relocated(str(option)) for option in benchmark["options"]]
        for name in _READ_AT_START:
            value = benchmark["env"].get(name, os.environ.get(name))
            if isinstance(value, str) and tree.relocated(value) != value:
                benchmark["env"][name] = tree.relocated(value)
    return data


def _own_jobs(job: Job, directory: Directory, tree: Tree) -> tuple[Job | None, Job | None]:
    """Compose the revision's own YAML, with those of the command's overrides that it takes, and with none."""
    request = job.request
    name = name_under(request.file, tree.root) if request and request.file else None
    if not request or not name or not (name := _name_in(directory, name)):
        return None, None
    folders = [Path(tree.in_checkout(str(folder)) or folder) for folder in request.config_dirs]
    own = replace(request, file=directory.path / name, config_dirs=list(filter(Path.is_dir, folders)))

    def composed(overrides: list[str]) -> Job | None:
        with suppress(ConfigError):
            return Jobs(replace(own, overrides=overrides)).expand()[0]
        return None

    if whole := composed(list(request.overrides)):
        return whole, composed([])
    taken: list[str] = []
    for override in request.overrides:  # one may name a benchmark or an axis that was added later
        taken += [override] if composed([*taken, override]) else []
    return composed(taken), composed([])


def _variants_in(data: Data) -> dict[VariantName, Data]:
    """Each variant of a dumped config, and each benchmark that has none."""
    return {
        (name, label): variant
        for name, bench in data["bench"].items()
        for label, variant in bench.get("variants", {None: bench}).items()
    }


def _code_keys(variant: Data) -> Data:
    """The part of a dumped variant that says which code it runs."""
    spec = spec_of(variant["kind"])
    left_out = {*_METHOD_KEYS, *_WORKLOAD_KEYS, *spec.axis_keys}
    functions = [text for _, target, text in texts_of(spec.model_validate(variant)) if target is PathTo.FUNCTION]
    return {"functions": functions, **{key: value for key, value in variant.items() if key not in left_out}}


def _take_definitions(data: Data, definitions: Mapping[VariantName, Data]) -> list[str]:
    """Replace each variant of a dumped config that the revision defines with other code, and name their benchmarks."""
    taken = []
    for (name, label), variant in _variants_in(data).items():
        own = definitions.get((name, label))
        if own is None or _code_keys(own) == _code_keys(variant):
            continue
        old_axes, new_axes = (set(spec_of(one["kind"]).model_validate(one).axis_names) for one in (own, variant))
        kept = {*_METHOD_KEYS, *(_GRID_KEYS if old_axes == new_axes else ())}
        whole = {key: value for key, value in own.items() if key not in kept}
        whole |= {key: value for key, value in variant.items() if key in kept}
        variant.clear()
        variant.update(whole)
        taken.append(name)
    for name, bench in data["bench"].items():
        if variants := bench.get("variants"):  # a benchmark stands for its first variant
            description = {key: bench[key] for key in ("description",) if key in bench}
            data["bench"][name] = {**next(iter(variants.values())), **description, "variants": variants}
    return taken


def _lend(config: Config, directory: Directory, tree: Tree) -> None:
    """Give a checkout the files that the config names and the revision lacks, and what those files need in turn.

    The revision's own code gets nothing that was added later, so an import inside `try` fails as it did then.
    """
    working_tree = directory.working_tree
    assert working_tree

    def lend(path: Path) -> bool:
        name, copy = name_under(path, tree.root), directory.path / str(name_under(path, tree.root))
        if not name or name not in working_tree.names or name in directory.names or name in directory.lent:
            return False
        if name not in directory.copies and os.path.lexists(copy):  # the build has made it
            return False
        if path.name == "__init__.py" and f"{Path(name).parent}.py" in directory.names:  # it would hide that module
            return False
        if in_the_way := next((folder for folder in map(str, Path(name).parents) if folder in directory.names), None):
            raise ConfigError(f"a revision lacks {name}, and cannot be lent it, since its {in_the_way} is no folder")
        copy.parent.mkdir(parents=True, exist_ok=True)
        if old := _name_in(directory, name):
            shutil.copy(directory.path / old, copy)
            directory.names ^= {old, name}
        else:
            shutil.copy(path, copy)
            directory.lent.add(name)
        directory.copies.pop(name, None)
        return True

    def has(path: str) -> bool:
        return any(Path(tree.root, name).is_relative_to(path) for name in directory.names)

    for benchmark in _benchmarks_of(config, tree):
        if benchmark.discovers and all(has(path) for key, _, path in texts_of(benchmark) if key != ("folder",)):
            continue  # it has a suite of its own, and what that lacks is new
        roots = [Path(folder) for folder in (benchmark.folder, *tree.import_roots) if folder]

        def is_importable(path: Path, roots: list[Path] = roots) -> bool:
            """Whether the revision has this module, if in another of the folders that imports look in."""
            places = (other / name for root in roots if (name := name_under(path, root)) for other in roots)
            return any(name_under(place, tree.root) in directory.names for place in places)

        named, modules = _named_files(benchmark, roots)
        lent = [path for path in (*named, *(path for path in modules if not is_importable(path))) if lend(path)]
        if lent or not (named or modules):
            lent += filter(lend, kind_of(benchmark).files(benchmark))
        for file in lent:  # which grows
            if file.suffix == ".py":
                imported = imported_by(file, [file.parent, *roots])
                lent += [path for path in imported if not is_importable(path) and lend(path)]


def _benchmarks_of(config: Config, tree: Tree) -> Iterator[Benchmark]:
    """Each variant of a relocated config, and each benchmark that one embeds, with paths into the working tree."""
    data = dump_config(config)
    back = Tree(tree.checkout, tree.root)
    for benchmark in benchmarks_in(data):
        benchmark.update(with_paths(benchmark, lambda _, path: back.in_checkout(path) or path))
        if "options" in benchmark:
            benchmark["options"] = [back.relocated(str(option)) for option in benchmark["options"]]
    for declared in Config.model_validate(data).bench.values():
        for variant in variants_of(declared).values():
            yield from (variant, *variant.embedded)


def _named_files(benchmark: Benchmark, roots: list[Path]) -> tuple[list[Path], list[Path]]:
    """List the files that a benchmark's keys name by their paths, and those that they name as modules."""
    named: list[Path] = []
    modules: list[Path] = []
    for key, target, text in texts_of(benchmark):
        if (path := path_in(text, target)) is None:
            modules += (file for root in roots for file in module_files(root, text.rpartition(":")[0] or text))
        elif key != ("folder",):
            named += files_under(Path(path))
    return named, modules

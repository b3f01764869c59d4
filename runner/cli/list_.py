"""`kernrig list`: show the benchmarks, suites and other config groups."""

from typing import Any

from runner.cli.args import Parser, store_arguments
from runner.errors import ConfigError
from runner.textfiles import expand_home, printable


def _first_benchmark(data: dict[str, Any]) -> dict[str, Any]:
    """The keys of a file that is one benchmark, or of the first of those that it names."""
    for keys in (data, *data.values()):
        if isinstance(keys, dict) and "kind" in keys:
            return keys
    return {}


def main(arguments: list[str]) -> int:
    parser = Parser("list", "[--config-dir DIR]", "What bench=, suite= and the other config groups can name.")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR", help="list yours too")
    options = parser.read(arguments)
    if options.words and (words := store_arguments(options.words).words):
        raise ConfigError(f"list takes no argument such as '{words[0]}'")
    from hydra.core.object_type import ObjectType

    from runner.config.folders import BUILT_IN, Folders

    source = Folders([*(expand_home(folder) for folder in reversed(options.config_dir)), BUILT_IN], None)
    for group in ("bench", "suite"):
        for name in source.list(group, None):
            document = source.document(f"{group}/{name}")
            data: Any = document.data if document else {}
            if group == "suite":
                line = f"suite={name:<15} {'suite':<11}{document.comment if document else ''}"
            else:
                benchmark = _first_benchmark(data)
                line = f"bench={name:<15} {benchmark.get('kind', ''):<11}{benchmark.get('description', '')}"
            print(printable(line).rstrip())
    for group in sorted(set(source.list("", ObjectType.GROUP)) - {"bench", "suite", "profile", "hydra"}):
        for name in source.list(group, ObjectType.CONFIG):
            document = source.document(f"{group}/{name}")
            print(printable(f"{f'{group}={name}':<21} {'group':<11}{document.comment if document else ''}").rstrip())
    return 0

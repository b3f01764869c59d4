"""The benchmarks that come with kernrig."""

from pathlib import Path

from ruamel.yaml import YAML

from runner.config.benchmark import parse_benchmark

ROOT = Path(__file__).parents[2]


def shipped(path, variant=None):
    """The one benchmark in a file of conf/bench/ or examples/."""
    path = ROOT / path
    document = YAML(typ="safe").load(path)
    (keys,) = document.get("bench", document).values()
    keys = {**keys, **(keys["variants"][variant] if variant else {}), "variants": {}, "folder": str(path.parent)}
    for key in {"source", "call"} & keys.keys():
        keys[key] = str(path.parent / keys[key])
    return parse_benchmark(keys)

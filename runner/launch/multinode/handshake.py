"""What the hosts of a launch must have in common before anything is measured."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config.benchmark import spec_of
from runner.config.folders import BUILT_IN
from runner.config.paths import change_paths, path_keys
from runner.config.scalars import KeyPath
from runner.config.schema import Config
from runner.config.stored import benchmarks_in, dump_config
from runner.errors import ClusterError
from runner.plan.sources import changed_sources, hash_sources
from runner.protocol import Machine
from runner.redaction import redact
from runner.results.records import Record
from runner.units import abridged
from runner.version import __version__

_FIRST_HOSTS_KEYS = ("output_dir", "mlflow", "tags")  # no other host uses these, so they may differ
_SAME_VERSIONS = ("kernrig", "torch", "cuda", "nccl", "cupy", "triton")


class Fingerprint(Record):
    """Hashes of a config's values. Secrets are left out, since guesses could be tried against a hash."""

    version: str = __version__
    keys: dict[str, str] | None = None  # None from a host that cannot know the config, as under `resume`
    paths: list[str] = []  # the same files may lie elsewhere on each host
    sources: dict[str, str] = {}


def with_paths(benchmark: dict[str, Any], change: Callable[[KeyPath, str], str]) -> dict[str, Any]:
    """Copy a dumped benchmark with `change` applied to each of its paths, and to those of the benchmarks in it."""
    changed = change_paths(benchmark, path_keys(spec_of(benchmark["kind"])), change)
    if against := changed.get("check", {}).get("against"):
        changed = {**changed, "check": {**changed["check"], "against": with_paths(against, change)}}
    if companion := changed.get("companion_keys"):
        changed = {**changed, "companion_keys": with_paths(companion, change)}
    return changed


def move_paths(config: dict[str, Any], moved: Mapping[str, str]) -> None:
    """Point a dumped config at the places where its files lie now."""
    for benchmark in benchmarks_in(config):
        benchmark.update(with_paths(benchmark, lambda _, path: moved.get(path, path)))


def _flatten(data: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the JSON of each leaf."""
    if isinstance(data, dict) and data:
        for name, value in data.items():
            yield from _flatten(value, f"{key}.{name}".lstrip("."))
    else:
        yield key, json.dumps(data)


def fingerprint(configs: Sequence[Config]) -> Fingerprint:
    """Hash the configs and their source files, in a form that does not depend on where the files lie."""
    keys = {"the number of jobs": str(len(configs))}
    sources: dict[str, str] = {}
    paths = []

    def note_path(key: KeyPath, path: str) -> str:
        paths.append(path)
        return "" if key == ("folder",) else Path(path).name

    for index, config in enumerate(configs):
        data = {key: value for key, value in dump_config(config).items() if key not in _FIRST_HOSTS_KEYS}
        for benchmark in benchmarks_in(data):
            benchmark.update(with_paths(benchmark, note_path))
        hashes = hash_sources(config)
        data["file"] = {}
        for path, digest in hashes.items():  # files in two folders may have one name
            data["file"].setdefault(Path(path).name, []).append(digest)
        for key, text in _flatten(redact(data), ""):  # one digest for all jobs, since a message has a limit
            keys[key] = hashlib.sha256(f"{keys.get(key)} {index} {text}".encode()).hexdigest()[:16]
        sources |= hashes
    return Fingerprint(keys=keys, paths=paths, sources=sources)


def anchors() -> list[str]:
    """The folders by which a host that has no config can find its copies of the first host's files."""
    return [str(BUILT_IN), str(Path.cwd())]


def find_copies(theirs: Fingerprint, their_anchors: Sequence[str]) -> dict[str, str]:
    """Map the first host's paths to our copies of its files, which must have the same contents.

    The map is empty where the paths are the same. Otherwise each is looked for at the same place below our own anchors.
    """
    if not changed_sources(theirs.sources):
        return {}
    anchor_pairs = list(zip(their_anchors, anchors(), strict=True))

    def our_path(path: str) -> str:
        for their_anchor, our_anchor in anchor_pairs:
            if Path(path).is_relative_to(their_anchor):
                return str(Path(our_anchor, Path(path).relative_to(their_anchor)))
        return path

    if changed := changed_sources({our_path(path): digest for path, digest in theirs.sources.items()}):
        raise ClusterError(f"{changed[0]} is missing, or is not the same as on the first host")
    return {path: our_path(path) for path in theirs.paths}


def disagreement(ours: Fingerprint, theirs: Fingerprint) -> str | None:
    """Say how another host's work differs from ours, or return None if it does not."""
    if ours.version != theirs.version:
        return f"it has kernrig {theirs.version}, not {ours.version}"
    if theirs.keys is None or ours.keys is None:
        return None
    differing = [key for key in {**ours.keys, **theirs.keys} if ours.keys.get(key) != theirs.keys.get(key)]
    differing.sort(key=lambda key: key.startswith("bench."))
    return f"its config differs in {abridged(differing, 4)}" if differing else None


def version_disagreement(machines: Sequence[Machine]) -> str | None:
    """Say which library differs in its version between the hosts, or return None if none does."""
    first = machines[0]
    for machine in machines[1:]:
        for name in _SAME_VERSIONS:
            ours, theirs = first.versions.get(name, "none"), machine.versions.get(name, "none")
            if ours != theirs:
                return f"the hosts disagree: {machine.host} has {name} {theirs}, and {first.host} has {ours}"
    return None

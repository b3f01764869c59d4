"""Find how two runs differ in the definitions of their benchmarks, and in their code."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from runner.results.folder import Run
from runner.results.records import flatten

_FOLDERS = re.compile(r"(?:^|(?<=\[)|(?<=, ))/[^,\]]*/")
_KEYS_WITHOUT_PATHS = ("code", "runtime.", "env.", "axes.", "points.")
# These choose or judge cases, and have no bearing on what one of them does.
_IGNORED_KEYS = ("folder", "description", "require", "accept", "where", "x", "timeout", "candidate", "part_of")


def definition(dumped: Mapping[str, Any], ignored: Iterable[str] = (), with_folders: bool = False) -> dict[str, str]:
    """Flatten a dumped benchmark into the keys that say what it does.

    Unless `with_folders` is set, a file is known by its name alone, since two checkouts lie in different folders.
    """
    left_out = {*_IGNORED_KEYS, *ignored}
    flat = flatten({key: value for key, value in dumped.items() if key not in left_out})
    for key in ("measure.explain", "measure.leaders"):  # they come after the timing
        flat.pop(key, None)
    return {
        key: value if with_folders or key.startswith(_KEYS_WITHOUT_PATHS) else _FOLDERS.sub("", value)
        for key, value in flat.items()
        if value not in ("null", "auto")  # which is how a run from before a key was added has it
    }


def _by_variant(run: Run) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the name and the dump of each variant in a run, and of each benchmark that has none."""
    for name, bench in run.info.config.get("bench", {}).items():
        variants = bench.get("variants") or {None: bench}
        for label, dumped in variants.items():
            yield f"{name}[variant={label}]" if label else name, dumped


def _definitions(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """The definition of each benchmark or variant. Where the runs differ in a key, it has all their values."""
    per_run = defaultdict(list)
    for run in runs:
        for name, dumped in _by_variant(run):
            per_run[name].append(definition(dumped))
    return {name: _merged(definitions) for name, definitions in per_run.items()}


def _merged(definitions: list[dict[str, str]]) -> dict[str, str]:
    values = defaultdict(list)
    for keys in definitions:
        for key, value in keys.items():
            values[key].append(value)
    return {key: " / ".join(dict.fromkeys(values[key])) for key in values}


def changed_definitions(old: Sequence[Run], new: Sequence[Run]) -> Iterator[str]:
    """Yield a line for each key that differs in a benchmark that both sides have."""
    before, after = _definitions(old), _definitions(new)
    for name in after:
        if name not in before:
            continue
        for key in before[name] | after[name]:
            old_value, new_value = before[name].get(key, "none"), after[name].get(key, "none")
            if old_value != new_value:
                change = "changed" if key == "code" else f"{_shortened(old_value)} -> {_shortened(new_value)}"
                yield f"{name}'s {key}: {change}"


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else text[:200] + "..."


def by_name(files: Mapping[str, str]) -> set[tuple[str, str]]:
    """Each file's name with its hash, which is the same for a copy in another folder."""
    return {(os.path.basename(path), digest) for path, digest in files.items()}


def _code_hashes(runs: Sequence[Run]) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for run in runs:
        hashes |= run.info.sources | run.info.loaded
    return hashes


def changed_code(old: Sequence[Run], new: Sequence[Run]) -> list[str]:
    """A line for each file of the new runs that the old ones have under the same name, but with other contents."""
    old_files = by_name(_code_hashes(old))
    old_names = {name for name, _ in old_files}
    lines = []
    for path, digest in _code_hashes(new).items():
        name = os.path.basename(path)
        if name in old_names and (name, digest) not in old_files:
            lines.append(f"the code in {path}")
    return lines

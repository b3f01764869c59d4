"""How the benchmarks of two runs, and their code, differ."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from runner.results.folder import Run
from runner.results.records import flatten

_FOLDERS = re.compile(r"(?:^|(?<=\[)|(?<=, ))/[^,\]]*/")
_NO_FILES = ("code", "runtime.", "env.", "axes.", "points.")
# These choose or judge cases, and have no bearing on what one of them does.
_BESIDE_THE_POINT = ("folder", "description", "require", "where", "x", "timeout")


def definition(dumped: Mapping[str, Any], ignored: Iterable[str] = ()) -> dict[str, str]:
    """A dumped benchmark as one level of keys. A file is known by its name, since two checkouts lie apart."""
    left_out = {*_BESIDE_THE_POINT, *ignored}
    flat = flatten({key: value for key, value in dumped.items() if key not in left_out})
    return {
        key: value if key.startswith(_NO_FILES) else _FOLDERS.sub("", value)
        for key, value in flat.items()
        if value not in ("null", "auto")  # which is how a run from before a key was added has it
    }


def _definitions(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, dict[str, None]]] = {}
    for run in runs:
        for name, whole in run.info.config.get("bench", {}).items():
            for label, dumped in (whole.get("variants") or {None: whole}).items():
                keys = found.setdefault(f"{name}[variant={label}]" if label else name, {})
                for key, value in definition(dumped).items():
                    keys.setdefault(key, {})[value] = None
    return {name: {key: " / ".join(values) for key, values in keys.items()} for name, keys in found.items()}


def changed_definitions(old: Sequence[Run], new: Sequence[Run]) -> Iterator[str]:
    before, after = _definitions(old), _definitions(new)
    for name in (name for name in after if name in before):
        for key in {**before[name], **after[name]}:
            sides = [each[name].get(key, "none") for each in (before, after)]
            if sides[0] != sides[1]:
                told = "changed" if key == "code" else " -> ".join(_cut(side) for side in sides)
                yield f"{name}'s {key}: {told}"


def _cut(text: str) -> str:
    return text if len(text) <= 200 else text[:200] + "..."


def by_name(files: Mapping[str, str]) -> set[tuple[str, str]]:
    """Each file's name with its hash, which is the same for a copy in another folder."""
    return {(os.path.basename(path), digest) for path, digest in files.items()}


def changed_code(old: Sequence[Run], new: Sequence[Run]) -> list[str]:
    before, after = (
        {path: digest for run in side for path, digest in (run.info.sources | run.info.loaded).items()}
        for side in (old, new)
    )
    known, names = by_name(before), set(map(os.path.basename, before))
    changed = [
        path
        for path, digest in after.items()
        if (name := os.path.basename(path)) in names and (name, digest) not in known
    ]
    return [f"the code in {path}" for path in changed]

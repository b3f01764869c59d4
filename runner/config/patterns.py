"""The `*` in a variant's path, which makes a candidate of each file that it matches."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo, as_list
from runner.config.merge import vary
from runner.config.origins import Node
from runner.config.paths import change_paths, path_in, texts_of
from runner.config.scalars import KeyPath
from runner.errors import BadValue

CODE_KEYS: tuple[KeyPath, ...] = (("call",), ("module",), ("source",))
Keys = Mapping[KeyPath, PathTo]


@dataclass
class Expanded:
    """A benchmark's variants, with one for each file in the place of each pattern."""

    variants: dict[str, Node] = field(default_factory=dict)
    labels_of: dict[str, list[str]] = field(default_factory=dict)  # by the name of the pattern
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def code_files(benchmark: Benchmark) -> list[str]:
    """The files of a candidate's own code, or the dotted name that it has instead."""
    own = (*CODE_KEYS, ("setup",))
    return [path_in(text, target) or text for key, target, text in texts_of(benchmark) if key in own]


def shared_functions(benchmark: Benchmark) -> Iterator[tuple[str, str | None]]:
    """The Python functions that make a candidate's inputs and judge its answer, each with its folder."""
    against = benchmark.against
    for layer in (benchmark, against) if against and against.kind == "python" else (benchmark,):
        for key, target, text in texts_of(layer):
            is_own = layer is benchmark and key in (*CODE_KEYS, ("setup",))
            path = path_in(text, target)
            if target is PathTo.FUNCTION and not is_own and (path is None or path.endswith(".py")):
                yield text, layer.folder


def _paths_in(layer: Node, keys: Keys) -> list[tuple[KeyPath, str]]:
    paths: list[tuple[KeyPath, str]] = []

    def note(key: KeyPath, path: str) -> str:
        paths.append((key, path))
        return path

    change_paths(layer.value or {}, keys, note)
    return paths


def _pieces(path: str) -> list[str]:
    """Split a whole path at each `*`. One in the name of a folder that exists, as the config's may have, is text."""
    folder = next(str(parent) for parent in Path(path).parents if os.path.isdir(parent))
    first, *others = path.removeprefix(folder).split("*")
    return [folder + first, *others]


def _natural(text: str) -> tuple[list[int | str], str]:
    """The key that sorts c2 before c10."""
    parts = re.split(r"([0-9]+)", text.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def _matches(pieces: list[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each file that a pattern matches, with what each `*` stands for. As in a shell, hidden files are passed over."""
    if "" in pieces[1:-1]:
        raise BadValue("`**` has no meaning here. Write one `*` for each level of folders")
    expression = re.compile("([^/]*)".join(map(re.escape, pieces)))
    for path in sorted(glob.glob("*".join(map(glob.escape, pieces))), key=_natural):
        is_package = os.path.basename(path) == "__init__.py" and not pieces[-1].endswith("/__init__.py")
        if os.path.isfile(path) and not is_package and (match := expression.fullmatch(path)):
            if not all(part.isprintable() for part in match.groups()):
                raise BadValue(f"{path!r} has a character that the name of a variant cannot. Rename it")
            yield path, match.groups()


def _serves_otherwise(path: str, written: object, others: list[Node], keys: Keys) -> bool:
    """Whether the benchmark names a file elsewhere, as it does its reference's, and it holds no further candidate."""
    name = str(written).rpartition(":")[2] if path.endswith(".py") else ""
    for other in others:
        for key, named in _paths_in(other, keys):
            if named == path:
                if not name or str(other.value_at(*key)).endswith(f":{name}"):
                    return True
                with suppress(OSError):
                    return name.partition(".")[0] not in re.findall(r"\w+", Path(path).read_text("latin-1"))
    return False


def _candidate(variant: Node, keys: Keys, patterns: Mapping[str, list[str]], matched: tuple[str, ...]) -> Node:
    def filled(key: KeyPath, path: str) -> str:
        if key not in CODE_KEYS or path not in patterns:
            return path
        return "".join(piece + text for piece, text in zip(patterns[path], (*matched, ""), strict=True))

    own = {"candidate": True, **change_paths(variant.value, keys, filled)}
    written = as_list(variant.value.get("source"))
    sources = zip(as_list(own.get("source")), written, strict=True)
    if len(kept := [path for path, text in sources if path == text or os.path.isfile(path)]) < len(written):
        own["source"] = kept or None  # a file that only this candidate lacks is for its build to miss
    return variant.holding(own)


def _patterns_in(written: Node, anchored: Node, keys: Keys) -> dict[str, tuple[KeyPath, list[str]]]:
    """The paths of a variant's code that have a `*`. A whole path that names a file, as a stored one does, is none."""
    pairs = zip(_paths_in(written, keys), _paths_in(anchored, keys), strict=False)
    return {
        path: (key, pieces)
        for (key, text), (_, path) in pairs
        if key in CODE_KEYS and "*" in text and not (os.path.isabs(text) and os.path.isfile(text))
        if len(pieces := _pieces(path)) > 1
    }


def expand(bench: Node, written: Mapping[str, Node], keys: Keys, anchored: Callable[[Node], Node]) -> Expanded:
    """Expand a benchmark's variants. `anchored` makes the paths of one absolute, as those of `bench` are."""
    code_keys = {key: keys[key] for key in CODE_KEYS if key in keys}
    variants = {label: anchored(variant) for label, variant in written.items()}
    patterns = {label: _patterns_in(written[label], variants[label], code_keys) for label in written}
    if not any(patterns.values()):
        return Expanded(variants)
    expanded, wholes = Expanded(), [vary(bench, variant) for variant in variants.values()]
    owners = dict.fromkeys(written, "another variant")
    for label, variant in variants.items():
        if not patterns[label]:
            expanded.variants[label] = variant
            continue
        path, (key, pieces) = next(iter(patterns[label].items()))
        origin, labels = variant.origin_at(key), expanded.labels_of.setdefault(label, [])
        all_pieces = {own: its_pieces for own, (_, its_pieces) in patterns[label].items()}
        try:
            if any(len(others) != len(pieces) for others in all_pieces.values()):
                raise BadValue("each path of a variant that has a `*` must have as many as the others")
            for file, matched in _matches(pieces):
                if file != path and _serves_otherwise(file, variant.value_at(*key), wholes, keys):
                    expanded.notices.append(origin.explain(f"{file} is no candidate, since another key names it"))
                    continue
                name = "-".join(filter(None, matched)) or Path(file).stem
                if owners.setdefault(name, file) != file or name in expanded.variants:
                    raise BadValue(f"{file} would be the variant '{name}', and so is {owners[name]}. Rename one")
                expanded.variants[name] = _candidate(variant, code_keys, all_pieces, matched)
                labels.append(name)
            if not labels:
                raise BadValue(f"no candidate's file matches {path}")
        except BadValue as error:
            expanded.problems.append(origin.explain(str(error)))
    return expanded

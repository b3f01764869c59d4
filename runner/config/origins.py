"""Config data that knows which file and line, or which argument, each of its values came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.loader import Document
from runner.config.overrides import Override
from runner.config.scalars import KeyPath


def dotted(key: Sequence[str | int]) -> str:
    """A key as messages show it, such as bench.a.args[0]."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def _has(data: Any, name: str | int) -> bool:
    if isinstance(data, list):
        return isinstance(name, int) and name < len(data)
    return isinstance(data, dict) and name in data


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    key: KeyPath = ()  # in the whole config
    file: Document | None = None
    argument: Override | None = None
    inner_key: KeyPath = ()  # in the file, or in the argument's value
    is_default: bool = False  # the file is kernrig's own config.yaml

    def at(self, *key: str | int) -> "Origin":
        """The origin of a part of the value."""
        return Origin((*self.key, *key), self.file, self.argument, (*self.inner_key, *key), self.is_default)

    @property
    def written(self) -> Any:
        """The value as it was written, before interpolation."""
        data: Any = self.argument.value if self.argument else self.file and self.file.data
        for name in self.inner_key:
            data = data[name] if _has(data, name) else None
        return data

    @property
    def folder(self) -> Path:
        """The folder that a relative path in the value is relative to."""
        return self.file.path.parent if self.file else Path.cwd()

    @property
    def place(self) -> str:
        """Where the value was written, as `FILE:LINE` or `argument NAME=VALUE`."""
        if self.argument:
            return f"argument {self.argument.word}"
        if not self.file:
            return ""
        path = self.file.path
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        if not self.file.lines:
            return str(path)
        key = self.inner_key
        while key and key not in self.file.lines:  # what an alias brings in has no line of its own
            key = key[:-1]
        return f"{path}:{self.file.lines.get(key, 1)}"

    def explain(self, problem: str, key: KeyPath | None = None) -> str:
        """Put the place and the key before a problem."""
        name = dotted(self.key if key is None else key)
        if self.argument and self.argument.word.startswith((f"{name}=", f"{name.removeprefix('axes.')}=")):
            name = ""  # the argument says it already
        return ": ".join(part for part in (self.place, name, problem) if part)


@dataclass(frozen=True)
class Node:
    """A value with its origin. Nodes are never changed, so the jobs of a sweep share what they have in common."""

    value: Any = field(default_factory=dict)
    origin: Origin = Origin()
    beaten: tuple[Origin, ...] = ()  # of the values whose place it took, and of changes to the items of a list
    parts: Mapping[Any, "Node"] = field(default_factory=dict)  # a part that is not here has the origin of the whole

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    @property
    def history(self) -> tuple[Origin, ...]:
        """The origins of all that was written for this key."""
        return (*self.beaten, self.origin)

    def __contains__(self, name: str | int) -> bool:
        return _has(self.value, name)

    def __getitem__(self, name: str | int) -> "Node":
        return self.parts.get(name) or Node(self.value[name], self.origin.at(name))

    def get(self, *key: str | int) -> "Node | None":
        """The part at a key, if there is one."""
        node = self
        for name in key:
            if name not in node:
                return None
            node = node[name]
        return node

    def value_at(self, *key: str | int) -> Any:
        """The value at a key, or None."""
        node = self.get(*key)
        return node.value if node else None

    def items(self, *key: str) -> list[tuple[str, "Node"]]:
        """The names and parts of the mapping at a key. Data that is not yet validated may have none there."""
        node = self.get(*key)
        return [(name, node[name]) for name in node.value] if node and node.is_mapping else []

    def leaves(self, key: KeyPath = ()) -> Iterator[tuple[KeyPath, "Node"]]:
        """Every value in it that is no mapping, with its key. A list is followed by its items that were set apart."""
        if not self.is_mapping:
            yield key, self
        for name in self.value if self.is_mapping else self.parts:
            yield from self[name].leaves((*key, name))

    def origin_at(self, key: Sequence[str | int]) -> Origin:
        """The origin of the part at a key. A key that is not there has that of the nearest key above it."""
        if key and key[0] in self:
            return self[key[0]].origin_at(key[1:])
        return self.origin.at(*key)

    def holding(self, value: Any) -> "Node":
        """The same node with a value that was worked out from its own. Each part keeps its origin."""
        if value is self.value:
            return self
        parts = {name: part.holding(value[name]) for name, part in self.parts.items() if _has(value, name)}
        return Node(value, self.origin, self.beaten, parts)

    def with_parts(self, parts: Mapping[str, "Node"]) -> "Node":
        """The mapping with these parts added or replaced."""
        values = {name: part.value for name, part in parts.items()}
        return Node({**self.value, **values}, self.origin, self.beaten, {**self.parts, **parts})

    def with_origin(self, origin: Origin) -> "Node":
        """The mapping with another origin for itself. Its parts keep theirs."""
        return Node(self.value, origin, self.beaten, dict(self.items()))

    def pick(self, names: Iterable[str]) -> "Node":
        """The mapping with only those of these names that it has."""
        return self.holding({name: self.value[name] for name in names if name in self})

    def without(self, *names: str) -> "Node":
        return self.pick(name for name in self.value if name not in names)

    def only(self, is_wanted: Callable[["Node"], bool]) -> "Node":
        """The mapping with only the wanted leaves, at any depth. A list is a leaf."""
        kept = {}
        for name, part in self.items():
            if not part.is_mapping:
                if is_wanted(part):
                    kept[name] = part
            elif (inner := part.only(is_wanted)).value:
                kept[name] = inner
        return Node({}, self.origin).with_parts(kept)


@dataclass(frozen=True)
class Origins:
    """Where the values of one job's config came from."""

    files: tuple[tuple[KeyPath, Document], ...] = ()  # in the order of merging, each with the key it was put under
    config: Node = field(default_factory=Node)  # as it is written, with the arguments merged in
    variants: Mapping[tuple[str, str | None], Node] = field(default_factory=dict)  # whole, by benchmark and label

    def is_set(self, key: KeyPath) -> bool:
        """Whether the user set this key of the root, to whatever value."""
        return _is_users(self.config.get(*key))

    def is_set_in(self, bench: str, variant: str | None, key: KeyPath) -> bool:
        """Whether the user set this setting of a resolved benchmark, in whichever layer."""
        return _is_users(self._whole(bench, variant).get(*key))

    def folder(self, key: KeyPath) -> Path:
        """The folder that a relative path at this key is relative to."""
        return self.config.origin_at(key).folder

    def explain(self, key: KeyPath, problem: str) -> str:
        """Put the place and the key before a problem with the config as it is written."""
        return self.config.origin_at(key).explain(problem, key)

    def explain_in(self, bench: str, variant: str | None, key: KeyPath, problem: str) -> str:
        """Put the place and the key before a problem with a resolved benchmark, from the layer that set the key."""
        return self._whole(bench, variant).origin_at(key).explain(problem)

    def _whole(self, bench: str, variant: str | None) -> Node:
        """A resolved benchmark. One without variants goes by None, and a job that is resumed has no origins."""
        whole = self.variants.get((bench, variant)) or self.variants.get((bench, None))
        return whole or self.config.get("bench", bench) or Node({}, Origin(("bench", bench)))


def _is_users(node: Node | None) -> bool:
    return node is not None and not node.origin.is_default

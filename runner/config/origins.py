"""Which file and line, or which argument, each value of a composed config came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.loader import Document, KeyPath


@dataclass(frozen=True)
class Origin:
    place: str
    folder: Path  # what a relative path in the value is relative to


@dataclass(frozen=True)
class Origins:
    files: tuple[tuple[KeyPath, Document], ...] = ()  # in the order of merging, each with the key it was put under
    arguments: tuple[tuple[KeyPath, str], ...] = ()

    def find(self, key: Sequence[str | int]) -> Origin | None:
        """Where the key was last set, or else the nearest key above it."""
        key = tuple(key)
        for start, text in reversed(self.arguments):
            if key[: len(start)] == start:
                return Origin(f"argument {text}", Path.cwd())
        for length in range(len(key), 0, -1):
            for package, document in reversed(self.files):
                inner = key[len(package) : length]
                if key[:length][: len(package)] == package and (
                    not inner or not document.lines or inner in document.lines
                ):
                    line = f":{document.lines.get(inner, 1)}" if document.lines else ""
                    return Origin(f"{_shown(document.path)}{line}", document.path.parent)
        for start, text in reversed(self.arguments):
            if start[: len(key)] == key:
                return Origin(f"argument {text}", Path.cwd())
        return None

    def is_set(self, key: KeyPath) -> bool:
        """Whether the user set this key, to whatever value. The first file is the root config, with the defaults."""
        for start, text in self.arguments:
            if key == start or (key[: len(start)] == start and f"{key[-1]}:" in text):
                return True
        for package, document in self.files[1:]:
            node: Any = document.data if key[: len(package)] == package else None
            for part in key[len(package) :]:
                node = node.get(part) if isinstance(node, dict) else None
            if node is not None:
                return True
        return False

    def is_set_in(self, bench: str, variant: str | None, key: KeyPath) -> bool:
        """For a setting, which the root, the benchmark or its variant may have."""
        places: list[KeyPath] = [(), ("bench", bench), ("bench", bench, "variants", variant or "")]
        return any(self.is_set((*place, *key)) for place in places)

    def folder(self, key: Sequence[str | int]) -> Path:
        origin = self.find(key)
        return origin.folder if origin else Path.cwd()

    def explain(self, key: Sequence[str | int], problem: str) -> str:
        origin = self.find(key)
        name = dotted(key)
        if origin and origin.place.startswith((f"argument {name}=", f"argument {name.removeprefix('axes.')}=")):
            name = ""  # the argument says it already
        return ": ".join(part for part in (origin and origin.place, name, problem) if part)

    def explain_in(self, bench: str, variant: str | None, key: KeyPath, problem: str) -> str:
        """For a key of a resolved benchmark, which the root, the benchmark or its variant may have set."""
        own = ("bench", bench, *key)
        candidates = [*([("bench", bench, "variants", variant, *key)] if variant else []), own]
        if key[:1] == ("axes",):
            candidates.insert(0, key)
        elif key[:1] in (("measure",), ("timeout",), ("device",), ("env",)):
            candidates = [key, *candidates] if self._argued(key) else [*candidates, key]
        stated = (candidate for candidate in candidates if self._states(candidate[: len(candidate) - len(key) + 2]))
        return self.explain(next(stated, own), problem)

    def _argued(self, key: KeyPath) -> bool:
        return any(key[: len(start)] == start for start, _ in self.arguments)

    def _states(self, key: KeyPath) -> bool:
        return self._argued(key) or any(
            key[: len(package)] == package and key[len(package) :] in document.lines for package, document in self.files
        )


def dotted(key: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path

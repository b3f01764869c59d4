"""The one YAML reader. It keeps line numbers, refuses what is ambiguous, and stops at its limits before expanding."""

import copy
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from runner.config.scalars import KeyPath, Quoted, mark_number_text, plain_scalar
from runner.errors import ConfigError, shorten
from runner.textfiles import MAX_DEPTH, read_text, undecoded

MAX_FILE_BYTES = 512 * 1024
MAX_NODES = 10_000  # counted with every alias expanded
_STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    """A YAML file's data, with the line of each key."""

    path: Path
    data: dict[str, Any]
    lines: dict[KeyPath, int]
    package: str | None  # from Hydra's `# @package` header
    comment: str  # the first line, if it is a comment


class _Builder:
    """Builds plain data from the parser's events. The methods for nodes also give the height of what they built."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text
        self.lines: dict[KeyPath, int] = {}
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._nodes = 0

    def refuse(self, event: Any, cause: str) -> NoReturn:
        raise ConfigError(f"{self.path}:{event.start_mark.line + 1}: {cause}")

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                if data is not None and getattr(event, "value", None) != "":
                    self.refuse(event, "a second YAML document starts here. Keep one to a file")
                value, _ = self._node(event, ())
                data = data if value is None else value
        return data

    def _node(self, event: Any, key: KeyPath) -> tuple[Any, int]:
        before = self._nodes
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                self.refuse(event, f"*{event.anchor} names no finished anchor above it")
            value, size, height = self._anchors[event.anchor]
            self._count(event, size, len(key) + height)
            return copy.deepcopy(value), height
        self._count(event, 1 + len(getattr(event, "value", "")) // 200, len(key))
        tag = str(event.tag or "").removeprefix(_STANDARD_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "seq", "map"):
            self.refuse(event, f"the tag {shorten(tag)} is not supported. Quote a value that starts with '!'")
        if isinstance(event, events.ScalarEvent):
            value, height = self._scalar(event, key, tag), 0
        elif isinstance(event, events.SequenceStartEvent):
            value, height = self._sequence(key)
        else:
            value, height = self._mapping(key)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._nodes - before, height)
        return value, height

    def _count(self, event: Any, nodes: int, depth: int) -> None:
        """Count nodes towards the limits, and refuse a file that passes one."""
        self._nodes += nodes
        if depth > MAX_DEPTH:
            self.refuse(event, f"the file nests more than {MAX_DEPTH} levels deep")
        if self._nodes > MAX_NODES:
            self.refuse(event, f"the file has more than {MAX_NODES:,} values, counting what its aliases expand to")

    def _scalar(self, event: Any, key: KeyPath, tag: str) -> Any:
        text = event.value
        if problem := undecoded(text):
            self.refuse(event, problem)
        if "${" in text and key[-1:] != ("code",):  # OmegaConf's parser takes seconds to run out of stack
            steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", text))
            self._count(event, 0, max(accumulate(steps, lambda depth, step: max(0, depth + step))))
        if event.style or tag == "str":
            return Quoted(text)
        if re.match("[‘’“”„]", text) and key[-1:] != ("description",):
            self.refuse(event, f"{text} has typographic quotes. Use plain ' or \"")
        start = event.start_mark.index
        if re.fullmatch(r"0\d\d\w*", text) and (head := re.search(r"\d+,$", self.text[max(0, start - 20) : start])):
            self.refuse(event, f"{head[0]}{text} could be one number or two. Leave the comma out of a number")
        return plain_scalar(text)

    def _sequence(self, key: KeyPath) -> tuple[list[Any], int]:
        items: list[Any] = []
        tallest = 0
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            self.lines[(*key, len(items))] = event.start_mark.line + 1
            value, height = self._node(event, (*key, len(items)))
            items.append(value)
            tallest = max(tallest, height)
        return items, tallest + 1

    def _mapping(self, key: KeyPath) -> tuple[dict[str, Any], int]:
        mapping: dict[str, Any] = {}
        own: set[str] = set()
        tallest = 0
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                self.refuse(event, "a key must be plain text. Quote a value that holds ${...} or starts with {")
            self._scalar(event, key, "")
            name = event.value
            if name in own:
                self.refuse(event, f"duplicate key '{name}'; it is already on line {self.lines[(*key, name)]}")
            self.lines[(*key, name)] = event.start_mark.line + 1
            value, height = self._node(next(self._events), (*key, name))
            tallest = max(tallest, height)
            if name == "<<" and not event.style:
                for merged in value if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        self.refuse(event, "<< merges only mappings")
                    mapping.update({inner: item for inner, item in merged.items() if inner not in mapping})
                continue
            if value is None and ":" in name and not event.style:
                self.refuse(event, f"'{name}' needs a space after its colon: {name.replace(':', ': ', 1)}")
            if "\xa0" in name:
                self.refuse(event, f"{name!r} holds a non-breaking space. Use plain spaces")
            own.add(name)
            mapping[name] = value
        return mapping, tallest + 1


def _explain(path: Path, text: str, error: YAMLError) -> str:
    """A YAML error as a message with the file, the line and the likely cause."""
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return f"{path}:{line}: this is not a YAML text file ({str(error).splitlines()[0]})"
    number = error.problem_mark.line
    line_text = "".join(text.split("\n")[number : number + 1])
    cause = str(error.problem)
    if "\t" in line_text.partition("#")[0].rstrip() or "'\\t'" in cause:
        cause = "YAML takes no tabs here. Use spaces"
    elif space := re.search(r"^[^#\n'\"]*\xa0", text, re.MULTILINE):  # it often breaks only the next line
        number, cause = text.count("\n", 0, space.start()), "this line holds a non-breaking space. Use plain spaces"
    elif error.context_mark is not None and error.context_mark.line != number:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    elif "flow" in str(error.context):
        cause += ". Inside [...] or {...}, quote a value that holds brackets, commas or ${...}"
    return f"{path}:{number + 1}: {cause}"


def read_document(path: Path) -> Document:
    """Read a YAML file that holds one mapping."""
    text = read_text(path, MAX_FILE_BYTES)
    if run := re.search(rf"^[^#\n|>]{{0,200}}?[\[{{]{{{10 * MAX_DEPTH}}}", text, re.MULTILINE):
        # The scanner looks ahead through open brackets at a cost that grows with their square.
        line = text.count("\n", 0, run.start()) + 1
        raise ConfigError(f"{path}:{line}: the file nests more than {MAX_DEPTH} levels deep")
    builder = _Builder(path, text)
    try:
        with warnings.catch_warnings(action="ignore"):
            data = builder.document()
    except YAMLError as error:
        raise ConfigError(_explain(path, text, error)) from None
    except (AssertionError, ValueError, OverflowError) as error:  # ruamel's own, for `%YAML 1.9` or "\U99999999"
        raise ConfigError(f"{path}: this is not valid YAML ({error})") from None
    if not isinstance(data, dict):
        held = "nothing" if data is None else shorten(data)
        raise ConfigError(f"{path}:1: expected keys such as `bench:` or `kind:`, but the file holds {held}")
    header = re.match(r"(?:[ \t]*(?:#.*|---|%.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)", text)
    comment = re.match(r"#\s*([^@\s].*)", text)
    package = header[1] if header else None
    return Document(path, mark_number_text(data), builder.lines, package, comment[1] if comment else "")

"""The JSON documents of a problem's files, each of which can name the line of any of its keys."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from runner.config.origins import dotted
from runner.config.scalars import KeyPath
from runner.errors import ConfigError, shorten
from runner.importers.files import MAX_LOG_LENGTH
from runner.importers.imported import MAX_JSON_VALUES
from runner.textfiles import check_json, read_text

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{},:]|[^][{},:"\s]+')
_NEXT = re.compile(r"\S")
_Model = TypeVar("_Model", bound=BaseModel)


class Unsupported(ConfigError):
    """Something that a sound file may have, but that kernrig cannot honour. Only what has it is left out."""


class _RepeatedKey(Exception):
    """An object has the same key twice, of which json would keep the last."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise _RepeatedKey
    return mapping


def _places(text: str, start: int) -> Iterator[tuple[KeyPath, int]]:
    """Yield the key of each part of the JSON value that begins at `start`, with the offset of that part."""
    key: list[str | int] = []
    before = ""
    for token in _TOKEN.finditer(text, start):
        word = token[0]
        if word in ("]", "}"):
            key.pop()
            if not key:
                return
        elif before in ("[", "{", ","):
            key[-1] = key[-1] + 1 if isinstance(key[-1], int) else json.loads(word)
            yield tuple(key), token.start()
        if word in ("[", "{"):
            key.append(-1 if word == "[" else "")
        before = word


@dataclass(frozen=True)
class Document:
    """One JSON object of a file."""

    path: Path
    text: str  # of the whole file
    start: int
    data: dict[str, Any]

    def _line_at(self, offset: int) -> str:
        line = self.text.count("\n", 0, offset) + 1
        return f"{self.path}:{line}"

    def explain(self, key: KeyPath, problem: str) -> str:
        """Put the file and the line before a problem. A key that is missing has the line of what should hold it."""
        places = _places(self.text, self.start) if key else ()
        offsets = [offset for place, offset in places if place == key[: len(place)]]
        named = f"{dotted(key)[:200]}: " if key else ""
        return f"{self._line_at(max(offsets, default=self.start))}: {named}{problem}"

    def error(self, key: KeyPath, problem: str) -> ConfigError:
        return ConfigError(self.explain(key, problem))

    def unsupported(self, key: KeyPath, what: str, cure: str = "") -> Unsupported:
        return Unsupported(self.explain(key, f"{what} is not supported{cure and '. '}{cure}"))

    def repeated_key(self) -> ConfigError:
        """The error for the first key that stands twice in an object."""
        seen = set()
        for place, offset in _places(self.text, self.start):
            if place in seen:
                return ConfigError(f"{self._line_at(offset)}: the key {shorten(place[-1])} stands twice")
            seen.add(place)
        raise AssertionError("no key stands twice")

    def read(self, model: type[_Model]) -> _Model:
        """Validate the object. A field or a word that the model does not know is Unsupported."""
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            first = min(error.errors(), key=lambda item: item["type"] in ("extra_forbidden", "literal_error"))
        key, value = tuple(part for part in first["loc"] if part != "[key]"), first["input"]
        match first["type"]:
            case "extra_forbidden":
                raise self.unsupported(key, f"the field {shorten(key[-1])}")
            case "literal_error":
                raise self.unsupported(key, shorten(value), f"It takes {first['ctx']['expected']}")
            case "value_error":
                raise self.error(key, str(first["ctx"]["error"]))
            case "missing":
                raise self.error(key, "this field is required")
            case "model_type" | "dict_type":
                raise self.error(key, f"expected an object, not {shorten(value)}")
        raise self.error(key, f"{first['msg']}, not {shorten(value)}")


def read_documents(path: Path) -> list[Document]:
    """Read the objects that follow each other in a file, on one line each or on several."""
    text = read_text(path, MAX_LOG_LENGTH)
    check_json(text, path, MAX_JSON_VALUES)
    decoder, documents, end = json.JSONDecoder(object_pairs_hook=_object), [], 0
    while begun := _NEXT.search(text, end):
        blank = Document(path, text, begun.start(), {})
        if begun[0] != "{":
            raise blank.error((), f"expected a JSON object, not {shorten(text[blank.start : blank.start + 40])}")
        try:
            data, end = decoder.raw_decode(text, blank.start)
        except json.JSONDecodeError as error:
            line = min(error.lineno, text.rstrip().count("\n") + 1)
            begins = text.count("\n", 0, blank.start) + 1
            within = f", in the object that begins on line {begins}" if 1 < begins < line else ""
            raise ConfigError(f"{path}:{line}: this is not JSON ({error.msg}){within}") from None
        except _RepeatedKey:
            raise blank.repeated_key() from None
        documents.append(Document(path, text, blank.start, data))
    return documents


def read_document(path: Path) -> Document:
    """Read a file of one object."""
    documents = read_documents(path)
    if len(documents) > 1:
        raise documents[1].error((), "the file must hold one object, and this is a second")
    if not documents:
        raise ConfigError(f"{path}:1: the file is empty")
    return documents[0]

"""What a scalar in a file or an argument means, and the types that remember how a text was written.

Composition keeps these types. `plain` takes them off where the data goes to the schema or to Hydra.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

KeyPath = tuple[str | int, ...]

YES_OR_NO = ("yes", "no", "on", "off")
_LOOKS_LIKE_A_NUMBER = re.compile(r"\d+(\.\d+)?([eE]\d+)?", re.ASCII)
_CHANGED_BY_READING = re.compile(r"0\d+(\.\d+)?|\d+\.\d*0", re.ASCII)


class Quoted(str):
    """Text that stood in quotes. It lasts only until `mark_number_text` has seen the values beside it."""


class NumberText(str):
    """A value of an axis that looks like a number but is text, such as the version "3.10"."""


class YesOrNo(str):
    """An unquoted yes, no, on or off, which is text in YAML 1.2 and a boolean in Hydra's own files."""


class Verbatim(str):
    """Text in which `${` starts no interpolation."""


def plain_scalar(text: str) -> Any:
    """Read unquoted text. It becomes a number only if that loses nothing: `1.10` and `12e4567` stay as typed."""
    if text in ("", "~") or text.lower() == "null":
        return None
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(r"0|-?[1-9]\d{0,38}", text, re.ASCII):
        return int(text)
    if re.fullmatch(r"-?\d{1,15}\.\d{1,15}", text, re.ASCII) and repr(float(text)) == text:
        return float(text)
    return YesOrNo(text) if text.lower() in YES_OR_NO else text


def plain(data: Any) -> Any:
    """Copy data with every text as a plain str. A NumberText is spelt `'3.10'`, as stored configs have it."""
    if isinstance(data, dict):
        return {name: plain(value) for name, value in data.items()}
    if isinstance(data, list):
        return [plain(item) for item in data]
    if isinstance(data, NumberText):
        return f"'{data}'"
    return str(data) if isinstance(data, str) else data


def _marked_values(values: Sequence[Any]) -> list[Any]:
    """Make NumberText of the quoted numbers of one axis, if one of them has a zero that a number would lose.

    Quotes alone do not make text, since JSON needs them round 1e6 or 1MiB.
    """
    quoted = {value for value in values if isinstance(value, Quoted) and _LOOKS_LIKE_A_NUMBER.fullmatch(value)}
    if not any(map(_CHANGED_BY_READING.fullmatch, quoted)):
        return list(values)
    return [NumberText(value) if isinstance(value, Quoted) and value in quoted else value for value in values]


def columns_of(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values under each name in rows of `points`."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return columns


def marked_rows(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows of `points`, with NumberText in each column that calls for it."""
    columns = {name: iter(_marked_values(values)) for name, values in columns_of(rows).items()}
    return [{name: next(columns[name]) for name in row} for row in rows]


def mark_number_text(data: Any, key: KeyPath = ()) -> Any:
    """Turn each Quoted in `data`, which stands at `key`, into a NumberText or a plain str."""
    if key[-2:-1] == ("axes",):
        data = _marked_values(data) if isinstance(data, list) else _marked_values([data])[0]
    elif key[-1:] == ("points",) and isinstance(data, list) and all(isinstance(row, dict) for row in data):
        data = marked_rows(data)
    if isinstance(data, dict):
        return {name: mark_number_text(value, (*key, name)) for name, value in data.items()}
    if isinstance(data, list):
        return [mark_number_text(value, (*key, index)) for index, value in enumerate(data)]
    return str(data) if isinstance(data, Quoted) else data


def _is_number_text(value: Any) -> bool:
    if isinstance(value, NumberText):
        return True
    is_stored_form = isinstance(value, str) and value.startswith("'")
    return is_stored_form and bool(_LOOKS_LIKE_A_NUMBER.fullmatch(value[1:-1]))


def like(written: Any, given: Any) -> Any:
    """Read the values that replace an axis in the way of those that were written for it.

    Numbers for an axis of NumberText are text too, since a shell takes their quotes off. Where the axis holds lists,
    one flat list is one value.
    """
    are_lists = isinstance(written, list) and written and all(isinstance(value, list) for value in written)
    if are_lists and isinstance(given, list) and not any(isinstance(value, list) for value in given):
        return [given]
    if not any(map(_is_number_text, written if isinstance(written, list) else [written])):
        return given
    values = given if isinstance(given, list) else [given]
    return [NumberText(value) if _LOOKS_LIKE_A_NUMBER.fullmatch(str(value)) else value for value in values]


def ambiguous_word(values: Sequence[Any], replaced: Sequence[Any] = ()) -> str | None:
    """The YesOrNo on an axis that may be meant as a boolean, as it is where the axis has no other text.

    `replaced` are the values that were written for the axis before these.
    """
    words = [value for value in values if isinstance(value, YesOrNo)]
    if not words:
        return None
    texts = (value for value in (*values, *replaced) if isinstance(value, str) and not isinstance(value, YesOrNo))
    if any(text.lower() not in ("true", "false") for text in texts):
        return None
    return next((word for word in words if word.lower() in ("no", "off")), words[0])

"""Axis values that look like numbers but were quoted as text, such as the version "3.10"."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

_LOOKS_LIKE_A_NUMBER = re.compile(r"\d+(\.\d+)?([eE]\d+)?", re.ASCII)
_CHANGED_BY_READING = re.compile(r"0\d+(\.\d+)?|\d+\.\d*0", re.ASCII)


class Quoted(str):
    """Text that stood in quotes."""


def _as_text(values: Sequence[Any]) -> list[Any]:
    """Quotes alone do not make text, since JSON needs them round 1e6 or 1MiB. A zero that a number would lose does.

    Such values get quotes of their own, which last through composing and into the stored config.
    """
    quoted = {value for value in values if isinstance(value, Quoted) and _LOOKS_LIKE_A_NUMBER.fullmatch(value)}
    if not any(map(_CHANGED_BY_READING.fullmatch, quoted)):
        return list(values)
    return [f"'{value}'" if isinstance(value, Quoted) and value in quoted else value for value in values]


def like(written: Any, given: Any) -> Any:
    """Values that replace an axis of such text are text too, since a shell takes their quotes off.

    Where the axis holds lists, one flat list is one value.
    """
    are_lists = isinstance(written, list) and written and all(isinstance(value, list) for value in written)
    if are_lists and isinstance(given, list) and not any(isinstance(value, list) for value in given):
        return [given]

    def is_marked(value: Any) -> bool:
        return isinstance(value, str) and value[:1] == "'" and bool(_LOOKS_LIKE_A_NUMBER.fullmatch(value[1:-1]))

    if not any(map(is_marked, written if isinstance(written, list) else [written])):
        return given
    values = given if isinstance(given, list) else [given]
    return [f"'{value}'" if _LOOKS_LIKE_A_NUMBER.fullmatch(str(value)) else value for value in values]


def settle(data: Any, key: tuple[str | int, ...] = ()) -> Any:
    """`data`, which stands at `key`, with such values marked and every Quoted made a plain str."""
    if key[-2:-1] == ("axes",):
        data = _as_text(data) if isinstance(data, list) else _as_text([data])[0]
    elif key[-1:] == ("points",) and isinstance(data, list) and all(isinstance(row, dict) for row in data):
        written = defaultdict(list)
        for row in data:
            for name, value in row.items():
                written[name].append(value)
        columns = {name: iter(_as_text(values)) for name, values in written.items()}
        data = [{name: next(columns[name]) for name in row} for row in data]
    if isinstance(data, dict):
        return {name: settle(value, (*key, name)) for name, value in data.items()}
    if isinstance(data, list):
        return [settle(value, (*key, index)) for index, value in enumerate(data)]
    return str.__str__(data) if isinstance(data, Quoted) else data

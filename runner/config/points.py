"""Rows of `points` from a file: a table such as CSV, or JSON or JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from runner.config.axes import read_point
from runner.config.origins import Origins
from runner.config.scalars import KeyPath, Quoted, marked_rows, plain
from runner.config.tables import MAX_ROWS, MAX_VALUES, LineError, Row, axis_name, table_rows
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.textfiles import check_json, read_text, undecoded

MAX_LENGTH = 16 * 2**20
MAX_COLUMNS = 100
_NAME = re.compile(r".*\.(csv|tsv|txt|dat|(?P<json>json)|(?P<lines>jsonl|ndjson))(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
_MISSING = re.compile(r"n/?a|nan|<na>|[-–—?]", re.IGNORECASE)
# As people type them, and as spreadsheets save them in other languages. As text, the second sort would be true too.
_YES = frozenset(("true", "yes", "wahr", "vrai", "vero", "waar", "verdadero", "verdadeiro"))
_NO = frozenset(("no", "falsch", "faux", "falso", "onwaar"))
_EXAMPLE = '{"m": 1, "n": 2}'


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise BadValue("an object has the same key twice")
    return mapping


def _json_objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a JSON list, or those that follow each other, each with its line."""
    decoder, between = json.JSONDecoder(object_pairs_hook=_json_object), re.compile(r"[\s,]*")
    is_list = text.lstrip().startswith("[")
    if is_list and not text.rstrip().endswith("]"):
        raise LineError(text.rstrip().count("\n") + 1, "the list of rows is not closed")
    place, end = (text.index("[") + 1, text.rindex("]")) if is_list else (0, len(text))
    number, counted_to = 1, 0
    while (gap := between.match(text, place)) and (place := gap.end()) < end:
        number, counted_to = number + text.count("\n", counted_to, place), place
        try:
            row, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise LineError(error.lineno, f"this is not JSON ({error.msg})") from None
        except BadValue as error:
            raise LineError(number, str(error)) from None
        if not isinstance(row, dict) or not row:
            raise LineError(number, f"expected a row such as {_EXAMPLE}, not {shorten(row)}")
        yield number, row


def _rows_of_columns(number: int, columns: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The rows of a table as pandas writes it, where each column is an object whose keys are the index."""
    index = next(iter(columns.values())).keys()
    if any(column.keys() != index for column in columns.values()) or not all(map(str.isdecimal, index)):
        cure = "Write a list of rows, as to_json(orient='records') does"
        problem = "these objects could be rows or columns, unless all have the same row numbers"
        raise LineError(number, f"{problem}. {cure}")
    for key in index:
        yield {"": int(key[:20])} | {name: column[key] for name, column in columns.items()}


def _json_rows(text: str, is_lines: bool) -> Iterator[Row]:
    entries = _json_objects(text)
    first_two = list(islice(entries, 2))
    is_alone = len(first_two) == 1 and not is_lines and text.lstrip().startswith("{")
    for number, entry in chain(first_two, entries):
        rows = iter([entry])
        if all(isinstance(value, dict) for value in entry.values()):
            rows = _rows_of_columns(number, entry)
        elif is_alone and all(isinstance(value, list) for value in entry.values()):
            raise LineError(number, f"these lists could be columns, or one row's values. Write rows: [{_EXAMPLE}, ...]")
        for row in rows:
            yield number, [(name, Quoted(value) if isinstance(value, str) else value) for name, value in row.items()]


class _Columns:
    """What the columns of a file hold, for the mistakes that show only in a whole column."""

    def __init__(self, is_json: bool) -> None:
        self._is_json = is_json
        self._with_number: set[str] = set()
        self._with_plain_number: set[str] = set()  # and not just a size
        # For each column, the line and the text of the first such cell.
        self._missing: dict[str, tuple[int, str]] = {}
        self._words: dict[str, tuple[int, str]] = {}
        self._noes: dict[str, tuple[int, str]] = {}

    def add(self, line: int, name: str, value: Any) -> None:
        try:
            is_text = isinstance(read_point(name, value, {}).value, str)
        except BadValue as error:
            raise LineError(line, f"{name}: {error}") from None
        if not is_text:
            self._with_number.add(name)
            if type(value) in (int, float):
                self._with_plain_number.add(name)
        elif _MISSING.fullmatch(str(value)):
            self._missing.setdefault(name, (line, str(value)))
        elif not self._is_json and value not in ("all", "auto"):
            self._words.setdefault(name, (line, str(value)))
            if str(value).lower() in _NO and not isinstance(value, Quoted):
                self._noes.setdefault(name, (line, str(value)))

    def check(self, points: list[dict[str, Any]], notices: list[str]) -> None:
        """Refuse a missing number and a column of yes and no, and tell of a word among numbers."""
        for name, (line, mark) in self._missing.items():
            if name in self._with_number:
                cure = "Fill it in, or delete the row"
                raise LineError(line, f"{name}: {shorten(mark)} stands for a missing number. {cure}")
        for name, (line, word) in self._noes.items():
            if {str(point[name]).lower() for point in points} <= {"false", *_YES, *_NO}:
                cure = "Write true and false, or put quotes round these words and not round every cell"
                raise LineError(line, f"{name}: {shorten(word)} could be false, or text. {cure}")
        for name, (line, word) in self._words.items():
            if name in self._with_plain_number:
                notices.append(f"line {line} is taken for a row, though {name} has {shorten(word)} among its numbers")


def _checked(rows: Iterator[Row], notices: list[str], is_json: bool) -> list[dict[str, Any]]:
    """The rows as points, each of which has a sound value under the same names."""
    points: list[dict[str, Any]] = []
    columns = _Columns(is_json)
    for number, cells in rows:
        if len(points) == MAX_ROWS:
            raise LineError(number, f"the file has more than {MAX_ROWS:,} rows")
        if len(cells) > MAX_COLUMNS:
            raise LineError(number, f"the file has more than {MAX_COLUMNS} columns")
        point: dict[str, Any] = {}
        for column, (heading, value) in enumerate(cells, 1):
            if problem := undecoded(heading) or undecoded(str(value)):
                raise LineError(number, problem)
            if not (name := axis_name(heading)):  # pandas numbers its rows in such a column
                if value != "" and (point or type(value) is not int):
                    problem = f"column {column} has the value {shorten(value)}, but no name in the header"
                    raise LineError(number, problem)
                if value not in ("", len(points)):
                    notices.append(f"left out column {column}, which has no name, as the numbers of the rows")
                continue
            if name in point:
                raise LineError(number, f"two columns are named {name}")
            if value == "":
                raise LineError(number, f"{name} is empty")
            columns.add(number, name, value)
            point[name] = value
        if not point or (points and point.keys() != points[0].keys()):
            raise LineError(number, f"every row needs the same names: {', '.join(points[0] if points else ())}")
        points.append(point)
    columns.check(points, notices)
    return points


def read_points(path: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """Read a file's rows, with a notice for whatever else in it could have been a row or a column."""
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if _NAME.fullmatch(file.name)]
        raise ConfigError(f"there is no file {path}. {suggest(path.name, beside)}")
    if not (form := _NAME.fullmatch(path.name)):
        raise ConfigError(f"{path.name} is not CSV, TSV, JSON or JSON Lines, going by its name")
    text = read_text(path, MAX_LENGTH)
    notices: list[str] = []
    try:
        if form["json"] or form["lines"]:
            check_json(text, path, MAX_VALUES)
            rows = _checked(_json_rows(text, is_lines=bool(form["lines"])), notices, is_json=True)
        else:
            rows = _checked(table_rows(text, notices), notices, is_json=False)
    except LineError as error:
        raise ConfigError(f"{path}:{error}") from None
    if not rows:
        raise ConfigError(f"{path} has no rows")
    return plain(marked_rows(rows)), [f"{path.name}: {notice}" for notice in dict.fromkeys(notices)]


def _file_of(bench: dict[str, Any], key: KeyPath, origins: Origins) -> Path | None:
    if not isinstance(name := bench.get("points"), str):
        return None
    return Path(os.path.normpath(origins.folder((*key, "points")) / os.path.expanduser(name)))


def point_files(benches: dict[str, Any], key: KeyPath, origins: Origins) -> Iterator[Path]:
    """The files that these benchmarks, as they are written, and their variants take their rows from."""
    for name, bench in benches.items():
        if bench:
            yield from filter(None, [_file_of(bench, (*key, name), origins)])
            yield from point_files(bench.get("variants") or {}, (*key, name, "variants"), origins)


def with_rows(bench: dict[str, Any], key: KeyPath, origins: Origins, notices: list[str]) -> dict[str, Any]:
    """A benchmark as it is written, with the rows in place of each file that it or a variant names."""
    bench = dict(bench)
    if path := _file_of(bench, key, origins):
        try:
            bench["points"], left_out = read_points(path)
        except ConfigError as error:
            raise ConfigError(origins.explain((*key, "points"), str(error))) from None
        notices += left_out
    if variants := bench.get("variants"):
        bench["variants"] = {
            label: variant and with_rows(variant, (*key, "variants", label), origins, notices)
            for label, variant in variants.items()
        }
    return bench

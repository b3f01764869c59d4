"""Rows of `points` from a file, as people save it: CSV, TSV, JSON or JSON Lines."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.axes import read_point
from runner.config.origins import Origins
from runner.config.quoting import Quoted, settle
from runner.config.reader import KeyPath, decode_text, plain_scalar, read_start
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.units import counted

MAX_BYTES = 16 * 2**20
_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_DELIMITERS = ("\t", ";", ",")
_HEADING = re.compile(r"[^\W\d][\w -]*")
_FIGURE = re.compile(r"[+-]?\.?\d[\w.,*+-]*|[\[(].*[\])]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


class _Line(NamedTuple):
    number: int
    content: Any  # its cells, or its row


class _Mistake(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"{line}: {problem}")


def _whole_lists(cells: list[str], delimiter: str) -> list[str]:
    """A list that was typed without quotes, as [2, 3], is one cell."""
    joined: list[str] = []
    for cell in cells:
        last = joined[-1] if joined else ""
        if last[:1] in ("[", "(") and last.count("[") + last.count("(") > last.count("]") + last.count(")"):
            joined[-1] += delimiter + cell
        else:
            joined.append(cell)
    return joined


def _cells(text: str, delimiter: str) -> list[_Line]:
    """Without blank lines, comments and the empty cells at the end of a line."""
    reader, lines, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), [], 1
    try:
        for row in reader:
            cells = _whole_lists([cell.strip() for cell in row], delimiter)
            while cells and not cells[-1]:
                cells.pop()
            if any("\n" in cell for cell in cells) and text.count('"') % 2:
                raise _Mistake(number, "a quote is not closed")
            if error := next(filter(_SPREADSHEET_ERROR.fullmatch, cells), None):  # or it would pass for a comment
                raise _Mistake(number, f"{error} is a spreadsheet's error, and no value")
            if cells and not cells[0].startswith(("#", "sep=")):
                lines.append(_Line(number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise _Mistake(number, str(error)) from None
    return lines


def _has_figures(cells: list[str]) -> bool:
    return any(map(_FIGURE.fullmatch, cells))


def _header_index(lines: list[_Line]) -> int:
    """Titles may stand above it. It is the line above the first figures, or else the first of full width."""
    headings = {index for index, (_, cells) in enumerate(lines) if all(map(_HEADING.fullmatch, filter(None, cells)))}
    below = range(min(headings, default=0), len(lines))  # a title may have figures too
    first_figures = next((index for index in below if _has_figures(lines[index].content)), len(lines))
    if first_figures < len(lines) and first_figures - 1 in headings:
        return first_figures - 1
    usual = Counter(len(line.content) for line in reversed(lines)).most_common(1)[0][0]
    for index in sorted(headings):
        if len(lines[index].content) >= usual and index < first_figures:
            return index
    raise _Mistake(lines[0].number, "there is no header with a name for each column, such as m,n,k")


def _value(cell: str, delimiter: str) -> Any:
    if cell[:1] + cell[-1:] in ("[]", "()"):
        items = _whole_lists([item.strip() for item in re.split("[,;]", cell[1:-1])], ",")
        return [_value(item.strip("'\""), ",") for item in items if item]
    if cell[:1] in "[(":
        raise BadValue(f"{shorten(cell)} has an unclosed bracket")
    if delimiter == ";" and re.fullmatch(r"[+-]?(\d+,(\d{1,2}|\d{4,})|0,\d+)([eE][+-]?\d+)?", cell):  # a decimal comma
        cell = cell.replace(",", ".")
    return plain_scalar(cell)


def _table(text: str) -> Iterator[_Line]:
    def lines_split(delimiter: str) -> int:
        return sum(
            delimiter in line for line in re.sub(r'"[^"]*"|\[.*\]|\(.*\)|^#.*', "", text, flags=re.M).split("\n")
        )

    delimiter = max(_DELIMITERS, key=lambda each: (lines_split(each), each == "," and not lines_split(each)))
    if not (lines := _cells(text, delimiter)):
        return
    header, *body = lines[_header_index(lines) :]
    names = [re.sub(r"[ -]+", "_", cell) for cell in header.content]
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise _Mistake(header.number, f"two columns are named {twice[0]}")
    for number, cells in body:
        if cells == header.content:  # files that were joined have it again
            continue
        if len(cells) < len(names) and names[len(cells)]:
            raise _Mistake(number, f"this line has no value for {names[len(cells)]}")
        if len(cells) != len(names):
            raise _Mistake(number, f"this line has {counted(len(cells), 'value')}, but the header has {len(names)}")
        row: dict[str, Any] = {}
        for column, (name, cell) in enumerate(zip(names, cells, strict=True)):
            if name and not cell:
                raise _Mistake(number, f"{name} is empty")
            if cell and not name and (column or not cell.isdigit()):  # pandas numbers its rows in such a column
                raise _Mistake(number, f"column {column + 1} has a value, but no name in the header")
            try:
                row |= {name: _value(cell, delimiter)} if name else {}
            except BadValue as error:
                raise _Mistake(number, f"{name}: {error}") from None
        yield _Line(number, row)


def _json_rows(text: str) -> Iterator[_Line]:
    """A list of rows, or rows that follow each other."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    is_list = text.lstrip().startswith("[")
    if is_list and not text.rstrip().endswith("]"):
        raise _Mistake(text.rstrip().count("\n") + 1, "the list of rows is not closed")
    place, end = (text.index("[") + 1, text.rindex("]")) if is_list else (0, len(text))
    number, counted_to = 1, 0
    while (gap := between.match(text, place)) and (place := gap.end()) < end:
        number, counted_to = number + text.count("\n", counted_to, place), place
        try:
            row, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise _Mistake(
                getattr(error, "lineno", number), f"this is not JSON ({getattr(error, 'msg', 'too large')})"
            ) from None
        if not isinstance(row, dict) or not row:
            raise _Mistake(number, f'expected a row such as {{"m": 1, "n": 2}}, not {shorten(row)}')
        yield _Line(number, {name: Quoted(value) if isinstance(value, str) else value for name, value in row.items()})


def _checked(lines: Iterator[_Line]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number, row in lines:
        if rows and row.keys() != rows[0].keys():
            raise _Mistake(number, f"every row needs the same names: {', '.join(rows[0])}")
        for name, value in row.items():
            try:
                if re.search("[\ufffd\0\ud800-\udfff]", f"{name}{value}"):
                    raise BadValue("this is not valid text. Save the file as UTF-8")
                read_point(name, value, {})
            except BadValue as error:
                raise _Mistake(number, f"{name}: {error}") from None
        rows.append(row)
    return rows


def read_points(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if file.suffix.lower() in _SUFFIXES]
        raise ConfigError(f"there is no file {path}. {suggest(path.name, beside)}")
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"{path.name} is not CSV, TSV, JSON or JSON Lines, going by its name")
    if len(content := read_start(path, MAX_BYTES + 1)) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    text = decode_text(content)
    try:
        rows = _checked(_json_rows(text) if "json" in path.suffix.lower() else _table(text))
    except _Mistake as mistake:
        raise ConfigError(f"{path}:{mistake}") from None
    if not rows:
        raise ConfigError(f"{path} has no rows")
    settled: list[dict[str, Any]] = settle(rows, ("points",))
    return settled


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


def with_rows(bench: dict[str, Any], key: KeyPath, origins: Origins) -> dict[str, Any]:
    """A benchmark as it is written, with the rows in place of each file that it or a variant names."""
    bench = dict(bench)
    if path := _file_of(bench, key, origins):
        try:
            bench["points"] = read_points(path)
        except ConfigError as error:
            raise ConfigError(origins.explain((*key, "points"), str(error))) from None
    if variants := bench.get("variants"):
        bench["variants"] = {
            label: variant and with_rows(variant, (*key, "variants", label), origins)
            for label, variant in variants.items()
        }
    return bench

"""The rows of a table in text, such as CSV.

The header is the first line that is as wide as the table, and every line below it is a row. A line that starts with
# is a comment, unless the table has no other header. Where that leaves two readings, the table is refused.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from runner.config.scalars import Quoted, plain_scalar
from runner.errors import BadValue, shorten
from runner.textfiles import undecoded
from runner.units import abridged, counted

MAX_ROWS = 100_000
MAX_VALUES = 1_000_000  # each item of a list counts
MAX_LINE_LENGTH = 10_000
_MAX_LINES = 2 * MAX_ROWS  # with the comments
_SEPARATORS = ("\t", ";", ",", "|")  # the first wins a tie, since the later ones are also found inside cells
# Not Excel's note of the separator, not a rule drawn under a header, and not an empty row.
_FILLED_LINE = re.compile(
    r"^(?!sep=.$)(?!(?=.*?(---|===|\| ?:?--?:? ?\|))[-=|:+ \t]*+$)(?=.*?[^\s,;\"]).*", re.MULTILINE
)
_ENCLOSED = re.compile(r'"[^"]*"|\[[^\[]*\]|\([^(]*\)')
_COMMENT = re.compile(r"\s*#")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_FIGURE = re.compile(r"[+.\[(-]*\d.*")  # also a size or a shape
_PRINTED_FLOAT = re.compile(r"-?\d\.\d{6,}e[+-]\d{2,3}", re.ASCII)  # by %e, as numpy.savetxt does
_THOUSANDS_OR_FRACTION = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_DECIMAL_MARK = re.compile(r"[+-]?\d+([.,])\d+([eE][+-]?\d+)?", re.ASCII)
# Meant as a number, and would pass for text: 1.234,5 or 1 234, one in wide digits, or one with a comment after it.
_NEARLY_NUMBER = re.compile(r"[+-]?(\d{1,3}([.,']\d{3})+([.,]\d+)?|\d[\d.,]*((\s+\d[\d.,]*)+|\s+#.*)|\d+([.,]\d+)?)")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])|Err:\d{3}")
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_TITLE_CURE = "Start a title or a line of units with '# '"

Row = tuple[int, list[tuple[str, Any]]]  # its line, and each value with its heading


class _Line(NamedTuple):
    number: int
    cells: list[str]
    quoted: frozenset[str] = frozenset()  # the cells that stood in quotes


class LineError(Exception):
    """A problem at one line of a file of rows. The caller adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"{line}: {problem}")


@lru_cache(maxsize=1024)
def axis_name(heading: str) -> str:
    """The name that a column's heading gives, such as size_bytes for `size (bytes)`.

    A column that pandas calls unnamed has no name.
    """
    if re.fullmatch(r"Unnamed: \d+(\.\d+)?", heading):
        return ""
    return "_".join(re.findall(r"\w+", unicodedata.normalize("NFC", heading[:MAX_LINE_LENGTH])))


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    number, counted_to = 1, 0
    for index, match in enumerate(_FILLED_LINE.finditer(text)):
        number, counted_to = number + text.count("\n", counted_to, match.start()), match.start()
        if index == _MAX_LINES:
            raise LineError(number, f"the file has more than {MAX_ROWS:,} rows, or as many comments")
        if len(match[0]) > MAX_LINE_LENGTH:
            raise LineError(number, f"this line is longer than the limit of {MAX_LINE_LENGTH:,} characters")
        yield number, match[0]


def _separator(lines: dict[int, str]) -> str:
    """The separator that splits the most lines. Where there is none, spaces do, unless the table has one column."""
    bare = [_ENCLOSED.sub("_", line).strip(" ") for line in lines.values()]
    counts = {separator: sum(separator in line for line in bare) for separator in _SEPARATORS}
    if any(counts.values()):
        separator = max(counts, key=counts.__getitem__)
        widths = {len("_".join(map(str.strip, line.split(separator))).split()) for line in bare}
        if separator not in bare[0] and len(widths) == 1 and widths != {1}:
            problem = f"spaces or {separator!r} could separate the columns"
            raise LineError(min(lines), f"{problem}. Quote a value that holds {separator!r}. {_TITLE_CURE}")
        return separator
    spaced = [" " in line for line in bare]
    return " " if spaced and spaced[0] and (len(spaced) == 1 or any(spaced[1:])) else ","


def _whole_lists(cells: list[str], separator: str) -> list[str]:
    """Join the cells of each list that was typed without quotes, as [2, 3]."""
    groups: list[list[str]] = []
    depth = 0
    for cell in cells:
        if depth > 0:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        if groups[-1][0][:1] in ("[", "("):
            depth = max(depth, 0) + sum(map(cell.count, "[(")) - sum(map(cell.count, "])"))
    return [separator.join(group) for group in groups]


def _cells(text: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones at its end. If a quote is not closed, the last ends in a line break."""
    cells = next(csv.reader([f"{text.strip(' ')}\n"], delimiter=separator, skipinitialspace=True), [])
    cells = _whole_lists([cell if cell.endswith("\n") else cell.strip() for cell in cells], separator)
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _quoted_cells(text: str, cells: list[str]) -> frozenset[str]:
    """The cells that the line never has without quotes."""
    if '"' not in text:
        return frozenset()
    quoted = Counter(inner.replace('""', '"').strip() for inner in re.findall(r'"((?:[^"]|"")*+)"', text))
    return frozenset(cell for cell, count in Counter(cells).items() if quoted[cell] >= count)


def _can_be_header(cells: list[str]) -> bool:
    return any(names := list(map(axis_name, cells))) and all(not name or name.isidentifier() for name in names)


def _uncommented(text: str, separator: str) -> list[str]:
    return _cells(text.lstrip().removeprefix("#"), separator)


def _heads_numbers(line: _Line, below: list[_Line], number: re.Pattern[str] = _NUMBER) -> bool:
    """Whether a line of words stands above a column of numbers, as a header does and a row does not."""
    below = [row for row in below if row.cells != line.cells]
    if not below or any(map(_FIGURE.fullmatch, line.cells)):
        return False
    return any(
        all(column < len(row.cells) and number.fullmatch(row.cells[column]) for row in below)
        for column in range(len(line.cells))
    )


def _count_titles(lines: list[_Line]) -> int:
    """Count the titles, which are the narrower lines at the top.

    They could also be a header that lacks a name, so skipping them needs proof.
    """
    width = Counter(len(line.cells) for line in reversed(lines)).most_common(1)[0][0]
    count = next(index for index, line in enumerate(lines) if len(line.cells) >= width)
    if not count or not _can_be_header(lines[count].cells):
        return 0
    is_set_apart = lines[count].number > lines[count - 1].number + 1
    return count if is_set_apart or _heads_numbers(lines[count], lines[count + 1 :], _FIGURE) else 0


def _header_in_comment(lines: list[_Line], comments: dict[int, str], separator: str) -> _Line | None:
    """The header that stands in a comment, if there is one.

    numpy.savetxt puts # before its header, and leaves the separator in it to the user.
    """
    first, width = lines[0], len(lines[0].cells)
    number = max((number for number in comments if number < first.number), default=0)
    is_needed = not _can_be_header(first.cells)
    marks = (separator, ",", "\t", " ") if is_needed else (separator if width > 1 else " ",)

    def header_in(line: int) -> list[str] | None:
        splits = (_uncommented(comments.get(line, ""), mark) for mark in marks)
        return next((cells for cells in splits if len(cells) == width and _can_be_header(cells)), None)

    if (cells := header_in(number)) is None:
        return None
    if is_needed and header_in(number - 1):
        raise LineError(number - 1, "this line or the next could be the header. Take the # off the one that is")
    if is_needed:
        return _Line(number, cells)
    if number == first.number - 1 and not _heads_numbers(first, lines[1:]):
        cure = "Take the # off a header, or leave an empty line below a comment"
        raise LineError(number, f"this line or the next could be the header. {cure}")
    return None


def _read_lines(text: str) -> tuple[list[_Line], dict[int, str], str]:
    """The lines that have cells, the comments by their line, and the separator."""
    filled = dict(_filled_lines(text.replace("\ufeff", "")))  # each of several files that were joined had one
    comments = {number: filled.pop(number) for number in list(filled) if _COMMENT.match(filled[number])}
    separator, lines, values = _separator(filled), [], 0
    for number, line in filled.items():
        cells = _cells(line, separator)
        if cells and cells[-1].endswith("\n"):
            raise LineError(number, undecoded(line) or "a quote is not closed. A cell cannot hold a line break")
        values += len(cells) + sum(len(re.findall("[,;]", cell)) for cell in cells if cell.startswith(("[", "(")))
        if values > MAX_VALUES:
            raise LineError(number, f"the file has more than {MAX_VALUES:,} values")
        if cells:
            lines.append(_Line(number, cells, _quoted_cells(line, cells)))
    return lines, comments, separator


def _commented_rows(comments: dict[int, str], header: _Line, separator: str) -> Iterator[int]:
    """The comments that are as wide as the table, from the line above its header on."""
    for number, line in comments.items():
        if number < header.number - 1 or number == header.number:
            continue
        if len(_uncommented(line, separator)) == len(header.cells):
            if number > header.number and not re.match(r"\s*#+\s", line):
                cure = "Put a value that starts with # in double quotes, or a space after the # of a comment"
                problem = _spreadsheet_error(_cells(line, separator)[0])
                raise LineError(number, problem or f"{shorten(line)} could be a row or a comment. {cure}")
            yield number


def _spreadsheet_error(cell: str) -> str | None:
    return f"{cell} is a spreadsheet's error, and no value" if _SPREADSHEET_ERROR.fullmatch(cell) else None


def _decimal_marks(rows: list[_Line], separator: str) -> set[str]:
    """The decimal marks that the table's numbers prove.

    Without proof, semicolons suggest a comma. So does a column that has 512 beside 1.024, unless commas or spaces
    separate the columns.
    """
    cells = {cell for row in rows for cell in row.cells if not _THOUSANDS_OR_FRACTION.fullmatch(cell)}
    if proven := {match[1] for match in map(_DECIMAL_MARK.fullmatch, cells) if match}:
        return proven
    columns = list(zip(*(row.cells for row in rows), strict=False))
    is_mixed = (separator == "\t" or len(columns) == 1) and any(
        any(map(str.isdecimal, column)) and any(map(_THOUSANDS_OR_FRACTION.fullmatch, column)) for column in columns
    )
    return {"," if separator == ";" or is_mixed else "."}


def _value(cell: str, separator: str, marks: set[str], depth: int = 0) -> Any:
    """Read a cell, and refuse one that could be read in two ways."""
    if cell[:1] + cell[-1:] in ("[]", "()"):
        if depth > 1:
            raise BadValue("a value can be a list, or a list of lists, but no deeper")
        if re.search(r"\d,0\d\d\b", cell):
            raise BadValue(f"{shorten(cell)} has a number that starts with 0. Write 1,024 as 1024")
        items = _whole_lists([item.strip() for item in re.split("[,;]", cell[1:-1])], ",")
        return [_value(item.strip("'\""), ",", {"."}, depth + 1) for item in items if item]
    if cell.startswith(("[", "(")):
        raise BadValue(f"{shorten(cell)} has an unclosed bracket")
    if problem := _spreadsheet_error(cell):
        raise BadValue(problem)
    if _PRINTED_FLOAT.fullmatch(cell):
        return plain_scalar(repr(float(cell)).removesuffix(".0"))
    if (grouped := _THOUSANDS_OR_FRACTION.fullmatch(cell)) and (grouped[1] == "," or marks != {"."}):
        whole = cell.replace(grouped[1], "")
        raise BadValue(f"{shorten(cell)} could be {whole} or a fraction. Write {whole}, or {cell.replace(',', '.')}0")
    if "," in cell and _DECIMAL_MARK.fullmatch(cell):
        if separator != ";":
            raise BadValue(
                f"{shorten(cell)} could be a fraction or a list. Write {cell.replace(',', '.')}, or [{cell}]"
            )
        cell = cell.replace(",", ".")
    if _NEARLY_NUMBER.fullmatch(unicodedata.normalize("NFKC", cell)) and not _NUMBER.fullmatch(cell):
        raise BadValue(f"{shorten(cell)} is not one plain number. Write it as in 1234.5, or a list as in [1, 234]")
    return plain_scalar(unicodedata.normalize("NFC", cell))


def _names(header: _Line, rows: list[_Line]) -> list[str]:
    """The names of the columns, once the header and the rows next to it are beyond doubt."""
    names = list(map(axis_name, header.cells))
    if problem := undecoded(",".join(header.cells)):
        raise LineError(header.number, problem)
    if not _can_be_header(header.cells):
        wrong = next((cell for cell in header.cells if not axis_name(cell).isidentifier() and cell), header.cells[-1])
        cure = "A name starts with a letter. Add a line such as m,n,k above the rows, or give numpy.savetxt a `header`"
        raise LineError(header.number, f"there is no header, since {shorten(wrong)} cannot be a column's name. {cure}")
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise LineError(header.number, f"two columns are named {twice[0]}")
    if rows and len(rows[0].cells) <= len(names) and _heads_numbers(rows[0], rows[1:]):
        problem = f"{shorten(','.join(rows[0].cells))} could be a row or a header, since numbers stand below it"
        raise LineError(rows[0].number, f"{problem}. {_TITLE_CURE}. Move a row further down")
    if rows and _TOTAL.fullmatch(rows[-1].cells[0]):
        raise LineError(rows[-1].number, f"{shorten(rows[-1].cells[0])} could be a case or a sum. Delete or rename it")
    return names


def table_rows(text: str, notices: list[str]) -> Iterator[Row]:
    """Read the rows of a table. `notices` is told of each line that could have been a row."""
    lines, comments, separator = _read_lines(text)
    if not lines:
        return
    titles = _count_titles(lines)
    left_out, lines = [line.number for line in lines[:titles]], lines[titles:]
    header, *body = [commented, *lines] if (commented := _header_in_comment(lines, comments, separator)) else lines
    rows = [line for line in body if line.cells != header.cells]  # files that were joined have the header again
    left_out += [line.number for line in body if line.cells == header.cells]
    left_out += _commented_rows(comments, header, separator)
    names, marks = _names(header, rows), _decimal_marks(rows, separator)
    if left_out:
        notices.append(f"left out as a title, a comment or the header again: line {abridged(sorted(left_out), 10)}")
    quotes_count = any(cell and cell not in line.quoted for line in (header, *rows) for cell in line.cells)
    for number, cells, quoted in rows:
        if len(cells) < len(names) and names[len(cells)]:
            cure = ". Put a name or a value that has a space in double quotes" if separator == " " else ""
            raise LineError(number, f"this line has no value for {names[len(cells)]}{cure}")
        if len(cells) > len(names):
            problem = f"this line has {counted(len(cells), 'value')}, but the header on line {header.number}"
            cure = f"Quote a value that holds {separator!r}, and save a table without the names of its rows"
            raise LineError(number, f"{problem} has {len(names)}. {cure}. {_TITLE_CURE}")
        row = []
        for heading, name, cell in zip(header.cells, names, cells + [""] * (len(names) - len(cells)), strict=True):
            try:
                value = _value(cell, separator, marks) if cell else ""
            except BadValue as error:
                raise LineError(number, f"{name}: {error}") from None
            is_text = quotes_count and name and cell in quoted and str(value) == cell
            row.append((heading, Quoted(cell) if is_text and not isinstance(value, list) else value))
        yield number, row

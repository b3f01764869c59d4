"""Tables for a terminal. They are laid out here because rich takes many seconds over thousands of rows."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import TextIO

from rich.cells import cell_len

from runner.report.error_map import saved_tensors
from runner.report.overview import SPEEDUPS_HEADING, list_suspects, mean_speedups
from runner.report.prediction import prediction_panels
from runner.report.ranking import ranking_panels, without_the_rest
from runner.report.rows import gather_sections, logs_of, run_numbers
from runner.report.tables import Column, Note, Table, build_table
from runner.report.verdicts import describe, names_of
from runner.report.why import Panel, breakdown_panels, why_panel
from runner.results.folder import Run
from runner.results.ranking import rankings_of
from runner.results.records import TracedCalls
from runner.results.verdicts import Verdict
from runner.textfiles import printable
from runner.units import format_size

_GAP = "  "
_MAX_NOTES = 12
_MAX_NOTE_LINES = 12
_BREAKDOWN_ROWS = 8
_RANKED = 10
_LEAST_WRAPPED = 24  # the width of a column that wraps


def _terminal_width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def _length(text: str) -> int:
    """The number of terminal cells that a text takes."""
    return len(text) if text.isascii() else cell_len(text)


def _padded(column: Column) -> list[str]:
    """A column's heading, a rule and its cells, all padded to one width."""
    texts = [column.heading, "", *column.cells]
    lengths = [_length(text) for text in texts]
    width = max(lengths)
    pads = (" " * (width - length) for length in lengths)
    padded = [pad + text if column.numeric else text + pad for text, pad in zip(texts, pads, strict=True)]
    padded[1] = "-" * width
    return padded


def _width(columns: list[list[str]]) -> int:
    return sum(len(_GAP) + len(column[1]) for column in columns)


def _wrap(text: str, width: int, first: str = "", rest: str = _GAP) -> list[str]:
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _indented(text: str, width: int) -> list[str]:
    return _wrap(text, width, _GAP, _GAP * 2)


def _grid_lines(table: Table, width: int) -> Iterator[str]:
    """Lay out a table's columns within `width`.

    Nothing is cut to fit: outer axes become sub-headings, and then the figures continue in a further panel.
    """
    keys = [_padded(key) for key in table.keys]
    figures = [_padded(figure) for figure in table.figures]
    while len(keys) > 1 and _width(keys + figures) > width and _width(keys) > width // 4:
        del keys[0]
    outer_keys = table.keys[: len(table.keys) - len(keys)]
    panels = [keys + figures[:1]]
    for figure in figures[1:]:
        if _width([*panels[-1], figure]) > width:
            panels.append(keys.copy())
        panels[-1].append(figure)
    row_count = len(table.figures[0].cells)
    headings = [" ".join(f"{key.heading}={key.cells[row]}" for key in outer_keys) for row in range(row_count)]
    for number, panel in enumerate(panels):
        if number:
            yield ""
        for row, cells in enumerate(zip(*panel, strict=True), -2):  # the first two are the heading and the rule
            if outer_keys and row >= 0 and (row == 0 or headings[row] != headings[row - 1]):
                yield from _indented(headings[row], width)
            yield (_GAP + _GAP.join(cells)).rstrip()


def _panel_lines(panel: Panel, width: int) -> Iterator[str]:
    """Lay out a panel. A last column of text wraps, within itself where there is room and else below its row."""
    yield from _indented(panel.heading, width)
    wraps = bool(panel.columns) and not panel.columns[-1].numeric
    columns = [_padded(column.on_page) for column in panel.columns[: -1 if wraps else None]]
    texts = [panel.columns[-1].heading, "-----", *panel.columns[-1].cells] if wraps else repeat("")
    for text, cells in zip(texts, zip(*columns, strict=True), strict=False):
        line = _GAP * 2 + _GAP.join(cells) + _GAP
        hanging = " " * (_length(line) if width - _length(line) >= _LEAST_WRAPPED else 4 * len(_GAP))
        if _length(line + text) <= width or not text:
            yield (line + text).rstrip()
        elif len(hanging) == _length(line):
            yield from _wrap(text, width, line, hanging)
        else:
            yield line.rstrip()
            yield from _wrap(text, width, hanging, hanging)
    for note in panel.notes:
        yield from _indented(note, width)


def _shortest_path(path: Path) -> str:
    """A path relative to the working folder if it lies within it, and otherwise as it is."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _note_lines(note: Note, width: int) -> Iterator[str]:
    lines = note.lines
    if len(lines) > _MAX_NOTE_LINES:  # a compiler's first lines tell most, and a traceback's last
        kept = _MAX_NOTE_LINES // 2
        lines = [*lines[:kept], f"[{len(lines) - 2 * kept} more lines in report.html]", *lines[-kept:]]
    if not note.cases and lines:
        heading, lines = lines[0], lines[1:]
    else:
        heading = note.cases
    yield from _indented(f"{note.label}: {heading}", width)
    for line in lines:
        yield from _wrap(line, width, _GAP * 2, _GAP * 2)
    if note.failed and (logs := next(filter(None, map(logs_of, note.rows)), None)):
        yield f"{_GAP * 2}Log: {printable(_shortest_path(logs[0].path))}"  # on one line, so that it can be copied
    if note.failed and (saved := next(filter(None, map(saved_tensors, note.rows)), None)):
        words = (
            [str(_shortest_path(saved.path)), saved.remark and f"({saved.remark})"] if saved.path else [saved.remark]
        )
        yield f"{_GAP * 2}Tensors: {printable(' '.join(words).strip())}"


def _table_lines(table: Table, width: int, rest_in: str = "report.html") -> Iterator[str]:
    yield from _wrap(f"{table.name}: {', '.join(table.facts)}" if table.facts else table.name, width)
    if table.figures:
        yield from _grid_lines(table, width)
    shown: Counter[str] = Counter()
    for note in table.notes:
        shown[note.label] += 1
        if shown[note.label] <= _MAX_NOTES:
            yield from _note_lines(note, width)
    for label, count in shown.items():
        if count > _MAX_NOTES:
            yield f"{_GAP}{label}: {count - _MAX_NOTES} more in {rest_in}"
    yield ""


def print_tables(runs: list[Run], file: TextIO) -> None:
    """Print a table for each benchmark, and then the mean speed-ups, the rankings, the predictions and the suspects."""
    width = _terminal_width()
    lines = [f"run {number}: {printable(run_id)}" for run_id, number in run_numbers(runs).items()]
    if lines:
        lines.append("")
    rankings = rankings_of(runs)
    sections = without_the_rest(gather_sections(runs), rankings)
    for section in sections:
        lines += _table_lines(build_table(section), width)
        panels = list(breakdown_panels(section, _BREAKDOWN_ROWS))
        for panel in panels[:_MAX_NOTES]:
            lines += [*_panel_lines(panel, width), ""]
        if len(panels) > _MAX_NOTES:
            lines += [f"{_GAP}{len(panels) - _MAX_NOTES} more breakdowns are in report.html", ""]
    if means := mean_speedups(sections):
        lines.append(SPEEDUPS_HEADING)
        for mean in means:
            lines += _indented(mean, width)
        lines.append("")
    for heading, summary in (
        ("Ranking", ranking_panels(runs, rankings, _RANKED)),
        ("The whole call", prediction_panels(runs)),
    ):
        if body := [line for panel in summary for line in (*_panel_lines(panel, width), "")]:
            lines += [heading, *body]
    if suspects := list_suspects(runs):
        lines += _wrap(suspects.heading, width)
        for suspect in suspects.lines:
            lines += _indented(suspect, width)
        lines.append("")
    file.write("".join(line + "\n" for line in lines))
    file.flush()


def _difference_lines(differences: Sequence[str] | None) -> list[str]:
    return ["The runs differ in:", *(f"  {printable(line)}" for line in differences)] if differences else []


def render_changes(tables: Sequence[Table], differences: Sequence[str]) -> str:
    """Lay out the tables of what differs between profiles, and then what differs between their runs."""
    lines = [line for table in tables for line in _table_lines(table, _terminal_width(), "the output of --json")]
    return "".join(f"{line}\n" for line in [*lines, *_difference_lines(differences)])


def print_calls(calls: Sequence[TracedCalls], file: TextIO) -> None:
    """Print the collectives of an imported trace, and their totals by op."""
    columns = [
        Column("op", [call.op for call in calls], numeric=False),
        Column("size", ["" if call.size_bytes is None else format_size(call.size_bytes) for call in calls]),
        Column("dtype", [call.dtype or "" for call in calls], numeric=False),
        Column("group size", [str(call.group_size) for call in calls]),
    ]
    if any(call.ranks for call in calls):
        columns.append(Column("ranks", [call.ranks or "" for call in calls], numeric=False))
    columns.append(Column("calls", [str(call.calls) for call in calls]))
    for cells in zip(*map(_padded, columns), strict=True):
        print(_GAP.join(cells), file=file)
    totals: Counter[str] = Counter()
    for call in calls:
        totals[call.op] += call.calls
    by_op = ", ".join(f"{count} {op}" for op, count in totals.most_common())
    print(f"\nIn all: {by_op}", file=file, flush=True)


def print_why(verdict: Verdict, file: TextIO) -> None:
    """Print what the profiles say of a verdict, if they were taken."""
    if panel := why_panel(verdict):
        print(*_panel_lines(panel, _terminal_width()), sep="\n", file=file)


def print_verdicts(verdicts: Sequence[Verdict], file: TextIO, differences: list[str] | None = None) -> None:
    """Print each verdict with its figures, and then what differs between the runs that were compared."""
    indent = " " * 14
    width = _terminal_width() - len(indent)
    for verdict, name in zip(verdicts, names_of(verdicts), strict=True):
        print(f"{verdict.verdict:<14}{name}", file=file)
        for line in textwrap.wrap(printable(describe(verdict)), width):
            print(indent + line, file=file)
        print_why(verdict, file)
    if differences:
        print("", *_difference_lines(differences), sep="\n", file=file)
    print(file=file, flush=True)

"""Tables for a terminal. They are laid out here because rich takes many seconds over thousands of rows."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len

from runner.report.cluster import suspect_lines
from runner.report.rows import gather_sections, logs_of, run_numbers, typed
from runner.report.tables import HEADING, Column, Note, Table, build_table, mean_speedups
from runner.report.verdicts import describe, names_of
from runner.results.folder import Run
from runner.results.records import TracedCalls
from runner.results.verdicts import Verdict
from runner.textfiles import printable
from runner.units import format_size

_GAP = "  "
_MAX_NOTES = 12
_MAX_NOTE_LINES = 12


def _length(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _padded(column: Column) -> list[str]:
    """The heading, a rule and the cells, all of one width."""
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


def _grid(table: Table, width: int) -> Iterator[str]:
    """Nothing is cut to fit: outer axes become sub-headings, then the figures continue in a further panel."""
    keys, figures = [_padded(key) for key in table.keys], [_padded(figure) for figure in table.figures]
    count = len(table.figures[0].cells)
    lifted = 0
    while len(keys) - lifted > 1 and _width(keys[lifted:] + figures) > width and _width(keys[lifted:]) > width // 4:
        lifted += 1
    panels = [keys[lifted:] + figures[:1]]
    for figure in figures[1:]:
        if _width([*panels[-1], figure]) > width:
            panels.append(keys[lifted:])
        panels[-1].append(figure)
    headings = [" ".join(f"{key.heading}={key.cells[row]}" for key in table.keys[:lifted]) for row in range(count)]
    for number, panel in enumerate(panels):
        if number:
            yield ""
        for row, cells in enumerate(zip(*panel, strict=True), -2):
            if lifted and row >= 0 and (row == 0 or headings[row] != headings[row - 1]):
                yield from _wrap(headings[row], width, _GAP, _GAP * 2)
            yield (_GAP + _GAP.join(cells)).rstrip()


def _note(note: Note, width: int) -> Iterator[str]:
    lines = note.lines
    if len(lines) > _MAX_NOTE_LINES:  # a compiler's first lines tell most, and a traceback's last
        kept = _MAX_NOTE_LINES // 2
        lines = [*lines[:kept], f"[{len(lines) - 2 * kept} more lines in report.html]", *lines[-kept:]]
    if not note.cases and lines:
        heading, lines = lines[0], lines[1:]
    else:
        heading = note.cases
    yield from _wrap(f"{note.label}: {heading}", width, _GAP, _GAP * 2)
    for line in lines:
        yield from _wrap(line, width, _GAP * 2, _GAP * 2)
    if note.failed and (logs := next(filter(None, map(logs_of, note.rows)), None)):
        yield f"{_GAP * 2}Log: {printable(typed(logs[0].path))}"  # on one line, so that it can be copied


def _lines(table: Table, width: int) -> Iterator[str]:
    yield from _wrap(f"{table.name}: {', '.join(table.facts)}" if table.facts else table.name, width)
    if table.figures:
        yield from _grid(table, width)
    shown: dict[str, int] = {}
    for note in table.notes:
        shown[note.label] = shown.get(note.label, 0) + 1
        if shown[note.label] <= _MAX_NOTES:
            yield from _note(note, width)
    for label, count in shown.items():
        if count > _MAX_NOTES:
            yield f"{_GAP}{label}: {count - _MAX_NOTES} more in report.html"
    yield ""


def print_tables(runs: list[Run], file: TextIO) -> None:
    width = max(40, shutil.get_terminal_size().columns)
    lines = [f"run {number}: {printable(run_id)}" for run_id, number in run_numbers(runs).items()]
    if lines:
        lines.append("")
    sections = gather_sections(runs)
    for benchmark in sections:
        lines.extend(_lines(build_table(benchmark), width))
    if means := mean_speedups(sections):
        lines += [HEADING, *(line for mean in means for line in _wrap(mean, width, _GAP, _GAP * 2)), ""]
    if suspects := suspect_lines(runs):
        lines += [
            *_wrap(suspects[0], width),
            *(line for each in suspects[1:] for line in _wrap(each, width, _GAP, _GAP * 2)),
            "",
        ]
    file.write("".join(line + "\n" for line in lines))
    file.flush()


def print_calls(calls: Sequence[TracedCalls], file: TextIO) -> None:
    columns = [
        Column("op", [each.op for each in calls], numeric=False),
        Column("size", ["" if each.size_bytes is None else format_size(each.size_bytes) for each in calls]),
        Column("dtype", [each.dtype or "" for each in calls], numeric=False),
        Column("group size", [str(each.group_size) for each in calls]),
        *(
            [Column("ranks", [each.ranks or "" for each in calls], numeric=False)]
            if any(each.ranks for each in calls)
            else []
        ),
        Column("calls", [str(each.calls) for each in calls]),
    ]
    totals: Counter[str] = Counter()
    for each in calls:
        totals[each.op] += each.calls
    print(*map(_GAP.join, zip(*map(_padded, columns), strict=True)), sep="\n", file=file)
    print(f"\nIn all: {', '.join(f'{count} {op}' for op, count in totals.most_common())}", file=file, flush=True)


def print_verdicts(verdicts: Sequence[Verdict], file: TextIO, differences: list[str] | None = None) -> None:
    indent = " " * 14
    for found, name in zip(verdicts, names_of(verdicts), strict=True):
        print(f"{found.verdict:<14}{name}", file=file)
        for line in textwrap.wrap(
            printable(describe(found)), max(40, shutil.get_terminal_size().columns) - len(indent)
        ):
            print(indent + line, file=file)
    if differences:
        print("\nThe runs differ in:", *(f"  {printable(line)}" for line in differences), sep="\n", file=file)
    print(file=file, flush=True)

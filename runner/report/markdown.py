"""The Markdown report, which is cut to fit one pull-request comment."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from runner.report.overview import SPEEDUPS_HEADING, failure_lines, list_suspects, mean_speedups, outcome_counts, title
from runner.report.prediction import prediction_panels
from runner.report.ranking import ranking_panels, without_the_rest
from runner.report.rows import Section, gather_sections, run_numbers
from runner.report.sides import sides_of
from runner.report.tables import Column, Note, Table, build_table
from runner.report.verdicts import count_verdicts, verdict_columns
from runner.report.why import Panel, breakdown_panels, why_panels
from runner.results.folder import Run
from runner.results.ranking import rankings_of
from runner.results.verdicts import SHOWN_CAUSES, Verdict, worst_first
from runner.textfiles import printable

MAX_LENGTH = 60_000  # GitHub takes 65,536 characters
_MAX_NOTE_LENGTH = 600
_BREAKDOWN_ROWS = 8
_MAX_ITEMS = 30
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_ZERO_WIDTH_SPACE = "&#8203;"


def _escape(text: str) -> str:
    """Make text show as it is on GitHub, with no markup, mention or link."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    text = re.sub(r"[&<>]|@|#(?=\d)|:(?=//|\w+:)|(?<=www)\.|(?<=[Gg][Hh])-(?=\d)", _defused, text)
    return text.strip()


def _defused(match: re.Match[str]) -> str:
    """Replace an HTML character, or split a mention, an issue reference, a link or an emoji.

    GitHub finds those after escapes are undone, so a backslash would not do.
    """
    return _ENTITIES.get(match[0]) or match[0] + _ZERO_WIDTH_SPACE


def _note(note: Note) -> str:
    text = " ".join(note.lines)
    if len(text) > _MAX_NOTE_LENGTH:
        text = f"{text[: _MAX_NOTE_LENGTH // 2]} ... {text[-_MAX_NOTE_LENGTH // 2 :]}"
    cases = f" ({_escape(note.cases)})" if note.cases else ""
    return f"- **{note.label}**{cases}" + (f": {_escape(text)}" if text else "")


def _grid(columns: list[Column], limit: int) -> Iterator[str]:
    # A comment has the page's words, but the terminal's units, which do not change from one comment to the next.
    columns = [column.on_page if column.on_page.heading == column.heading else column for column in columns]
    yield f"| {' | '.join(_escape(column.heading) for column in columns)} |"
    yield f"|{'|'.join('--:' if column.numeric else ':--' for column in columns)}|"
    for cells in zip(*(column.cells[:limit] for column in columns), strict=True):
        yield f"| {' | '.join(map(_escape, cells))} |"
    yield ""


def _panel(panel: Panel, limit: int, subject: str = "") -> Iterator[str]:
    yield (f"**{_escape(subject)}**: " if subject else "") + f"{_escape(panel.heading)}\n"
    if panel.columns:
        yield from _grid(panel.columns, limit)
    if panel.notes:
        yield "".join(f"- {_escape(note)}\n" for note in panel.notes)


def _section(table: Table, panels: list[Panel], limit: int) -> Iterator[str]:
    """The lines of one benchmark, with at most `limit` rows and notes. The notes begin with the failures."""
    yield f"#### {_escape(table.name)}\n"
    if table.facts:
        yield f"({_escape(', '.join(table.facts))})\n"
    if table.figures:
        columns = table.keys + table.figures
        yield from _grid(columns, limit)
        if (more := len(columns[0].cells) - limit) > 0:
            yield f"{more} more rows are in report.html.\n"
    yield from map(_note, table.notes[:limit])
    if len(table.notes) > limit:
        yield f"- {len(table.notes) - limit} more notes are in report.html."
    if table.notes:
        yield ""
    for panel in panels[:limit]:
        yield from _panel(panel, limit)
    if len(panels) > limit:
        yield f"{len(panels) - limit} more breakdowns are in report.html.\n"


def _items(lines: list[str]) -> Iterator[str]:
    """A list above the tables, which says how much of it is left out."""
    for line in lines[:_MAX_ITEMS]:
        yield f"- {_escape(line if len(line) <= _MAX_NOTE_LENGTH else line[:_MAX_NOTE_LENGTH] + ' ...')}"
    if len(lines) > _MAX_ITEMS:
        yield f"- {len(lines) - _MAX_ITEMS} more in report.html."


def _bold(lines: Sequence[str]) -> list[str]:
    return [f"**{_escape(line)}**\n" for line in lines]


def _head(runs: list[Run], sections: list[Section]) -> list[str]:
    """The lines above the tables."""
    lines = [f"### kernrig: {_escape(title(runs))}\n", *_bold(failure_lines(runs)[:_MAX_ITEMS])]
    lines.append(f"{_escape(outcome_counts(sections))}\n")
    if suspects := list_suspects(runs):
        lines.append(f"{_escape(suspects.heading)}\n")
        lines += _items(suspects.lines)
        lines.append("")
    if numbers := run_numbers(runs):
        lines += [f"- run {number}: {_escape(run_id)}" for run_id, number in numbers.items()]
        lines.append("")
    if means := mean_speedups(sections):
        lines.append(f"{SPEEDUPS_HEADING}:\n")
        lines += _items(means)
        lines.append("")
    return lines


def _summary(panels: list[Panel]) -> list[str]:
    """The lines of rankings and predictions, as far as they fit into half of the comment."""
    texts = ["\n".join(_panel(panel, _MAX_ITEMS)) for panel in panels]
    kept = sum(used <= MAX_LENGTH // 2 for used in accumulate(len(text.encode()) for text in texts))
    return texts if kept == len(texts) else [*texts[:kept], f"{len(texts) - kept} more tables are in report.html.\n"]


def _room_below(head: list[str]) -> int:
    """The bytes that are left after the head, and after a last line that says what was left out."""
    return MAX_LENGTH - len("\n".join(head).encode()) - 100


def render_markdown(runs: list[Run]) -> str:
    """Render the tables of these runs, with as many rows of each as fit."""
    rankings = rankings_of(runs)
    all_sections = gather_sections(runs)
    sections = without_the_rest(all_sections, rankings)
    tables = [build_table(section) for section in sections]
    panels = [list(breakdown_panels(section, _BREAKDOWN_ROWS)) for section in sections]
    head = _head(runs, all_sections)
    head += _summary([*ranking_panels(runs, rankings, _MAX_ITEMS), *prediction_panels(runs)])
    limit = MAX_LENGTH // 10
    while True:
        bodies = ["\n".join(_section(*shown, limit)) for shown in zip(tables, panels, strict=True)]
        text = "\n".join([*head, *bodies])
        if len(text.encode()) <= MAX_LENGTH:
            return text
        if limit == 1:
            break
        limit = limit * 3 // 4

    # Too many benchmarks even for a row each: those that failed have the first claim.
    room = _room_below(head)
    kept = []
    for index in sorted(range(len(tables)), key=lambda index: not any(note.failed for note in tables[index].notes)):
        size = len(bodies[index].encode()) + 1
        if size <= room:
            room -= size
            kept.append(bodies[index])
    return "\n".join([*head, *kept, f"{len(tables) - len(kept)} more benchmarks are in report.html.\n"])


def render_comment(
    runs: list[Run], verdicts: list[Verdict], differences: list[str] | None, failures: Sequence[str] = ()
) -> str:
    """Render verdicts for a pull request. The worst come first, and so are the last to be left out for room.

    Only `compare` has `differences`, and `failures` of its own.
    """
    sides = sides_of(runs, is_compare=differences is not None)
    head = [
        f"### kernrig: {count_verdicts(verdicts)}\n",
        *_bold(failure_lines(runs) if differences is None else failures),
        *(f"- {name}: {_escape(text)}" for name, text in sides.items()),
        "\nA ratio is the new time over the old.\n",
    ]
    lines: list[str] = []
    if verdicts:
        lines += _grid(verdict_columns(worst_first(verdicts)), len(verdicts))
    for name, panel in why_panels(verdicts):
        lines += _panel(panel, SHOWN_CAUSES, name)
    return _comment(head, lines, differences)


def render_changes(headline: str, tables: list[Table], differences: list[str]) -> str:
    """Render what differs between two profiled runs."""
    lines = [line for table in tables for line in _section(table, [], MAX_LENGTH)]
    return _comment(["### kernrig: what differs\n", f"{_escape(headline)}.\n"], lines, differences)


def _comment(head: list[str], lines: list[str], differences: list[str] | None) -> str:
    """Join a comparison's lines and what differs between its runs, as far as they fit."""
    if differences:
        lines = [*lines, "The runs differ in:\n", *(f"- {_escape(line)}" for line in differences)]
    room = _room_below(head)
    kept = sum(used <= room for used in accumulate(len(line.encode()) + 1 for line in lines))
    if kept < len(lines):
        lines = [*lines[:kept], f"\n{len(lines) - kept} more lines are left out."]
    return "\n".join([*head, *lines]) + "\n"

"""Markdown that fits one pull-request comment."""

import re
from collections.abc import Iterator
from itertools import accumulate

from runner.report.cluster import suspect_lines
from runner.report.rows import gather_sections, outcome_counts, run_numbers, title
from runner.report.tables import HEADING, Column, Note, Table, build_table, mean_speedups
from runner.report.verdicts import count_verdicts, verdict_columns
from runner.results.folder import Run
from runner.results.verdicts import Verdict, worst_first
from runner.textfiles import printable

MAX_LENGTH = 60_000  # GitHub takes 65,536 characters
_MAX_NOTE_LENGTH = 600
_MAX_MEANS = 30
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_ZERO_WIDTH_SPACE = "&#8203;"


def _escape(text: str) -> str:
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    text = re.sub(r"[&<>]|@|#(?=\d)|:(?=//|\w+:)|(?<=www)\.|(?<=[Gg][Hh])-(?=\d)", _defused, text)
    return text.strip()


def _defused(match: re.Match[str]) -> str:
    """Mentions, issue references, links and emoji are found after escapes are undone, so they have to be split."""
    return _ENTITIES.get(match[0]) or match[0] + _ZERO_WIDTH_SPACE


def _note(note: Note) -> str:
    text = " ".join(note.lines)
    if len(text) > _MAX_NOTE_LENGTH:
        text = f"{text[: _MAX_NOTE_LENGTH // 2]} ... {text[-_MAX_NOTE_LENGTH // 2 :]}"
    return f"- **{note.label}**{f' ({_escape(note.cases)})' if note.cases else ''}: {_escape(text)}"


def _grid(columns: list[Column], limit: int) -> Iterator[str]:
    yield f"| {' | '.join(_escape(column.heading) for column in columns)} |"
    yield f"|{'|'.join('--:' if column.numeric else ':--' for column in columns)}|"
    for cells in zip(*(column.cells[:limit] for column in columns), strict=True):
        yield f"| {' | '.join(map(_escape, cells))} |"
    yield ""


def _section(table: Table, limit: int) -> Iterator[str]:
    """With at most `limit` rows and notes. The notes begin with the failures."""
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


def render_markdown(runs: list[Run]) -> str:
    benchmarks = gather_sections(runs)
    tables = [build_table(benchmark) for benchmark in benchmarks]
    head = [f"### kernrig: {_escape(title(runs))}\n", f"{_escape(outcome_counts(runs, benchmarks))}\n"]
    if suspects := suspect_lines(runs):
        head += [
            f"{_escape(suspects[0])}\n",
            *(f"- {_escape(line[:_MAX_NOTE_LENGTH])}" for line in suspects[1:_MAX_MEANS]),
            "",
        ]
    if numbers := run_numbers(runs):
        head += [*(f"- run {number}: {_escape(run_id)}" for run_id, number in numbers.items()), ""]
    if means := mean_speedups(benchmarks):
        head += [f"{HEADING}:\n", *(f"- {_escape(mean)}" for mean in means[:_MAX_MEANS]), ""]

    limit = MAX_LENGTH // 10
    while True:
        sections = ["\n".join(_section(table, limit)) for table in tables]
        text = "\n".join([*head, *sections])
        if len(text.encode()) <= MAX_LENGTH:
            return text
        if limit == 1:
            break
        limit = limit * 3 // 4

    # Too many benchmarks even for a row each: those that failed have the first claim.
    room = MAX_LENGTH - len("\n".join(head).encode()) - 100
    kept = []
    for index in sorted(range(len(tables)), key=lambda index: not any(note.failed for note in tables[index].notes)):
        if (size := len(sections[index].encode()) + 1) <= room:
            room -= size
            kept.append(sections[index])
    return "\n".join([*head, *kept, f"{len(tables) - len(kept)} more benchmarks are in report.html.\n"])


def _side(run: Run) -> str:
    environment = run.info.environment
    commit = environment.get("git_commit", "")[:12] + (" with changes" if environment.get("git_dirty") else "")
    return commit or run.id


def render_comment(runs: list[Run], verdicts: list[Verdict], differences: list[str] | None) -> str:
    """For a pull request. The worst come first, and so are the last to be left out for want of room."""
    sides = " and ".join(dict.fromkeys(map(_side, (runs[0], runs[-1])))) if runs else ""
    head = [f"### kernrig: {count_verdicts(verdicts)}\n", f"{_escape(sides)}. A ratio is the new time over the old.\n"]
    lines = list(_grid(verdict_columns(worst_first(verdicts)), len(verdicts))) if verdicts else []
    lines += ["The runs differ in:\n", *(f"- {_escape(line)}" for line in differences)] if differences else []
    room = MAX_LENGTH - len("\n".join(head).encode()) - 100
    kept = sum(used <= room for used in accumulate(len(line.encode()) + 1 for line in lines))
    more = [f"\n{len(lines) - kept} more lines are left out."] if kept < len(lines) else []
    return "\n".join([*head, *lines[:kept], *more]) + "\n"

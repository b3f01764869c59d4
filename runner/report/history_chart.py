"""The runs of a line of `history`, as a chart and as tables."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from runner.report.svg import (
    INK,
    LEFT,
    PLOT_HEIGHT,
    RED,
    RIGHT,
    STYLES,
    Canvas,
    Chart,
    Style,
    draw_axes,
    scale,
    width_of,
    y_axis,
)
from runner.report.tables import Column, describe_change, filled, what_was_seen
from runner.stats.history import Shift, Sighting, Trend
from runner.textfiles import printable
from runner.units import format_time

_DRAWN_ANCESTORS = 10
_MAX_MARKERS = 64  # more runs are small dots
_RUNS_IN_A_TABLE = 100
_BADGE_WIDTH = 18
_LEVEL = Style(INK, "")
_ANCESTOR, _CLEAN, _DIRTY = "ancestors of this branch", "each run", "with uncommitted edits"
_STYLES = {_ANCESTOR: STYLES[5], _CLEAN: STYLES[0], _DIRTY: STYLES[4]}


class RunTable(NamedTuple):
    span: str  # its first and last run
    columns: list[Column]
    bad_rows: set[int]  # of the runs that failed, or that a slowdown came with


def when(sighting: Sighting) -> str:
    """The date and time of a run, or its id if it has none."""
    return f"{sighting.started[:19].replace('T', ' ')} UTC" if sighting.started else sighting.run


def _label(sighting: Sighting) -> str:
    return f"{(sighting.commit or '')[:7]} {when(sighting)}".strip()


def _drawn(trend: Trend) -> list[tuple[Sighting, str]]:
    """The runs of a chart, each with its name in the legend."""
    ancestors = [(sighting, _ANCESTOR) for sighting in trend.ancestors[-_DRAWN_ANCESTORS:]]
    return ancestors + [(sighting, _DIRTY if sighting.dirty else _CLEAN) for sighting in trend.runs]


def _x_labels(runs: list[Sighting]) -> tuple[str, list[str]]:
    """The title of the x axis, and what best tells the runs apart there: their commits, days or times of day."""
    commits, days = {run.commit for run in runs}, sorted({when(run)[:10] for run in runs})
    span = " to ".join(dict.fromkeys([days[0], days[-1]]))
    if len(commits) > 1 and None not in commits:
        return f"commit (runs of {span})", [str(run.commit)[:7] for run in runs]
    if len(days) > 1:
        return "day of the run", [when(run)[:10] for run in runs]
    return f"runs of {span}, UTC", [when(run)[11:19] for run in runs]


def _mark_shifts(canvas: Canvas, shifts: list[Shift], xs: list[float], top: float) -> None:
    """Draw a line at each change, under the number that its note has if there is room for that."""
    free_from = -math.inf
    for number, (shift, x) in enumerate(zip(shifts, xs, strict=True), 1):
        colour = RED if shift.ratio > 1 else STYLES[2].colour
        canvas.line(x, top, x, top + PLOT_HEIGHT, colour)
        if x >= free_from:
            free_from = x + _BADGE_WIDTH
            canvas.add(f'<circle cx="{x:.1f}" cy="{top - 8}" r="9" fill="{colour}"/>')
            canvas.text(x, top - 4, str(number), "middle", ' fill="#fff"')


def draw_trend(trend: Trend, shifts: list[Shift]) -> Chart:
    """Draw the chart of a trend that has at least one time. `shifts` are numbered as they are given."""
    drawn = _drawn(trend)
    place_x = scale(0, len(drawn) - 1, LEFT + 8, RIGHT - 8, logarithmic=False)
    dots = [(place_x(index), run, name) for index, (run, name) in enumerate(drawn)]
    changes = [next((x for x, run, _ in dots if run.run == shift.run), LEFT) for shift in shifts]
    x_title, labels = _x_labels([run for run, _ in drawn])
    # A label near a change would pass for its commit, so there only the change's own is written.
    x_labels = [
        (x, label)
        for (x, _, _), label in zip(dots, labels, strict=True)
        if x in changes or all(abs(x - change) > width_of(label) + 12 for change in changes)
    ]
    canvas = Canvas("time per call", "")
    canvas.y += 8
    y = y_axis([*(run.time_us for run, _ in drawn if run.time_us), *trend.levels_us], may_be_logarithmic=True)
    place = draw_axes(canvas, y, format_time, x_labels, x_title)
    _mark_shifts(canvas, shifts, changes, place(y.ticks[-1]))

    timed = [x for x, run, name in dots if run.time_us and name != _ANCESTOR]
    levels = [(x, place(level)) for x, level in zip(timed, trend.levels_us, strict=True)]
    names = list(dict.fromkeys(name for _, name in drawn))
    for name in names:
        passed = [(x, run) for x, run, own in dots if own == name and not run.failure]
        if len(dots) > _MAX_MARKERS:
            path = "".join(f"M{x:.1f} {place(run.time_us):.1f}h0" for x, run in passed)
            canvas.add(f'<path d="{path}" stroke="{_STYLES[name].colour}" stroke-width="3" stroke-linecap="round"/>')
        else:
            for x, run in passed:
                canvas.marker(x, place(run.time_us), _STYLES[name], f"{_label(run)}: {format_time(run.time_us)}")
    steps = "".join(f"H{x:.1f}V{level:.1f}" for x, level in levels)
    canvas.add(f'<path d="M{levels[0][0]:.1f} {levels[0][1]:.1f}{steps}" fill="none" stroke="{INK}" stroke-width="2"/>')
    failed = [(x, run) for x, run, _ in dots if run.failure]
    for x, run in failed:
        canvas.cross(x, place(run.time_us or y.ticks[0]), f"{_label(run)}: {run.failure}")

    canvas.legend("level: the median between two changes", _LEVEL)
    for name in names:
        canvas.legend(name, _STYLES[name], with_line=False)
    if failed:
        canvas.cross(26, canvas.y - 4, "")
        canvas.write(50, f"{len(failed):,} failed")
    return canvas.finish()


def run_tables(trend: Trend) -> Iterator[RunTable]:
    """Yield tables of all the runs of a line's chart, the last first."""
    changes = {shift.run: shift.ratio for shift in trend.shifts}

    def remarks(run: Sighting, name: str) -> str:
        change = f"{describe_change(changes[run.run])} than before" if run.run in changes else ""
        words = [change, "an ancestor" if name == _ANCESTOR else "", _DIRTY if run.dirty else "", run.failure]
        return printable("; ".join(filter(None, [*words, *(what_was_seen(text) for _, text in run.warning_texts)])))

    drawn = _drawn(trend)[::-1]
    for start in range(0, len(drawn), _RUNS_IN_A_TABLE):
        part = drawn[start : start + _RUNS_IN_A_TABLE]
        runs = [run for run, _ in part]
        commits = [printable(f"{(run.commit or '')[:12]} {run.subject or ''}".strip()) for run in runs]
        columns = [
            Column("time", [format_time(run.time_us) if run.time_us else "failed" for run in runs]),
            Column("date", [printable(when(run)) for run in runs], numeric=False),
            Column("commit", commits, numeric=False),
            Column("run", [printable(run.run) for run in runs], numeric=False),
            Column("remarks", [remarks(*pair) for pair in part], numeric=False),
        ]
        bad_rows = {row for row, run in enumerate(runs) if run.failure or changes.get(run.run, 1) > 1}
        yield RunTable(f"{_label(runs[0])} back to {_label(runs[-1])}", filled(columns), bad_rows)

"""The runs of a line of `history`, as a chart and as tables."""

import math
from collections.abc import Iterator
from itertools import groupby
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
from runner.report.tables import Column, describe_change, filled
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


def _mark_shifts(canvas: Canvas, shifts: list[Shift], xs: dict[str, float], top: float) -> None:
    """Draw a line at each change, under the number that its note has if there is room for that."""
    free_from = -math.inf
    for number, shift in enumerate(shifts, 1):
        x, colour = xs.get(shift.run, LEFT), RED if shift.ratio > 1 else STYLES[2].colour
        canvas.line(x, top, x, top + PLOT_HEIGHT, colour)
        if x >= free_from:
            free_from = x + _BADGE_WIDTH
            canvas.add(f'<circle cx="{x:.1f}" cy="{top - 8}" r="9" fill="{colour}"/>')
            canvas.text(x, top - 4, str(number), "middle", ' fill="#fff"')


def draw_trend(trend: Trend, shifts: list[Shift]) -> Chart:
    """Draw a line that has a time, with its changes in the order of their notes."""
    drawn = _drawn(trend)
    runs = [run for run, _ in drawn]
    place_x = scale(0, len(runs) - 1, LEFT + 8, RIGHT - 8, logarithmic=False)
    xs = {run.run: place_x(index) for index, run in enumerate(runs)}
    x_title, labels = _x_labels(runs)
    canvas = Canvas("time per call", "")
    canvas.y += 8
    y = y_axis([*(run.time_us for run in runs if run.time_us), *trend.levels_us], may_be_logarithmic=True)
    # A label near a change would pass for its commit, so there only the change's own is written.
    changes = [xs[shift.run] for shift in shifts if shift.run in xs]
    x_labels = [
        (x, label)
        for x, label in zip(xs.values(), labels, strict=True)
        if x in changes or all(abs(x - change) > width_of(label) + 12 for change in changes)
    ]
    place = draw_axes(canvas, y, format_time, x_labels, x_title)
    _mark_shifts(canvas, shifts, xs, place(y.ticks[-1]))
    for name, alike in groupby(drawn, key=lambda pair: pair[1]):
        passed = [run for run, _ in alike if not run.failure]
        if len(runs) > _MAX_MARKERS:
            dots = "".join(f"M{xs[run.run]:.1f} {place(run.time_us):.1f}h0" for run in passed)
            canvas.add(f'<path d="{dots}" stroke="{_STYLES[name].colour}" stroke-width="3" stroke-linecap="round"/>')
            continue
        for run in passed:
            tip = f"{(run.commit or '')[:7]} {when(run)}: {format_time(run.time_us)}".strip()
            canvas.marker(xs[run.run], place(run.time_us), _STYLES[name], tip)
    levels = [(xs[run.run], place(level)) for run, level in zip(trend.sightings, trend.levels_us, strict=True)]
    steps = "".join(f"H{x:.1f}V{level:.1f}" for x, level in levels)
    canvas.add(f'<path d="M{levels[0][0]:.1f} {levels[0][1]:.1f}{steps}" fill="none" stroke="{INK}" stroke-width="2"/>')
    failed = [run for run in runs if run.failure]
    for run in failed:
        canvas.cross(xs[run.run], place(run.time_us or y.ticks[0]), f"{when(run)}: {run.failure}")

    canvas.legend("level: the median between two changes", _LEVEL)
    for name in dict.fromkeys(name for _, name in drawn):
        canvas.legend(name, _STYLES[name], with_line=False)
    if failed:
        canvas.cross(26, canvas.y - 4, "")
        canvas.write(50, f"{len(failed):,} failed")
    return canvas.finish()


def run_tables(trend: Trend) -> Iterator[RunTable]:
    """Yield tables of all the runs of a line's chart, the last first."""
    changes = {shift.run: shift.ratio for shift in trend.shifts}

    def remarks(run: Sighting, name: str) -> str:
        change = f"{describe_change(changes[run.run])} from here on" if run.run in changes else ""
        words = [change, "an ancestor" if name == _ANCESTOR else "", _DIRTY if run.dirty else "", run.failure]
        return printable("; ".join(filter(None, [*words, *(text for _, text in run.warning_texts)])))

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
        ends = (f"{(run.commit or '')[:7]} {when(run)}".strip() for run in (runs[0], runs[-1]))
        bad_rows = {row for row, run in enumerate(runs) if run.failure or changes.get(run.run, 1) > 1}
        yield RunTable(" back to ".join(ends), filled(columns), bad_rows)

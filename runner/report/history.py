"""The output of `history`: trends as text, as JSON and as a page."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from runner.report.html import template
from runner.report.svg import STYLES, Chart, Curve, Mark, Quantity, Style, line_chart
from runner.report.verdicts import format_ratio
from runner.stats.history import Shift, Trend
from runner.textfiles import printable
from runner.units import counted, format_time

_MAX_CHARTS = 200


class _Note(NamedTuple):
    text: str
    is_slowdown: bool = False


def summary(trends: list[Trend]) -> str:
    """Count the changes, the lines and the runs in a sentence."""
    runs = {sighting.run for trend in trends for sighting in trend.sightings}
    changes = counted(sum(len(trend.shifts) for trend in trends), "change")
    return f"{changes} in {counted(len(trends), 'line')}, over {counted(len(runs), 'run')}"


def _heading(trend: Trend) -> str:
    text = f"{trend.case} on {trend.device}" + (f" ({trend.model})" if trend.model else "")
    return printable(f"{text}: {counted(len(trend.sightings), 'run')}, now {format_time(trend.levels_us[-1])}")


def _describe_shift(shift: Shift) -> str:
    text = f"{'slower' if shift.ratio > 1 else 'faster'}, {format_ratio(shift.ratio)}, from run {shift.run}"
    if shift.commit and shift.previous_commit and shift.commit != shift.previous_commit:
        return f"{text}, commits {shift.previous_commit[:12]}..{shift.commit[:12]}"
    return f"{text}, at commit {shift.commit[:12]}" if shift.commit else text


def _notes(trend: Trend) -> Iterator[_Note]:
    """Say why a line began, and where its time changed."""
    if trend.began_with:
        yield _Note(printable(f"a new line from run {trend.sightings[0].run}, which has another {trend.began_with}"))
    for shift in trend.shifts:
        caveat = f"; warns of {', '.join(shift.warnings)}" if shift.warnings else ""
        yield _Note(printable(_describe_shift(shift) + caveat), is_slowdown=shift.ratio > 1)
    if not (latest := trend.sightings[-1]).has_credit:
        yield _Note(printable(f"run {latest.run} warns of {', '.join(latest.warnings)}, so it is not called faster"))


def _changed_first(trends: list[Trend]) -> list[Trend]:
    """Sort trends by their worst change, with those that never changed last."""
    return sorted(trends, key=lambda trend: -max((shift.ratio for shift in trend.shifts), default=0))


def render_text(trends: list[Trend]) -> str:
    lines = []
    for trend in _changed_first(trends):
        lines.append(_heading(trend))
        lines += [f"  {note.text}" for note in _notes(trend)]
    return "".join(f"{line}\n" for line in lines)


def render_json(trends: list[Trend]) -> str:
    return json.dumps({"changes": [asdict(shift) for trend in trends for shift in trend.shifts]}, indent=2) + "\n"


def _chart(trend: Trend) -> Chart:
    commits = {sighting.commit for sighting in trend.sightings}
    by_commit = len(commits) > 1 and None not in commits
    if by_commit:
        labels = [str(sighting.commit)[:7] for sighting in trend.sightings]
    else:
        labels = [(sighting.started or sighting.run)[:10] for sighting in trend.sightings]

    def curve(name: str, times: list[float], style: Style) -> Curve:
        return Curve(name, [Mark(x, labels[x], time, time, time) for x, time in enumerate(times)], style)

    level = curve("level", trend.levels_us, STYLES[1]._replace(marker=""))
    curves = [level, curve("each run", [sighting.time_us for sighting in trend.sightings], STYLES[0])]
    quantity = Quantity("time per call", format_time, logarithmic=True)
    return line_chart(quantity, f"{trend.case} on {trend.device}", "commit" if by_commit else "date", curves)


def render_page(trends: list[Trend]) -> str:
    sections = [
        {
            "heading": _heading(trend),
            "notes": list(_notes(trend)),
            "chart": _chart(trend) if index < _MAX_CHARTS else None,
        }
        for index, trend in enumerate(_changed_first(trends))
    ]
    return template("history").render(title="history", summary=summary(trends), sections=sections)

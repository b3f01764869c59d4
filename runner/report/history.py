"""The output of `history`: trends as text, as JSON and as a page."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from runner.report.html import template
from runner.report.svg import STYLES, Chart, Curve, Mark, Quantity, Style, line_chart
from runner.report.verdicts import format_ratio
from runner.stats.history import Shift, Sighting, Trend
from runner.textfiles import printable
from runner.units import counted, format_time

_MAX_CHARTS = 200
_DRAWN_ANCESTORS = 10
_SUBJECT_LENGTH = 100


class _Note(NamedTuple):
    text: str
    style: str = "plain"  # or "failed" for what is bad, and "doubt" for what the runs cannot tell


def summary(trends: list[Trend]) -> str:
    """Count the changes, the lines, the runs, and the lines that failed or cannot tell, in a sentence."""
    runs = {sighting.run for trend in trends for sighting in (*trend.sightings, *trend.failures)}
    changes = sum(len(trend.shifts) for trend in trends)
    doubtful = sum(bool(trend.doubt) for trend in trends)
    scope = f"{counted(len(trends), 'line')}, over {counted(len(runs), 'run')}"
    if changes:
        text = f"{counted(changes, 'change')} in {scope}"
        text += f"; cannot tell whether there are more in {counted(doubtful, 'line')}" if doubtful else ""
    elif doubtful:
        some = f"{doubtful:,} of " if doubtful < len(trends) else ""
        text = f"Cannot tell whether the time changed in {some}{scope}"
    else:
        text = f"Steady in {scope}"
    failing = sum(bool(trend.failures) for trend in trends)
    return text + (f"; the latest run failed in {counted(failing, 'line')}" if failing else "")


def _heading(trend: Trend) -> str:
    text = f"{trend.case} on {trend.device}" + (f" ({trend.model})" if trend.model else "")
    if not trend.sightings:
        return printable(f"{text}: no time")
    latest = trend.sightings[-1]
    which = "latest" if trend.failures[-1:] in ([], [latest]) else "last measured"
    text += f": {counted(len(trend.sightings), 'run')}, {which} {format_time(latest.time_us)}"
    return printable(text + (" with uncommitted edits" if latest.dirty else ""))


def _named(commit: str | None, subject: str | None) -> str:
    """A commit with its subject."""
    if subject and len(subject) > _SUBJECT_LENGTH:
        subject = f"{subject[:_SUBJECT_LENGTH]}..."
    return str(commit)[:12] + (f' "{subject}"' if subject else "")


def _place(sighting: Sighting) -> str:
    """A run with its commit."""
    if sighting.dirty:
        return f"run {sighting.run} (with uncommitted edits)"
    return f"run {sighting.run}" + (f" (at {_named(sighting.commit, sighting.subject)})" if sighting.commit else "")


def _blame(shift: Shift) -> str:
    commit, previous = _named(shift.commit, shift.subject), str(shift.previous_commit)[:12]
    if shift.blames:
        return f", at commit {commit}" if shift.blames == "commit" else f", in the commits {previous}..{commit}"
    if shift.dirty:
        return "; only runs with uncommitted edits show it, so no commit is blamed"
    if not (shift.commit and shift.previous_commit):
        return ""
    if shift.commit == shift.previous_commit:
        return f"; the run before it was at {commit} too, so no commit is blamed"
    return f"; it was at {commit}, of which the run before it, at {previous}, is no known ancestor"


def _describe_shift(shift: Shift, trend: Trend) -> str:
    text = f"{'slower' if shift.ratio > 1 else 'faster'}, {format_ratio(shift.ratio)}, from run {shift.run}"
    text += _blame(shift)
    sightings = {sighting.run: sighting for sighting in (*trend.ancestors, *trend.sightings)}
    bounds = {"early": shift.earliest_run, "late": shift.latest_run}
    if others := [f"as {word} as {_place(sightings[run])}" for word, run in bounds.items() if run != shift.run]:
        text += f"; it may have come {' or '.join(others)}"
    if shift.inputs:
        text += f"; its inputs changed too, from A before to B after: {shift.inputs}"
    return text + (f"; warns of {', '.join(shift.warnings)}" if shift.warnings else "")


def _doubts(trend: Trend) -> Iterator[str]:
    """Say what the runs cannot tell, and what would help."""
    if trend.doubt == "few_runs":
        yield "too few runs to tell a change from an outlier"
    elif trend.doubt == "noisy":
        yield f"the runs are too noisy to show a change below about {trend.detectable:.0%}. More runs or rounds help"
    elif trend.doubt == "inputs":
        yield f"the time held, but the inputs changed, from A at first to B at last: {trend.inputs}"
    for shift in trend.possible:
        yield f"it may be {_describe_shift(shift, trend)}. Outliers could look the same, so it needs more runs"


def _notes(trend: Trend) -> Iterator[_Note]:
    """Say why a line began, whether it fails now, and where its time changed or may have."""
    if trend.began_with:
        yield _Note(
            f"a new line from run {(trend.sightings or trend.failures)[0].run}, which has another {trend.began_with}"
        )
    if trend.ancestors:
        yield _Note(f"a branch, compared with its ancestors up to {_place(trend.ancestors[-1])}")
    if trend.is_apart:
        yield _Note("the repository has no commit of these runs, so they are kept apart, in the order of time")
    if failures := trend.failures:
        which = f"the latest {len(failures)} runs failed, from" if len(failures) > 1 else "the latest run failed,"
        yield _Note(f"{which} {_place(failures[0])}: {failures[-1].failure}", "failed")
    for shift in trend.shifts:
        yield _Note(_describe_shift(shift, trend), "failed" if shift.ratio > 1 else "plain")
    if not trend.sightings:
        return
    yield from (_Note(f"cannot tell: {text}", "doubt") for text in _doubts(trend))
    if not (trend.shifts or trend.doubt):
        yield _Note(f"steady: a change of about {trend.detectable:.0%} would have shown")
    if dirty := sum(sighting.dirty for sighting in trend.sightings):
        yield _Note(f"{counted(dirty, 'run')} had uncommitted edits")
    if not (latest := trend.sightings[-1]).has_credit:
        yield _Note(f"run {latest.run} warns of {', '.join(latest.warnings)}, so it is not called faster")


def _worst_first(trends: list[Trend]) -> list[Trend]:
    """Sort trends: those that fail now, and then by their worst change, sure or possible."""

    def worst(shifts: list[Shift]) -> float:
        return max((shift.ratio for shift in shifts), default=0)

    return sorted(trends, key=lambda trend: (not trend.failures, -worst(trend.shifts), -worst(trend.possible)))


def render_text(trends: list[Trend]) -> str:
    lines = []
    for trend in _worst_first(trends):
        lines.append(_heading(trend))
        lines += [f"  {printable(note.text)}" for note in _notes(trend)]
    return "".join(f"{line}\n" for line in lines)


def _line_as_json(trend: Trend) -> dict[str, Any]:
    latest = trend.sightings[-1] if trend.sightings else None
    return {
        "case": trend.case,
        "device": trend.device,
        "runs": len(trend.sightings),
        "latest_run": latest and latest.run,
        "latest_us": latest and latest.time_us,
        "inputs": trend.inputs,
        "cannot_tell": trend.doubt,
        "detectable": trend.detectable,
        "dirty_runs": [sighting.run for sighting in trend.sightings if sighting.dirty],
        "failed_runs": [sighting.run for sighting in trend.failures],
        "branches_from": trend.ancestors[-1].commit if trend.ancestors else None,
    }


def render_json(trends: list[Trend]) -> str:
    data = {
        "changes": [asdict(shift) for trend in trends for shift in trend.shifts],
        "possible_changes": [asdict(shift) for trend in trends for shift in trend.possible],
        "lines": list(map(_line_as_json, trends)),
    }
    return json.dumps(data, indent=2) + "\n"


def _chart(trend: Trend) -> Chart:
    ancestors = trend.ancestors[-_DRAWN_ANCESTORS:]
    drawn = [*ancestors, *trend.sightings]
    commits = {sighting.commit for sighting in drawn}
    by_commit = len(commits) > 1 and None not in commits
    labels = [str(sighting.commit)[:7] if by_commit else (sighting.started or sighting.run)[:10] for sighting in drawn]

    def curve(name: str, style: Style, is_on_it: Callable[[int, Sighting], bool]) -> Curve:
        times = [sighting.time_us if is_on_it(x, sighting) else None for x, sighting in enumerate(drawn)]
        return Curve(name, [Mark(x, labels[x], time, time or 0, time or 0) for x, time in enumerate(times)], style)

    own = len(ancestors)
    levels = [Mark(x, labels[x], level, level, level) for x, level in enumerate(trend.levels_us, own)]
    curves = [
        Curve("level", levels, STYLES[1]._replace(marker="")),
        curve("ancestors", STYLES[5], lambda x, _: x < own),
        curve("each run", STYLES[0], lambda x, sighting: x >= own and not sighting.dirty),
        curve("with uncommitted edits", STYLES[2], lambda x, sighting: x >= own and sighting.dirty),
    ]
    curves = [curve for curve in curves if any(mark.value for mark in curve.marks)]
    quantity = Quantity("time per call", format_time, logarithmic=True)
    return line_chart(quantity, f"{trend.case} on {trend.device}", "commit" if by_commit else "date", curves)


def render_page(trends: list[Trend]) -> str:
    sections = [
        {
            "heading": _heading(trend),
            "notes": list(_notes(trend)),
            "chart": _chart(trend) if index < _MAX_CHARTS and trend.sightings else None,
        }
        for index, trend in enumerate(_worst_first(trends))
    ]
    return template("history").render(title="history", summary=summary(trends), sections=sections)

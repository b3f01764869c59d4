"""The output of `history`: trends as text, as JSON and as a page."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from runner.report.history_chart import draw_trend, run_tables, when
from runner.report.history_state import Category, State, in_order, sighting_of, state_of, undone_by
from runner.report.html import template
from runner.report.tables import describe_change
from runner.report.verdicts import format_ratio
from runner.stats.history import Shift, Sighting, Trend
from runner.textfiles import printable
from runner.units import counted, format_time

_MAX_CHARTS = 200
_MAX_DRAWN_RUNS = 30_000  # of a page, which then has some 10 MB
_SUBJECT_LENGTH = 100
_STYLES = {Category.FAILS: "failed", Category.SLOWER: "failed", Category.MAY_BE_SLOWER: "doubt"}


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


def _name(trend: Trend) -> str:
    return f"{trend.case} on {trend.device}" + (f" ({trend.model})" if trend.model else "")


def _latest(trend: Trend) -> str:
    """Count a line's runs, and give its last time."""
    if not trend.sightings:
        return "no time"
    latest = trend.sightings[-1]
    which = "latest" if trend.failures[-1:] in ([], [latest]) else "last measured"
    text = f"{counted(len(trend.sightings), 'run')}, {which} {format_time(latest.time_us)}"
    return text + (" with uncommitted edits" if latest.dirty else "")


def _named(commit: str | None, subject: str | None) -> str:
    """A commit with its subject."""
    if subject and len(subject) > _SUBJECT_LENGTH:
        subject = f"{subject[:_SUBJECT_LENGTH]}..."
    return str(commit)[:12] + (f' "{subject}"' if subject else "")


def _run(sighting: Sighting, on_page: bool) -> str:
    """Name a run: by its id for the terminal, where that is typed, and by its date for a page."""
    return f"the run of {when(sighting)}" if on_page else f"run {sighting.run}"


def _place(sighting: Sighting, on_page: bool) -> str:
    """A run with its commit."""
    run = _run(sighting, on_page)
    if sighting.dirty:
        return f"{run} (with uncommitted edits)"
    return run + (f" (at {_named(sighting.commit, sighting.subject)})" if sighting.commit else "")


def _warns(sightings: list[Sighting], on_page: bool) -> str:
    """Say what these runs warn of: by the codes, or on a page in the words of the last that has each."""
    if not on_page:
        return f"warns of {', '.join(sorted({code for sighting in sightings for code in sighting.warnings}))}"
    texts = {code: text for sighting in sightings for code, text in sighting.warning_texts}
    return "warns " + " and ".join(f"“{text}”" for text in texts.values())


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


def _describe_shift(shift: Shift, trend: Trend, on_page: bool) -> str:
    before, after = sighting_of(trend, shift.previous_run), sighting_of(trend, shift.run)
    direction = "slower" if shift.ratio > 1 else "faster"
    change = describe_change(shift.ratio) if on_page else f"{direction}, {format_ratio(shift.ratio)}"
    text = f"{change}, from {_run(after, on_page)}{_blame(shift)}"
    bounds = {"early": shift.earliest_run, "late": shift.latest_run}
    others = {word: sighting_of(trend, run) for word, run in bounds.items() if run != shift.run}
    if others:
        text += "; it may have come " + " or ".join(
            f"as {word} as {_place(run, on_page)}" for word, run in others.items()
        )
    if shift.inputs:
        text += f"; its inputs changed too, from A before to B after: {shift.inputs}"
    return text + (f"; {_warns([before, after], on_page)}" if shift.warnings else "")


def _shift_notes(trend: Trend, on_page: bool) -> Iterator[_Note]:
    """Yield a note for each change. On a page the last is first, and each has its number and its times."""
    if not on_page:
        for shift in trend.shifts:
            yield _Note(_describe_shift(shift, trend, on_page))
        return
    shifts = in_order(trend, trend.shifts)
    for number, shift in reversed(list(enumerate(shifts, 1))):
        levels = f"{format_time(shift.previous_us)} to {format_time(shift.previous_us * shift.ratio)}"
        text = f"Change {number}, {levels}: {_describe_shift(shift, trend, on_page)}"
        if shift.ratio > 1 and (end := undone_by(trend, shift)):
            yield _Note(f"{text}; taken back by change {shifts.index(end) + 1}")
        else:
            yield _Note(text, "failed" if shift.ratio > 1 else "plain")


def _doubts(trend: Trend, on_page: bool) -> Iterator[str]:
    """Say what the runs cannot tell, and what would help."""
    if trend.doubt == "few_runs":
        yield "too few runs to tell a change from an outlier"
    elif trend.doubt == "noisy":
        yield f"the runs are too noisy to show a change below about {trend.detectable:.0%}. More runs or rounds help"
    elif trend.doubt == "inputs":
        yield f"the time held, but the inputs changed, from A at first to B at last: {trend.inputs}"
    for shift in trend.possible:
        yield f"it may be {_describe_shift(shift, trend, on_page)}. Outliers could look the same, so it needs more runs"


def _notes(trend: Trend, on_page: bool) -> Iterator[_Note]:
    """Say why a line began, whether it fails now, and where its time changed or may have."""
    if trend.began_with:
        first = (trend.sightings or trend.failures)[0]
        yield _Note(f"a new line from {_run(first, on_page)}, which has another {trend.began_with}")
    if trend.ancestors:
        yield _Note(f"a branch, compared with its ancestors up to {_place(trend.ancestors[-1], on_page)}")
    if trend.is_apart:
        yield _Note("the repository has no commit of these runs, so they are kept apart, in the order of time")
    if failures := trend.failures:
        which = f"the latest {len(failures)} runs failed, from" if len(failures) > 1 else "the latest run failed,"
        yield _Note(f"{which} {_place(failures[0], on_page)}: {failures[-1].failure}", "failed")
    yield from _shift_notes(trend, on_page)
    if not trend.sightings:
        return
    yield from (_Note(f"cannot tell: {text}", "doubt") for text in _doubts(trend, on_page))
    if not (trend.shifts or trend.doubt):
        yield _Note(f"steady: a change of about {trend.detectable:.0%} would have shown")
    if dirty := sum(sighting.dirty for sighting in trend.sightings):
        yield _Note(f"{counted(dirty, 'run')} had uncommitted edits")
    if not (latest := trend.sightings[-1]).has_credit:
        yield _Note(f"{_run(latest, on_page)} {_warns([latest], on_page)}, so it is not called faster")


def _worst_first(trends: list[Trend]) -> list[Trend]:
    """Sort trends: those that fail now, and then by their worst change, sure or possible."""

    def worst(shifts: list[Shift]) -> float:
        return max((shift.ratio for shift in shifts), default=0)

    return sorted(trends, key=lambda trend: (not trend.failures, -worst(trend.shifts), -worst(trend.possible)))


def render_text(trends: list[Trend]) -> str:
    lines = []
    for trend in _worst_first(trends):
        lines.append(printable(f"{_name(trend)}: {_latest(trend)}"))
        lines += [f"  {printable(note.text)}" for note in _notes(trend, on_page=False)]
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


def _since(state: State) -> str:
    """Say at which commit and when a line came to be as it is, and whether that place is sure."""
    since, shift = state.since, state.shift
    if since is None:
        return ""
    if shift is None:
        return f"First seen in {_place(since, on_page=True)}."
    is_placed = shift.earliest_run == shift.latest_run
    return f"First seen {'in' if is_placed else 'in or near'} {_run(since, on_page=True)}{_blame(shift)}."


def _page_line(number: int, trend: Trend, state: State, is_drawn: bool) -> dict[str, Any]:
    """What the template needs for one line."""
    tip = trend.runs[-1]
    branch = f", on the branch to {_named(tip.commit, tip.subject)}" if trend.ancestors else ""
    latest = _latest(trend)
    if trend.sightings:
        latest += f", in {_place(trend.sightings[-1]._replace(dirty=False, subject=None), on_page=True)}"
    return {
        "id": f"line{number}",
        "name": printable(_name(trend) + branch),
        "state": f"{state.words}.",
        "style": _STYLES.get(state.category, "plain"),
        "since": printable(_since(state)),
        "latest": printable(latest),
        "notes": list(_notes(trend, on_page=True)),
        "chart": draw_trend(trend, in_order(trend, trend.shifts)) if is_drawn and trend.sightings else None,
        "tables": list(run_tables(trend)) if is_drawn else [],
    }


def render_page(trends: list[Trend]) -> str:
    """Render the lines by their state now, the worst first."""
    states = [(trend, state_of(trend)) for trend in trends]
    states.sort(key=lambda pair: (list(Category).index(pair[1].category), -pair[1].ratio))
    lines, room = [], _MAX_DRAWN_RUNS
    for number, (trend, state) in enumerate(states, 1):
        lines.append(_page_line(number, trend, state, is_drawn=number <= _MAX_CHARTS and room > 0))
        room -= len(trend.runs)
    categories = Counter(state.category for _, state in states)
    counts = ", ".join(f"{count:,} {category.value}" for category, count in categories.items())
    return template("history").render(title="history", counts=counts, summary=summary(trends), lines=lines)

"""Where a line of `history` stands now: which of its slowdowns last, and by how much."""

from enum import Enum
from typing import NamedTuple

from runner.report.tables import describe_change
from runner.stats.history import Shift, Sighting, Trend

_MARGIN = 0.05  # within which a level is back, where the runs are too few to tell their noise


class Category(Enum):
    """The states of a line as they are counted, the worst first."""

    FAILS = "failing"
    SLOWER = "still slower"
    MAY_BE_SLOWER = "perhaps slower"
    RECOVERED = "no longer slower"
    FASTER = "faster"
    UNKNOWN = "undecided"
    STEADY = "steady"


class State(NamedTuple):
    category: Category
    words: str
    since: Sighting | None = None  # the first run that was so
    shift: Shift | None = None  # that came with this run
    ratio: float = 1.0  # the level now over that before


def sighting_of(trend: Trend, run: str) -> Sighting:
    return next(sighting for sighting in (*trend.runs, *trend.ancestors) if sighting.run == run)


def in_order(trend: Trend, shifts: list[Shift]) -> list[Shift]:
    places = {sighting.run: place for place, sighting in enumerate((*trend.ancestors, *trend.runs))}
    return sorted(shifts, key=lambda shift: places[shift.run])


def _is_back(trend: Trend, slowdown: Shift, level_us: float) -> bool:
    """Whether the time is back where it was before a slowdown, within the noise, and at least halfway."""
    margin = min(1 + (trend.detectable or _MARGIN), slowdown.ratio**0.5)
    return bool(level_us <= slowdown.previous_us * margin)


def _after(trend: Trend, shift: Shift, others: list[Shift]) -> list[Shift]:
    ordered = in_order(trend, [shift, *(other for other in others if other is not shift)])
    return ordered[ordered.index(shift) + 1 :]


def undone_by(trend: Trend, slowdown: Shift) -> Shift | None:
    """The change that took a slowdown back. Uncommitted edits take back none of a commit's."""
    for later in _after(trend, slowdown, trend.shifts):
        counts = later.ratio < 1 and (slowdown.dirty or not later.dirty)
        if counts and _is_back(trend, slowdown, later.previous_us * later.ratio):
            return later
    return None


def _slower(trend: Trend, lasting: list[Shift]) -> State:
    """The state of a line whose slowdowns no sure change has taken back. The largest is named."""
    first, largest = lasting[0], max(lasting, key=lambda shift: shift.ratio)
    since = sighting_of(trend, largest.run)
    edits = ", as last measured with uncommitted edits" if trend.sightings[-1].dirty else ""
    may_be_faster = any(shift.ratio < 1 for shift in _after(trend, lasting[-1], trend.possible))
    if _is_back(trend, first, trend.levels_us[-1]) or (
        may_be_faster and _is_back(trend, first, trend.runs[-1].time_us)
    ):
        words = f"Got {describe_change(largest.ratio)}, and may be back{edits}"
        return State(Category.MAY_BE_SLOWER, words, since, largest, largest.ratio)
    ratio = trend.levels_us[-1] / first.previous_us
    words = f"Still {describe_change(ratio)}{edits}"
    if len(lasting) > 1:
        words += f", after {len(lasting)} slowdowns. The largest was {describe_change(largest.ratio)}"
    return State(Category.SLOWER, words, since, largest, ratio)


def state_of(trend: Trend) -> State:
    if trend.failures:
        return State(Category.FAILS, "Fails", trend.failures[0])
    # What only uncommitted edits did has gone with them.
    shifts = [shift for shift in in_order(trend, trend.shifts) if trend.sightings[-1].dirty or not shift.dirty]
    slowdowns = [shift for shift in shifts if shift.ratio > 1]
    if lasting := [shift for shift in slowdowns if not undone_by(trend, shift)]:
        return _slower(trend, lasting)
    if possible := [shift for shift in trend.possible if shift.ratio > 1]:
        worst = max(possible, key=lambda shift: shift.ratio)
        words = f"May have got {describe_change(worst.ratio)}"
        return State(Category.MAY_BE_SLOWER, words, sighting_of(trend, worst.run), worst, worst.ratio)
    if slowdowns:
        last = slowdowns[-1]
        words = f"No longer slower. It got {describe_change(last.ratio)}"
        return State(Category.RECOVERED, words, sighting_of(trend, last.run), last)
    if shifts:
        largest = min(shifts, key=lambda shift: shift.ratio)
        words = f"Got {describe_change(largest.ratio)}"
        if len(shifts) > 1:
            words += f", the largest of {len(shifts)} gains"
        return State(Category.FASTER, words, sighting_of(trend, largest.run), largest)
    if trend.doubt:
        return State(Category.UNKNOWN, "Cannot tell whether the time changed")
    return State(Category.STEADY, "Steady, but for uncommitted edits" if trend.shifts else "Steady")

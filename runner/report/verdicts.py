"""Verdicts in words, for every format. A ratio is always the new time over the old."""

from collections import Counter
from collections.abc import Sequence

from runner.report.tables import Column
from runner.results.folder import Run
from runner.results.verdicts import Verdict, worst_first
from runner.textfiles import printable
from runner.units import counted, format_time


def format_ratio(ratio: float) -> str:
    return f"{ratio:.3f}×" if 0.1 <= ratio < 10 else f"{ratio:.3g}×" if ratio < 1 else f"{ratio:,.1f}×"


def verdicts_in(runs: Sequence[Run]) -> list[Verdict] | None:
    """Those of each `ab` among the runs, once. None where there is none."""
    found = {run.path.parent: run.verdicts for run in runs if run.verdicts is not None}
    return [verdict for verdicts in found.values() for verdict in verdicts] if found else None


def names_of(verdicts: Sequence[Verdict]) -> list[str]:
    several = len({found.device for found in verdicts}) > 1
    return [printable(f"{found.case} on {found.device}" if several else found.case) for found in verdicts]


def _interval(found: Verdict) -> str:
    return f"{format_ratio(found.low)} to {format_ratio(found.high)}" if found.low and found.high else ""


def remarks_on(found: Verdict) -> str:
    remarks = []
    if found.verdict == "inconclusive" and found.detectable:
        remarks.append(f"the smallest change that could have been seen is {found.detectable:.1%}")
    elif found.verdict == "inconclusive" and found.low is None:
        remarks.append("too few rounds to see any change")
    return "; ".join(filter(None, [*remarks, found.reason]))


def describe(found: Verdict) -> str:
    if found.ratio is None or found.old_us is None or found.new_us is None:
        return found.reason or ""
    text = f"{format_time(found.old_us)} -> {format_time(found.new_us)}, {format_ratio(found.ratio)}"
    text += f" ({interval})" if (interval := _interval(found)) else ""
    return "; ".join(filter(None, [f"{text}, {counted(found.rounds, 'round')}", remarks_on(found)]))


def count_verdicts(verdicts: Sequence[Verdict]) -> str:
    counts = [f"{count} {word}" for word, count in Counter(found.verdict for found in worst_first(verdicts)).items()]
    if all(found.ratio is None for found in verdicts):
        counts.append("no case was measured on both sides")
    return ", ".join(counts)


def verdict_columns(verdicts: Sequence[Verdict]) -> list[Column]:
    columns = [
        Column("verdict", [found.verdict for found in verdicts], numeric=False),
        Column("case", names_of(verdicts), numeric=False),
        Column("old", [format_time(found.old_us) if found.old_us else "" for found in verdicts]),
        Column("new", [format_time(found.new_us) if found.new_us else "" for found in verdicts]),
        Column("ratio", [format_ratio(found.ratio) if found.ratio else "" for found in verdicts]),
        Column("interval", [_interval(found) for found in verdicts]),
        Column("rounds", [str(found.rounds or "") for found in verdicts]),
        Column("remarks", [printable(remarks_on(found)[:300]) for found in verdicts], numeric=False),
    ]
    return [column for column in columns if any(column.cells)]

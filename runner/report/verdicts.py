"""Verdicts in words, for every format. A ratio is always the new time over the old."""

from collections import Counter
from collections.abc import Sequence

from runner.metrics import format_memory
from runner.report.tables import Column, describe_change, filled
from runner.results.folder import Run
from runner.results.verdicts import Verdict, worst_first
from runner.textfiles import printable
from runner.units import counted, format_time

_LONGEST_REMARKS = 300
_HARD_TO_READ = 0.5  # a smaller ratio is also given in words


def is_slowdown(speedup: float) -> bool:
    """Whether a speed-up would be shown as less than 1, so that it is better told as so many times slower."""
    return round(speedup, 2) < 1


def format_ratio(ratio: float) -> str:
    if 0.1 <= ratio < 10:
        return f"{ratio:.3f}×"
    return f"{ratio:.3g}×" if ratio < 1 else f"{ratio:,.1f}×"


def verdicts_in(runs: Sequence[Run]) -> list[Verdict] | None:
    """The verdicts of each `ab` among the runs, once. None where there is no `ab`."""
    by_folder = {run.path.parent: run.verdicts for run in runs if run.verdicts is not None}
    return [verdict for verdicts in by_folder.values() for verdict in verdicts] if by_folder else None


def names_of(verdicts: Sequence[Verdict]) -> list[str]:
    """Name each verdict by its case, and by its device too where there are several."""
    several = len({verdict.device for verdict in verdicts}) > 1
    return [printable(f"{verdict.case} on {verdict.device}" if several else verdict.case) for verdict in verdicts]


def _interval(verdict: Verdict) -> str:
    return f"{format_ratio(verdict.low)} to {format_ratio(verdict.high)}" if verdict.low and verdict.high else ""


def _memory(verdict: Verdict) -> str:
    if verdict.memory_ratio is None or verdict.old_bytes is None or verdict.new_bytes is None:
        return ""
    sizes = f"{format_memory(verdict.old_bytes)} -> {format_memory(verdict.new_bytes)}"
    return f"{format_ratio(verdict.memory_ratio)} ({sizes})"


def _remarks(verdict: Verdict) -> str:
    """A large gain in words, or why a verdict is inconclusive, and then its own reason."""
    remarks = []
    if verdict.verdict == "faster" and verdict.ratio and verdict.ratio < _HARD_TO_READ:
        remarks.append(describe_change(verdict.ratio))
    if verdict.verdict == "inconclusive" and verdict.detectable:
        remarks.append(f"the smallest change that could have been seen is {verdict.detectable:.1%}")
    elif verdict.verdict == "inconclusive" and verdict.low is None:
        remarks.append("too few rounds to see any change")
    return "; ".join(filter(None, [*remarks, verdict.reason]))


def describe(verdict: Verdict) -> str:
    """A verdict's times, ratio, interval, rounds, memory and remarks, in one line."""
    if verdict.ratio is None or verdict.old_us is None or verdict.new_us is None:
        return verdict.reason or ""
    text = f"{format_time(verdict.old_us)} -> {format_time(verdict.new_us)}, {format_ratio(verdict.ratio)}"
    if interval := _interval(verdict):
        text += f" ({interval})"
    memory = f"memory {_memory(verdict)}" if _memory(verdict) else ""
    return "; ".join(filter(None, [f"{text}, {counted(verdict.rounds, 'round')}", memory, _remarks(verdict)]))


def count_verdicts(verdicts: Sequence[Verdict]) -> str:
    """Count the verdicts by their word, the worst first, as in `1 slower, 4 same`."""
    by_word = Counter(verdict.verdict for verdict in worst_first(verdicts))
    counts = [f"{count} {word}" for word, count in by_word.items()]
    if all(verdict.ratio is None for verdict in verdicts):
        counts.append("no case could be compared")
    n_failed = sum(verdict.memory_failure is not None for verdict in verdicts)
    return ", ".join(counts) + (f"; fail_on=memory fails {counted(n_failed, 'case')}" if n_failed else "")


def _shortened(remarks: str) -> str:
    """Cut long remarks in the middle, since the last often says what decided the verdict."""
    if len(remarks) <= _LONGEST_REMARKS:
        return remarks
    half = _LONGEST_REMARKS // 2
    return f"{remarks[:half].rsplit(' ', 1)[0]} ... {remarks[-half:].split(' ', 1)[-1]}"


def verdict_columns(verdicts: Sequence[Verdict]) -> list[Column]:
    """The columns of a table of verdicts, without those that would be empty."""
    columns = [
        Column("verdict", [verdict.verdict for verdict in verdicts], numeric=False),
        Column("case", names_of(verdicts), numeric=False),
        Column("old", [format_time(verdict.old_us) if verdict.old_us else "" for verdict in verdicts]),
        Column("new", [format_time(verdict.new_us) if verdict.new_us else "" for verdict in verdicts]),
        Column("ratio", [format_ratio(verdict.ratio) if verdict.ratio else "" for verdict in verdicts]),
        Column("interval", [_interval(verdict) for verdict in verdicts]),
        Column("rounds", [str(verdict.rounds or "") for verdict in verdicts]),
        Column("memory", [_memory(verdict) for verdict in verdicts]),
        Column("remarks", [printable(_shortened(_remarks(verdict))) for verdict in verdicts], numeric=False),
    ]
    return filled(columns)

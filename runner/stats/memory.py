"""Compare the peak memory of a case's two sides, and say where `fail_on=memory` fails it."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from runner.results.records import Result
from runner.results.verdicts import Verdict
from runner.stats.verdict import with_remarks

_GROWTH, _GROWTH_BYTES = 0.10, 2**20  # a failure takes both
_LEAKING_CALLS = 100  # what a call keeps is judged as the growth over so many
_FLOOR_BYTES = 2**16  # below this a figure is mostly the interpreter's own, and it may be 0
_TORCHS, _HOSTS = "memory_bytes", "host_memory_bytes"


def _is_growth(old_bytes: float, new_bytes: float) -> bool:
    return new_bytes - old_bytes > max(_GROWTH * old_bytes, _GROWTH_BYTES)


@dataclass(frozen=True)
class _Readings:
    """Each side's peaks in one memory, in bytes. Each is from a process of its own."""

    old: list[float]
    new: list[float]

    @property
    def medians(self) -> tuple[int, int]:
        return round(statistics.median(self.old)), round(statistics.median(self.new))

    @property
    def seems_grown(self) -> bool:
        return _is_growth(*self.medians)

    @property
    def has_grown(self) -> bool:
        """Whether the growth is beyond the spread of each side, whose peak may depend on how its threads meet."""
        return self.seems_grown and min(self.new) > max(self.old)


def _readings(old: Sequence[Result], new: Sequence[Result], names: Collection[str]) -> _Readings | None:
    """The largest of some metrics, in each result that has them all. None if a side has no such result."""
    sides = [
        [max(result.metrics[name] for name in names) for result in side if result.metrics.keys() >= set(names)]
        for side in (old, new)
    ]
    return _Readings(*sides) if all(sides) else None


def _is_on_cpu(results: Sequence[Result]) -> bool:
    return all(result.device == "cpu" for result in results)


def _telling_readings(old: Sequence[Result], new: Sequence[Result]) -> _Readings | None:
    """The readings that a verdict shows. For a GPU case they are the GPU's, unless only the host's have grown."""
    if _is_on_cpu([*old, *new]):
        choices = (_readings(old, new, names) for names in ((_HOSTS, _TORCHS), (_HOSTS,), (_TORCHS,)))
        return next(filter(None, choices), None)
    memories = filter(None, (_readings(old, new, [name]) for name in (_TORCHS, _HOSTS)))
    return max(memories, key=lambda readings: (readings.has_grown, readings.seems_grown), default=None)


def _why_unknown(old: Sequence[Result], new: Sequence[Result]) -> str | None:
    """Say why some of the memory that the code can use is not known."""
    for name, side in (("A", old), ("B", new)):
        whys = [why for result in side if (why := result.method.get("no_host_memory"))]
        if whys and not any(_HOSTS in result.metrics for result in side):
            return f"on side {name}, {whys[0]}"
    return None


def _kept_bytes(results: Sequence[Result]) -> list[int]:
    return [result.method.get("kept_bytes", 0) for result in results if _HOSTS in result.metrics] or [0]


def seems_grown(old: Sequence[Result], new: Sequence[Result]) -> bool:
    """Whether the peak memory of these measurements is larger on the new side, by enough to fail."""
    readings = _telling_readings(old, new)
    return bool(readings and readings.seems_grown)


def with_memory(verdict: Verdict, old: Sequence[Result], new: Sequence[Result], is_gated: bool) -> Verdict:
    """Add the peak memory of the sides' measurements to a verdict that has times. `is_gated` is fail_on=memory."""
    if verdict.ratio is None:
        return verdict
    readings, why = _telling_readings(old, new), _why_unknown(old, new)
    if readings is None:
        why = why or "a side has no figure for it"
    else:
        old_bytes, new_bytes = readings.medians
        ratio = max(new_bytes, _FLOOR_BYTES) / max(old_bytes, _FLOOR_BYTES)
        verdict = replace(verdict, memory_ratio=ratio, old_bytes=old_bytes, new_bytes=new_bytes)
    kept = [statistics.median(_kept_bytes(side)) for side in (old, new)]
    if _readings(old, new, [_HOSTS]) and _is_growth(*(_LEAKING_CALLS * size for size in kept)):
        leak = f"side B keeps {kept[1]:,.0f} bytes more after each call, and side A {kept[0]:,.0f}"
        if is_gated:
            return with_remarks(replace(verdict, memory_failure="grew"), [f"fail_on=memory: {leak}"])
        verdict = with_remarks(verdict, [leak])
    if not is_gated:
        return with_remarks(verdict, [f"peak memory is not fully known: {why}"] if why and readings else [])
    if readings and readings.has_grown:
        failure = f"peak memory grew by over {_GROWTH:.0%} and {_GROWTH_BYTES // 2**20} MiB"
        return with_remarks(replace(verdict, memory_failure="grew"), [f"fail_on=memory: {failure}"])
    if why:
        return with_remarks(replace(verdict, memory_failure="unknown"), [f"fail_on=memory: it is unknown, since {why}"])
    if seems_grown(old, new):
        return with_remarks(verdict, ["peak memory varies between processes by more than it grew"])
    if _is_on_cpu([*old, *new]) and not _readings(old, new, [_HOSTS]):
        return with_remarks(verdict, ["only torch's memory is compared, since a run has no other figure"])
    return verdict

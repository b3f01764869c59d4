"""What one rank hands back, before the ranks are put together."""

from typing import Any

from runner.results.records import Metrics, Record


class Measurement(Record):
    wrong: str | None = None  # how the check failed on this rank
    checked: bool = False
    times_us: list[float] = []  # per call, one for each sample; empty on a rank outside the subgroup
    throttled: list[int] = []
    profiled_time_us: float | None = None
    work: Metrics = {}  # bytes, flops and items per call; for a collective, size_bytes and ranks
    peak_bytes_per_s: float | None = None
    metrics: Metrics = {}  # stored as they are: memory_bytes, host_time_us, registers, sm_clock_mhz and so on
    method: dict[str, Any] = {}
    warnings: list[str] = []


class TraceCount(Record):
    calls: int
    expected: int | None
    counted: int
    durations_us: dict[str, list[float]]


class Observation(Record):
    """What the passes after the timing found."""

    counters: Metrics = {}  # by the name that was asked for
    trace: TraceCount | None = None
    warnings: list[str] = []

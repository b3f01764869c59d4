"""The interfaces on either side of the GPU timers: what they ask of a GPU, and the stopwatch that each of them is.

Nothing behind `Gpu` decides anything, so a simulated one can stand in. cuda.py has the real one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from runner.errors import KernrigError
from runner.results.records import Method
from runner.results.warnings import CaseWarning
from runner.worker.device import Timed

GATE_TIMEOUT_S = 1.0  # then it opens by itself, or code that waits for the GPU would wait for ever


class TimerError(KernrigError):
    """The timer that was asked for cannot give a true number."""


class NoGate(Exception):
    """The launch gate cannot be used. The text says why, and the cure."""


class Event(Protocol):
    """A CUDA event."""

    def record(self) -> None:
        """Queue the event on the shared stream."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "Event", /) -> float:
        """The milliseconds from this event to `end`."""


class Gate(Protocol):
    """The launch gate, which keeps the GPU from starting until the host has queued a whole batch."""

    def closed(self, timeout_s: float = GATE_TIMEOUT_S) -> AbstractContextManager[None]:
        """Hold work on any stream until the block is left, however it is left, or until the timeout."""


class Activity(NamedTuple):
    """A kernel, copy or memset, on the GPU's own clock."""

    start_ns: int
    end_ns: int


class Records(NamedTuple):
    """CUPTI's records of some work."""

    activities: list[Activity]
    is_whole: bool | None  # None where there is no way to tell whether some were lost


class Reading(NamedTuple):
    """One reading of a GPU's sensors through NVML. What the GPU does not tell is None."""

    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    max_sm_clock_mhz: float | None = None
    clock_reasons: int | None = None
    second_power_w: float | None = None  # the mean of the last second, where the power of the moment is not told


class Sensors(Protocol):
    """A GPU's clocks, power and temperature, and the count of other processes on it."""

    def read(self) -> Reading: ...

    def other_processes(self) -> int: ...


class Gpu(Protocol):
    """The operations that the timers need of a GPU."""

    @property
    def sensors(self) -> Sensors | None: ...

    def clock_ns(self) -> int:
        """The host's clock."""

    def spin(self, time_us: float) -> None:
        """Let the host's time pass without giving up the core."""

    def event(self) -> Event: ...

    def gate(self) -> Gate:
        """The launch gate. Raises NoGate if it cannot be used."""

    def synchronize(self) -> None:
        """Wait for every stream."""

    def join_streams(self) -> bool:
        """Make the shared stream wait for all that is queued on the others, and tell whether the driver can."""

    def flush_l2(self) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """Capture what `work` queues on the shared stream as a graph, and give what replays it. None if it is empty."""

    def activities(self, work: Callable[[], None]) -> Records:
        """Run `work` to its end, and give CUPTI's records of it."""

    def reset_peak_memory(self) -> None: ...

    def peak_memory_bytes(self) -> int: ...


class BatchTime(NamedTuple):
    """The times of one batch, not yet divided by its calls."""

    device_us: float
    host_us: float | None = None  # spent inside the calls
    stray_us: float = 0.0  # waiting for the rest of the device once the shared stream had finished
    gated: bool = False
    event_pairs: int = 1
    records_per_call: float = 0.0
    has_all_records: bool | None = True


class MethodReport(NamedTuple):
    """How a stopwatch really timed its batches, and its warnings about them."""

    method: Method
    warnings: list[CaseWarning]


class Stopwatch(Protocol):
    """One way of timing a batch, on a device that is idle before and after."""

    @property
    def max_batch(self) -> int | None: ...

    def time_batch(self, batch: int) -> BatchTime: ...

    def report(self, timings: list[BatchTime]) -> MethodReport:
        """Report on the batches that count as samples."""


def prepare_calls(gpu: Gpu, timed: Timed, cold: bool) -> None:
    """Reset the inputs and flush L2, where either is due, and leave the device idle."""
    if timed.reset:
        timed.reset()
    if cold:
        gpu.flush_l2()  # after the reset, which leaves its tensors in the cache
    gpu.synchronize()


def make_calls(timed: Timed, calls: int) -> None:
    """Make a batch of calls, and wait for any operations that they overlap."""
    call = timed.call
    for _ in range(calls):
        call()
    if timed.drain:
        timed.drain()


def add_up(timings: list[BatchTime]) -> BatchTime:
    """The times of a batch that was timed in parts."""
    if len(timings) == 1:
        return timings[0]
    return BatchTime(
        device_us=sum(timing.device_us for timing in timings),
        host_us=None if timings[0].host_us is None else sum(timing.host_us or 0 for timing in timings),
        stray_us=sum(timing.stray_us for timing in timings),
        gated=all(timing.gated for timing in timings),
        event_pairs=sum(timing.event_pairs for timing in timings),
        records_per_call=sum(timing.records_per_call for timing in timings) / len(timings),
        has_all_records=next((timing.has_all_records for timing in timings if not timing.has_all_records), True),
    )

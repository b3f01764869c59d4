"""The little that the timers ask of a GPU. Nothing behind it decides anything, so a simulated one can stand in."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from runner.errors import KernrigError

GATE_TIMEOUT_S = 1.0


class TimerError(KernrigError):
    """The timer that was asked for cannot give a true number."""


class NoGate(Exception):
    """Why there is no launch gate, and the cure."""


class Event(Protocol):
    def record(self) -> None:
        """Queue it on the shared stream."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "Event", /) -> float:
        """Milliseconds."""


class Gate(Protocol):
    def closed(self) -> AbstractContextManager[None]:
        """Holds work on any stream until the block is left, however it is left, or for GATE_TIMEOUT_S at most."""


class Activity(NamedTuple):
    """A kernel, copy or memset, on the GPU's own clock."""

    start_ns: int
    end_ns: int


class Reading(NamedTuple):
    """From NVML. What the GPU does not tell is None."""

    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    max_sm_clock_mhz: float | None = None
    clock_reasons: int | None = None
    second_power_w: float | None = None  # the mean of the last second, where the power of the moment is not told


class Sensors(Protocol):
    def read(self) -> Reading: ...

    def other_processes(self) -> int: ...


class Gpu(Protocol):
    @property
    def sensors(self) -> Sensors | None: ...

    def clock_ns(self) -> int:
        """The host's."""

    def spin(self, time_us: float) -> None:
        """Let the host's time pass without giving up the core."""

    def event(self) -> Event: ...

    def gate(self) -> Gate:
        """Raises NoGate."""

    def synchronize(self) -> None:
        """Wait for every stream."""

    def flush_l2(self) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """What `work` queues on the shared stream as a graph, and the function that replays it. None if empty."""

    def activities(self, work: Callable[[], None]) -> list[Activity]:
        """Run `work` to its end, and give CUPTI's records of it."""

    def reset_peak_memory(self) -> None: ...

    def peak_memory_bytes(self) -> int: ...

"""What a GPU's timers have in common."""

from typing import NamedTuple, Protocol

from runner.results.records import Method
from runner.results.warnings import CaseWarning
from runner.worker.devices.base import Timed


class Lap(NamedTuple):
    """One batch, not yet divided by its calls."""

    device_us: float
    host_us: float | None = None  # spent inside the calls
    stray_us: float = 0.0  # waiting for the rest of the device once the shared stream had finished
    gated: bool = False
    brackets: int = 1  # pairs of events
    records_per_call: float = 0.0


class Findings(NamedTuple):
    method: Method
    warnings: list[CaseWarning]


class Watch(Protocol):
    """One way of timing a batch, on a device that is idle before and after."""

    @property
    def max_batch(self) -> int | None: ...

    def lap(self, batch: int) -> Lap: ...

    def findings(self, laps: list[Lap]) -> Findings: ...


def make_calls(timed: Timed, calls: int) -> None:
    call = timed.call
    for _ in range(calls):
        call()
    if timed.drain:
        timed.drain()


def total(laps: list[Lap]) -> Lap:
    """A batch that was timed in parts."""
    if len(laps) == 1:
        return laps[0]
    return Lap(
        device_us=sum(lap.device_us for lap in laps),
        host_us=None if laps[0].host_us is None else sum(lap.host_us or 0 for lap in laps),
        stray_us=sum(lap.stray_us for lap in laps),
        gated=all(lap.gated for lap in laps),
        brackets=sum(lap.brackets for lap in laps),
        records_per_call=min(lap.records_per_call for lap in laps),
    )

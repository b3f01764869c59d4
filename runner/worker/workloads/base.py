"""What a kind of benchmark supplies. Deadlines, sampling, profile mode and storage are the same for all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runner.config.schema import Benchmark
from runner.results.records import Metrics
from runner.worker.devices.base import Device, Timed
from runner.worker.team import Team


@dataclass(frozen=True)
class Context:
    benchmark: Benchmark
    names: dict[str, Any]  # axes, `let`, device_type and sm_count
    seed: int
    device: Device
    team: Team
    profiling: bool = False


@dataclass(frozen=True)
class Workload:
    """Building one never calls the code under test: profile mode promises an exact number of calls."""

    timed: Timed
    check: Callable[[], str | None] | None  # makes one call, and says what is wrong with its answer
    work: Metrics
    metrics: Callable[[], Metrics] = dict  # read after the timing: registers and the like
    takes_part: bool = True  # false on a rank outside the subgroup
    default_batch: int | None = None
    events_per_call: int | None = None  # collective events that a trace must show
    delays_us: list[float] = field(default_factory=list)  # a straggler's wait in each call: not part of its own time
    method: dict[str, Any] = field(default_factory=dict)


def call_once(timed: Timed, context: Context) -> None:
    """One unmeasured call, waited for."""
    timed.call()
    if timed.drain:
        timed.drain()
    context.device.synchronize()

"""What a kind of benchmark supplies. Deadlines, checks, sampling, profile mode and storage are the same for all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning
from runner.worker.devices.base import Timed
from runner.worker.workloads.bits import Tensors
from runner.worker.workloads.context import Context
from runner.worker.workloads.modules import Bound
from runner.worker.workloads.tensors import Inputs


@dataclass(frozen=True)
class Workload:
    """Building one never calls the code under test: profile mode promises an exact number of calls."""

    timed: Timed
    inputs: Inputs | None = None  # with these, the benchmark's `check` is made
    own_check: Callable[[], str | None] | None = None  # without them: calls the code, and says what is wrong
    restore: Callable[[], None] = lambda: None  # before a checked call: what calls change beside the tensors
    set_up: Callable[[], Callable[[], object]] | None = None  # makes the call anew, if it may hold on to values
    tunes: bool = False  # the first call runs the code many times over, so its answer does not count
    work: Metrics = field(default_factory=dict)
    metrics: Callable[[], Metrics] = dict  # read after the timing: registers and the like
    extras: dict[str, Timed] = field(default_factory=dict)  # timed too, for the kind's rates
    takes_part: bool = True  # false on a rank outside the subgroup
    uses_torch: bool = False  # so torch's settings, such as TF32, bear on it
    default_batch: int | None = None
    events_per_call: int | None = None  # collective events that a trace must show
    delays_us: list[float] = field(default_factory=list)  # a straggler's wait in each call: not part of its own time
    method: Method = field(default_factory=Method)
    warnings: Callable[[], list[CaseWarning]] = list  # read after the timing too
    before_timing: Callable[[], None] = lambda: None  # the first calls are over
    late_method: Callable[[], Method] = Method  # read after the timing too
    on: Callable[[Tensors], Bound] | None = None  # the same code on other tensors, which may be of another dtype
    make_module: Callable[[Context[Any], Any], torch.nn.Module] | None = None  # for a reference that is a class


def call_once(timed: Timed, context: Context[Any]) -> None:
    """One unmeasured call, waited for."""
    timed.call()
    if timed.drain:
        timed.drain()
    context.device.synchronize()


def in_turn(*steps: Callable[[], object] | None) -> Callable[[], None]:
    present = [step for step in steps if step]

    def take_them() -> None:
        for step in present:
            step()

    return take_them

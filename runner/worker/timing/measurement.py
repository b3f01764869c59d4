"""Measuring one case on one rank.

The samples are taken again where the first ones prove not to be of the work that was meant: the code works on another
stream, or its calls change their inputs, so that the timing is of other data than the first call met.
"""

import contextlib
import enum
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from runner.protocol import Task
from runner.results.measurement import Measurement
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.context import Context
from runner.worker.device import Timed, Timer
from runner.worker.inputs.bits import strided_sample
from runner.worker.inputs.memory import has_room
from runner.worker.inputs.tensors import Inputs
from runner.worker.timing.interleave import TurnTaking
from runner.worker.timing.sampler import Sampled, Sampler
from runner.worker.torch_internals import peak_allocated_bytes
from runner.worker.workload import Workload, in_sequence

_CALLS_TO_SPARE = 10  # before the deadline
_APART, _APART_US = 1.1, 1.0
_PAIRS = (3, 5, 25)  # before the times count as alike; at least and at most before they count as different
_LONG_US = 20_000.0  # one such call is measured well enough
_SPENT_S = 0.5
_SAMPLED = 4096
_SPOILED = 0.05


class Drift(enum.Enum):
    HARMLESS = enum.auto()
    SPOILS_VALUES = enum.auto()  # they run off to infinity or zero, past slow denormals, and cost a GPU less power
    CHANGES_TIME = enum.auto()
    UNKNOWN = enum.auto()  # there is no room to find out


def _odd_share(inputs: Inputs, names: list[str]) -> list[float]:
    """How much of each tensor is infinite, NaN, denormal or zero."""
    shares = []
    for tensor in map(inputs.reachable().__getitem__, names):
        if tensor.is_floating_point() or tensor.is_complex():
            sizes = strided_sample(tensor.detach(), _SAMPLED).cpu().to(torch.complex128).abs()
            shares.append(1 - float((sizes.isfinite() & (sizes >= torch.finfo(tensor.dtype).tiny)).double().mean()))
    return shares


def _differ(slow_us: float, fast_us: float) -> bool:
    return slow_us > _APART * fast_us + _APART_US


def _changes_time(timed: Timed, context: Context[Any], states: list[Callable[[], None]]) -> bool:
    """Single calls from each state in turn, which meet the same caches and the same machine."""
    groups, began_s = context.groups, time.monotonic()
    timer = context.device.timer(timed, "auto", context.benchmark.measure.cache, 1)
    times_us: list[list[float]] = [[] for _ in states]
    try:
        for pairs in range(1, _PAIRS[2] + 1):
            for restore, found in zip(states, times_us, strict=True):
                restore()
                groups.line_up()
                found += groups.largest([timer.sample(1)])
            fast, slow = sorted(times_us, key=min)
            if not _differ(min(slow), min(fast)) and (pairs >= _PAIRS[0] or min(fast) > _LONG_US):
                return False
            if pairs >= _PAIRS[1] and context.any_rank(time.monotonic() - began_s > _SPENT_S):
                break
    finally:
        timer.close()
    return _differ(min(slow), statistics.median(fast))


def judge_drift(timed: Timed, inputs: Inputs, names: list[str]) -> Drift:
    """`names` were changed by the calls so far, on this rank. Afterwards the tensors are as they began."""
    context, reachable = inputs.context, inputs.reachable()
    needed_bytes = 2 * sum(reachable[name].nbytes for name in names)
    if context.any_rank(not has_room(context.device.name, needed_bytes, context.groups.size)):
        return Drift.UNKNOWN
    odd_at_last = _odd_share(inputs, names)
    drifted = inputs.restorer(names) or (lambda: None)
    inputs.refill()
    changes_time = _changes_time(timed, context, [drifted, inputs.restorer(names) or (lambda: None)])
    odd_after_one_call = _odd_share(inputs, names)
    inputs.refill()
    if changes_time:
        return Drift.CHANGES_TIME
    spoiled = any(last - first > _SPOILED for last, first in zip(odd_at_last, odd_after_one_call, strict=True))
    return Drift.SPOILS_VALUES if context.any_rank(spoiled) else Drift.HARMLESS


def _without_delays(times_us: list[float], batch: int, delays_us: list[float]) -> list[float]:
    """A straggler's sleep is lateness, which shows in the other ranks' times and not in its own."""
    if not delays_us:
        return times_us
    slept = np.reshape(delays_us[-len(times_us) * batch :], (len(times_us), batch)).mean(axis=1)
    return [max(time - float(delay), 1e-3) for time, delay in zip(times_us, slept, strict=True)]


class CaseTiming:
    def __init__(
        self, workload: Workload, timed: Timed, context: Context[Any], task: Task, spare_bytes: int = 0
    ) -> None:
        """`spare_bytes` is what the check holds on the device."""
        self._spare_bytes = spare_bytes
        self.timed = timed  # as the samples that count were taken
        self._workload, self._context, self._batch, self._turns = workload, context, task.batch, task.turns
        self._full_budget_s = task.full_budget_s
        self._timer: str = context.benchmark.measure.timer
        self._method = Method()
        self._warnings: list[CaseWarning] = []

    @contextlib.contextmanager
    def _timer_for(self, timed: Timed) -> Iterator[Timer | None]:
        """None on a rank that takes no part."""
        context, measure = self._context, self._context.benchmark.measure
        context.groups.meet()  # a GPU timer makes calls of its own, and the check takes some ranks longer
        if not self._workload.takes_part:
            yield None
            return
        with contextlib.closing(context.device.timer(timed, self._timer, measure.cache, measure.batch)) as timer:
            yield timer

    def _take(self, timer: Timer | None) -> Sampled:
        measure, default_batch = self._context.benchmark.measure, self._workload.default_batch
        batch = 1 if self.timed.reset else measure.batch or self._batch
        turns, self._turns = self._turns, None  # the other side would not be there for a second set of samples
        if turns is None:
            return Sampler(timer, self._context.groups).run(measure, batch, default_batch, self._full_budget_s)
        with TurnTaking(turns) as taking:
            self._method["in_turns"] = True
            return Sampler(timer, taking, taking.clock).run(measure, batch, default_batch)

    def _sample(self) -> Measurement:
        workload, device = self._workload, self._context.device
        with self._timer_for(self.timed) as timer:
            sampled = self._take(timer)
            times_us = _without_delays(sampled.times_us, sampled.batch, workload.delays_us)
            while self._context.any_rank(timer and timer.needs_trial(len(times_us))):
                if timer:
                    timer.make_trial()
            if timer is None:
                return Measurement()
            report = timer.report(len(times_us))
        metrics = {**report.metrics, **workload.metrics()}
        if workload.inputs and "memory_bytes" in metrics:
            metrics["memory_bytes"] = max(
                0, metrics["memory_bytes"] - workload.inputs.spare_bytes() - self._spare_bytes
            )
        sampling: Method = {"batch": sampled.batch, "stop": sampled.stop, "threads": torch.get_num_threads()}
        return Measurement(
            times_us=times_us,
            idle_us=sampled.idle_us,
            throttled=report.throttled,
            work=workload.work,
            peak_bytes_per_s=device.peak_bytes_per_s,
            metrics=metrics,
            method={**report.method, **sampling},
            warnings=report.warnings,
        )

    def _sample_extra(self, timed: Timed) -> list[float]:
        with self._timer_for(timed) as timer:
            return self._take(timer).times_us

    def _leaves_the_stream(self, measurement: Measurement) -> bool:
        """If so, the host's clock is used from here on, since that waits for the whole device."""
        codes, check = {each.code for each in measurement.warnings}, self._context.benchmark.check
        # Brief work on another stream ends before the stop event, but a right answer shows that it was done.
        strays = "other_stream" in codes or bool("empty_events" in codes and check and check.enabled)
        if self._timer != "auto" or not self._context.any_rank(strays):
            return False
        self._timer, self._method["fallback"] = "host", "no event: the code works on another stream"
        self._warnings.append(warning("timed_by_host"))
        return True

    def _needs_restoring(self, inputs: Inputs, marks: dict[str, bytes]) -> bool:
        """If so, the inputs that the calls change are restored before each from here on."""
        benchmark = self._context.benchmark
        restored = inputs.with_copies(benchmark.reset)
        names = [name for name in inputs.changed_since(marks) if name not in restored]
        if not self._context.any_rank(names):
            return False
        drift = judge_drift(self.timed, inputs, names)
        told = {"names": ", ".join(names), "reset": ", ".join(sorted(inputs.sources_of(names)))}
        if drift is Drift.HARMLESS:
            return False
        if drift is Drift.UNKNOWN or (benchmark.measure.batch or 1) > 1:
            self._warnings += [warning("inputs_drift", **told)] if names else []
            return False
        if drift is Drift.CHANGES_TIME and names:
            self._warnings.append(warning("inputs_restored", **told))
        self.timed = replace(self.timed, reset=in_sequence(inputs.restorer(names), self.timed.reset))
        self._method["restored"] = names
        return True

    def _memory_on_cpu(self, inputs: Inputs, time_us: float) -> Metrics:
        """As on a GPU, the tensors and the most that one call allocates beside them. It takes a call of its own."""
        context = self._context
        is_torchs = self._workload.uses_torch and inputs.arrays == "torch" and context.device.name == "cpu"
        has_time = time.monotonic() + _CALLS_TO_SPARE * time_us / 1e6 < context.deadline_s
        if not (is_torchs and has_time) or context.brief or context.groups.size > 1:
            return {}
        self._workload.restore()
        peak_bytes = peak_allocated_bytes(in_sequence(self.timed.reset, self.timed.call))
        return {} if peak_bytes is None else {"memory_bytes": inputs.bytes_on_device() + peak_bytes}

    def run(self, marks: dict[str, bytes]) -> Measurement:
        """`marks` are those of the inputs before any call."""
        self._workload.before_timing()
        measurement = self._sample()
        if inputs := self._workload.inputs:
            is_on_host = any(tensor.is_cpu for tensor in inputs.tensors.values())
            if is_on_host and measurement.method.get("numa_local") is False:
                self._warnings.append(warning("far_memory", node=measurement.method["numa_node"]))
            reasons = [self._leaves_the_stream(measurement), self._needs_restoring(inputs, marks)]
            measurement = self._sample() if any(reasons) else measurement
            metrics = {**measurement.metrics, **self._memory_on_cpu(inputs, max(measurement.times_us))}
            measurement = measurement.model_copy(update={"metrics": metrics, "arithmetic": inputs.arithmetic()})
        method, warnings = {**measurement.method, **self._method}, [*self._warnings, *measurement.warnings]
        extras = {name: self._sample_extra(timed) for name, timed in self._workload.extras.items()}
        return measurement.model_copy(update={"method": method, "warnings": warnings, "extra_times_us": extras})

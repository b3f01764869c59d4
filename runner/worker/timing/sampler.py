"""A case's samples. They are taken again where the first ones prove not to be of the work that was meant.

Warm-up, batches and stopping. Every decision rests on figures that all ranks share, so all decide alike.
"""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from runner.config.settings import Measure
from runner.protocol import Task
from runner.results.measurement import Measurement
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.stats.samples import COARSE, Clock, drift, find_ticks, median_precision
from runner.worker.context import Context
from runner.worker.device import Timed, Timer
from runner.worker.inputs.tensors import Inputs
from runner.worker.timing.drift import Drift, judge_drift
from runner.worker.timing.interleave import TurnTaking
from runner.worker.torch_internals import peak_allocated_bytes
from runner.worker.workload import Workload, in_sequence

MIN_SAMPLES = 10
MAX_SAMPLES = 100_000
TARGET_SAMPLE_US = 200.0  # long against the clock's own cost, short against the gaps between interruptions
_MAX_BATCH = 2**20
_MAX_GROWTH = 16


class Agreeing(Protocol):
    def line_up(self) -> None: ...
    def largest(self, values: list[float]) -> list[float]: ...


@dataclass(frozen=True)
class Sampled:
    times_us: list[float]  # this rank's
    batch: int
    stop: str  # count, precision, tick, budget or limit
    idle_us: float = 0.0  # how long this rank waited for the others between samples, per call


class Sampler:
    """`timer` is None on a rank that only keeps the others company."""

    def __init__(self, timer: Timer | None, groups: Agreeing, clock: Callable[[], float] = time.perf_counter) -> None:
        self._timer = timer
        self._groups = groups
        self._clock = clock
        self._ticking = Clock.HOST
        self._idle_s: deque[float] = deque(maxlen=100)

    def _take(self, batch: int, count: int, since: float) -> tuple[list[float], list[float], float]:
        """This rank's samples, each sample's slowest rank, and the seconds gone by."""
        own = []
        for number in range(count):
            left_s = self._clock()
            self._groups.line_up()
            if number:
                self._idle_s.append(self._clock() - left_s)
            own.append(self._timer.sample(batch) if self._timer else 0.0)
        *slowest, elapsed_s = self._groups.largest([*own, self._clock() - since])
        return own, slowest, elapsed_s

    def _agree_on_batch(self, batch: int | None, default: int | None) -> tuple[int, int]:
        """The batch to begin with, and the largest to grow to."""
        own_limit = (self._timer.max_batch if self._timer else None) or _MAX_BATCH
        limit = int(-self._groups.largest([-own_limit])[0])
        if batch is not None:
            return (batch, batch) if limit > 1 else (1, 1)
        return (min(default, limit),) * 2 if default else (1, limit)

    def _warm_up(self, warmup: int | float, batch: int, limit: int) -> int:
        """Gives the batch, which grows here until a sample is long enough."""
        if isinstance(warmup, int) and warmup:
            self._groups.line_up()
            if self._timer:
                for _ in range(warmup):
                    self._timer.sample(1)
        duration_s = 0.0 if isinstance(warmup, int) else warmup
        start, elapsed_s, settled = self._clock(), 0.0, batch == limit
        while elapsed_s < duration_s or not settled:
            _, (time_us,), elapsed_s = self._take(batch, 1, start)
            wanted = 2 ** max(0, math.ceil(math.log2(TARGET_SAMPLE_US / max(time_us, 1e-6))))
            grown = max(batch, min(wanted, batch * _MAX_GROWTH, limit))
            batch, settled = grown, grown == batch
        return batch

    def run(
        self, measure: Measure, batch: int | None, default_batch: int | None = None, full_budget_s: float | None = None
    ) -> Sampled:
        """`full_budget_s` replaces a budget that proves too short for the device to settle, or for its ticks."""
        self._ticking = Clock(int(self._groups.largest([self._timer.clock if self._timer else Clock.HOST])[0]))
        batch = self._warm_up(measure.warmup, *self._agree_on_batch(batch, default_batch))
        start = self._clock()
        own, slowest, elapsed_s = self._take(batch, measure.samples or MIN_SAMPLES, start)
        while True:
            if full_budget_s and measure.budget_s <= elapsed_s and self._needs_longer(slowest, batch, elapsed_s):
                measure, full_budget_s = measure.model_copy(update={"budget_s": full_budget_s}), None
            if stop := self._stop(measure, slowest, batch, elapsed_s):
                break
            affordable = math.ceil((measure.budget_s - elapsed_s) * len(own) / max(elapsed_s, 1e-9))
            more, more_slowest, elapsed_s = self._take(
                batch, min(affordable, len(own) // 2, MAX_SAMPLES - len(own)), start
            )
            own += more
            slowest += more_slowest
        return Sampled(own, batch, stop, statistics.median(self._idle_s or [0.0]) * 1e6 / batch)

    def _is_settling(self, elapsed_s: float) -> bool:
        return self._groups.largest([float(self._timer is not None and self._timer.settling(elapsed_s))])[0] > 0

    def _needs_longer(self, samples: list[float], batch: int, elapsed_s: float) -> bool:
        ticks = find_ticks(samples, batch, self._ticking) if self._ticking is not Clock.HOST else None
        return self._is_settling(elapsed_s) or bool(ticks and ticks.resolution_us() > COARSE * ticks.median_us())

    def _moving(self, measure: Measure, samples: list[float], elapsed_s: float) -> bool:
        """A trend counts if it would outgrow the precision within the budget."""
        trend = abs(drift(samples)) * max(1.0, measure.budget_s / max(elapsed_s, 1e-9))
        return self._is_settling(elapsed_s) or trend > measure.precision

    def _stop(self, measure: Measure, samples: list[float], batch: int, elapsed_s: float) -> str | None:
        if measure.samples is not None:
            return "count"
        ticks = find_ticks(samples, batch, self._ticking)
        precision = ticks.precision() if ticks else median_precision(samples)
        if precision <= measure.precision and not self._moving(measure, samples, elapsed_s):
            return "tick" if ticks and ticks.resolution_us() > measure.precision * ticks.median_us() else "precision"
        if elapsed_s >= measure.budget_s:
            return "budget"
        return "limit" if len(samples) >= MAX_SAMPLES else None


_CALLS_TO_SPARE = 10  # before the deadline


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

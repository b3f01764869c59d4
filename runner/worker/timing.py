"""A case's samples. They are taken again where the first ones prove not to be of the work that was meant."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from runner.protocol import Task
from runner.results.measurement import Measurement
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.devices.base import Timed, Timer
from runner.worker.drifting import Drift, judge_drift
from runner.worker.sampling import Sampled, Sampler
from runner.worker.torch_internals import peak_allocated_bytes
from runner.worker.turns import TurnTaking
from runner.worker.workloads.base import Workload, in_turn
from runner.worker.workloads.context import Context
from runner.worker.workloads.tensors import Inputs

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
        context.team.meet()  # a GPU timer makes calls of its own, and the check takes some ranks longer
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
            return Sampler(timer, self._context.team).run(measure, batch, default_batch, self._full_budget_s)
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
        self.timed = replace(self.timed, reset=in_turn(inputs.restorer(names), self.timed.reset))
        self._method["restored"] = names
        return True

    def _memory_on_cpu(self, inputs: Inputs, time_us: float) -> Metrics:
        """As on a GPU, the tensors and the most that one call allocates beside them. It takes a call of its own."""
        context = self._context
        is_torchs = self._workload.uses_torch and inputs.arrays == "torch" and context.device.name == "cpu"
        has_time = time.monotonic() + _CALLS_TO_SPARE * time_us / 1e6 < context.deadline_s
        if not (is_torchs and has_time) or context.brief or context.team.size > 1:
            return {}
        self._workload.restore()
        peak_bytes = peak_allocated_bytes(in_turn(self.timed.reset, self.timed.call))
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

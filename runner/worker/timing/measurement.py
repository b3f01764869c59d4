"""Measuring one case on one rank.

The samples are taken again where the first ones prove not to be of the work that was meant: the code works on another
stream (streams.py), only some calls have a cost (periods.py), or the calls change their state (drift.py).
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from runner.config.settings import Measure
from runner.errors import BadValue
from runner.metrics import RATES
from runner.plan.kind import runs_user_code
from runner.protocol import Task
from runner.results.measurement import Measurement
from runner.results.records import Method
from runner.results.warnings import CaseWarning, warning
from runner.triton_internals import last_interpreted_launch
from runner.worker.context import Context
from runner.worker.device import Timed, Timer
from runner.worker.generators import branch_global_ones
from runner.worker.timing.drift import Drift
from runner.worker.timing.interleave import Interleaver
from runner.worker.timing.memory import CaseMemory
from runner.worker.timing.periods import Period, PeriodFinder
from runner.worker.timing.sampler import MIN_SAMPLES, Sampled, Sampler
from runner.worker.workload import Workload

_SCREEN_WARMUP_S, _SCREEN_BUDGET_S = 0.01, 0.02
_SEARCH_SHARE = 0.2  # of the time to the deadline, which the search for a period may take


def _without_delays(times_us: list[float], batch: int, delays_us: list[float]) -> list[float]:
    """Take an injected straggler's sleep out of its samples. Lateness shows in the other ranks' times, not its own."""
    if not delays_us:
        return times_us
    slept = np.reshape(delays_us[-len(times_us) * batch :], (len(times_us), batch)).mean(axis=1)
    return [max(time_us - float(delay_us), 1e-3) for time_us, delay_us in zip(times_us, slept, strict=True)]


def _screening(measure: Measure) -> Measure:
    """Cut the sampling short, for a figure that only has to find the few candidates that are measured again."""
    warmup = min(measure.warmup, _SCREEN_WARMUP_S) if isinstance(measure.warmup, float) else measure.warmup
    return measure.model_copy(update={"warmup": warmup, "budget_s": min(measure.budget_s, _SCREEN_BUDGET_S)})


class CaseTiming:
    """The timing of one case on this rank. `spare_bytes` is what the check holds on the device."""

    def __init__(
        self, workload: Workload, timed: Timed, context: Context[Any], task: Task, spare_bytes: int = 0
    ) -> None:
        self._spare_bytes = spare_bytes
        self._copies_bytes = 0  # on the device, of state that is restored
        self.timed = timed  # as the samples that count were taken
        self._workload = workload
        self._context = context
        self._batch = task.batch
        self._period = Period(task.period) if task.period else None
        # A kind that sets the batch knows its calls, and the measurement that chose one has already looked.
        self._seeks_period = task.batch is None and workload.default_batch is None
        self._settings = settings = context.benchmark.measure
        if task.is_try_out and isinstance(settings.warmup, float):  # a short one would hide a long period
            self._settings = settings.model_copy(update={"warmup": max(settings.warmup, Measure().warmup)})
        self._is_try_out = task.is_try_out  # the rounds after it are too short to come to a rare call
        self._may_look_further = isinstance(settings.warmup, float) and self._settings.warmup >= Measure().warmup
        self._round = task.round
        self._turns = task.turns
        # It takes longer than many a case, so a run spares it where none of the user's code can allocate there.
        self._measures_host_memory = task.is_try_out or runs_user_code(context.benchmark)
        judged = repr((context.benchmark.require, context.benchmark.metrics))
        if context.benchmark.candidate and not task.is_try_out and "host_memory_bytes" not in judged:
            self._measures_host_memory = False
        self._full_budget_s = task.full_budget_s
        if settings.screen and task.batch is None and not task.is_try_out:
            self._settings = _screening(settings)
            self._full_budget_s = None if context.device.name == "cpu" else settings.budget_s
        self._timer_name: str = context.benchmark.measure.timer
        self._method = Method()
        self._warnings: list[CaseWarning] = []

    @contextlib.contextmanager
    def _open_timer(self, timed: Timed, name: str | None = None) -> Iterator[Timer | None]:
        """Give the device's timer for some code, or None on a rank that takes no part."""
        context, measure = self._context, self._context.benchmark.measure
        context.groups.meet()  # a GPU timer makes calls of its own, and the check takes some ranks longer
        if not self._workload.takes_part:
            yield None
            return
        timer = context.device.timer(timed, name or self._timer_name, measure.cache, measure.batch)
        with contextlib.closing(timer):
            yield timer

    def _run_sampler(self, timer: Timer | None) -> Sampled:
        measure, default_batch = self._settings, self._workload.default_batch
        period = self._period.calls if self._period else None
        batch = 1 if self.timed.reset else (measure.batch or self._batch)
        turns, self._turns = self._turns, None  # the other side would not be there for a second set of samples
        if turns is None:
            return Sampler(timer, self._context.groups).run(measure, batch, default_batch, self._full_budget_s, period)
        with Interleaver(turns) as interleaver:
            self._method["in_turns"] = True
            return Sampler(timer, interleaver, interleaver.clock).run(measure, batch, default_batch, period=period)

    def _find_period(self, timer: Timer | None) -> bool:
        """Find out from a timer's samples whether only some calls have a cost, unless that is known."""
        if self._period or not self._seeks_period:
            return False
        finder = PeriodFinder(timer, self._context.groups)
        if self._may_look_further and self._context.any_rank(self._is_try_out or self._workload.state.counts_calls()):
            finder.look_further(self._search_s())
        self._period = finder.find(self._search_s())
        return self._period is not None

    def _search_s(self) -> float:
        return _SEARCH_SHARE * (self._context.deadline_s - time.monotonic())

    def _avoid_graph_of_uneven_calls(self) -> None:
        """Warm up with direct calls where a graph is asked for, since a replay cannot show that the calls differ."""
        context = self._context
        if self._timer_name != "graph" or context.device.name == "cpu":
            return
        if self._seeks_period and self._workload.uses_torch:
            with self._open_timer(self.timed, "event") as timer:
                Sampler(timer, context.groups).run(self._settings.model_copy(update={"samples": MIN_SAMPLES}), 1)
                self._find_period(timer)
            self._settings = self._settings.model_copy(update={"warmup": 1})
        if self._period:
            self.timed = replace(self.timed, uncapturable="a graph would replay one call, and the calls differ")

    def _measure(self) -> Measurement:
        """Take one set of samples, with the timer's report on them."""
        workload, device = self._workload, self._context.device
        with self._open_timer(self.timed) as timer:
            sampled = self._run_sampler(timer)
            times_us = _without_delays(sampled.times_us, sampled.batch, workload.delays_us)
            while self._context.any_rank(timer and timer.needs_trial(len(times_us))):
                if timer:
                    timer.make_trial()
            report = timer.report(len(times_us)) if timer else None
            is_uneven = self._find_period(timer)
        if is_uneven:
            return self._measure()
        if report is None:
            return Measurement()
        own_metrics = workload.metrics()
        if measured := own_metrics.keys() & {"time_us", "speedup", *RATES}:
            raise BadValue(f"a workload's `metrics` cannot replace {min(measured)}, which kernrig measures")
        metrics = {**report.metrics, **own_metrics}
        if workload.inputs and "memory_bytes" in metrics:
            overhead_bytes = workload.inputs.spare_bytes() + self._spare_bytes + self._copies_bytes
            overhead_bytes += workload.state.spare_bytes(device.name)
            metrics["memory_bytes"] = max(0, metrics["memory_bytes"] - overhead_bytes)
        sampling: Method = {"batch": sampled.batch, "stop": sampled.stop, "threads": torch.get_num_threads()}
        warnings = report.warnings
        if self._period:
            sampling["period"] = self._period.calls
            warnings = [self._period.warning(), *warnings]
        return Measurement(
            times_us=times_us,
            idle_us=sampled.idle_us,
            throttled=report.throttled,
            work=workload.work,
            peak_bytes_per_s=None if self._has_host_tensor else device.peak_bytes_per_s,  # the bus sets that limit
            metrics=metrics,
            method={**report.method, **sampling},
            warnings=warnings,
        )

    @property
    def _has_host_tensor(self) -> bool:
        inputs = self._workload.inputs
        return inputs is not None and any(tensor.is_cpu for tensor in inputs.tensors.values())

    def _measure_extra(self, timed: Timed) -> list[float]:
        with self._open_timer(timed) as timer:
            return self._run_sampler(timer).times_us

    def _fall_back_to_host_timer(self, measurement: Measurement) -> bool:
        """Switch to the host's clock if events miss the code's work, and tell whether that was done.

        The host's clock waits for the whole device.
        """
        codes = {raised.code for raised in measurement.warnings}
        if self._timer_name != "auto" or not self._context.any_rank(codes & {"other_stream", "empty_events"}):
            return False
        self._timer_name = "host"
        self._method["fallback"] = "no event: the code works on another stream or on the host"
        self._warnings.append(warning("timed_by_host"))
        return True

    def _follow_workload(self) -> bool:
        """Time the code as its workload now says, and tell whether that asks for new samples."""
        timed = self._workload.time_again(self.timed)
        self.timed = timed or self.timed
        return self._context.any_rank(timed)

    def _follow(self, drift: Drift) -> None:
        """Time the code from here on with what has been found to need restoring."""
        self.timed, self._copies_bytes = drift.timed, drift.spare_bytes
        if drift.restored:
            self._method["restored"] = drift.restored

    def _with_memory(self, measurement: Measurement, timing_s: float) -> Measurement:
        """Add the figures of memory that take calls of their own."""
        time_us, period = max(measurement.times_us, default=0.0), self._period.calls if self._period else None
        memory = CaseMemory(self._workload, self.timed, self._context, time_us, period)
        metrics = {**measurement.metrics, **memory.of_torch()}
        if self._measures_host_memory:
            of_host, method = memory.of_host(timing_s)
            metrics |= of_host
            self._method |= method
        return measurement.model_copy(update={"metrics": metrics})

    def run(self, marks: dict[str, bytes]) -> Measurement:
        """Measure the case, a second time if the first shows that it must be timed in another way.

        `marks` are the inputs' fingerprints before any call.
        """
        inputs, began_s = self._workload.inputs, time.monotonic()
        drift = Drift(self._workload, inputs, self.timed) if inputs else None
        if drift:
            drift.restore_growth()
            self._follow(drift)
        if self._round:  # or a cost that comes at random would come in the same calls of every round, or in none
            branch_global_ones(self._round)
        self._workload.before_timing()
        self._avoid_graph_of_uneven_calls()
        launch = last_interpreted_launch()
        measurement = self._measure()
        if last_interpreted_launch() is not launch:
            self._method["interpreter"] = True
        if self._fall_back_to_host_timer(measurement) | self._follow_workload():
            measurement = self._measure()
        if inputs and drift:
            if self._has_host_tensor and measurement.method.get("numa_local") is False:
                self._warnings.append(warning("far_memory", node=measurement.method["numa_node"]))
            restores_more = drift.restore_what_matters(self.timed, marks)
            self._follow(drift)
            self._warnings += drift.warnings
            if restores_more:
                measurement = self._measure()
            measurement = measurement.model_copy(update={"arithmetic": inputs.arithmetic()})
        if not self._context.brief:
            measurement = self._with_memory(measurement, time.monotonic() - began_s)
        method = {**measurement.method, **self._method}
        warnings = [*self._warnings, *measurement.warnings]
        extras = {name: self._measure_extra(timed) for name, timed in self._workload.extras.items()}
        return measurement.model_copy(update={"method": method, "warnings": warnings, "extra_times_us": extras})

"""Choosing a GPU's timer, and what goes round each of its samples: resets, the cache and the GPU's health."""

from collections.abc import Callable
from functools import partial
from statistics import median

from runner.results.records import Method, Metrics
from runner.results.warnings import warning
from runner.stats.samples import clock_of
from runner.worker.device import Timed, TimerReport
from runner.worker.timing.cuda_events import (
    EventWatch,
    Findings,
    GraphWatch,
    Lap,
    StreamCheck,
    Watch,
    make_calls,
    synchronises,
    total,
)
from runner.worker.timing.gpu import Activity, Gpu, TimerError
from runner.worker.timing.nvml import Health

_LOADED_SHARE = 0.3  # of the time in which the GPU runs the code
_LOADED_S = 0.5
_ALIKE_LAPS, _ALIKE_S = 10, 0.02


class HostWatch:
    max_batch = None

    def __init__(self, gpu: Gpu, timed: Timed) -> None:
        self._gpu, self._timed = gpu, timed

    def lap(self, batch: int) -> Lap:
        began_ns = self._gpu.clock_ns()
        make_calls(self._timed, batch)
        queued_ns = self._gpu.clock_ns()
        self._gpu.synchronize()
        return Lap((self._gpu.clock_ns() - began_ns) / 1e3, (queued_ns - began_ns) / 1e3)

    def findings(self, laps: list[Lap]) -> Findings:
        return Findings({"timer": "host"}, [])


def busy_ns(activities: list[Activity]) -> int:
    """How long anything ran. Gaps do not count, and what overlaps counts once."""
    busy = reached = 0
    for start_ns, end_ns in sorted(activities):
        busy += max(0, end_ns - max(start_ns, reached))
        reached = max(reached, end_ns)
    return busy


class ActivityWatch:
    max_batch = 64

    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None]) -> None:
        self._gpu, self._timed = gpu, timed
        prepare()
        gpu.activities(partial(make_calls, timed, 1))  # CUPTI can miss the first kernels while it attaches

    def lap(self, batch: int) -> Lap:
        activities = self._gpu.activities(partial(make_calls, self._timed, batch))
        if not (busy := busy_ns(activities)):
            raise TimerError(
                "CUPTI recorded no work on the GPU: the code launches none, or another profiler holds CUPTI. "
                "Stop that profiler, or set measure.timer=event"
            )
        return Lap(busy / 1e3, records_per_call=len(activities) / batch)

    def findings(self, laps: list[Lap]) -> Findings:
        counts = [lap.records_per_call for lap in laps]
        warnings = []
        if min(counts) != max(counts) or not float(counts[0]).is_integer():
            warnings.append(warning("lost_records", least=min(counts), most=max(counts)))
        return Findings({"timer": "cupti", "cupti": True}, warnings)


class GpuTimer:
    def __init__(
        self, gpu: Gpu, timed: Timed, timer: str, cache: str, batch: int | None, facts: Method | None = None
    ) -> None:
        """`facts` are those of the device that belong in a result's method."""
        self._gpu, self._timed, self._facts = gpu, timed, facts or Method()
        self._cold = cache == "cold" or (cache == "auto" and not timed.several_ranks and (batch or 1) == 1)
        self._singly = self._cold or timed.reset is not None
        self._laps: list[tuple[Lap, int]] = []
        self._fallback: tuple[str, str] | None = None  # the timer that was asked for, and why it is not used
        self._streams: StreamCheck | None = None  # events alone can miss a stream
        gpu.reset_peak_memory()  # the check's float64 copies are not the code's
        self._watch: Watch | None = self._choose(timer)
        used = "event" if self._fallback else timer
        self.clock = clock_of({"timer": used, **self._facts})
        self._health = Health(gpu.sensors, gpu.clock_ns)
        self._first_sample_ns = gpu.clock_ns()

    def _choose(self, timer: str) -> Watch:
        gpu, timed = self._gpu, self._timed
        if timer == "host":
            return HostWatch(gpu, timed)
        if timer == "cupti":
            if not timed.several_ranks:
                return ActivityWatch(gpu, timed, self._prepare)
            self._fallback = (timer, "a kernel's duration would hold its wait for other ranks to start CUPTI")
        direct = EventWatch(gpu, timed, self._prepare)
        if timer == "graph":
            # Only the gate notices a wait, and ranks have none.
            reason = "code that waits for the GPU cannot be captured" if synchronises(direct) else timed.uncapturable
            if reason is None:
                self._streams = StreamCheck(direct, for_graph=True)
                return GraphWatch(gpu, timed, self._prepare, direct)
            self._fallback = (timer, reason)
        self._streams = StreamCheck(direct, for_graph=False)
        return direct

    def _prepare(self) -> None:
        if self._timed.reset:
            self._timed.reset()
        if self._cold:
            self._gpu.flush_l2()  # after the reset, which leaves its tensors in the cache
        self._gpu.synchronize()

    @property
    def max_batch(self) -> int | None:
        assert self._watch is not None
        return 1 if self._singly else self._watch.max_batch

    def sample(self, batch: int) -> float:
        assert self._watch is not None
        parts = []
        for calls in [1] * batch if self._singly else [batch]:
            self._prepare()
            parts.append(self._watch.lap(calls))
        lap = total(parts)
        self._laps.append((lap, batch))
        self._health.after_sample()
        return lap.device_us / batch

    def settling(self, elapsed_s: float) -> bool:
        """A power limit lowers the clock only after a while and with no warning, so full load is waited out."""
        busy_us = sum(lap.device_us for lap, _ in self._laps)
        loaded = busy_us > _LOADED_SHARE * (self._gpu.clock_ns() - self._first_sample_ns) / 1e3
        if loaded and elapsed_s < _LOADED_S:
            return True
        # A few samples may all read the same tick by chance, which would pass for precision.
        recent = {round(lap.device_us, 3) for lap, _ in self._laps[-_ALIKE_LAPS:]}
        alike = len(recent) == 1 and elapsed_s < _ALIKE_S
        return alike or self._health.clock_is_moving()

    def needs_trial(self, samples: int) -> bool:
        return self._streams is not None and self._streams.needs_trial([lap for lap, _ in self._laps[-samples:]])

    def make_trial(self) -> None:
        assert self._streams is not None
        self._streams.make_trial()

    def report(self, samples: int) -> TimerReport:
        assert self._watch is not None
        kept = self._laps[-samples:]
        laps = [lap for lap, _ in kept]
        method, warnings = self._watch.findings(laps)
        warnings += self._streams.warnings(laps) if self._streams else []
        method |= self._facts
        method["cache"] = "cold" if self._cold else "warm"
        if self._fallback:
            asked, reason = self._fallback
            method["fallback"] = "; ".join(filter(None, (f"no {asked}: {reason}", method.get("fallback"))))
            warnings.insert(0, warning("timer_fallback", timer=asked, why=reason))
        health = self._health.summary(samples)
        metrics: Metrics = {**health.metrics, "memory_bytes": self._gpu.peak_memory_bytes()}
        if host_times_us := [lap.host_us / batch for lap, batch in kept if lap.host_us]:
            metrics["host_time_us"] = median(host_times_us)
        return TimerReport(method, metrics, warnings + health.warnings, health.throttled)

    def close(self) -> None:
        self._watch = self._streams = None  # a graph that holds NCCL's work must go before its communicator can

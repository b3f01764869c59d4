"""The Timer of a GPU: it chooses a stopwatch, and resets inputs, flushes L2 and reads sensors round each sample.

The stopwatches for the host's clock and for CUPTI are here, and those for events and graphs in cuda_events.py.
"""

from collections.abc import Callable
from functools import partial
from statistics import median, median_low

from runner.results.records import Method, Metrics
from runner.results.warnings import warning
from runner.stats.samples import clock_of
from runner.worker.device import History, OwnTime, Timed, TimerReport
from runner.worker.timing.cuda_events import EventStopwatch, GraphStopwatch
from runner.worker.timing.gpu import (
    Activity,
    BatchTime,
    Gpu,
    MethodReport,
    Stopwatch,
    TimerError,
    add_up,
    make_calls,
    prepare_calls,
)
from runner.worker.timing.nvml import Health
from runner.worker.timing.streams import StreamCheck

_LOADED_SHARE = 0.3  # of the wall time: a GPU that runs the code for longer is under full load
_LOADED_S = 0.5  # how long full load is waited out
_ALIKE_SAMPLES = 10
_ALIKE_S = 0.02  # how long samples that all read the same are distrusted
_RECORDING_TRIES = 3
_NO_RECORDS = (
    "CUPTI recorded no work on the GPU: the code launches none, or another profiler holds CUPTI. "
    "Stop that profiler, or set measure.timer=event"
)


class HostStopwatch:
    """The stopwatch of `timer=host`: the host's clock, until the whole device is idle."""

    max_batch = None

    def __init__(self, gpu: Gpu, timed: Timed) -> None:
        self._gpu, self._timed = gpu, timed

    def time_batch(self, batch: int) -> BatchTime:
        began_ns = self._gpu.clock_ns()
        make_calls(self._timed, batch)
        queued_ns = self._gpu.clock_ns()
        self._gpu.synchronize()
        return BatchTime((self._gpu.clock_ns() - began_ns) / 1e3, (queued_ns - began_ns) / 1e3)

    def report(self, timings: list[BatchTime]) -> MethodReport:
        return MethodReport({"timer": "host"}, [])


def busy_ns(activities: list[Activity]) -> int:
    """How long any of these activities ran. Gaps do not count, and what overlaps counts once."""
    busy = reached = 0
    for start_ns, end_ns in sorted(activities):
        busy += max(0, end_ns - max(start_ns, reached))
        reached = max(reached, end_ns)
    return busy


class CuptiStopwatch:
    """The stopwatch of `timer=cupti`: the time in which CUPTI's records show the GPU busy."""

    max_batch = 64

    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None]) -> None:
        self._gpu, self._timed, self._prepare = gpu, timed, prepare
        prepare()
        gpu.activities(partial(make_calls, timed, 1))  # CUPTI can miss the first kernels while it attaches

    def time_batch(self, batch: int) -> BatchTime:
        for attempt in range(_RECORDING_TRIES):
            if attempt:
                self._prepare()
            activities, is_whole = self._gpu.activities(partial(make_calls, self._timed, batch))
            if is_whole is not False:
                break
        if not (activities or is_whole):
            raise TimerError(_NO_RECORDS)
        busy_us = max(busy_ns(activities), 1) / 1e3
        return BatchTime(busy_us, records_per_call=len(activities) / batch, has_all_records=is_whole)

    def report(self, timings: list[BatchTime]) -> MethodReport:
        counts = [timing.records_per_call for timing in timings]
        if not median_low(counts):
            raise TimerError(_NO_RECORDS)
        warnings = []
        if any(timing.has_all_records is False for timing in timings):
            warnings.append(warning("lost_records", why=f"also when a sample was taken {_RECORDING_TRIES} times"))
        elif timings[0].has_all_records is None and (min(counts) != max(counts) or counts[0] % 1):
            seen = f"{min(counts):g} to {max(counts):g} records a call"
            warnings.append(warning("lost_records", why=f"or the launches vary: without CuPy, {seen} could be either"))
        return MethodReport({"timer": "cupti", "cupti": True}, warnings)


class GpuTimer:
    """The Timer for code on a GPU. `facts` are those of the device that belong in a result's method."""

    def __init__(
        self, gpu: Gpu, timed: Timed, timer: str, cache: str, batch: int | None, facts: Method | None = None
    ) -> None:
        self._gpu, self._timed, self._facts = gpu, timed, facts or Method()
        self._cold = cache == "cold" or (cache == "auto" and not timed.several_ranks and (batch or 1) == 1)
        self._prepare = partial(prepare_calls, gpu, timed, self._cold)
        self._one_call_at_a_time = self._cold or timed.reset is not None
        self._timings: list[tuple[BatchTime, int]] = []  # of each sample, with its batch
        self._fallback: tuple[str, str] | None = None  # the timer that was asked for, and why it is not used
        self._stream_check: StreamCheck | None = None  # events alone can miss a stream
        gpu.reset_peak_memory()  # the check's float64 copies are not the code's
        self._stopwatch: Stopwatch | None = self._choose_stopwatch(timer)
        used = "event" if self._fallback else timer
        self.clock = clock_of({"timer": used, **self._facts})
        self._health = Health(gpu.sensors, gpu.clock_ns)
        self._first_sample_ns = gpu.clock_ns()

    def _choose_stopwatch(self, timer: str) -> Stopwatch:
        """The stopwatch that was asked for, or events where that one cannot give a true time."""
        gpu, timed = self._gpu, self._timed
        if timer == "host":
            return HostStopwatch(gpu, timed)
        if timer == "cupti":
            if not timed.several_ranks:
                return CuptiStopwatch(gpu, timed, self._prepare)
            self._fallback = (timer, "a kernel's duration would hold its wait for other ranks to start CUPTI")
        direct, event_clock = EventStopwatch(gpu, timed, self._prepare), clock_of({"timer": "event", **self._facts})
        if timer == "graph":
            # Only the gate notices a wait, and ranks have none.
            reason = timed.uncapturable
            if direct.events.code_synchronises:
                reason = "code that waits for the GPU cannot be captured"
            if reason is None:
                self._stream_check = StreamCheck(direct, for_graph=True, clock=event_clock)
                return GraphStopwatch(gpu, timed, self._prepare, direct)
            self._fallback = (timer, reason)
        self._stream_check = StreamCheck(direct, for_graph=False, clock=event_clock)
        return direct

    @property
    def max_batch(self) -> int | None:
        assert self._stopwatch is not None
        return 1 if self._one_call_at_a_time else self._stopwatch.max_batch

    def sample(self, batch: int) -> float:
        assert self._stopwatch is not None
        parts = []
        part_sizes = [1] * batch if self._one_call_at_a_time else [batch]
        for calls in part_sizes:
            self._prepare()
            parts.append(self._stopwatch.time_batch(calls))
        timing = add_up(parts)
        self._timings.append((timing, batch))
        self._health.after_sample()
        return timing.device_us / batch

    def history(self) -> History:
        samples = [OwnTime(batch, timing.device_us / batch) for timing, batch in self._timings]
        has_host_time = any(timing.host_us is not None and not timing.gated for timing, _ in self._timings)
        is_shared = bool(self._gpu.sensors and self._gpu.sensors.other_processes())
        return History(samples, is_sure=not (has_host_time or is_shared))

    def settling(self, elapsed_s: float) -> bool:
        """Whether it is too early to trust the samples.

        A power limit lowers the clock only after a while and with no warning, so full load is waited out.
        """
        busy_us = sum(timing.device_us for timing, _ in self._timings)
        loaded = busy_us > _LOADED_SHARE * (self._gpu.clock_ns() - self._first_sample_ns) / 1e3
        if loaded and elapsed_s < _LOADED_S:
            return True
        # A few samples may all read the same tick by chance, which would pass for precision.
        recent = {round(timing.device_us, 3) for timing, _ in self._timings[-_ALIKE_SAMPLES:]}
        alike = len(recent) == 1 and elapsed_s < _ALIKE_S
        return alike or self._health.clock_is_moving()

    def needs_trial(self, samples: int) -> bool:
        return self._stream_check is not None and self._stream_check.needs_trial(
            [timing for timing, _ in self._timings[-samples:]]
        )

    def make_trial(self) -> None:
        assert self._stream_check is not None
        self._stream_check.make_trial()

    def report(self, samples: int) -> TimerReport:
        assert self._stopwatch is not None
        kept = self._timings[-samples:]
        timings = [timing for timing, _ in kept]
        method, warnings = self._stopwatch.report(timings)
        if self._stream_check:
            warnings += self._stream_check.warnings(timings)
        method |= self._facts
        method["cache"] = "cold" if self._cold else "warm"
        if self._fallback:
            asked, reason = self._fallback
            method["fallback"] = "; ".join(filter(None, (f"no {asked}: {reason}", method.get("fallback"))))
            warnings.insert(0, warning("timer_fallback", timer=asked, why=reason))
        health = self._health.summary(samples)
        metrics: Metrics = {**health.metrics, "memory_bytes": self._gpu.peak_memory_bytes()}
        if host_times_us := [timing.host_us / batch for timing, batch in kept if timing.host_us]:
            metrics["host_time_us"] = median(host_times_us)
        return TimerReport(method, metrics, warnings + health.warnings, health.throttled)

    def close(self) -> None:
        # A graph that holds NCCL's work must go before its communicator can.
        self._stopwatch = self._stream_check = None

"""Timing with CUDA events behind the launch gate, for direct calls and for graphs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median

from runner.results.records import Method
from runner.results.warnings import warning
from runner.warning_codes import STAY_ON_STREAM
from runner.worker.device import Timed
from runner.worker.timing.gpu import (
    GATE_TIMEOUT_S,
    BatchTime,
    Gate,
    Gpu,
    MethodReport,
    NoGate,
    TimerError,
    add_up,
    make_calls,
)

_GATED_CALLS = 64  # at a time: a full launch queue would block the host behind the closed gate
_GRAPH_CALLS = 256
_EMPTY_TIMINGS = 5
# A host that is paused once must not cost the gate, either before the samples or among them.
_GATE_TRIES = 2
_MAX_UNGATED = 3
_LAUNCH_BOUND_SHARE = 0.9  # of the GPU's time: a host that takes longer to launch the work is what is measured

_SYNCHRONISES = (
    "the code waits for the GPU (a synchronize, a copy to the host or an allocation), or is too long to queue. "
    "Take the wait out, or set measure.timer=cupti for the kernels' time alone"
)
# Words in those of CUDA's errors that only follow from an earlier one.
_FOLLOW_UP_ERRORS = ("previous error during capture", "unjoined")

TimeWork = Callable[[Callable[[], None]], BatchTime]  # one of EventPair's ways to time some work


class EventPair:
    """A start and a stop event round some work. With a gate, the GPU starts only when all three are queued."""

    def __init__(self, gpu: Gpu, gated: bool) -> None:
        self._gpu = gpu
        self._start, self._stop, self._joined = gpu.event(), gpu.event(), gpu.event()
        self._ungated_count = 0
        self.gate: Gate | None = None
        self.why_no_gate: str | None = None  # if one was wanted
        self.code_synchronises = False  # the gate was dropped for that reason
        try:
            self.gate = gpu.gate() if gated else None
        except NoGate as reason:
            self.why_no_gate = str(reason)
        self.empty = self._time_nothing()

    def _time_nothing(self) -> BatchTime:
        """Measure what the events read with no work between them.

        This also tries the gate out, before any code is blamed for its failure.
        """
        timings, timeouts = [], 0
        for _ in range(_EMPTY_TIMINGS):
            began_ns = self._gpu.clock_ns()
            timings.append(self.time(lambda: None))
            if self._gpu.clock_ns() - began_ns > 0.9e9 * GATE_TIMEOUT_S:
                timeouts += 1
            if self.gate and timeouts == _GATE_TRIES:
                self.drop_gate("launches block here. Unset CUDA_LAUNCH_BLOCKING, and run under no debugger")
        device_us = median(timing.device_us for timing in timings)
        return BatchTime(device_us, host_us=0, stray_us=median(timing.stray_us for timing in timings))

    def time(self, work: Callable[[], None], grace_us: float = 0.0) -> BatchTime:
        """Time `work`. Other streams get `grace_us` after the stop event before their work counts as stray."""
        clock = self._gpu.clock_ns
        with self.gate.closed() if self.gate else nullcontext():
            self._start.record()
            began_ns = clock()
            work()
            host_ns = clock() - began_ns
            self._stop.record()
            held = self.gate is not None and not self._start.query()
        self._stop.synchronize()
        self._gpu.spin(grace_us)
        stopped_ns = clock()
        self._gpu.synchronize()
        stray_ns = clock() - stopped_ns
        return BatchTime(1e3 * self._start.elapsed_time(self._stop), host_ns / 1e3, stray_ns / 1e3, held)

    def can_join_streams(self) -> bool:
        can_join = self._gpu.join_streams()
        self._gpu.synchronize()
        return can_join

    def time_joined(self, work: Callable[[], None]) -> BatchTime:
        """Time `work`, and with a third event the stray work that outlasts it. A slow host cannot add to that."""
        clock = self._gpu.clock_ns
        with self.gate.closed() if self.gate else nullcontext():
            self._start.record()
            began_ns = clock()
            work()
            stopped_ns = clock()
            self._stop.record()
            self._gpu.join_streams()
            self._joined.record()
            joining_us = (clock() - stopped_ns) / 1e3
            held = self.gate is not None and not self._start.query()
        self._gpu.synchronize()
        # An idle GPU reaches each event as the host records it.
        stray_us = max(0.0, 1e3 * self._stop.elapsed_time(self._joined) - (0.0 if held else joining_us))
        return BatchTime(1e3 * self._start.elapsed_time(self._stop), (stopped_ns - began_ns) / 1e3, stray_us, held)

    def drop_gate(self, reason: str) -> None:
        self.gate, self.why_no_gate = None, reason

    def drop_gate_for_synchronising(self) -> None:
        self.drop_gate(_SYNCHRONISES)
        self.code_synchronises = True

    def count_if_ungated(self, timing: BatchTime) -> None:
        """Count a timing in which the gate did not hold, and give the gate up after several."""
        if self.gate is not None and not timing.gated:
            self._ungated_count += 1
        if self._ungated_count >= _MAX_UNGATED:
            self.drop_gate_for_synchronising()

    def gate_report(self, timings: list[BatchTime]) -> MethodReport:
        """Report whether the gate held for all samples, with a warning if it was wanted and did not."""
        ungated = sum(not timing.gated for timing in timings)
        method: Method = {"gate": ungated == 0}
        if not ungated or (self.gate is None and self.why_no_gate is None):
            return MethodReport(method, [])
        reason = self.why_no_gate or "the gate timed out. Measure again on a quieter host"
        which = "the time" if ungated == len(timings) else f"{ungated} of {len(timings)} samples"
        method["fallback"] = f"no gate: {reason.partition('. ')[0]}"
        return MethodReport(method, [warning("no_gate", which=which, why=reason)])


class EventStopwatch:
    """The stopwatch of `timer=event`: direct calls between two events, as many at a time as the gate can hold."""

    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None]) -> None:
        self._timed, self._prepare = timed, prepare
        self._chunk = _GATED_CALLS
        self._batch = 1  # the last that was timed
        # Ranks would open their gates at different times, and one gate's timeout would stall all the others.
        self.events = EventPair(gpu, gated=not timed.several_ranks)
        if self.events.gate:
            prepare()
            make_calls(timed, 1)  # refills the memory pools: asking the driver for memory may wait for the gate
            for _ in range(_GATE_TRIES):
                prepare()
                if self.events.time(partial(make_calls, timed, 1)).gated:
                    break
            else:
                self.events.drop_gate_for_synchronising()

    @property
    def max_batch(self) -> int | None:
        return self._chunk if self.events.gate else None

    def time_batch(self, batch: int, time: TimeWork | None = None) -> BatchTime:
        self._batch = batch
        timings = []
        while batch:
            calls = min(batch, self._chunk) if self.events.gate else batch
            timings.append((time or self.events.time)(partial(make_calls, self._timed, calls)))
            batch -= calls
            if calls == 1:
                self.events.count_if_ungated(timings[-1])
            elif not timings[-1].gated:
                self._chunk = max(1, calls // 4)  # one call fits in the queue, but this many do not
        return add_up(timings)

    def time_again(self, time: TimeWork | None = None) -> BatchTime:
        """Time a batch like the last one, which is no sample."""
        self._prepare()
        return self.time_batch(self._batch, time)

    def time_nothing(self, time: TimeWork) -> BatchTime:
        """Time no call at all, with the device as a batch finds it."""
        self._prepare()
        return time(lambda: None)

    def report(self, timings: list[BatchTime]) -> MethodReport:
        method, warnings = self.events.gate_report(timings)
        launch_bound = median((timing.host_us or 0) - _LAUNCH_BOUND_SHARE * timing.device_us for timing in timings) > 0
        if self._timed.several_ranks and launch_bound and self._timed.uncapturable is None:
            warnings.append(warning("launch_bound"))
        return MethodReport({"timer": "event", **method}, warnings)


def _first_cause(error: BaseException) -> str:
    """Why a capture broke, in one line.

    Ending a broken capture raises an error of its own, which only says that there was an earlier one.
    """
    while error.__context__ is not None and any(words in str(error) for words in _FOLLOW_UP_ERRORS):
        error = error.__context__
    cause = str(error).strip().partition("\n")[0]
    if "legacy stream" in cause:
        return "it uses the default stream, which no graph can hold"
    if "previous error during capture" in cause:
        return "a CUDA call in it failed unseen, as a launch on the default stream does in a capture"
    return cause


class GraphStopwatch:
    """The stopwatch of `timer=graph`: a batch is captured once, and replayed for each sample."""

    max_batch = _GRAPH_CALLS

    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None], direct: EventStopwatch) -> None:
        self._gpu, self._timed, self._prepare = gpu, timed, prepare
        self._events = direct.events
        self._graph: tuple[int, Callable[[], None]] | None = None  # its batch, and what replays it

    def _replayer(self, batch: int) -> Callable[[], None]:
        """The function that replays a graph of `batch` calls. The graph is captured anew when the batch changes."""
        if self._graph is None or self._graph[0] != batch:
            self._graph = None
            try:
                replay = self._gpu.capture(partial(make_calls, self._timed, batch))
            except Exception as error:
                # No fallback: a broken capture leaves torch's allocator and generators unfit for use.
                raise TimerError(
                    f"the code cannot be captured in a graph ({_first_cause(error)}). Set measure.timer=event"
                ) from error
            if replay is None:
                raise TimerError(f"the captured graph is empty. {STAY_ON_STREAM}")
            self._graph = (batch, replay)
            replay()  # the first replay also uploads the graph
            self._prepare()
        return self._graph[1]

    def time_batch(self, batch: int) -> BatchTime:
        timing = self._events.time(self._replayer(batch))
        self._events.count_if_ungated(timing)
        return timing

    def report(self, timings: list[BatchTime]) -> MethodReport:
        method, warnings = self._events.gate_report(timings)
        return MethodReport({"timer": "graph", **method}, warnings)

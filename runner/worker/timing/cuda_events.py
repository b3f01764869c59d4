"""Timing with CUDA events behind the launch gate, for direct calls and for graphs.

What a GPU's timers have in common.

Work on another stream, which keeps the GPU busy after the stop event.

Only the host's clock can tell how long the rest of the device takes, and a slow host reads the same. So samples
raise a suspicion at most. It stands if trials bear it out. Each makes the calls twice, and the second time lets the
stray work end first: what the wait still takes then is the host's.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple, Protocol

from runner.results.records import Method
from runner.results.warnings import STAY_ON_STREAM, CaseWarning, warning
from runner.units import format_time
from runner.worker.device import Timed
from runner.worker.timing.gpu import GATE_TIMEOUT_S, Gate, Gpu, NoGate, TimerError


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


GATED_CALLS = 64  # at a time: a full launch queue would block the host behind the closed gate
_GRAPH_CALLS = 256
_EMPTY_LAPS = 5
# A host that is paused once must not cost the gate, either before the samples or among them.
_TRIALS, _STRIKES = 2, 3
_LAUNCH_BOUND_SHARE = 0.9

_SYNCHRONISES = (
    "the code waits for the GPU (a synchronize, a copy to the host or an allocation), or is too long to queue. "
    "Take the wait out, or set measure.timer=cupti for the kernels' time alone"
)
_AFTERMATH = ("previous error during capture", "unjoined")


class Bracket:
    """Two events round some work. While there is a gate, the GPU starts only when all three are queued."""

    def __init__(self, gpu: Gpu, gated: bool) -> None:
        self._gpu = gpu
        self._start, self._stop = gpu.event(), gpu.event()
        self._strikes = 0
        self.gate: Gate | None = None
        self.lost: str | None = None  # why a gate was wanted and is not used
        try:
            self.gate = gpu.gate() if gated else None
        except NoGate as reason:
            self.lost = str(reason)
        self.empty = self._time_nothing()

    def _time_nothing(self) -> Lap:
        """What the events themselves read. It also tries the gate out, before any code is blamed for its failure."""
        laps, timeouts = [], 0
        for _ in range(_EMPTY_LAPS):
            began_ns = self._gpu.clock_ns()
            laps.append(self.time(lambda: None))
            timeouts += self._gpu.clock_ns() - began_ns > 0.9e9 * GATE_TIMEOUT_S
            if self.gate and timeouts == _TRIALS:
                self.drop_gate("launches block here. Unset CUDA_LAUNCH_BLOCKING, and run under no debugger")
        return Lap(median(lap.device_us for lap in laps), 0, median(lap.stray_us for lap in laps))

    def time(self, work: Callable[[], None], grace_us: float = 0.0) -> Lap:
        """Other streams get `grace_us` after the stop event before their work counts as stray."""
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
        return Lap(1e3 * self._start.elapsed_time(self._stop), host_ns / 1e3, stray_ns / 1e3, held)

    def drop_gate(self, reason: str) -> None:
        self.gate, self.lost = None, reason

    def strike(self, lap: Lap) -> None:
        self._strikes += self.gate is not None and not lap.gated
        if self._strikes >= _STRIKES:
            self.drop_gate(_SYNCHRONISES)

    def gate_findings(self, laps: list[Lap]) -> Findings:
        ungated = sum(not lap.gated for lap in laps)
        method: Method = {"gate": ungated == 0}
        if not ungated or (self.gate is None and self.lost is None):
            return Findings(method, [])
        reason = self.lost or "the gate timed out. Measure again on a quieter host"
        which = "the time" if ungated == len(laps) else f"{ungated} of {len(laps)} samples"
        method["fallback"] = f"no gate: {reason.partition('. ')[0]}"
        return Findings(method, [warning("no_gate", which=which, why=reason)])


class EventWatch:
    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None]) -> None:
        self._timed, self._prepare = timed, prepare
        self._chunk = GATED_CALLS
        self._batch = 1  # of the last lap
        # Ranks would open their gates at different times, and one gate's timeout would stall all the others.
        self.bracket = Bracket(gpu, gated=not timed.several_ranks)
        if self.bracket.gate:
            prepare()
            make_calls(timed, 1)  # refills the memory pools: asking the driver for memory may wait for the gate
            for _ in range(_TRIALS):
                prepare()
                if self.bracket.time(partial(make_calls, timed, 1)).gated:
                    break
            else:
                self.bracket.drop_gate(_SYNCHRONISES)

    @property
    def max_batch(self) -> int | None:
        return self._chunk if self.bracket.gate else None

    def lap(self, batch: int, grace_us: float = 0.0) -> Lap:
        self._batch, laps = batch, []
        while batch:
            calls = min(batch, self._chunk) if self.bracket.gate else batch
            laps.append(self.bracket.time(partial(make_calls, self._timed, calls), grace_us))
            batch -= calls
            if calls == 1:
                self.bracket.strike(laps[-1])
            elif not laps[-1].gated:
                self._chunk = max(1, calls // 4)  # one call fits in the queue, but this many do not
        return total(laps)

    def lap_again(self, grace_us: float = 0.0) -> Lap:
        """A lap like the last one, which is no sample."""
        self._prepare()
        return self.lap(self._batch, grace_us)

    def findings(self, laps: list[Lap]) -> Findings:
        method, warnings = self.bracket.gate_findings(laps)
        launch_bound = median((lap.host_us or 0) - _LAUNCH_BOUND_SHARE * lap.device_us for lap in laps) > 0
        if self._timed.several_ranks and launch_bound and self._timed.uncapturable is None:
            warnings.append(warning("launch_bound"))
        return Findings({"timer": "event", **method}, warnings)


def _first_cause(error: BaseException) -> str:
    """Ending a broken capture raises an error of its own, which only says that there was an earlier one."""
    while error.__context__ is not None and any(words in str(error) for words in _AFTERMATH):
        error = error.__context__
    cause = str(error).strip().partition("\n")[0]
    if "legacy stream" in cause:
        return "it uses the default stream, which no graph can hold"
    if "previous error during capture" in cause:
        return "a CUDA call in it failed unseen, as a launch on the default stream does in a capture"
    return cause


class GraphWatch:
    """A batch is captured once, and replayed for each sample."""

    max_batch = _GRAPH_CALLS

    def __init__(self, gpu: Gpu, timed: Timed, prepare: Callable[[], None], direct: EventWatch) -> None:
        self._gpu, self._timed, self._prepare, self._bracket = gpu, timed, prepare, direct.bracket
        self._graph: tuple[int, Callable[[], None]] | None = None

    def _replayer(self, batch: int) -> Callable[[], None]:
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

    def lap(self, batch: int) -> Lap:
        lap = self._bracket.time(self._replayer(batch))
        self._bracket.strike(lap)
        return lap

    def findings(self, laps: list[Lap]) -> Findings:
        method, warnings = self._bracket.gate_findings(laps)
        return Findings({"timer": "graph", **method}, warnings)


def synchronises(watch: EventWatch) -> bool:
    return watch.bracket.lost == _SYNCHRONISES


_STRAY_US, _STRAY_SHARE = 20.0, 0.1
_SHORTEST_WORK_US = 0.5
_DIRECT_LAPS = 3
_STREAM_TRIALS = 31
_LONG_TRIALS, _LONG_US = 3, 0.25e6  # fewer do for slow code, whose stray work outlasts a pause


def _beyond(lap: Lap, idle: Lap) -> Lap:
    return lap._replace(stray_us=lap.stray_us - idle.stray_us * lap.brackets / idle.brackets)


def _stray(laps: list[Lap]) -> bool:
    least_us = max(_STRAY_US, _STRAY_SHARE * median(lap.device_us for lap in laps))
    return median(lap.stray_us for lap in laps) > least_us


class StreamCheck:
    def __init__(self, direct: EventWatch, for_graph: bool) -> None:
        self._direct, self._empty = direct, direct.bracket.empty
        # Work on another stream is left out of a graph, so direct calls stand in for its samples.
        self._stand_ins = [direct.lap_again() for _ in range(_DIRECT_LAPS)] if for_graph else []
        self._trials: list[Lap] = []
        self._is_suspected: bool | None = None

    def _suspects(self, samples: list[Lap]) -> bool:
        """Judged once, since the sampling is over and may have given 100,000 laps."""
        if self._is_suspected is None:
            self._is_suspected = _stray([_beyond(lap, self._empty) for lap in self._stand_ins or samples])
        return self._is_suspected

    def needs_trial(self, samples: list[Lap]) -> bool:
        spent_us = sum(lap.device_us + (lap.host_us or 0) + lap.stray_us for lap in self._trials)
        return len(self._trials) < (_LONG_TRIALS if spent_us > _LONG_US else _STREAM_TRIALS) and self._suspects(samples)

    def make_trial(self) -> None:
        lap = self._direct.lap_again()
        self._trials.append(_beyond(lap, self._direct.lap_again(grace_us=lap.stray_us / lap.brackets)))

    def warnings(self, samples: list[Lap]) -> list[CaseWarning]:
        laps = self._stand_ins or samples
        if self._suspects(samples) and _stray(self._trials):
            device_us, stray_us = median(lap.device_us for lap in laps), median(lap.stray_us for lap in self._trials)
            return [warning("other_stream", time=format_time(device_us), more=format_time(stray_us))]
        if median(lap.device_us / lap.brackets for lap in laps) < self._empty.device_us + _SHORTEST_WORK_US:
            return [warning("empty_events")]
        return []

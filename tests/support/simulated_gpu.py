"""An asynchronous GPU on a virtual clock. Launches cost the host time and return at once; streams run in order."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

from runner.worker.timing.gpu import GATE_TIMEOUT_S, Activity, NoGate, Reading, Records

EVENT_US = 1.5  # what two events read with nothing between them
COOL = Reading(1980, 2619, 300.0, 50, 1980, 0)
CAPPED = Reading(1200, 2619, 700.0, 80, 1980, 0x4)


@dataclass
class Operation:
    queued_us: float
    duration_us: float
    stream: str = "shared"
    opened_us: float | None = None  # of a gate
    joins: bool = False  # it waits for every stream
    start_us: float = 0.0
    end_us: float = 0.0


@dataclass
class Sensors:
    reading: Reading = COOL
    others: int = 0
    reads: int = 0

    def read(self):
        self.reads += 1
        return self.reading

    def other_processes(self):
        return self.others


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self):
        self.operation = self.gpu.queue(EVENT_US, host_us=2 + self.gpu.stall())

    def query(self):
        self.gpu.schedule()
        return self.operation.start_us <= self.gpu.now_us

    def synchronize(self):
        self.gpu.wait_for([self.operation])

    def elapsed_time(self, end):
        assert end.query(), "the event has not happened yet"
        ticked_us = self.gpu.read_clock(end.operation.end_us) - self.gpu.read_clock(self.operation.end_us)
        return (ticked_us + self.gpu.scatter()) / 1e3


@dataclass
class SimulatedGpu:
    launch_us: float = 30.0  # Python's cost for each launch
    queue_depth: int = 1024
    has_gate: bool = True
    blocking_launches: bool = False
    can_join: bool = True
    traceable: bool = True
    is_whole: Callable[[], bool | None] = lambda: True  # of CUPTI's records. If false, the last one is lost
    stall: Callable[[], float] = float  # how late the host is with each event
    tick_us: float = 0.0  # of the events' clock
    scatter: Callable[[], float] = float  # what is added to each time between two events
    pause: Callable[[], float] = float  # how late the host comes back from each wait
    sensors: Sensors | None = field(default_factory=Sensors)
    now_us: float = 0.0
    cached: bool = False
    log: list = field(default_factory=list)
    pending: list = field(default_factory=list)
    captured: list | None = None
    gates: list = field(default_factory=list)

    def read_clock(self, time_us):
        return time_us // self.tick_us * self.tick_us if self.tick_us else time_us

    def schedule(self):
        """When each operation runs, given what the host has done so far."""
        free_us, opened_us = {}, 0
        for operation in self.pending:
            operation.start_us = max(operation.queued_us, free_us.get(operation.stream, 0), opened_us)
            if operation.joins:
                operation.start_us = max([operation.start_us, *free_us.values()])
            operation.end_us = operation.start_us + operation.duration_us
            if operation.opened_us is not None:
                operation.end_us = min(operation.end_us, max(operation.start_us, operation.opened_us))
                opened_us = operation.end_us
            free_us[operation.stream] = operation.end_us

    def wait_for(self, operations):
        if self.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nmore text")
        self.schedule()
        self.now_us = max([self.now_us, *(operation.end_us for operation in operations)]) + 3 + self.pause()

    def queue(self, duration_us, host_us, stream="shared"):
        if len(self.pending) >= self.queue_depth:
            self.schedule()
            self.now_us = max(self.now_us, self.pending[-self.queue_depth].end_us)
        self.now_us += host_us
        self.pending.append(Operation(self.now_us, duration_us, stream))
        if self.blocking_launches:
            self.wait_for(self.pending)
        return self.pending[-1]

    def launch(self, duration_us, stream="shared", cold_us=0.0):
        """A kernel. It takes `cold_us` longer when its data is not in the cache."""
        if self.captured is not None and stream == "shared":
            self.captured.append((duration_us, cold_us))
        else:
            self._run(duration_us, cold_us, self.launch_us, stream)

    def _run(self, duration_us, cold_us, host_us, stream="shared"):
        self.log.append("kernel")
        self.queue(duration_us + (0 if self.cached else cold_us), host_us, stream)
        self.cached = True

    def clock_ns(self):
        return round(self.now_us * 1e3)

    def spin(self, time_us):
        self.now_us += time_us

    def event(self):
        return Event(self)

    def gate(self):
        if not self.has_gate:
            raise NoGate("CuPy cannot be used. Install it")
        return self

    @contextmanager
    def closed(self, timeout_s=GATE_TIMEOUT_S):
        gate = self.queue(timeout_s * 1e6, self.launch_us)
        self.gates.append(gate)
        try:
            yield
        finally:
            gate.opened_us = self.now_us

    def synchronize(self):
        self.wait_for(self.pending)
        self.pending = []

    def join_streams(self):
        if self.can_join:
            self.queue(1, host_us=4).joins = True
        return self.can_join

    def flush_l2(self):
        self.log.append("flush")
        self.queue(40, self.launch_us)
        self.cached = False

    def capture(self, work):
        self.synchronize()
        self.captured = nodes = []
        try:
            work()
        finally:
            self.captured = None

        def replay():
            self.now_us += 8
            for duration_us, cold_us in nodes:
                self._run(duration_us, cold_us, 0)

        return replay if nodes else None

    def activities(self, work):
        assert not self.pending, "earlier work would be recorded too"
        work()
        self.schedule()
        records = [Activity(round(each.start_us * 1e3), round(each.end_us * 1e3)) for each in self.pending]
        self.synchronize()
        is_whole = self.traceable and self.is_whole()
        return Records(records[: -1 if is_whole is False else None] if self.traceable else [], is_whole)

    def reset_peak_memory(self):
        self.log.append("reset peak")

    def peak_memory_bytes(self):
        return 4096

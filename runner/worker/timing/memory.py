"""The memory of a case on the host, measured in calls of its own after the samples."""

import contextlib
import ctypes
import itertools
import os
import re
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.collector import collector_paused
from runner.results.records import Method, Metrics
from runner.worker import audit_hook
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.torch_internals import allocated_bytes
from runner.worker.workload import Workload

try:
    import memray
except ImportError:  # another environment's Python may lack it
    memray = None  # type: ignore[assignment]

_CALLS_TO_SPARE = 10  # the time that must be left before the deadline for torch's figure
_TRACKED_CALLS_TO_SPARE = 25  # and for the host's, since tracking makes plain Python several times as slow
_COUNTED_CALLS, _COUNTED_S = 100, 0.1  # how far code that counts its calls is followed
_RESIDENT_SLACK_BYTES = 8 * 2**20
_NOISE_BYTES = 1024
_LEAKING_CALLS = 3  # in a row, since another thread may be late to free what one of them took
# Memray takes tens of milliseconds to start, which a sweep of thousands of instant cases should not pay for each.
_INSTANT_S, _INSTANT_CASES = 0.02, 16
_instant_cases = itertools.count()  # that this worker has had
_LIBC = ctypes.CDLL(None)

_Tracker = Callable[[Callable[[], object]], tuple[int, int] | None]


def _tracked_bytes(work: Callable[[], object]) -> tuple[int, int]:
    """Run `work`, and give the most that all allocators held at once, and what they held at the end, of new memory."""
    with tempfile.TemporaryDirectory() as folder, collector_paused():  # when it runs depends on all before
        path = os.path.join(folder, "allocations")
        destination = memray.FileDestination(path, compress_on_exit=False)
        totals = memray.FileFormat.AGGREGATED_ALLOCATIONS
        tracker = memray.Tracker(destination=destination, trace_python_allocators=True, file_format=totals)
        # Memray goes through the threads' states, with an audit event for each. If one of those let go of the GIL, a
        # thread such as gloo's could leave Python and free its state under Memray.
        with audit_hook.paused(), tracker:
            work()
        with memray.FileReader(path) as reader:
            peak_bytes = reader.metadata.peak_memory
            final_bytes = sum(record.size for record in reader.get_leaked_allocation_records())
    return peak_bytes, final_bytes


class _MallocInfo(ctypes.Structure):
    """glibc's mallinfo2, which came with 2.33."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    )


def _malloc_bytes() -> int:
    """The bytes that malloc has given out and not got back. That is 0 where the C library does not tell."""
    with contextlib.suppress(AttributeError):
        info = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", _LIBC))()
        return int(info.uordblks + info.hblkhd)
    return 0


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])


def _resident_growth_bytes(work: Callable[[], object]) -> int:
    """Run `work`, and give the most that the resident set grew by. That is 0 where the system does not tell."""
    before = None
    with contextlib.suppress(OSError, AttributeError, IndexError):
        _LIBC.malloc_trim(0)  # or the work would find pages that an earlier call has left
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak_resident_bytes()
    work()
    return 0 if before is None else _peak_resident_bytes() - before


class CaseMemory:
    """The memory of one case on this rank: what it holds, and the most that a call allocates beside that.

    `time_us` is the time of its slowest sample, and `period` the calls over which an uneven cost evens out.
    """

    def __init__(
        self, workload: Workload, timed: Timed, context: Context[Any], time_us: float, period: int | None
    ) -> None:
        self._workload = workload
        self._timed = timed
        self._context = context
        self._call_s = time_us / 1e6
        self._period = period or 1
        self._is_on_cpu = context.device.name == "cpu"

    def of_torch(self) -> Metrics:
        """Measure `memory_bytes` on the CPU. As on a GPU, it has only what torch allocates."""
        workload, inputs = self._workload, self._workload.inputs
        is_torch = inputs and workload.uses_torch and inputs.arrays == "torch"
        if not (is_torch and self._is_on_cpu and self._has_time(_CALLS_TO_SPARE)) or self._context.groups.size > 1:
            return {}
        sizes = self._held_and_allocated(allocated_bytes)
        return {} if sizes is None or workload.state.unwatched else {"memory_bytes": sum(sizes)}

    def of_host(self, timing_s: float) -> tuple[Metrics, Method]:
        """Measure `host_memory_bytes` after a timing that took so long, or say why not. Every rank must call this."""
        context, state, profiler = self._context, self._workload.state, sys.getprofile()
        is_spared = timing_s < _INSTANT_S and next(_instant_cases) >= _INSTANT_CASES
        obstacles = {
            "the case is one of many that were timed too briefly for it. Set measure.warmup=50ms": is_spared,
            "memray is not installed for the workers' Python": memray is None,
            # Memray puts the thread's profiler back through sys.setprofile, which breaks one that is written in C.
            "the case has left a profiler on, such as cProfile": profiler is not None and not callable(profiler),
            "the case's state is too large to follow. Gate a smaller case": state.unwatched,
            "too little of timeout.case was left": not self._has_time(_TRACKED_CALLS_TO_SPARE * self._period),
        }
        for why, applies in obstacles.items():
            if context.any_rank(applies):
                return {}, {"no_host_memory": why}
        sizes = self._held_and_allocated(_tracked_bytes)
        assert sizes is not None
        (held_bytes, call_bytes), lengths = sizes, state.table_lengths()

        # memray misses an allocator that is called through a pointer, as by ctypes. The resident set is coarse, so it
        # counts only for what neither fragmentation nor huge pages can explain.
        reset_s = timeit.timeit(self._reset, number=1)
        state_bytes, began_s = self._state_bytes(), time.monotonic()
        resident_bytes = _resident_growth_bytes(self._call_as_it_stands)
        call_s, kept_bytes = reset_s + time.monotonic() - began_s, self._state_bytes() - state_bytes
        if (n_calls := self._calls_that_may_differ(call_s)) > 1:
            peak_bytes, final_bytes = _tracked_bytes(lambda: self._call(n_calls))
            call_bytes = max(call_bytes, peak_bytes - final_bytes)  # what stays would depend on `n_calls`
        held_bytes += state.plain_bytes(
            {key for key, size in state.table_lengths().items() if size != lengths.get(key)}
        )
        call_bytes += max(0, resident_bytes - 2 * call_bytes - _RESIDENT_SLACK_BYTES)
        kept_bytes = max(kept_bytes, self._leaked_bytes())
        return {"host_memory_bytes": held_bytes + call_bytes}, {
            "kept_bytes": kept_bytes
        } if kept_bytes > _NOISE_BYTES else {}

    def _leaked_bytes(self) -> int:
        """What every call takes from malloc and does not give back, wherever it leaves that.

        A buffer in a reference cycle counts too. Hundreds of calls can pile those up before the collector runs.
        """
        growths: list[int] = []
        with collector_paused():
            while len(growths) < _LEAKING_CALLS:
                before = _malloc_bytes()
                self._call()
                growths.append(_malloc_bytes() - before)
                if not self._context.any_rank(min(growths) > _NOISE_BYTES):
                    break
        return min(growths)

    def _state_bytes(self) -> int:
        state = self._workload.state
        return state.plain_bytes() + sum(size for _, size in state.memories(self._context.device.name))

    def _has_time(self, n_calls: int) -> bool:
        return time.monotonic() + n_calls * self._call_s < self._context.deadline_s

    def _reset(self) -> None:
        if self._timed.reset and self._workload.takes_part:
            self._timed.reset()

    def _call_as_it_stands(self) -> None:
        if self._workload.takes_part:
            self._timed.call()
            if self._timed.drain:
                self._timed.drain()
            self._context.device.synchronize()

    def _call(self, n_calls: int = 1) -> None:
        for _ in range(n_calls):
            self._reset()
            self._call_as_it_stands()

    def _calls_that_may_differ(self, with_reset_s: float) -> int:
        """How many calls in a row it takes to meet one that only comes now and then. All ranks agree on it."""
        call_s = with_reset_s if self._timed.reset else self._call_s
        counts, call_s = self._context.groups.largest([float(self._workload.state.counts_calls()), call_s])
        return max(self._period, int(min(_COUNTED_CALLS, _COUNTED_S / call_s)) if counts else 1)

    def _held_and_allocated(self, track: _Tracker) -> tuple[int, int] | None:
        """The bytes of the tensors and the state on the host, and the most that `track` sees a call add to them."""
        workload, any_rank = self._workload, self._context.any_rank
        inputs, state = workload.inputs if self._is_on_cpu else None, workload.state
        workload.restore()
        if any_rank(state.was_rewound):
            self._call()  # or what only a first call makes would count twice
        self._reset()
        held = state.memories("cpu")

        def replaces_state() -> bool:
            return any(block() is None for block, _ in held)

        def work() -> None:
            self._call()
            # Where a call replaces some state, such as gradients, a tracker sees that freed only in the second.
            if any_rank(replaces_state()):
                self._call()

        if (allocated := track(work)) is None:
            return None
        peak_bytes, final_bytes = allocated
        if replaces_state():
            held = state.memories("cpu")
            tensors = inputs.tensors.values() if inputs else ()
            peak_bytes += sum(tensor.grad.nbytes for tensor in tensors if tensor.grad is not None) - final_bytes
        return (inputs.bytes_on_device() if inputs else 0) + sum(size for _, size in held), peak_bytes

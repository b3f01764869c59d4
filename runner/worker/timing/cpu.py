"""The CPU as a device, and the timer that reads the host's clock."""

import contextlib
import gc
import os
import time
from collections.abc import Callable
from functools import cache
from itertools import repeat
from pathlib import Path

import torch

from runner.results.records import Method
from runner.results.warnings import warning
from runner.stats.samples import Clock
from runner.units import parse_count
from runner.worker.device import Timed, Timer, TimerReport

_FLUSH_BYTES = (32 * 2**20, 512 * 2**20)  # at least and at most
_CROWDED_SHARE = 0.4  # of the wall time: threads that waited longer for a core did not have the machine to themselves
_HOUSEKEEPING_SHARE = 0.2  # of the timed thread's time: other threads that take less have no part in the work


class HostTimer:
    """The Timer that takes the wall time of a batch, from an idle device until it is idle again."""

    clock = Clock.HOST

    def __init__(
        self,
        timed: Timed,
        synchronize: Callable[[], None],
        clock: Callable[[], int] = time.perf_counter_ns,
        flush: Callable[[], object] | None = None,
        report: Callable[[], TimerReport] = lambda: TimerReport({"timer": "host", "cache": "warm"}),
    ) -> None:
        self._timed = timed
        self._synchronize = synchronize
        self._clock = clock
        self._flush = flush
        self._report = report
        self.max_batch = 1 if flush or timed.reset else None

    def sample(self, batch: int) -> float:
        timed, clock, synchronize = self._timed, self._clock, self._synchronize
        call, drain, calls = timed.call, timed.drain, repeat(None, batch)
        for prepare in (timed.reset, self._flush):
            if prepare:
                prepare()
        synchronize()
        collecting = gc.isenabled()
        gc.disable()  # a collection would charge this sample for everyone's garbage
        try:
            start = clock()
            for _ in calls:
                call()
            if drain:
                drain()
            synchronize()
            end = clock()
        finally:
            if collecting:
                gc.enable()
        return max(end - start, 1) / batch / 1e3

    def settling(self, elapsed_s: float) -> bool:
        return False

    def needs_trial(self, samples: int) -> bool:
        return False

    def make_trial(self) -> None:
        pass

    def report(self, samples: int) -> TimerReport:
        return self._report()

    def close(self) -> None:
        pass


@cache
def _flush_buffer() -> torch.Tensor:
    """A tensor of twice the size of the largest CPU cache, within limits."""
    sizes = [parse_count(path.read_text()) for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    least, most = _FLUSH_BYTES
    size_bytes = min(max(least, 2 * max(sizes, default=0)), most)
    return torch.zeros(size_bytes // 8, dtype=torch.int64)


def _run_queue_wait_s() -> float:
    """How long this process's threads have been ready to run without a core. 0 where the kernel does not count it."""
    total_ns = 0
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
            total_ns += int(file.read().split()[1])
    return total_ns / 1e9


class ThreadUse:
    """The CPU time that this thread and the other threads of the process have had since this object was made."""

    def __init__(self) -> None:
        self._all_s, self._own_s = time.process_time(), time.thread_time()

    def others_took_under(self, share: float) -> bool:
        """Whether the other threads together took less than `share` of this thread's time."""
        own_s = time.thread_time() - self._own_s
        return time.process_time() - self._all_s - own_s < share * own_s


class CpuDevice:
    """The Device for cases that run on the CPU."""

    name = "cpu"
    peak_bytes_per_s = None

    def synchronize(self) -> None:
        pass

    def begin_case(self, timer: str) -> None:
        pass

    def timer(self, timed: Timed, timer: str, cache: str, batch: int | None) -> Timer:
        method: Method = {"timer": "host", "cache": "cold" if cache == "cold" else "warm"}
        warnings = []
        if timer not in ("auto", "host"):
            method["fallback"] = f"{timer} needs a GPU"
            warnings.append(warning("timer_needs_gpu", timer=timer))
        # add_ reads as well as writes; a plain fill may bypass the cache and evict nothing.
        flush = (lambda: _flush_buffer().add_(1)) if cache == "cold" else None
        began_s = time.perf_counter()
        queued_before_s = _run_queue_wait_s()
        threads = ThreadUse()

        def report() -> TimerReport:
            if timed.several_ranks:
                return TimerReport(method, warnings=warnings)
            if not threads.others_took_under(_HOUSEKEEPING_SHARE):
                method["threaded"] = True
            # Two threads that spin for each other on one core give a steady time of whole scheduler ticks.
            if _run_queue_wait_s() - queued_before_s > _CROWDED_SHARE * (time.perf_counter() - began_s):
                warnings.append(warning("crowded_threads" if "threaded" in method else "crowded_cores"))
            return TimerReport(method, warnings=warnings)

        return HostTimer(timed, self.synchronize, flush=flush, report=report)

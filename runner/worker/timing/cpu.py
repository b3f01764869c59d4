"""The CPU as a device, and the timer that reads the host's clock."""

import contextlib
import gc
import os
import resource
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import torch

from runner.results.records import Method
from runner.results.warnings import warning
from runner.stats.samples import Clock
from runner.units import parse_count
from runner.worker.device import History, OwnTime, Timed, Timer, TimerReport
from runner.worker.process_state import has_living_children, thread_cpu_ns

_FLUSH_BYTES = (32 * 2**20, 512 * 2**20)  # at least and at most
_CROWDED_SHARE = 0.4  # of the wall time: threads that waited longer for a core did not have the machine to themselves
_SETTLING_LOOKS = 50
_HOUSEKEEPING_SHARE = 0.2  # of the timed thread's time: other threads that take less have no part in the work


class _Counters(NamedTuple):
    """What the kernel has counted of a thread so far."""

    ran_ns: int
    waited_ns: int  # for a core
    sleeps: int


class ThreadAccount:
    """The kernel's account of the calling thread, which tells the code's own time from the machine's."""

    def __init__(self) -> None:
        self._file = open("/proc/thread-self/schedstat", "rb", 0)  # noqa: SIM115
        self._threads, self._n_times, self._n_with_sleep = ThreadUse(), 0, 0
        self._others_waited_s = run_queue_wait_s(without=threading.get_native_id())

    def read(self) -> _Counters:
        waited_ns = int(os.pread(self._file.fileno(), 64, 0).split()[1])
        return _Counters(time.thread_time_ns(), waited_ns, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)

    def split(self, time_ns: int, before: _Counters) -> tuple[int, int]:
        """Of a time that began after `before` was read, give the code's own part and the wait for a core."""
        now = self.read()
        ran_ns, waited_ns = min(time_ns, now.ran_ns - before.ran_ns), now.waited_ns - before.waited_ns
        self._n_times += 1
        self._n_with_sleep += now.sleeps != before.sleeps
        # A virtual machine's stolen time is neither run nor waited, so it is known only of a thread that never slept.
        return ran_ns if now.sleeps == before.sleeps else max(ran_ns, time_ns - waited_ns), waited_ns

    def sleeps_on_threads(self) -> bool:
        """Whether the code mostly sleeps while other threads work. The account of one that has ended is gone."""
        return 2 * self._n_with_sleep > self._n_times and not self._threads.others_took_under(_HOUSEKEEPING_SHARE)

    def others_waited_us(self) -> float:
        return 1e6 * max(0.0, run_queue_wait_s(without=threading.get_native_id()) - self._others_waited_s)

    def close(self) -> None:
        self._file.close()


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
        account: ThreadAccount | None = None,
    ) -> None:
        self._timed = timed
        self._synchronize = synchronize
        self._clock = clock
        self._flush = flush
        self._report = report
        self._account = account
        self._samples: list[OwnTime] = []
        self.max_batch = 1 if flush or timed.reset else None

    def _time_calls(self, count: int) -> tuple[int, int, int]:
        """The nanoseconds that some calls take: in all, of their own, and waiting for a core."""
        timed, clock, synchronize, account = self._timed, self._clock, self._synchronize, self._account
        call, drain, calls = timed.call, timed.drain, repeat(None, count)
        for prepare in (timed.reset, self._flush):
            if prepare:
                prepare()
        synchronize()
        before = account and account.read()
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
        time_ns = max(end - start, 1)
        return (time_ns, *account.split(time_ns, before)) if account and before else (time_ns, time_ns, 0)

    def sample(self, batch: int) -> float:
        parts = map(self._time_calls, [1] * batch if self.max_batch == 1 else [batch])
        time_us, own_us, waited_us = (sum(times_ns) / batch / 1e3 for times_ns in zip(*parts, strict=True))
        self._samples.append(OwnTime(batch, own_us, waited_us))
        return time_us

    def history(self) -> History:
        if self._account is None:
            return History(self._samples, is_sure=False)
        waits_for_others = self._timed.several_ranks or has_living_children() or self._account.sleeps_on_threads()
        return History(self._samples, self._account.others_waited_us(), is_sure=not waits_for_others)

    def settling(self, elapsed_s: float) -> bool:
        return False

    def needs_trial(self, samples: int) -> bool:
        return False

    def make_trial(self) -> None:
        pass

    def report(self, samples: int) -> TimerReport:
        report = self._report()
        if self._account is None or self._timed.several_ranks:
            return report
        # A steady median ends the sampling early, so the later part of the warm-up may hold most of the dear calls.
        alike = [sample for sample in self._samples if sample.batch == self._samples[-1].batch]
        own_us = statistics.fmean(sample.own_us for sample in alike[-max(samples, len(alike) // 2) :])
        return replace(report, metrics={**report.metrics, "time_own_us": own_us})

    def close(self) -> None:
        if self._account:
            self._account.close()


@cache
def _flush_buffer() -> torch.Tensor:
    """A tensor of twice the size of the largest CPU cache, within limits."""
    sizes = [parse_count(path.read_text()) for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    least, most = _FLUSH_BYTES
    size_bytes = min(max(least, 2 * max(sizes, default=0)), most)
    return torch.zeros(size_bytes // 8, dtype=torch.int64)


def flush_cache() -> None:
    _flush_buffer().add_(1)  # it reads as well as writes; a plain fill may bypass the cache and evict nothing


def run_queue_wait_s(without: int | None = None) -> float:
    """How long this process's threads have been ready to run without a core. 0 where the kernel does not count it."""
    total_ns = 0
    for thread in set(os.listdir("/proc/self/task")) - {str(without)}:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
            total_ns += int(file.read().split()[1])
    return total_ns / 1e9


def _process_time_s() -> float:
    """The CPU time of all threads. Linux counts a running one only at each tick, unless its own clock is read."""
    for thread in os.listdir("/proc/self/task"):
        thread_cpu_ns(int(thread))
    return time.process_time()


class ThreadUse:
    """The CPU time that this thread and the other threads of the process have had since this object was made."""

    def __init__(self) -> None:
        self._all_s, self._own_s = _process_time_s(), time.thread_time()

    def others_took_under(self, share: float) -> bool:
        """Whether the other threads together took less than `share` of this thread's time."""
        all_s, own_s = _process_time_s() - self._all_s, time.thread_time() - self._own_s
        return all_s - own_s < share * own_s


def limit_blas_threads(threads: int) -> None:
    """Make `threads` hold for NumPy's BLAS too.

    After a fork that starts OpenBLAS's threads anew. They spin for a while, and would pass for the code's own.
    """
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for _ in range(_SETTLING_LOOKS):
        with contextlib.suppress(OSError):  # a thread has ended meanwhile
            states = [path.read_bytes().rpartition(b") ")[2][:1] for path in Path("/proc/self/task").glob("*/stat")]
            if states.count(b"R") <= 1:
                return
        time.sleep(0.01)


class CpuDevice:
    """The Device for cases that run on the CPU."""

    name = "cpu"
    peak_bytes_per_s = None

    def synchronize(self) -> None:
        pass

    def begin_case(self, timer: str) -> None:
        pass

    def set_workspaces_aside(self, backward: bool) -> None:
        pass

    def timer(self, timed: Timed, timer: str, cache: str, batch: int | None) -> Timer:
        method: Method = {"timer": "host", "cache": "cold" if cache == "cold" else "warm"}
        warnings = []
        if timer not in ("auto", "host"):
            method["fallback"] = f"{timer} needs a GPU"
            warnings.append(warning("timer_needs_gpu", timer=timer))
        flush = flush_cache if cache == "cold" else None
        began_s = time.perf_counter()
        queued_before_s = run_queue_wait_s()
        threads = ThreadUse()

        def report() -> TimerReport:
            if timed.several_ranks:
                return TimerReport(method, warnings=warnings)
            if not threads.others_took_under(_HOUSEKEEPING_SHARE):
                method["threaded"] = True
            # Two threads that spin for each other on one core give a steady time of whole scheduler ticks.
            if run_queue_wait_s() - queued_before_s > _CROWDED_SHARE * (time.perf_counter() - began_s):
                warnings.append(warning("crowded_threads" if "threaded" in method else "crowded_cores"))
            return TimerReport(method, warnings=warnings)

        account = None
        with contextlib.suppress(OSError):  # some sandboxes keep none
            account = ThreadAccount()
        return HostTimer(timed, self.synchronize, flush=flush, report=report, account=account)

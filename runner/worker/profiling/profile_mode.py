"""The calls of profile mode: an exact number, marked for an outside profiler, with nothing else in between."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import nvtx
import torch

from runner.worker.device import Device, Timed
from runner.worker.distributed import ProcessGroups


@contextmanager
def _profiled_range(case: str, device: Device, groups: ProcessGroups) -> Iterator[None]:
    """Turn the outside profiler on, inside an NVTX range that has the name of the case."""
    on_gpu = device.name.startswith("cuda")
    if on_gpu:
        torch.cuda.profiler.start()
    try:
        groups.meet()  # after the start, which takes each rank's profiler a time of its own
        nvtx.push_range(case)
        try:
            yield
        finally:
            nvtx.pop_range()
        groups.meet()  # under one nsys for all ranks, the first stop ends the capture
    finally:
        if on_gpu:
            torch.cuda.profiler.stop()


def _time_calls(timed: Timed, device: Device, calls: int) -> int:
    """Make some calls, and give their wall time in nanoseconds, without the resets."""
    spent_ns = 0
    batches = [1] * calls if timed.reset else [calls]
    for batch in batches:
        if timed.reset:
            timed.reset()
        device.synchronize()
        start_ns = time.perf_counter_ns()
        for _ in range(batch):
            timed.call()
        if timed.drain:
            timed.drain()
        device.synchronize()
        spent_ns += time.perf_counter_ns() - start_ns
    return spent_ns


def run_profiled(case: str, timed: Timed, device: Device, groups: ProcessGroups, warmup: int, calls: int) -> float:
    """Warm up and make the profiled calls. Gives the microseconds per call, with the profiler's overhead."""
    _time_calls(timed, device, warmup)
    groups.meet()
    with _profiled_range(case, device, groups):
        spent_ns = _time_calls(timed, device, calls)
    return spent_ns / calls / 1e3

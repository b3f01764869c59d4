"""CUPTI's activity records, by way of torch.profiler. They cover the whole process, CuPy and Triton included."""

import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.profiler import ProfilerActivity, profile

from runner.worker.devices.gpu import Activity

# The profiler drops records that seem to lie outside its window, and the GPU's clock is only roughly the host's.
_MARGIN_S = 0.002


def device_work(events: Iterable[Any]) -> list[Activity]:
    """An annotation is drawn on the GPU's timeline too, and spans the gaps between its kernels."""
    return [
        Activity(event.start_ns(), event.start_ns() + event.duration_ns())
        for event in events
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]


def record_activities(work: Callable[[], None], synchronize: Callable[[], None]) -> list[Activity]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as session:
            time.sleep(_MARGIN_S)
            work()
            synchronize()
            time.sleep(_MARGIN_S)
    recorder: Any = session.profiler
    return device_work(recorder.kineto_results.events())

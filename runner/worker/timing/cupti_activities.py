"""CUPTI's activity records, by way of torch.profiler. They cover the whole process, CuPy and Triton included."""

import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.profiler import ProfilerActivity, profile

from runner.worker.timing.gpu import Activity, Records
from runner.worker.timing.launch_gate import GATE_KERNEL

# The profiler drops records that seem to lie outside its window, and the GPU's clock is only roughly the host's.
_MARGIN_S = 0.002
_SPARE_LEAD_IN = 16


def device_work(events: Iterable[Any]) -> list[Activity]:
    """The kernels, copies and memsets among the profiler's events.

    Annotations are left out: they are drawn on the GPU's timeline too, and span the gaps between their kernels.
    """
    return [
        Activity(event.start_ns(), event.start_ns() + event.duration_ns())
        for event in events
        if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]


class Recorder:
    """Records the GPU's activities during some work.

    CUPTI can lose a session's first kernels, and more of them with each session of a process. So launches of the gate's
    kernel lead the work. If one of those is recorded, the loss has ended before the work. One more follows the work,
    since CUPTI drops the rest of a session once its buffers are full.
    """

    def __init__(self, synchronize: Callable[[], None], launch_gate: Callable[[], None] | None) -> None:
        self._synchronize, self._launch_gate = synchronize, launch_gate
        self._lead_in_launches = _SPARE_LEAD_IN

    def _launch_markers(self, count: int) -> None:
        if self._launch_gate is not None:
            for _ in range(count):
                self._launch_gate()
            self._synchronize()

    def record(self, work: Callable[[], None]) -> Records:
        """Run `work`, and give its activities."""
        launched = self._lead_in_launches
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*clears events")
            with profile(activities=[ProfilerActivity.CUDA]) as session:
                time.sleep(_MARGIN_S)
                self._launch_markers(launched)
                work()
                self._synchronize()
                self._launch_markers(1)
                time.sleep(_MARGIN_S)
        recorder: Any = session.profiler
        events = recorder.kineto_results.events()
        activities = device_work(event for event in events if GATE_KERNEL not in event.name())
        if self._launch_gate is None:
            return Records(activities, is_whole=None)
        markers = device_work(event for event in events if GATE_KERNEL in event.name())
        self._lead_in_launches = 2 * (launched + 1 - len(markers)) + _SPARE_LEAD_IN
        is_enclosed = bool(markers and activities) and min(markers) < min(activities) <= max(activities) < max(markers)
        return Records(activities, is_whole=is_enclosed or len(markers) == launched + 1)

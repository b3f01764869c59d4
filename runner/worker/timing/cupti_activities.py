"""CUPTI's activity records, by way of torch.profiler. They cover the whole process, CuPy and Triton included."""

import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.profiler import ProfilerActivity, profile

from runner.worker.timing.gpu import Activity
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
    kernel lead the work. If one of those is recorded, the loss has ended before the work.
    """

    def __init__(self, synchronize: Callable[[], None], launch_gate: Callable[[], None] | None) -> None:
        self._synchronize, self._launch_gate = synchronize, launch_gate
        self._lead_in_launches = _SPARE_LEAD_IN

    def _launch_lead_in(self) -> None:
        if self._launch_gate is not None:
            for _ in range(self._lead_in_launches):
                self._launch_gate()
            self._synchronize()

    def record(self, work: Callable[[], None]) -> list[Activity]:
        """Run `work`, and give its activities. Gives none at all if some may be missing."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*clears events")
            with profile(activities=[ProfilerActivity.CUDA]) as session:
                time.sleep(_MARGIN_S)
                self._launch_lead_in()
                work()
                self._synchronize()
                time.sleep(_MARGIN_S)
        recorder: Any = session.profiler
        events = recorder.kineto_results.events()
        if self._launch_gate is not None:
            seen = len(device_work(event for event in events if GATE_KERNEL in event.name()))
            self._lead_in_launches = 2 * (self._lead_in_launches - seen) + _SPARE_LEAD_IN
            if not seen:
                return []
        return device_work(event for event in events if GATE_KERNEL not in event.name())

"""Hardware counters for one call. A failure here is a warning, since the timing has been handed over already."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from runner.config.fields import COUNTERS
from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.device import Timed
from runner.worker.profiling import cupti
from runner.worker.timing.gpu import NoGate, make_calls, prepare_calls

_OVER_TIME = re.compile(r"elapsed|per_second|__time_")  # the metrics that the GPU's idling in a range would change
_DURATION = "gpu__time_duration.sum"
_LONG_RANGE_NS = 4e6  # without the gate, an H100 idled for 0.1 to 0.2 ms, which is under 5% of this
_GATE_TIMEOUT_S = 0.1
_EFFICIENCIES = (COUNTERS["load_efficiency"], COUNTERS["store_efficiency"])  # 0 where CUPTI has seen no access
_PERMISSION = (
    "reading them needs permission. Run as root or with CAP_SYS_ADMIN (docker: --cap-add SYS_ADMIN), or load the "
    "nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
)
_IN_USE = "another profiler holds them. Stop Nsight or cuda-gdb, or pause DCGM with `dcgmi profile --pause`"
# By CUptiResult.
_CURES = {
    26: _IN_USE,
    27: "CUPTI does not support this GPU or this mix of metrics. Ask for fewer, or use a newer torch",
    33: "this virtual GPU does not offer them. Use a GPU that is passed through whole",
    35: _PERMISSION,
    36: _IN_USE,
    39: _IN_USE,
    40: "the hypervisor forbids profiling. Have it turned on for this virtual GPU",
    41: "confidential computing hides them. Use a GPU in devtools mode, or one without it",
    42: "mining GPUs do not offer them. Use another GPU",
    43: "this MIG slice does not offer them. Use a whole GPU",
    44: "SLI hides them. Turn it off",
    45: "this WSL does not offer them. Update the Windows driver, and allow counters in the NVIDIA Control Panel",
    46: "this CUPTI does not know the GPU's chip. Install a torch that is built for a newer CUDA",
    999: "CUPTI failed, as it does when the driver is older than it is, in a sandbox such as gVisor, or without "
    "permission. See whether `ncu` can read counters here",
}


class _Replays:
    """The calls that one case makes for its counters."""

    def __init__(self, timed: Timed, device: Any, cold: bool) -> None:
        self._timed, self._device = timed, device
        self._prepare = partial(prepare_calls, device, timed, cold)
        self._were_held = True
        self.chip = ""
        self.diluted: list[str] = []  # the rates that would read low

    @contextmanager
    def _behind_gate(self) -> Iterator[None]:
        """Keep the GPU from starting, and note whether that held. CUPTI waits for the GPU in a pass of SM counters."""
        start = self._device.event()
        try:
            closed = self._device.gate().closed(_GATE_TIMEOUT_S)
        except NoGate:
            closed = nullcontext()
        with closed:
            start.record()
            yield
            self._were_held &= not (isinstance(closed, nullcontext) or start.query())

    def _read(self, library: cupti.Cupti, metrics: list[str], hold: cupti.Hold) -> dict[str, float]:
        with library.plan(self.chip, metrics) as plan:
            if not plan.metrics:
                return {}
            work = partial(make_calls, self._timed, 1)
            return library.measure(plan, cupti.current_context(), self._prepare, work, hold, self._device.synchronize)

    def read(self, metrics: list[str]) -> dict[str, float]:
        """Give the values of those metrics that the chip has.

        Each rate has passes of its own, so that no other counter keeps the gate from holding for it.
        """
        self._prepare()
        library = cupti.Cupti(cupti.load_library())
        rates = list(filter(_OVER_TIME.search, metrics))
        with library.profiling(int(self._device.name.partition(":")[2])) as self.chip:
            values = self._read(library, [metric for metric in metrics if metric not in rates], nullcontext)
            for rate in rates:
                self._were_held = True
                own = self._read(library, list(dict.fromkeys([rate, _DURATION])), self._behind_gate)
                if rate in own:
                    values[rate] = own[rate]
                    if not (self._were_held or own.get(_DURATION, 0) > _LONG_RANGE_NS):
                        self.diluted.append(rate)
        return values


def collect(names: tuple[str, ...], timed: Timed, device: Any, cold: bool = True) -> tuple[Metrics, list[CaseWarning]]:
    """Read counters, and give their values by the names that were asked for, with warnings.

    `cold` is how the cache was for the timing.
    """
    if timed.several_ranks:
        why = "ranks cannot replay their calls in step. Use trace=true or profile=nsys"
        return {}, [warning("no_counters", why=why)]
    metrics = {name: COUNTERS.get(name, name) for name in names}
    replays = _Replays(timed, device, cold)
    try:
        values = replays.read(list(dict.fromkeys(metrics.values())))
    except cupti.CuptiError as error:
        return {}, [warning("no_counters", why=f"{_CURES[error.code]} ({error})" if error.code in _CURES else error)]
    counters: Metrics = {}
    warnings = []
    for name, metric in metrics.items():
        if metric not in values:
            warnings.append(warning("unknown_counter", chip=replays.chip, name=metric, lower_chip=replays.chip.lower()))
        elif metric in replays.diluted:
            warnings.append(warning("diluted_counter", name=name))
        elif math.isfinite(values[metric]) and (values[metric] or metric not in _EFFICIENCIES):
            counters[name] = values[metric]
        else:
            warnings.append(warning("empty_counter", name=name))
    return counters, warnings

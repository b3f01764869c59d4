"""Hardware counters for one call. A failure here is a warning, since the timing has been handed over already."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

from runner.config.fields import COUNTERS
from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.device import Timed
from runner.worker.profiling import cupti
from runner.worker.timing.gpu import NoGate, make_calls

# A pass that patches the machine code waits for the GPU at each launch, and so sits the gate out. It reads no time.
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


def _read(metrics: list[str], timed: Timed, device: Any, cold: bool) -> tuple[str, dict[str, float]]:
    """Replay one call under CUPTI. Gives the chip's name, and the values of those metrics that it has."""

    def prepare() -> None:
        if timed.reset:
            timed.reset()
        if cold:
            device.flush_l2()
        device.synchronize()

    hold: cupti.Hold
    try:
        hold = partial(device.gate().closed, _GATE_TIMEOUT_S)
    except NoGate:  # which the timing has warned of
        hold = nullcontext
    prepare()
    library = cupti.Cupti(cupti.load_library())
    with library.profiling(int(device.name.partition(":")[2])) as chip, library.plan(chip, metrics) as plan:
        if not plan.metrics:
            return chip, {}
        work = partial(make_calls, timed, 1)
        return chip, library.measure(plan, cupti.current_context(), prepare, work, hold, device.synchronize)


def collect(names: tuple[str, ...], timed: Timed, device: Any, cold: bool = True) -> tuple[Metrics, list[CaseWarning]]:
    """Read counters, and give their values by the names that were asked for, with warnings.

    `cold` is how the cache was for the timing.
    """
    if timed.several_ranks:
        why = "ranks cannot replay their calls in step. Use trace=true or profile=nsys"
        return {}, [warning("no_counters", why=why)]
    metrics = {name: COUNTERS.get(name, name) for name in names}
    try:
        chip, values = _read(list(dict.fromkeys(metrics.values())), timed, device, cold)
    except cupti.CuptiError as error:
        return {}, [warning("no_counters", why=f"{_CURES[error.code]} ({error})" if error.code in _CURES else error)]
    counters: Metrics = {}
    warnings = []
    for name, metric in metrics.items():
        if metric not in values:
            warnings.append(warning("unknown_counter", chip=chip, name=metric, lower_chip=chip.lower()))
        elif math.isfinite(values[metric]) and (values[metric] or metric not in _EFFICIENCIES):
            counters[name] = values[metric]
        else:
            warnings.append(warning("empty_counter", name=name))
    return counters, warnings

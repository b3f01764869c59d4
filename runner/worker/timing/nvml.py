"""A GPU's clocks, power, other processes and NUMA node, read through NVML. Nothing is ever set."""

import os
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import Any, NamedTuple

import psutil
import pynvml

from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.timing.gpu import Reading, Sensors

_MASK_WORDS = 64  # of 64 cores or nodes each
_INTERVAL_NS = 20_000_000  # NVML's own figures change no faster, and a reading costs more than a short sample
_POWER_WINDOW_NS = 1_000_000_000
_RECENT_READINGS = 8
_STEADY_CLOCK = 0.005  # the share by which a steady clock may vary
_STORED_METRICS = ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c")
# By the bits of NVML's clock event reasons.
_THROTTLE_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


def _query(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an NVML function. None if the GPU does not support it."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:  # MIG slices, virtual GPUs and laptops each lack some
        return None


def _is_ours(pid: int) -> bool:
    """Whether a process is this rank, or one forked from the same server."""
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid() == os.getppid()
    return False


def count_others(pids: set[int]) -> int:
    """How many of the processes on a GPU are not kernrig's own."""
    if os.getpid() in pids:
        return sum(not _is_ours(pid) for pid in pids)
    # In a container NVML gives the host's pids, and then one that is unknown here is this process.
    return max(0, len(pids) - 1)


class NvmlSensors:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._max_sm_clock_mhz = _query(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)

    def _power_now_mw(self) -> int | None:
        fields = _query(pynvml.nvmlDeviceGetFieldValues, self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        return fields[0].value.uiVal if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None

    def read(self) -> Reading:
        handle = self._handle
        reasons = _query(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # its name in drivers before 535
            reasons = _query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        power_mw = self._power_now_mw()
        second_mw = None if power_mw else _query(pynvml.nvmlDeviceGetPowerUsage, handle)
        return Reading(
            sm_clock_mhz=_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            power_w=power_mw and power_mw / 1e3,
            temperature_c=_query(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            max_sm_clock_mhz=self._max_sm_clock_mhz,
            clock_reasons=reasons,
            second_power_w=second_mw and second_mw / 1e3,
        )

    def other_processes(self) -> int:
        processes = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or []
        return count_others({process.pid for process in processes})


def _handle(properties: Any) -> Any:
    """NVML's handle for the GPU with these torch properties, or None.

    It is found by UUID or bus address, since NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES.
    """
    _query(pynvml.nvmlInit)
    address = f"{properties.pci_domain_id:08x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    handle = _query(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{properties.uuid}")
    return _query(pynvml.nvmlDeviceGetHandleByPciBusId, address) if handle is None else handle


def open_sensors(properties: Any) -> NvmlSensors | None:
    handle = _handle(properties)
    return None if handle is None else NvmlSensors(handle)


def _set_bits(mask: Any) -> set[int]:
    """The positions of the set bits in a mask of 64-bit words."""
    bits: set[int] = set()
    for index, word in enumerate(mask or ()):
        bits.update(64 * index + bit for bit in range(64) if word >> bit & 1)
    return bits


def numa_node_of(properties: Any) -> tuple[int, set[int]] | None:
    """The node that is nearest to a GPU, and its cores. None where NVML does not tell."""
    if (handle := _handle(properties)) is None:
        return None
    nodes = _set_bits(_query(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE))
    cpus = _set_bits(_query(pynvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS))
    return (nodes.pop(), cpus) if len(nodes) == 1 else None


class HealthReport(NamedTuple):
    metrics: Metrics
    warnings: list[CaseWarning]
    throttled: list[int]


def _throttle_causes(reading: Reading) -> set[str]:
    clock, highest = reading.sm_clock_mhz, reading.max_sm_clock_mhz
    if clock and highest and clock >= highest:  # a limit that is touched but costs nothing
        return set()
    return {cause for bit, cause in _THROTTLE_CAUSES.items() if (reading.clock_reasons or 0) & bit}


class Health:
    """Reads a GPU's sensors between samples, and reports throttling and other processes."""

    def __init__(self, sensors: Sensors | None, clock_ns: Callable[[], int]) -> None:
        self._sensors, self._clock_ns = sensors, clock_ns
        self._samples = 0
        self._readings: list[tuple[range, Reading]] = []  # each stands for the samples since the one before
        self._began_ns = self._read_ns = clock_ns()
        self._others = sensors.other_processes() if sensors else 0

    def _read(self) -> None:
        first = self._readings[-1][0].stop if self._readings else 0
        if self._sensors and first < self._samples:
            reading = self._sensors.read()
            self._read_ns = self._clock_ns()
            if reading.power_w is None and self._read_ns - self._began_ns >= _POWER_WINDOW_NS:
                reading = reading._replace(power_w=reading.second_power_w)  # by now that second is all this case's
            self._readings.append((range(first, self._samples), reading))

    def clock_is_moving(self) -> bool:
        clocks = [reading.sm_clock_mhz for _, reading in self._readings[-_RECENT_READINGS:] if reading.sm_clock_mhz]
        return bool(clocks) and max(clocks) > (1 + _STEADY_CLOCK) * min(clocks)

    def after_sample(self) -> None:
        self._samples += 1
        if self._clock_ns() - self._read_ns >= _INTERVAL_NS:
            self._read()

    def summary(self, samples: int) -> HealthReport:
        """Report on the last `samples` samples, which are numbered from 0."""
        if self._sensors is None:
            return HealthReport({}, [warning("no_nvml")], [])
        self._read()
        first = self._samples - samples
        readings = [(covered, reading) for covered, reading in self._readings if covered.stop > first]
        metrics: Metrics = {}
        for name in _STORED_METRICS:
            values = [getattr(reading, name) for _, reading in readings]
            if any(values):
                metrics[name] = median(filter(None, values))
        slowed = [(covered, reading) for covered, reading in readings if _throttle_causes(reading)]
        throttled = []
        for covered, _ in slowed:
            throttled += [index - first for index in covered if index >= first]
        warnings = []
        if throttled:
            causes = ", ".join(sorted({cause for _, reading in slowed for cause in _throttle_causes(reading)}))
            clocks = [reading.sm_clock_mhz for _, reading in slowed if reading.sm_clock_mhz]
            lowest = f", down to {min(clocks):.0f} MHz" if clocks else ""
            warnings.append(warning("throttled", causes=causes + lowest, count=len(throttled), samples=samples))
        if others := max(self._others, self._sensors.other_processes()):
            who = "another process is" if others == 1 else f"{others} other processes are"
            warnings.append(warning("shared_gpu", who=who))
        return HealthReport(metrics, warnings, throttled)

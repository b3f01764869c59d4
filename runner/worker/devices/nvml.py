"""Reading a GPU's sensors and its place through NVML. Nothing is ever set."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from runner.worker.devices.gpu import Reading

_MASK_WORDS = 64  # of 64 cores or nodes each


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:  # MIG slices, virtual GPUs and laptops each lack some
        return None


def _is_ours(pid: int) -> bool:
    """This rank, or one forked from the same server."""
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid() == os.getppid()
    return False


def count_others(pids: set[int]) -> int:
    """In a container NVML gives the host's pids, and then one that is unknown here is this process."""
    return sum(not _is_ours(pid) for pid in pids) if os.getpid() in pids else max(0, len(pids) - 1)


class NvmlSensors:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._max_sm_clock_mhz = _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)

    def _power_now_mw(self) -> int | None:
        fields = _ask(pynvml.nvmlDeviceGetFieldValues, self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        return fields[0].value.uiVal if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None

    def read(self) -> Reading:
        handle = self._handle
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # its name in drivers before 535
            reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        power_mw = self._power_now_mw()
        second_mw = None if power_mw else _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        return Reading(
            sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            power_w=power_mw and power_mw / 1e3,
            temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            max_sm_clock_mhz=self._max_sm_clock_mhz,
            clock_reasons=reasons,
            second_power_w=second_mw and second_mw / 1e3,
        )

    def other_processes(self) -> int:
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or []
        return count_others({process.pid for process in processes})


def _handle(properties: Any) -> Any:
    """By bus address or UUID, since NVML numbers GPUs in its own order and ignores CUDA_VISIBLE_DEVICES."""
    _ask(pynvml.nvmlInit)
    address = f"{properties.pci_domain_id:08x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{properties.uuid}")
    return _ask(pynvml.nvmlDeviceGetHandleByPciBusId, address) if handle is None else handle


def open_sensors(properties: Any) -> NvmlSensors | None:
    return None if (handle := _handle(properties)) is None else NvmlSensors(handle)


def _members(mask: Any) -> set[int]:
    return {64 * index + bit for index, word in enumerate(mask or ()) for bit in range(64) if word >> bit & 1}


def numa_node_of(properties: Any) -> tuple[int, set[int]] | None:
    """The node that is nearest to a GPU, and its cores. None where NVML does not tell."""
    if (handle := _handle(properties)) is None:
        return None
    nodes = _members(_ask(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE))
    cpus = _members(_ask(pynvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS))
    return (nodes.pop(), cpus) if len(nodes) == 1 else None

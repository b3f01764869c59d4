"""Describing this machine: its cores, memory, GPUs and libraries.

Asking initialises CUDA, so it is done in a worker that is thrown away.
"""

import ctypes
import ctypes.util
import importlib
import importlib.metadata
import importlib.util
import math
import os
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.protocol import GpuInfo, Machine
from runner.version import __version__
from runner.worker.compile.toolkit import install_cure, no_nvcc, nvcc_paths

_CUPY = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
_NVRTC = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
_MEMORY_CLOCK_ATTRIBUTE = 36  # CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE
_NO_VISIBLE_DEVICES = ("", "-1", "none", "nodevfiles")  # values of CUDA_VISIBLE_DEVICES that ask for no GPU


class Driver(NamedTuple):
    """What NVML says of the driver and its GPUs, whatever torch thinks."""

    version: str = ""
    cuda: int = 0  # the newest CUDA that it runs: 12080 for 12.8
    gpus: tuple[str, ...] = ()
    fault: str | None = None  # why the driver does not answer


def _read(path: str | Path) -> str:
    """A file's text, or nothing if it cannot be read."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _cgroups() -> list[Path]:
    """This process's cgroup v2, and those above it."""
    root = Path("/sys/fs/cgroup")
    own = re.search(r"^0::/(.*)$", _read("/proc/self/cgroup"), re.MULTILINE)
    group = root / (own[1] if own else "")
    return [folder for folder in (group, *group.parents) if folder.is_relative_to(root)]


def _cgroup_limits(name: str) -> list[list[str]]:
    """The words of a file that sets a limit, in each cgroup that has one."""
    files = (_read(folder / name).split() for folder in _cgroups())
    return [words for words in files if words and words[0].isdigit()]


def _cores() -> int:
    """The cores that this process may use, within its affinity and its CPU quotas."""
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return min([len(os.sched_getaffinity(0)), *quotas])


def _memory_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(words[0]) for words in _cgroup_limits("memory.max"))])


def memory_left_in_cgroups() -> list[int]:
    """The bytes left under each cgroup's memory limit. The page cache counts as free, since the kernel gives it up."""
    left = []
    for folder in _cgroups():
        used = re.search(r"^anon (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        if (limit := _read(folder / "memory.max").strip()).isdigit() and used:
            left.append(int(limit) - int(used[1]))
    return left


def _cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _installed_version(*distributions: str) -> str | None:
    """The version of the first of these distributions that is installed."""
    for name in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def read_driver() -> Driver:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return Driver()
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = tuple(map(pynvml.nvmlDeviceGetName, handles))
        return Driver(pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion(), names)
    except pynvml.NVMLError as error:
        # Other errors mean that the libraries are installed on a machine with no GPU for this process.
        return Driver(fault=str(error) if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH else None)


def _memory_clock_khz(index: int) -> int:
    """A GPU's memory clock, or 0. The driver is asked, since torch gives the current device's for every device."""
    driver, device, clock_khz = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if driver.cuDeviceGet(ctypes.byref(device), index):
        return 0
    failed = driver.cuDeviceGetAttribute(ctypes.byref(clock_khz), _MEMORY_CLOCK_ATTRIBUTE, device)
    return 0 if failed else clock_khz.value


def peak_bytes_per_s(index: int) -> float | None:
    """A GPU's peak memory bandwidth: two transfers a clock over the whole bus.

    None where the device does not tell, as with unified memory.
    """
    bus_bits, clock_khz = torch.cuda.get_device_properties(index).memory_bus_width, _memory_clock_khz(index)
    return float(2 * clock_khz * 1000 * bus_bits / 8) if clock_khz > 0 and bus_bits > 0 else None


def _describe_gpu(index: int) -> GpuInfo:
    properties: Any = torch.cuda.get_device_properties(index)
    return GpuInfo(
        index=index,
        name=properties.name,
        uuid=f"GPU-{properties.uuid}",
        bus_id=f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0",
        memory_bytes=properties.total_memory,
        sm_count=properties.multi_processor_count,
        capability=10 * properties.major + properties.minor,
        l2_bytes=properties.L2_cache_size,
        peak_bytes_per_s=peak_bytes_per_s(index),
    )


def has_code_for(capability: int, architectures: list[str]) -> bool:
    """Whether a build for these architectures runs on a GPU.

    Machine code runs within its generation, and PTX on everything later.
    """
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))]
    for kind, number in built:
        if number <= capability and (kind == "compute" or number // 10 == capability // 10):
            return True
    return not built


def explain_unused(driver: Driver, torch_cuda: str | None, visible: str | None) -> str | None:
    """Why torch sees no GPU where the driver does, and the cure."""
    if visible is not None and visible.strip().lower() in _NO_VISIBLE_DEVICES:
        return None
    if driver.fault:
        return f"the NVIDIA driver does not answer ({driver.fault}). Reboot, or reload its kernel module"
    if not driver.gpus:
        return None
    seen = f"this machine has {len(driver.gpus)} × {driver.gpus[0]}, but"
    newest = f"{driver.cuda // 1000}.{driver.cuda % 1000 // 10}"
    install = f"Install a build of torch for CUDA {newest} or earlier (see PyTorch's installation page)"
    if torch_cuda is None:
        return f"{seen} torch {torch.__version__} was built without CUDA. {install}"
    if int(torch_cuda.partition(".")[0]) > driver.cuda // 1000:
        return (
            f"{seen} torch was built for CUDA {torch_cuda} and driver {driver.version} runs CUDA {newest} at most. "
            f"{install}, or update the driver"
        )
    if visible is not None:
        return f"{seen} torch sees none with CUDA_VISIBLE_DEVICES={visible}. Unset it, or name a GPU that exists"
    return f"{seen} CUDA does not start. Run `python -c 'import torch; torch.cuda.init()'` to see the driver's error"


def _find_gpus(driver: Driver) -> tuple[tuple[GpuInfo, ...], str | None]:
    """The GPUs that torch can use, and the reason if it cannot use those that are there."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return (), explain_unused(driver, torch.version.cuda, os.environ.get("CUDA_VISIBLE_DEVICES"))
    try:
        torch.cuda.init()  # until then torch gives NVML's count, which on a MIG node is higher than CUDA's
        gpus = tuple(map(_describe_gpu, range(torch.cuda.device_count())))
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return (), f"CUDA does not start: {str(error).splitlines()[0]}. Check the GPUs with nvidia-smi"
    architectures = torch.cuda.get_arch_list()
    usable = tuple(gpu for gpu in gpus if has_code_for(gpu.capability, architectures))
    if gpus and not usable:
        return (), (
            f"torch {torch.__version__} has no code for {gpus[0].name} (sm_{gpus[0].capability}), only for "
            f"{', '.join(architectures)}. Install a build of torch for a CUDA version that supports this GPU"
        )
    return usable, None


def _find_missing(has_gpu: bool) -> dict[str, str]:
    """The optional libraries and tools that cannot be used, each with a message that says how to get it."""
    cure = install_cure()
    missing = {}
    if not _is_importable("cupy"):
        missing["cupy"] = f"CuPy is not installed. {cure}"
    elif has_gpu:
        try:
            importlib.import_module("cupy")
        except Exception as error:
            missing["cupy"] = f"CuPy does not import ({' '.join(str(error).split())[:200]}). {cure}"
    if not (_is_importable("cuda.bindings") and (_installed_version(*_NVRTC) or ctypes.util.find_library("nvrtc"))):
        missing["nvrtc"] = f"NVRTC is not installed. {cure}"
    if not nvcc_paths():
        missing["nvcc"] = no_nvcc()
    if not _is_importable("triton"):
        missing["triton"] = "Triton is not installed. Install it with: pip install 'kernrig[triton]'"
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        missing["nccl"] = f"torch {torch.__version__} was built without NCCL. Install a CUDA build of torch"
    return missing


def _nccl_runtime_version() -> str:
    """The version of the NCCL that is loaded. torch.cuda.nccl.version() is that of the headers torch was built with."""
    backend: Any = torch.distributed.ProcessGroupNCCL
    return ".".join(map(str, backend.get_runtime_nccl_version()))


def probe() -> Machine:
    """Describe this machine."""
    driver = read_driver()
    gpus, problem = _find_gpus(driver)
    missing = _find_missing(bool(gpus))
    versions = {
        "kernrig": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cuda": torch.version.cuda,
        "driver": driver.version,
        "nccl": None if "nccl" in missing else _nccl_runtime_version(),
        "cupy": _installed_version(*_CUPY),
        "nvrtc": _installed_version(*_NVRTC),
        "triton": _installed_version("triton", "pytorch-triton"),
    }
    return Machine(
        host=socket.gethostname(),
        cpu=_cpu_model(),
        cores=_cores(),
        memory_bytes=_memory_bytes(),
        gpus=gpus,
        gpu_problem=problem,
        versions={name: version for name, version in versions.items() if version},
        missing=missing,
    )

"""A real GPU as a device. torch owns its memory, stream, events and graphs, and CuPy launches on that same stream.

Opening it binds the worker to the GPU's NUMA node, so that copies from the host do not cross to another socket.
"""

import contextlib
import ctypes
import gc
import os
import platform
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from runner.collector import collector_paused
from runner.results.records import Method
from runner.units import format_ranks
from runner.worker.device import Timed, Timer
from runner.worker.probe import peak_bytes_per_s
from runner.worker.timing.gpu import Event, NoGate, Records, Sensors
from runner.worker.timing.gpu_timers import GpuTimer
from runner.worker.timing.launch_gate import SpinGate, cuda_driver
from runner.worker.timing.nvml import numa_node_of, open_sensors
from runner.worker.torch_internals import free_cublas_workspaces

if TYPE_CHECKING:
    from runner.worker.timing.cupti_activities import Recorder

_FINE_CLOCKS = (90,)  # capabilities whose published event times show no steps

# get_mempolicy and set_mempolicy, which glibc does not wrap.
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_DEFAULT_POLICY, _PREFERRED_POLICY = 0, 1
_NODE_BITS = 1024


def _prefer_memory_of(node: int) -> bool | None:
    """Take the process's memory from a NUMA node, and tell whether it now comes from there.

    None means that it follows the cores, as in a container that sets no policy. A policy that the process was started
    with, as by numactl, stays.
    """
    if not (numbers := _SYSCALLS.get(platform.machine())):
        return None
    get_mempolicy, set_mempolicy = numbers
    syscall, long = ctypes.CDLL(None).syscall, ctypes.c_long
    policy, nodes = ctypes.c_int(), ctypes.create_string_buffer(_NODE_BITS // 8)
    if syscall(long(get_mempolicy), ctypes.byref(policy), nodes, long(_NODE_BITS), None, long(0)):
        return None
    if policy.value != _DEFAULT_POLICY:
        given = int.from_bytes(nodes.raw, "little")
        return (given == 1 << node) if given else None
    nodes.raw = (1 << node).to_bytes(len(nodes), "little")
    failed = syscall(long(set_mempolicy), long(_PREFERRED_POLICY), nodes, long(_NODE_BITS))
    return None if failed else True


def _bind_to_numa_node(node: int, node_cpus: set[int]) -> Method:
    """Bind the process to a NUMA node, and give what a result's method says about that.

    It keeps within the cores that it was given. If none of those is on the node, only its memory is bound.
    """
    given = os.sched_getaffinity(0)
    if near := given & node_cpus:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), near)
    is_local = _prefer_memory_of(node)
    return {
        "numa_node": node,
        "cpus": format_ranks(near or given, ","),
        "numa_local": bool(near) if is_local is None else is_local,
    }


class CudaDevice:
    """One GPU. It is both the Device that sampling sees and the Gpu that its timers do."""

    def __init__(self, name: str) -> None:
        self._index = torch.device(name).index or 0
        self.name = f"cuda:{self._index}"
        self.properties: Any = torch.cuda.get_device_properties(self._index)
        self.capability: int = 10 * self.properties.major + self.properties.minor
        # Before there is a context, which has buffers on the host too.
        self._facts = _bind_to_numa_node(*node) if (node := numa_node_of(self.properties)) else Method()
        if self.capability in _FINE_CLOCKS:
            self._facts["fine_clock"] = True
        torch.cuda.set_device(self._index)
        self.peak_bytes_per_s = peak_bytes_per_s(self._index)
        self._stream = torch.cuda.default_stream(self._index)
        self._cupy: Any = None
        self._no_cupy = ""  # why CuPy cannot be used
        try:
            import cupy

            cupy.cuda.Device(self._index).use()
            self._cupy = cupy
        except Exception as error:  # torch's own ops are measured all the same
            self._no_cupy = " ".join(str(error).split())[:200]
        self._gate: SpinGate | None = None
        self._flush_buffer: torch.Tensor | None = None
        self._foreign_bytes = 0  # allocated, but not by this case
        self._on_cupy_stream = ExitStack()
        self._make_current()

    @cached_property
    def _capturable_stream(self) -> torch.cuda.Stream:
        """The stream for `timer=graph`, since the default stream cannot be captured.

        Unlike torch's own streams this one is blocking, so it keeps its order with the default stream, and work there
        breaks a capture instead of being left out of it.
        """
        handle = ctypes.c_void_p()
        torch.cuda.check_error(torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle)))
        return torch.cuda.ExternalStream(handle.value, self._index)

    @property
    def stream_handle(self) -> int:
        return int(self._stream.cuda_stream)

    def _make_current(self) -> None:
        """Make this GPU and the shared stream current, in torch and in CuPy."""
        torch.cuda.set_device(self._index)
        torch.cuda.set_stream(self._stream)
        if self._cupy:
            streams = self._cupy.cuda.Stream
            self._cupy_stream = streams.from_external(self._stream) if self.stream_handle else streams.null
            # After the code's own `with stream:`, CuPy goes back to the stream last entered, and forgets a use().
            self._on_cupy_stream.close()
            self._on_cupy_stream.enter_context(self._cupy_stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    @cached_property
    def _all_work(self) -> Any:
        return self._stream.record_event()

    def join_streams(self) -> bool:
        driver, context = cuda_driver(), ctypes.c_void_p()
        if not hasattr(driver, "cuCtxRecordEvent"):  # which came with CUDA 12.5
            return False
        event = ctypes.c_void_p(self._all_work.cuda_event)
        if driver.cuCtxGetCurrent(ctypes.byref(context)) or driver.cuCtxRecordEvent(context, event):
            return False
        self._stream.wait_event(self._all_work)
        return True

    def write(self, address: int, values: np.ndarray) -> None:
        """Copy into the device's memory."""
        runtime = self._cupy.cuda.runtime
        runtime.memcpy(address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice)

    def read(self, address: int, size_bytes: int) -> bytes:
        """Copy out of the device's memory."""
        runtime, values = self._cupy.cuda.runtime, np.empty(size_bytes, np.uint8)
        runtime.memcpy(values.ctypes.data, address, size_bytes, runtime.memcpyDeviceToHost)
        return values.tobytes()

    def begin_case(self, timer: str) -> None:
        # The default stream is where `kernel<<<grid, block>>>` goes, and all blocking streams keep order with it.
        self._stream = self._capturable_stream if timer == "graph" else torch.cuda.default_stream(self._index)
        self._make_current()
        gc.collect()
        self.synchronize()
        self._flush_buffer = None
        # Or only the first matrix product in a worker would be charged for cuBLAS's workspace.
        free_cublas_workspaces()
        torch.cuda.empty_cache()
        self._foreign_bytes = torch.cuda.memory_allocated(self._index)
        self.reset_peak_memory()

    def timer(self, timed: Timed, timer: str, cache: str, batch: int | None) -> Timer:
        self._make_current()
        return GpuTimer(self, timed, timer, cache, batch, self._facts)

    @cached_property
    def sensors(self) -> Sensors | None:
        return open_sensors(self.properties)

    def clock_ns(self) -> int:
        return time.perf_counter_ns()

    def spin(self, time_us: float) -> None:
        end_ns = self.clock_ns() + 1e3 * time_us
        while self.clock_ns() < end_ns:
            pass

    def event(self) -> Event:
        return _StreamEvent(self._stream)

    def gate(self) -> SpinGate:
        if self._gate is None:
            cure = "Run `kernrig doctor` to see what to install"
            if self._cupy is None:
                raise NoGate(f"CuPy cannot be used ({self._no_cupy}). {cure}")
            try:
                self._gate = SpinGate(self.capability, lambda: self._cupy_stream)
            except Exception as error:
                raise NoGate(f"its kernel does not load ({' '.join(str(error).split())[:200]}). {cure}") from error
        return self._gate

    def flush_l2(self) -> None:
        if self._flush_buffer is None:
            # Twice the size, since the cache does not evict strictly the oldest lines.
            before = torch.cuda.memory_allocated(self._index)
            self._flush_buffer = torch.empty(self.properties.L2_cache_size // 2, dtype=torch.int32, device=self.name)
            self._foreign_bytes += torch.cuda.memory_allocated(self._index) - before
        self._flush_buffer.zero_()

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        # torch uses the default stream as a capture begins, which a blocking stream forbids. So that one joins after.
        graph, origin = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._index)
        # Freeing a compiled kernel unloads its module, which breaks a capture.
        with collector_paused(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # thread_local: NCCL's watchdog thread queries events meanwhile.
            with torch.cuda.graph(graph, stream=origin, capture_error_mode="thread_local"):
                self._stream.wait_stream(origin)
                with torch.cuda.stream(self._stream):
                    work()
                origin.wait_stream(self._stream)
        is_empty = any("graph is empty" in str(warning.message).lower() for warning in caught)
        return None if is_empty else graph.replay

    @cached_property
    def recorder(self) -> "Recorder":
        from runner.worker.timing.cupti_activities import Recorder

        try:
            launch_gate = self.gate().launch
        except NoGate:
            launch_gate = None
        return Recorder(self.synchronize, launch_gate)

    def activities(self, work: Callable[[], None]) -> Records:
        return self.recorder.record(work)

    def set_workspaces_aside(self, backward: bool) -> None:
        """Have cuBLAS take those of its workspaces that the code's first call did not need, and count them as foreign.

        Each has 32 MiB on an H100, and one that a reference took would pass for the code's. Freeing it later is no
        cure, since the code's graphs and handles may point into its own.
        """
        before = torch.cuda.memory_allocated(self._index)
        with torch.inference_mode(False), torch.enable_grad():
            factor = torch.ones(8, 8, device=self.name, requires_grad=backward)
            product = torch.nn.functional.linear(factor @ factor, factor, factor[0])  # with a bias, it is cuBLASLt's
            if backward:  # on a thread that has workspaces of its own
                torch.autograd.grad(product.sum(), factor)
        del factor, product
        self._foreign_bytes += torch.cuda.memory_allocated(self._index) - before

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)
        if self._cupy:
            self._cupy.get_default_memory_pool().free_all_blocks()

    def peak_memory_bytes(self) -> int:
        pooled: int = self._cupy.get_default_memory_pool().total_bytes() if self._cupy else 0
        return max(0, torch.cuda.max_memory_allocated(self._index) - self._foreign_bytes) + pooled


class _StreamEvent:
    """A CUDA event that is tied to the shared stream, whichever stream the code under test leaves current."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._event = torch.cuda.Event(enable_timing=True)
        self.record()  # torch creates an event when it is first recorded

    def record(self) -> None:
        self._event.record(self._stream)

    def query(self) -> bool:
        return bool(self._event.query())

    def synchronize(self) -> None:
        self._event.synchronize()

    def elapsed_time(self, end: Any, /) -> float:
        return float(self._event.elapsed_time(end._event))

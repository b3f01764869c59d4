"""The launch gate: one GPU thread that holds all streams until the host writes to a flag in pinned memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from runner.protocol import KernelSource
from runner.worker.compile.builder import build, load_kernel
from runner.worker.timing.gpu import GATE_TIMEOUT_S, TimerError

GATE_KERNEL = "kernrig_gate"

_CODE = r"""
__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void kernrig_gate(const volatile long long* opened, long long ticket, long long timeout_ns) {
  const unsigned long long deadline = now_ns() + timeout_ns;
  while (*opened < ticket && now_ns() < deadline) {
  }
}
"""


@cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def gate_source(capability: int) -> KernelSource:
    return KernelSource(code=_CODE, entry=GATE_KERNEL, compiler="nvrtc", capability=capability)


class SpinGate:
    """The Gate of a real GPU: a kernel that spins until the flag reaches its ticket.

    Each closing has a ticket of its own, so the flag is never set back under a kernel that has yet to read it.
    """

    def __init__(self, capability: int, cupy_stream: Callable[[], Any]) -> None:
        self._stream = cupy_stream
        _, self._kernel = load_kernel(build(gate_source(capability)))
        # With unified addressing the GPU reaches pinned memory at the host's address.
        self._pinned = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._opened = self._pinned.numpy()
        self._ticket = 0
        self.launch()  # this only loads the kernel
        self._driver, self._context = cuda_driver(), ctypes.c_void_p()
        self._driver.cuCtxGetCurrent(ctypes.byref(self._context))
        self._passed = self._stream().record()
        self._holds_all = hasattr(self._driver, "cuCtxWaitEvent") and not self._hold_all()  # from CUDA 12.5 on

    def _hold_all(self) -> int:
        """Make every stream of the context wait for the gate, and give the driver's status.

        Work on another stream could otherwise end before the start event, as it still can with an older driver.
        """
        self._stream().record(self._passed)
        return int(self._driver.cuCtxWaitEvent(self._context, ctypes.c_void_p(self._passed.ptr)))

    def launch(self, timeout_s: float = GATE_TIMEOUT_S) -> None:
        """Launch the gate's kernel. Outside `closed` the gate is open, so the kernel ends at once."""
        arguments = (np.uint64(self._pinned.data_ptr()), np.int64(self._ticket), np.int64(timeout_s * 1e9))
        self._kernel((1,), (1,), arguments, stream=self._stream())

    @contextmanager
    def closed(self, timeout_s: float = GATE_TIMEOUT_S) -> Iterator[None]:
        self._ticket += 1
        try:
            self.launch(timeout_s)
            if self._holds_all and (status := self._hold_all()):
                raise TimerError(f"the launch gate failed with CUDA error {status}. Set measure.timer=host")
            yield
        finally:
            self._opened[0] = self._ticket

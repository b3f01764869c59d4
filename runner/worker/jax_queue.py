"""JAX's queue on the CPU, which may still hold the work of an array that a call has dropped."""

import contextlib
import sys
import time
import timeit
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

_POOL = b"tf_XLA"  # how the names of its threads begin
_TELLING_SHARE = 0.1  # of the call's time
_BUSY_S = 300e-6  # more than a marker takes. The queue is short, so it brakes a loop of smaller calls by itself.
_AGREEING_CALLS = 3
WATCHED_CALLS = 8


def is_running() -> bool:
    """Whether JAX has started. Asking JAX would start it, on the GPU too."""
    if "jax" not in sys.modules:
        return False
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has ended
            if name.read_bytes().startswith(_POOL):
                return True
    return False


def narrows(dtype: object) -> bool:
    """Whether JAX would quietly compute floats of this dtype with half the bits."""
    is_wide = str(dtype).removeprefix("torch.") in ("float64", "complex128")
    return is_wide and is_running() and not sys.modules["jax"].config.jax_enable_x64


class JaxQueue:
    """A watch on the work that calls leave queued. The queue runs in order, so a marker behind a call waits for it."""

    def __init__(self) -> None:
        self._n_calls = self._n_left = 0

    @cached_property
    def wait(self) -> Callable[[], Any]:
        jax = sys.modules["jax"]
        zero = jax.device_put(np.zeros(1, np.float32), jax.devices("cpu")[0])
        marker = jax.jit(lambda value: value + 1).lower(zero).compile()
        return lambda: marker(zero).block_until_ready()

    def look(self, call_s: float) -> float:
        """Wait for what a call of this length has left, and return the time that was spent on anything else."""
        began_s = time.perf_counter()
        wait, cpu_s = self.wait, time.process_time()
        waited_s = timeit.timeit(wait, number=1)
        left_s = min(waited_s, time.process_time() - cpu_s)  # on a busy machine, a marker is late without any work
        has_left = left_s > max(_BUSY_S, _TELLING_SHARE * call_s)
        self._n_calls, self._n_left = self._n_calls + 1, self._n_left + has_left
        return time.perf_counter() - began_s - (waited_s if has_left else 0)

    @property
    def is_in_doubt(self) -> bool:
        """Whether more calls are needed. The work may get through before a call returns, so one proves little."""
        return 0 < self._n_calls < (WATCHED_CALLS if self._n_left else _AGREEING_CALLS + 1) and not self.holds_work

    @property
    def holds_work(self) -> bool:
        return self._n_left >= max(_AGREEING_CALLS, self._n_calls / 4)

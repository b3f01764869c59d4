"""Calls whose work on the GPU is slight, uneven, absent or on a stream of its own."""

import itertools
from pathlib import Path

import cupy


def setup(x, work):
    spin = cupy.RawKernel(Path(__file__).with_name("spin.cu").read_text(), "spin")
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    spin((1,), (1,), (cupy.int64(2_000_000),))  # the mock learns a kernel's time only outside the gate
    side, steps = cupy.cuda.Stream(non_blocking=True), itertools.count(1)

    def every_fifth():
        x.zero_()
        if next(steps) % 5 == 0:
            spin((1,), (1,), (cupy.int64(2_000_000),))

    return {
        "every_fifth": every_fifth,
        "empty_kernel": lambda: nothing((1,), (1,), ()),
        "no_kernel": lambda: None,
        "brief_aside": lambda: nothing((1,), (1,), (), stream=side),
        "long_aside": lambda: (x.zero_(), spin((1,), (1,), (cupy.int64(20_000_000),), stream=side)),
    }[work]

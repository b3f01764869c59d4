"""A kernel of 2 ms on a side stream, in a call that lasts so long on the host that the kernel could end within it."""

import time
from pathlib import Path

import cupy
import torch


def setup(x, join):
    spin = cupy.RawKernel(Path(__file__).with_name("spin.cu").read_text(), "spin")
    side = torch.cuda.Stream()

    def call():
        current = torch.cuda.current_stream()
        if join == "both_ways":
            side.wait_stream(current)
        spin((1,), (1,), (cupy.int64(2_000_000),), stream=cupy.cuda.Stream.from_external(side))
        time.sleep(0.005)
        if join == "on_the_host":
            side.synchronize()
        x.zero_()
        if join in ("both_ways", "at_the_end"):
            current.wait_stream(side)

    return call

"""Gives a worker two simulated GPUs, so that the whole command can be run as if it had some. For tests only."""

import os
import sys

import torch

from runner.protocol import GpuInfo
from runner.worker import probe
from runner.worker.timing import cuda
from runner.worker.timing.gpu_timers import GpuTimer
from tests.support.simulated_gpu import CAPPED, SimulatedGpu

PEAK_BYTES_PER_S = 1e12
GPUS = tuple(
    GpuInfo(index=index, name="simulated", uuid=f"none-{index}", memory_bytes=2**30, sm_count=1, capability=90)
    for index in range(2)
)


def note(text):
    with open(os.environ["SIMULATION_LOG"], "a") as log:
        print(text, file=log)


class SimulatedDevice(SimulatedGpu):
    """cuda:1 is throttled."""

    peak_bytes_per_s = PEAK_BYTES_PER_S
    current = None

    def __init__(self, name):
        super().__init__()
        self.name, SimulatedDevice.current = name, self
        if name == "cuda:1":
            self.sensors.reading = CAPPED

    def begin_case(self, timer):
        pass

    def set_workspaces_aside(self, backward):
        pass

    def timer(self, *settings):
        note("timer")
        return GpuTimer(self, *settings, facts={"fine_clock": True})


def kernel(duration_us):
    note("call")
    SimulatedDevice.current.launch(duration_us)


def _watch(event, details):
    if (event == "import" and details[0].endswith("cupti")) or (event == "ctypes.dlsym" and "cupti" in str(details[1])):
        note("cupti")


def install():
    probe._find_gpus = lambda driver: (GPUS, None)
    cuda.CudaDevice = SimulatedDevice
    torch.cuda.profiler.start = lambda: note("start")
    torch.cuda.profiler.stop = lambda: note("stop")
    sys.addaudithook(_watch)

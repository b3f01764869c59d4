"""Stands in for the GPU under the `cuda` kind: the same source and packed arguments, run through g++."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from ruamel.yaml import YAML

from runner.config.schema import Benchmark
from runner.dtypes import parse_dtype
from runner.worker.team import Team
from runner.worker.workloads.base import Context

ROOT = Path(__file__).parents[2]
PROPERTIES = SimpleNamespace(name="the emulator", shared_memory_per_block_optin=100 * 1024)
DEVICE = SimpleNamespace(name="cpu", capability=90, properties=PROPERTIES, synchronize=lambda: None)


class EmulatedKernel:
    """Called as a cupy.RawKernel is."""

    max_threads_per_block = 512
    num_regs = 32
    shared_size_bytes = local_size_bytes = 0
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, source):
        dynamic = r"\1* \2 = reinterpret_cast<\1*>(emulator::dynamic_shared.data());"
        code = re.sub(r"extern __shared__ ([\w ]+) (\w+)\[\];", dynamic, source.code)
        code = re.sub(r"#include <cuda_\w+\.h>", "", code)
        code += f'\nextern "C" void run(unsigned* s, void** a) {{ emulator::launch({source.entry}, s, a); }}'
        flags = [option for option in source.options if option.startswith(("-D", "-I"))]
        header = Path(__file__).with_suffix(".h")
        with tempfile.TemporaryDirectory() as folder:
            command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", "-include", header, *flags]
            subprocess.run([*command, "-xc++", "-", "-o", f"{folder}/k.so"], input=code, text=True, check=True)
            self.library = ctypes.CDLL(f"{folder}/k.so")
        self.launches = 0

    def __call__(self, grid, block, arguments, shared_mem):
        assert type(grid) is type(block) is type(arguments) is tuple
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        # Garbage after each value, so that one that is packed too short shows.
        buffers = [ctypes.create_string_buffer(argument.tobytes() + b"\xa5" * 8) for argument in arguments]
        addresses = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        self.library.run((ctypes.c_uint * 7)(*grid, *block, shared_mem), addresses)
        self.launches += 1


load_emulated = cache(EmulatedKernel)


def shipped(path, variant=None, **changes):
    """The one benchmark in a file of conf/bench/ or examples/."""
    path = ROOT / path
    document = YAML(typ="safe").load(path)
    (keys,) = document.get("bench", document).values()
    keys = {**keys, **(keys["variants"][variant] if variant else {}), "variants": {}, "folder": str(path.parent)}
    for key in {"source", "call"} & keys.keys():
        keys[key] = str(path.parent / keys[key])
    return Benchmark.model_validate({**keys, **changes})


def context(benchmark, **axes):
    if "dtype" in axes:
        axes["dtype"] = parse_dtype(axes["dtype"])
    return Context(benchmark, {"device_type": "cuda", "sm_count": 2, **axes}, 0, DEVICE, Team())

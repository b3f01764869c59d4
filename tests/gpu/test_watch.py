"""`--watch`, the warm server of `runner.bench`, preloaded packages and kept modules, on the GPU."""

import os
import subprocess
import sys

import pytest

from tests.conftest import QUICK
from tests.support.watching import install, watching

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

KERNEL = """
    #include "factor.h"
    extern "C" __global__ void scale(const float* x, float* y) { y[threadIdx.x] = FACTOR * x[threadIdx.x]; }
"""
SCALE = """
    kind: cuda
    source: scale.cu
    entry: scale
    tensors: {x: {shape: [64]}, y: {shape: [64], fill: output}}
    args: [x, y]
    launch: {grid: 1, block: 64}
    check: {expect: {y: 2 * x}}
"""
TWICE = """
import os, torch, runner

weights = torch.full([8], 2.0, device="cuda")

def scaled(x):
    with open("servers", "a") as file:
        print(os.getppid(), file=file)
    return x * weights

for _ in range(2):
    frame = runner.bench(
        scaled, tensors={"x": {"shape": [8]}}, args=["x"], check={"expect": {"result": "2 * x"}},
        measure={"warmup": 1, "samples": 3, "timer": "host"}, mlflow={"enabled": False},
    )
    print("GOT", frame.device[0], frame.status[0])
    weights += 1
print("GOT", len(set(open("servers"))), "server")
"""


def test_a_kernel_is_built_again_when_it_or_its_header_is_saved(kernrig):
    kernrig.write("scale.cu", KERNEL)
    kernrig.write("factor.h", "#define FACTOR 2")
    with watching(kernrig, kernrig.write("scale.yaml", SCALE), *QUICK) as watch:
        assert "1 ok" in watch.read_until() and kernrig.results()[0]["device"] == "cuda:0"
        assert "1 wrong" in watch.save("factor.h", "#define FACTOR 3")
        assert "scale.cu" in (text := watch.save("scale.cu", KERNEL + "oops")) and "kernrig: error" in text
        text = watch.save("scale.cu", KERNEL.replace("FACTOR *", "(FACTOR - 1) *"), by_rename=True)
        assert "1 ok" in text and "Pass #4" in text and " #1 " in text, text
        assert watch.interrupt() == (130, "")


def test_a_second_bench_has_the_same_server_and_the_new_values(kernrig):
    script = kernrig.write("script.py", TWICE)
    done = subprocess.run([sys.executable, script], cwd=kernrig.folder, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("GOT")]
    assert lines == ["GOT cuda:0 ok", "GOT cuda:0 wrong", "GOT 1 server"], done.stdout + done.stderr


def test_a_package_is_preloaded_unless_it_starts_cuda(kernrig):
    site = kernrig.folder / "site-packages"
    codes = {"quiet": "import torch", "asks": "import torch; torch.cuda.is_available()"}
    for name, code in codes.items():
        install(site, name, code)
        record = f"print('{name}', {name}.IMPORTER == os.getpid(), file=open('seen', 'a'))"
        kernrig.write(f"use_{name}.py", f"import os, {name}\n{record}\ndef call(x): return x + 1")
    variants = ", ".join(f"{name}: {{call: 'use_{name}.py:call'}}" for name in codes)
    file = kernrig.write(
        "b.yaml", f"{{kind: python, tensors: {{x: {{shape: [8]}}}}, args: [x], variants: {{{variants}}}}}"
    )
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
    results = kernrig.quick(file, "rounds=2", env={"PYTHONPATH": path})
    assert {(result["device"], result["status"]) for result in results} == {("cuda:0", "ok")}
    seen = (kernrig.folder / "seen").read_text().splitlines()
    assert seen == ["quiet True", "asks True", "quiet False", "asks True"]


def test_a_kept_module_counts_in_the_memory_of_each_case(kernrig):
    code = """
        import torch
        class Shift(torch.nn.Module):
            def __init__(self):
                super().__init__()
                print("built", file=open("builds", "a"))
                self.table = torch.nn.Parameter(torch.randn(2**18))
            def forward(self, x):
                return x + self.table[:8]
    """
    kernrig.write("m.py", code)
    keys = "kind: python\nmodule: m.py:Shift\naxes: {n: [1, 2]}\ntensors: {x: {shape: [8]}}\nargs: [x]\n"
    file = kernrig.write("m.yaml", keys + "check: {reference: 'm.py:Shift'}")
    # For the gate's kernel the mock loads modules of its own, which would count as state that the case has left.
    first, second = kernrig.quick(file, *(["measure.timer=host"] if "MOCK_GPU_BUILT" in os.environ else []))
    assert first["checked"] and second["checked"] and (kernrig.folder / "builds").read_text().count("built") == 2
    assert first["metrics"]["memory_bytes"] == second["metrics"]["memory_bytes"] > 2**20


def test_a_stream_that_a_constructor_chooses_holds_in_each_case(kernrig):
    code = """
        import torch
        class Shift(torch.nn.Module):
            def __init__(self):
                super().__init__()
                torch.cuda.set_stream(torch.cuda.Stream())
            def forward(self, x):
                print(len(x), torch.cuda.current_stream() == torch.cuda.default_stream(), file=open("streams", "a"))
                return x + 1
    """
    kernrig.write("m.py", code)
    keys = "{kind: python, module: 'm.py:Shift', axes: {n: [1, 2]}, tensors: {x: {shape: [n]}}, args: [x]}"
    kernrig.quick(kernrig.write("m.yaml", keys), "measure.timer=host")
    lines = [line.split() for line in (kernrig.folder / "streams").read_text().splitlines()]
    assert dict(reversed(lines)) == {"1": "False", "2": "False"}

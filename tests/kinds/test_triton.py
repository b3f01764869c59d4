"""Triton kernels in Triton's interpreter, and compiled for a GPU that is not there."""

import os
import subprocess
import sys

import pytest

from tests.support.shipped import ROOT

pytest.importorskip("triton")

TUNED = """
import triton
import triton.language as tl

def prefer_the_last(call, quantiles, times=[3.0, 2.0, 1.0]):
    call()
    return [times.pop(0)] * 3

@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=["n"], do_bench=prefer_the_last)
@triton.jit
def double(x, n, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, (2 * tl.load(x + offsets, mask=offsets < n)).to(TYPE), mask=offsets < n)

def plain(x):
    pass
"""


def test_kernels_are_checked_in_the_interpreter_whose_time_is_marked(kernrig):
    kernrig.write("tuned.py", TUNED)
    kernrig.write(
        "kernels.yaml",
        """
        bench:
          double:
            kind: triton
            call: tuned.py:double
            axes: {n: 100, dtype: float32}
            tensors: {x: {shape: [n]}}
            args: [x, n]
            kwargs: {TYPE: dtype}
            check: {expect: {x: 2 * x}}
            launch: {grid: ceil(n / BLOCK)}
            variants:
              tuned: {}
              short: {launch: {grid: n // BLOCK}}
              empty: {launch: {grid: n // (BLOCK * 100)}}
              plain: {call: "tuned.py:plain"}
        """,
    )
    tuned, short, empty, plain = kernrig.quick("kernels.yaml", "device=cpu", "env.TRITON_INTERPRET=1", code=1)
    assert (tuned["status"], tuned["checked"]) == ("ok", True)  # in place, and run three times by the tuner
    assert tuned["metrics"]["tuned.BLOCK"] == 64
    assert tuned["method"]["interpreter"] and "interpreter" in " ".join(tuned["warnings"])
    assert short["status"] == "wrong"
    assert empty["status"] == "error" and "must be at least 1" in empty["reason"]
    assert plain["status"] == "error" and "no @triton.jit kernel" in plain["reason"]


def test_the_example_gives_the_right_answer_in_the_interpreter(kernrig):
    results = kernrig.quick(ROOT / "examples/triton_kernel.yaml", "device=cpu", "env.TRITON_INTERPRET=1")
    assert [(result["status"], result["checked"]) for result in results] == [("ok", True)] * 2


def test_the_example_compiles_for_sm_90(tmp_path):
    script = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton_kernel import add

signature = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
compiled = triton.compile(ASTSource(add, signature, {"BLOCK": 1024}), target=GPUTarget("cuda", 90, 32))
print(compiled.asm["cubin"][:4], ".target sm_90" in compiled.asm["ptx"])
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=ROOT / "examples", env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == r"b'\x7fELF' True", done.stderr


def test_a_tile_that_triton_refuses_is_skipped_only_if_asked(measure, kernrig):
    kernrig.write("tiles.py", TUNED.replace(TUNED.splitlines()[8], ""))
    text = """
        kind: triton
        call: tiles.py:double
        env: {TRITON_INTERPRET: 1}
        axes: {block: [24, 32]}
        tensors: {x: {shape: [32]}}
        args: [x, 32]
        kwargs: {TYPE: float32, BLOCK: block}
        launch: {grid: 1}
        reset: [x]
    """
    file = kernrig.write("tiles.yaml", text)
    assert [each.status for each in measure(file, code=1).results] == ["error", "ok"]
    refused, _ = measure(file, "bench.tiles.on_invalid=skip").results
    assert refused.status == "skipped" and "power of 2" in refused.reason


def test_a_kernel_that_takes_descriptors_is_checked_in_the_interpreter(kernrig):
    (result,) = kernrig.quick(ROOT / "tests/gpu/code/hopper.yaml", "bench=descriptors", "env.TRITON_INTERPRET=1")
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]


@pytest.mark.parametrize(("place", "name"), [(0, "x"), (1, "y")])
def test_a_plain_tensor_for_a_descriptor_is_named(kernrig, place, name):
    args = ["tensor_map(x, [32, 32])", "tensor_map(y, [32, 32])"]
    args[place] = name
    words = ("bench=descriptors", "env.TRITON_INTERPRET=1", f"bench.descriptors.args={args}")
    (result,) = kernrig.quick(ROOT / "tests/gpu/code/hopper.yaml", *words, code=1)
    assert f"the kernel uses {name} as a descriptor" in result["reason"] and "tensor_map(" in result["reason"]


def test_a_box_of_ones_is_refused_where_no_hook_replaces_it(kernrig):
    args = ["tensor_map(x, [1, 1])", "tensor_map(y, [32, 32])"]
    words = ("bench=descriptors", "env.TRITON_INTERPRET=1", f"bench.descriptors.args={args}")
    (result,) = kernrig.quick(ROOT / "tests/gpu/code/hopper.yaml", *words, code=1)
    assert "a box of ones" in result["reason"] and "pre_hook" in result["reason"]


def test_a_function_that_launches_in_the_interpreter_earns_no_speed_up(kernrig):
    kernrig.write(
        "wrapped.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def kernel(x, y):
            tl.store(y + tl.arange(0, 8), -tl.load(x + tl.arange(0, 8)))

        def launches(x):
            kernel[(1,)](x, y := torch.empty_like(x))
            return y

        def plain(x):
            return -x
        """,
    )
    kernrig.write(
        "b.yaml",
        """
        kind: python
        tensors: {x: {shape: [8]}}
        args: [x]
        check: {reference: "wrapped.py:launches"}
        variants: {plain: {call: "wrapped.py:plain"}, launches: {call: "wrapped.py:launches"}}
        """,
    )
    plain, launches = kernrig.quick("b.yaml", "device=cpu", "env.TRITON_INTERPRET=1")
    assert "interpreter" not in plain["warning_codes"] and "interpreter" in launches["warning_codes"]
    assert "speedup" not in launches["metrics"]

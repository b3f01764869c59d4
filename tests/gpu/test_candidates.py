"""Candidates on a GPU: kernels that share their reference's answers, and fail alone."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

TENSORS = """
tensors: {x: {shape: [256]}, y: {shape: [256], fill: output}}
args: [x, y]
check: {reference: ref.py:double}
measure: {leaders: 0}
"""
REFERENCE = """
import os

def double(x, y):
    print(os.getpid(), file=open("calls", "a"))
    return 2 * x
"""
CUDA = "__global__ void double_it(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }\n"
TRITON = """
import triton
import triton.language as tl

@triton.jit
def double_it(x, y):
    at = tl.arange(0, 256)
    tl.store(y + at, 2 * tl.load(x + at))
"""
KINDS = {
    "cuda": ("cu", CUDA, "entry: double_it\nlaunch: {grid: 1, block: 256}\nvariants: {tries: {source: 'c/*.cu'}}"),
    "triton": ("py", TRITON, "launch: {grid: 1}\nvariants: {tries: {call: 'c/*.py:double_it'}}"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_fail_alone_and_share_the_answers(kernrig, kind):
    suffix, kernel, keys = KINDS[kind]
    kernrig.write("ref.py", REFERENCE)
    kernrig.write("b.yaml", f"kind: {kind}{TENSORS}{keys}\n")
    texts = {
        "broken": kernel.replace("2 *", "undefined *"),
        "other_name": kernel.replace("double_it", "other"),
        "right": kernel,
        "right_too": kernel,
        "signature": kernel.replace("y)", "y, int n)" if kind == "cuda" else "y, n)", 1),
    }
    for name, text in texts.items():
        kernrig.write(f"c/{name}.{suffix}", text)
    assert [result.get("error_type") or result["status"] for result in kernrig.quick("b.yaml", code=1)] == [
        "CompileError",
        "CompileError" if kind == "cuda" else "MissingName",
        "ok",
        "ok",
        "WrongSignature",
    ]
    assert len(set((kernrig.folder / "calls").read_text().split())) == 1


def test_one_that_replaces_the_events_is_an_error(kernrig):
    kernrig.write("ref.py", REFERENCE)
    kernrig.write("b.yaml", f"kind: python{TENSORS}variants: {{tries: {{call: 'c/*.py:f'}}}}\n")
    right = "import torch\ndef f(x, y): torch.mul(x, 2, out=y)\n"
    kernrig.write("c/events.py", right + "torch.cuda.Event.elapsed_time = lambda *_: 1e-3\n")
    kernrig.write("c/right.py", right)
    events, right = kernrig.quick("b.yaml", code=1)
    assert (events["error_type"], right["status"]) == ("Tampering", "ok")
    assert "Event.elapsed_time" in events["reason"]

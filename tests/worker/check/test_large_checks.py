"""Checks in slices give the verdicts of whole ones, in far less memory."""

import subprocess
import sys

import pytest

from runner.worker.check import expect
from runner.worker.check.expect import Analysis
from tests.support.checking import check_of, inputs_of

SHAPES = {"x": (12, 12), "y": (12, 12), "w": (12,), "c": (12, 1), "q": (1, 3, 12, 4), "k": (1, 3, 12, 4)}


@pytest.mark.parametrize(
    ("expression", "can_be_cut"),
    [
        ("2 * x + y", True),
        ("max(x, 0) * w - c", True),
        ("x + y.T", True),
        ("x @ y", True),
        ("x @ w", True),
        ("w @ x", True),
        ("(q @ k.mT / sqrt(4)).softmax(-1) @ k", True),
        ("(x - x.mean(-1, keepdim=true)) / sqrt(x.var(-1, correction=0, keepdim=true) + 1e-5) * w", True),
        ("x.cumsum(0).to(float32).where(x > 0, y)", True),
        ("x.sum(0) + y.amax(1)", True),
        ("x - x.mean(1)", False),
        ("x + x.T", False),
        ("x @ x", False),
        ("x / x.sum()", False),
        ("x / max(x)", False),
        ("x / numel(x)", False),
        ("x.flip(0)", False),
        ("x[1:]", False),
    ],
)
def test_slices_agree_with_the_whole_and_find_the_same_fault(expression, can_be_cut, monkeypatch):
    assert (Analysis(expression, SHAPES).best_cut() is not None) == can_be_cut
    tensors = {name: {"shape": list(shape), "dtype": "float64"} for name, shape in SHAPES.items()}
    inputs = inputs_of(tensors, {"expect": {"result": expression}})

    def right():
        return inputs.plain_scope().evaluate(expression).contiguous()

    def wrong():
        values = right()
        values.view(-1)[-2] += 1
        return values

    def fault():
        inputs.refill()  # a check that fails leaves other values
        return check_of(inputs, wrong).wrong

    whole = fault()
    monkeypatch.setattr(expect, "SLICE_BYTES", 1000)
    assert fault().partition(" (rtol")[0] == whole.partition(" (rtol")[0] and whole.startswith("1 of")
    assert "shape" in check_of(inputs, lambda: right()[..., 1:]).wrong
    assert check_of(inputs, right).wrong is None


@pytest.mark.parametrize("high", [100, 2**31])
def test_an_integer_product_is_exact_whatever_the_size_of_its_sums(high):
    tensors = {name: {"shape": [4, 4], "dtype": "int64", "high": high // 2} for name in "ab"}
    inputs = inputs_of(tensors, {"expect": {"result": "a @ b"}})
    a, b = inputs.tensors.values()
    assert check_of(inputs, lambda: a @ b).wrong is None
    assert check_of(inputs, lambda: a @ b + 1).wrong is not None


PEAK = """
import re, sys
from runner.worker.check import expect
from tests.support.checking import check_of, inputs_of

def peak_gib():  # ru_maxrss would begin at the peak of the process that started this one
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 2**20

expect.SLICE_BYTES = int(sys.argv[1])
check = {"expect": {"y": "2 * x + y"}, "repeat": False}
inputs = inputs_of({name: {"shape": [2**25], "fill": 1} for name in "xy"}, check)
before = peak_gib()
checked = check_of(inputs, lambda: inputs.tensors["y"].add_(inputs.tensors["x"], alpha=2))
assert checked.holds and not checked.failed
print(peak_gib() - before)
"""


@pytest.mark.slow
def test_large_tensors_are_checked_in_a_copy_and_a_slice(pytestconfig):
    sliced_gib, at_once_gib = (
        float(subprocess.check_output([sys.executable, "-c", PEAK, str(size)], cwd=pytestconfig.rootpath))
        for size in (2**27, 2**40)
    )
    assert sliced_gib < 0.75 < at_once_gib

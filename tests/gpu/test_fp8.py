"""FP8 products on real tensor cores."""

import pytest

from tests.conftest import describe_gpu

pytestmark = pytest.mark.gpu

PRODUCTS = """
import torch

def product(a, b, one, k):
    return torch._scaled_mm(a[:, :k], b[:, :k].T, one, one, out_dtype=torch.float32, use_fast_accum=True)
"""
BENCHMARK = """
kind: python
call: products.py:product
axes: {k: [512, 16384], least: [-1, 0]}
tensors:
  a: {shape: [256, k], dtype: fp8, low: least, high: 1}
  b: {shape: [256, k], dtype: fp8, low: least, high: 1}
  one: {shape: [], fill: ones}
check: {expect: {result: a @ b.T}}
variants:
  right: {args: [a, b, one, k]}
  dropped_tile: {args: [a, b, one, k - 32]}
  wrong_scale: {args: [a, b, 1.005 * one, k]}
"""


def test_the_fast_accumulator_passes_and_hides_no_fault(kernrig):
    if describe_gpu()["capability"] < 89:
        pytest.skip("needs sm_89 or later")
    kernrig.write("products.py", PRODUCTS)
    for result in kernrig.quick(kernrig.write("fp8.yaml", BENCHMARK), code=1):
        assert result["status"] == ("ok" if result["axes"]["variant"] == "right" else "wrong"), result["reason"]

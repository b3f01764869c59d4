"""The descriptors that the driver is asked for."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.mock_gpu

GENERATED = """
import itertools, json, torch
from runner.errors import BadValue
from runner.expressions import Scope
from runner.kinds.cuda.worker import _encode
from runner.tensor_maps import TensorMap, driver_violations

def passes(make):
    try:
        return not make()
    except BadValue:
        return False

verdicts = []
dtypes, views = (torch.uint8, torch.bfloat16, torch.float64), ("x", "x[1:]", "x[:, 4:]", "x[:, 8:]", "x[:0]")
for dtype, columns, view in itertools.product(dtypes, (16, 20, 24), views):
    scope = Scope({"x": torch.empty(4, columns, dtype=dtype, device="cuda")})
    tensor = scope.evaluate(view)
    for box, swizzle in itertools.product(((1, 4), (256, 16), (257, 16), (2, 24), (2, 64)), (0, 32, 128)):
        planned = passes(lambda: list(driver_violations(scope.evaluate(f"tensor_map({view}, {box}, {swizzle})"))))
        encoded = passes(lambda: not _encode(TensorMap(tensor, box, swizzle), tensor.data_ptr()))
        verdicts.append((planned, encoded))
print(json.dumps(verdicts))
"""


def test_the_descriptor_has_the_views_dimensions_from_the_innermost(kernrig, journal):
    text = """
        kind: cuda
        code: "#include <cuda.h>\\n__global__ void k(const __grid_constant__ CUtensorMap, const CUtensorMap*) {}"
        entry: k
        tensors: {x: {shape: [6, 256], dtype: bfloat16}, y: {shape: [48], dtype: fp8}}
        args:
          - tensor_map(x.view(6, 4, 64).transpose(0, 1)[1:], [1, 2, 32], swizzle=64, l2_promotion=256, padding='nan')
          - tensor_map(y, 16)
        launch: {grid: 1, block: 1}
    """
    assert kernrig.quick(kernrig.write("b.yaml", text))[0]["status"] == "ok"
    fields = ("type", "sizes", "strides", "box", "swizzle", "l2_promotion", "fill", "offset")
    assert [[entry[name] for name in fields] for entry in journal.events("tensor map")] == [
        [9, [64, 6, 3], [512, 128], [32, 2, 1], 2, 3, 1, 128],
        [0, [48], [], [16], 0, 0, 0, 0],
    ]


def test_plan_refuses_the_same_maps_as_the_driver():
    verdicts = json.loads(subprocess.check_output([sys.executable, "-c", GENERATED]))
    assert {tuple(pair) for pair in verdicts} == {(True, True), (False, False)}


def test_a_misaligned_vector_load_faults(kernrig):
    text = """
        kind: cuda
        code: "__global__ void k(float* x) { reinterpret_cast<float4*>(x)[1] = *reinterpret_cast<float4*>(x); }"
        entry: k
        axes: {start: [4, 1]}
        tensors: {x: {shape: [16]}}
        args: ["x[start:]"]
        launch: {grid: 1, block: 1}
    """
    results = kernrig.quick(kernrig.write("b.yaml", text), code=1)
    assert {result["axes"]["start"]: result["status"] for result in results} == {4: "ok", 1: "error"}

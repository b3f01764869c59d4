"""cuBLAS's workspaces count as memory of the code that uses them, and not of its check, on a real GPU."""

import json

import pytest

pytestmark = pytest.mark.gpu
CODE = """
    def by_rows(x): return (x[:, :, None] * x).sum(1)
    def by_product(x): return x @ x
"""


def test_a_checked_case_has_the_memory_of_an_unchecked_one(kernrig):
    kernrig.write("m.py", CODE)
    shared = {"kind": "python", "tensors": {"x": {"shape": [16, 16]}}, "args": ["x"]}
    shared |= {"axes": {"autograd": ["none", "full"]}}
    checks = {"alone": {}, "checked": {"check": {"reference": "m.py:by_product"}}}
    benchmarks = {
        f"{code}_{name}": {**shared, "call": f"m.py:{code}", **check}
        for code in ("by_rows", "by_product")
        for name, check in checks.items()
    }
    results = kernrig.quick(kernrig.write("b.yaml", json.dumps({"bench": benchmarks})))
    memory = {(result["bench"], result["axes"]["autograd"]): result["metrics"]["memory_bytes"] for result in results}
    for code in ("by_rows", "by_product"):
        for autograd in ("none", "full"):
            assert memory[f"{code}_checked", autograd] == pytest.approx(memory[f"{code}_alone", autograd], abs=2**16)
    assert memory["by_rows_checked", "full"] < 2**18

"""The description of inputs that lie on a GPU, there and on the mock."""

import json

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
HELD = """
    import torch

    def make(device):
        x, out = torch.full([64], {}, device=device), torch.empty(64, device=device)
        return lambda: torch.mul(x, 2, out=out)
"""
KERNEL = "__global__ void k(float* x, int n) { x[0] = n; }"


def test_values_on_the_gpu_are_compared_and_addresses_are_not(kernrig):
    runs = []
    for folder, number in (("old", 1.0), ("new", 2.0)):
        kernrig.write(f"{folder}/changed.py", HELD.format(number))
        kernrig.write(f"{folder}/kept.py", HELD.format(1.0))
        kernel = {"kind": "cuda", "code": KERNEL, "entry": "k", "launch": {"grid": 1, "block": 1}}
        kernel["tensors"] = {"x": {"shape": [8]}}
        benchmarks = {name: {"kind": "python", "setup": f"{name}.py:make"} for name in ("changed", "kept")}
        benchmarks |= {
            "changed_kernel": {**kernel, "args": ["x", int(number)]},
            "kept_kernel": {**kernel, "args": ["x", 1]},
        }
        kernrig.quick(kernrig.write(f"{folder}/b.yaml", json.dumps({"bench": benchmarks})), "device=cuda", "rounds=2")
        runs.append(kernrig.latest)
    cases = json.loads(kernrig("compare", *runs, "--json", code=1).stdout)["cases"]
    differing = {case["case"] for case in cases if "different inputs" in (case["reason"] or "")}
    assert (len(cases), differing) == (4, {"changed", "changed_kernel"})

"""`fail_on=memory` sees the GPU's memory and the host's, on a GPU and on the mock."""

import json

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
CODE = """
    import numpy, torch

    def plain(x): return x + 1
    def alike(x): return x + 1
    def on_gpu(x): return torch.empty(2**23, device=x.device), x + 1
    def on_host(x): return numpy.empty(2**22), x + 1
"""


@pytest.mark.parametrize(("new", "grown_mib"), [("alike", 0), ("on_gpu", 32), ("on_host", 32)])
def test_growth_in_either_memory_fails(kernrig, new, grown_mib):
    kernrig.write("m.py", CODE)
    variants = {name: {"call": f"m.py:{name}"} for name in ("plain", new)}
    benchmark = {"kind": "python", "device": "cuda", "tensors": {"x": {"shape": [1024]}}, "variants": variants}
    benchmark["args"] = ["x"]
    words = [kernrig.write("b.yaml", json.dumps(benchmark)), "measure.samples=3", "mlflow.enabled=false", "--json"]
    done = kernrig(
        "ab", "variant=plain", f"variant={new}", *words, "--max-rounds=1", "fail_on=memory", code=grown_mib > 0
    )
    (case,) = json.loads(done.stdout)["cases"]
    assert (case["new_bytes"] - case["old_bytes"]) / 2**20 == pytest.approx(grown_mib, abs=0.5)

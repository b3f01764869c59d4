"""Groups, uneven shares, pairs and a kernel beside a collective, through NCCL."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

TRAFFIC = """
device: cuda
measure: {batch: 2}
bench:
  split: {kind: collective, op: all_gather, size: 4KiB, split: host, trace: 2}
  uneven: {kind: collective, op: all_to_all, size: 4KiB, weights: 0 if src == dst == 1 else dst + 1, trace: 2}
  pairs: {kind: collective, op: sendrecv, world_size: 2, size: 4KiB, pairs: ranks}
  both: {kind: collective, op: all_reduce, size: 4KiB, beside: fill, trace: 2}
  fill:
    kind: cuda
    code: "__global__ void fill(float* x) { x[threadIdx.x] = 1; }"
    entry: fill
    tensors: {x: {shape: [32], fill: output}}
    args: [x]
    launch: {grid: 1, block: 32}
"""


@pytest.mark.dynamo
def test_each_is_checked_and_has_its_own_figures(kernrig, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    found = {result["bench"]: result for result in kernrig.quick(kernrig.write("t.yaml", TRAFFIC))}
    for name in ("split", "uneven", "pairs", "both"):
        assert (found[name]["status"], found[name]["checked"], found[name]["method"]["backend"]) == ("ok", True, "nccl")
    assert found["uneven"]["metrics"]["size_bytes"] == 1360 + 4096
    assert {"forward_gb_s", "backward_gb_s"} <= found["pairs"]["metrics"].keys()
    assert {"compute_us", "alone_us", "overlap_pct"} <= found["both"]["metrics"].keys()

"""Traces of torch's NCCL process group, on two GPUs and on the mock."""

import os
import subprocess
import sys

import pytest

from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


def test_a_trace_without_shapes_is_replayed_with_its_batch_of_sends(kernrig, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    command, env = [sys.executable, ROOT / "tests/gpu/code/traced_step.py"], {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, kernrig.folder], env=env) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert "left out" not in kernrig("import", "rank0.json", "-o", "replay.yaml").stderr
    results = kernrig.quick("replay.yaml")
    assert {
        result["axes"]["op"]: (result["metrics"].get("size_bytes"), result["axes"]["calls"]) for result in results
    } == {
        "all_reduce": (64, 1),
        "all_gather": (128, 1),
        "reduce_scatter": (128, 1),
        "sendrecv": (64, 1),
        "barrier": (None, 1),
    }


@pytest.mark.dynamo
def test_our_own_trace_of_sharded_training_is_replayed_per_step(kernrig, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    kernrig.quick(ROOT / "examples/fsdp.yaml", "trace=2")
    kernrig("import", next(kernrig.folder.rglob("*.rank0.trace.json")), "-o", "replay.yaml")
    rows = [result["axes"] for result in kernrig.quick("replay.yaml")]
    # Each of three layers is gathered for the forward pass and for the backward one, and scattered once.
    assert {row["op"]: row["calls"] / row["steps"] for row in rows} == {"all_gather": 6, "reduce_scatter": 3}

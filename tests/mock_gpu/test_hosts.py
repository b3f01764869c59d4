"""Pretended GPUs on two hosts, which are network namespaces."""

import pytest

from tests.cluster.network import Network, why_no_namespaces
from tests.conftest import QUICK

pytestmark = pytest.mark.mock_gpu

TILED = """
kind: cuda
code: |
  #define TILE 32
  constexpr int FACTOR = 2;
  __global__ void scale(const float* x, float* y) {
    int at = blockIdx.x * TILE + threadIdx.x;
    y[at] = FACTOR * x[at];
  }
entry: scale
device: all
axes: {n: [48, 64]}
let: {blocks: n // TILE}
where: n % TILE == 0 and blocks >= FACTOR
tensors: {x: {shape: [n]}, y: {shape: [n], fill: output}}
args: [x, y]
launch: {grid: blocks, block: TILE}
check: {expect: {y: FACTOR * x}}
"""


def test_a_sources_constants_serve_on_another_host(tmp_path):
    if problem := why_no_namespaces():
        pytest.skip(problem)
    network = Network(tmp_path, 2)
    try:
        for host in network.hosts:
            (host.folder / "b.yaml").write_text(TILED)
        env = {"CUDA_VISIBLE_DEVICES": "0"}
        for launch in [network.by_hand(rank, 2, "b.yaml", *QUICK, env=env) for rank in range(2)]:
            launch.wait()
        results = network.hosts[0].results()
    finally:
        network.close()
    rows = [(result["host"], result["axes"]["n"], result["status"], result["checked"]) for result in results]
    assert rows == [("node0", 64, "ok", True), ("node1", 64, "ok", True)]

"""Several tasks on a node of two pretended GPUs, as Slurm and containers start them."""

import json
from contextlib import closing

import pytest

from tests.cluster.network import BIN, PORT, Network, why_no_namespaces
from tests.conftest import QUICK

pytestmark = pytest.mark.mock_gpu

BENCHMARKS = """
parallel: true
bench:
  each: {kind: python, call: torch.neg, device: all, tensors: {x: {shape: [64]}}, args: [x]}
  within: {kind: collective, op: all_reduce, split: host, where: hosts == 1, axes: {world_size: all, size: 4KiB}}
"""


@pytest.fixture
def node(tmp_path):
    if problem := why_no_namespaces():
        pytest.skip(problem)
    with closing(Network(tmp_path, 1)) as network:
        yield network.hosts[0]


@pytest.mark.parametrize(
    ("visible", "container"),
    [
        (["0,1"] * 3, []),
        (["1", "0"], []),
        (["0,1"] * 2, ["unshare", "--uts", "sh", "-c", 'hostname c$RANK; exec "$@"', "-"]),
    ],
    ids=["enroot's variables", "a GPU for each task", "a name for each container"],
)
def test_the_tasks_of_a_node_are_one_host_and_each_gpu_is_measured_once(node, journal, visible, container):
    (node.folder / "b.yaml").write_text(BENCHMARKS)
    place = {"WORLD_SIZE": str(len(visible)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(PORT)}
    tasks = [
        node.start(
            *container,
            BIN / "kernrig",
            "b.yaml",
            *QUICK,
            env={**place, "RANK": str(rank), "CUDA_VISIBLE_DEVICES": gpus},
        )
        for rank, gpus in enumerate(visible)
    ]
    for task in tasks:
        task.wait()
    results = sorted(node.results(), key=lambda result: (result["bench"], result["device"]))
    assert [(result["bench"], result["status"], len(result["ranks"])) for result in results] == [
        *[("each", "ok", 1)] * 2,
        ("within", "ok", 2),
    ]
    assert len({rank["host"] for result in results for rank in result["ranks"]}) == 1
    assert [(result["device"], result["metrics"]["power_w"]) for result in results[:2]] == [
        ("cuda:0", 300),
        ("cuda:1", 301),
    ]
    devices = json.loads((node.folder / "outputs/latest/run.json").read_text())["environment"]["devices"]
    assert {each["device"]: each["uuid"][:6] for each in devices[1:]} == {"cuda:0": "GPU-a0", "cuda:1": "GPU-a1"}

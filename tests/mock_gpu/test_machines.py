"""Machines as they really come: with MIG, several NUMA nodes, and another NCCL than torch's own."""

import json
import os

import pytest

pytestmark = pytest.mark.mock_gpu

WHERE = """
import os, pathlib, torch

def setup(x):
    masks = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
    policy = pathlib.Path("/proc/self/numa_maps").read_text().split()[1]
    print("found", sorted(masks), policy, torch.get_num_threads())
    return lambda: None
"""
PINNED = "{kind: python, setup: 'where.py:setup', device: all, tensors: {x: {shape: [8], device: pinned}}}"


def environment(kernrig):
    return json.loads((kernrig.latest / "run.json").read_text())["environment"]


@pytest.mark.parametrize(("device", "used"), [("cpu", "cpu"), ("all", "cuda:0")])
def test_on_a_mig_node_the_gpus_are_those_that_cuda_counts(kernrig, device, used):
    (result,) = kernrig.quick("bench=copy", "size=1MiB", f"device={device}", env={"MOCK_GPU_MIG": "1"})
    assert (result["status"], result["device"]) == ("ok", used)


def test_the_nccl_that_is_loaded_is_recorded(kernrig):
    kernrig.quick("bench=copy", "size=1MiB", env={"MOCK_GPU_NCCL_VERSION": "23104"})
    assert environment(kernrig)["versions"]["nccl"] == "2.31.4"


@pytest.fixture
def on_cores(kernrig):
    given = os.sched_getaffinity(0)
    if not {0, 1} <= given or os.path.exists("/sys/devices/system/node/node1"):
        pytest.skip("needs the cores 0 and 1 on a machine with one NUMA node")

    def run(*cores):
        kernrig.write("where.py", WHERE)
        os.sched_setaffinity(0, cores)
        results = kernrig.quick(kernrig.write("b.yaml", PINNED), env={"MOCK_GPU_NUMA": "1"})
        return [(result, (kernrig.latest / result["files"][0]).read_text()) for result in results]

    yield run
    os.sched_setaffinity(0, given)


@pytest.mark.cold  # for the cores that it inherits
def test_each_worker_is_bound_to_its_gpus_node(on_cores):
    for node, (result, log) in enumerate(on_cores(0, 1)):
        assert f"found [({node},)] {'default' if node else 'prefer:0'} 1" in log
        assert {"numa_node": node, "cpus": str(node), "numa_local": True}.items() <= result["method"].items()
        assert result["ranks"][0]["numa_node"] == node


@pytest.mark.cold  # for the cores that it inherits
def test_a_worker_keeps_to_the_cores_that_it_was_given_and_says_when_its_memory_is_far(on_cores):
    (near, _), (far, log) = on_cores(0)
    assert "found [(0,)]" in log and far["method"]["numa_local"] is False and far["ranks"][0]["numa_node"] is None
    assert ["far_memory" in result["warning_codes"] for result in (near, far)] == [False, True]

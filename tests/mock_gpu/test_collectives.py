"""Collectives through the real ProcessGroupNCCL, on two pretended GPUs."""

import pytest

from runner.collectives import OPS

pytestmark = pytest.mark.mock_gpu


@pytest.mark.dynamo
def test_every_collective_gives_the_right_answer_and_an_exact_trace(kernrig):
    results = kernrig.quick("suite=collectives", "size=4KiB", "measure.batch=2", "trace=2")
    assert sorted(result["bench"] for result in results) == sorted(OPS) and len(OPS) == 10
    for result in results:
        assert (result["status"], result["checked"], result["method"]["backend"]) == ("ok", True, "nccl"), result
        assert [rank["device"] for rank in result["ranks"]] == ["cuda:0", "cuda:1"]
    shown = kernrig.last.stdout + kernrig.last.stderr
    assert "on 2 GPUs" in shown and "on cuda:0" not in shown


def test_a_collective_is_captured_and_lies_between_the_events(kernrig, journal):
    (result,) = kernrig.quick("bench=all_reduce", "size=4KiB", "measure.batch=2", "measure.timer=graph")
    assert (result["status"], result["method"]["timer"]) == ("ok", "graph")
    warm_up, sample = ["ncclDevKernel_AllReduce"], ["ncclDevKernel_AllReduce"] * 2
    assert journal.timed_replays() == [warm_up, sample, sample, sample] * 2


def test_a_straggler_is_named_and_no_graph_is_advised(kernrig):
    text = "{kind: collective, op: all_reduce, world_size: 2, size: 4KiB, straggler: {rank: 1, delay: 100ms}}"
    (result,) = kernrig.quick(kernrig.write("late.yaml", text))
    assert "rank 1 is steadily late" in " ".join(result["warnings"])
    assert "timer=graph" not in " ".join(result["warnings"])


def test_a_hung_rank_is_named_and_the_next_case_is_measured(kernrig):
    text = """
        bench:
          hangs: {kind: collective, op: all_reduce, world_size: 2, size: 4KiB, straggler: {rank: 1, delay: 10m}}
          sound: {kind: collective, op: all_reduce, world_size: 2, size: 4KiB}
    """
    hung, sound = kernrig.quick(kernrig.write("hangs.yaml", text), "bench.hangs.timeout.op=2s", code=1)
    assert (hung["status"], hung["culprits"]) == ("timeout", [1]), hung["reason"]
    assert (sound["status"], sound["checked"]) == ("ok", True)


def test_a_hung_rank_is_named_in_a_split_with_weights_beside_a_kernel(kernrig):
    text = """
        bench:
          hangs:
            kind: collective
            op: all_to_all
            size: 4KiB
            split: host
            weights: dst + 1
            beside: nap
            straggler: {rank: 1, delay: 10m}
            timeout: {op: 2s}
          nap: {kind: python, call: time.sleep, args: [0]}
    """
    hung, _ = kernrig.quick(kernrig.write("hangs.yaml", text), code=1)
    assert (hung["status"], hung["culprits"]) == ("timeout", [1]), hung["reason"]


@pytest.mark.parametrize("reporter", "01")
def test_a_network_error_is_quoted_and_its_reporter_is_not_blamed(kernrig, reporter):
    (result,) = kernrig.quick("bench=all_reduce", "size=4KiB", env={"MOCK_GPU_LINK_DOWN": reporter}, code=1)
    assert (result["status"], result["culprits"]) == ("error", []), result["reason"]
    assert "ncclRemoteError: NET/IB: Got completion from peer 10.77.0.9" in result["reason"]

"""The first things to know of a real GPU: that kernels run, and that the timers read what they should."""

import pytest
from pytest import approx

from runner.cli.doctor import LEAST_BANDWIDTH_PCT
from tests.conftest import describe_gpu
from tests.support.shipped import ROOT

pytestmark = pytest.mark.gpu


def test_the_doctor_finds_nothing_wrong(kernrig, record_property):
    shown = kernrig("doctor").stdout
    record_property("doctor", shown)
    assert "event timer" in shown


def test_a_large_copy_comes_near_the_peak(known):
    metrics = known["large_copy"]["metrics"]
    assert LEAST_BANDWIDTH_PCT < metrics["bandwidth_pct"] <= 100
    assert metrics["memory_bytes"] == approx(2**30, rel=0.01) and metrics["sm_clock_mhz"] > 0


@pytest.mark.parametrize("timer", ["graph", "cupti"])
def test_the_other_timers_agree_with_events(known, timer):
    assert known[timer]["method"]["timer"] == timer and "fallback" not in known[timer]["method"]
    assert known[timer]["metrics"]["time_us"] == approx(known["event"]["metrics"]["time_us"], rel=0.05)


def test_code_that_synchronises_is_timed_without_the_gate(known):
    result = known["synchronising"]
    assert (result["status"], result["method"]["gate"]) == ("ok", False)
    assert "waits for the GPU" in result["method"]["fallback"]


def test_the_case_after_an_illegal_address_is_measured(known):
    assert known["illegal_address"]["status"] in ("error", "crashed")
    assert known["large_copy"]["status"] == "ok"


def test_nccl_runs_on_one_rank(known):
    result = known["one_rank"]
    assert (result["status"], result["checked"], result["device"]) == ("ok", True, "cuda:0")


def test_the_worker_is_bound_to_its_gpus_node(known):
    if "numa_node" not in (method := known["large_copy"]["method"]):
        pytest.skip("NVML does not tell this GPU's NUMA node")
    assert method["numa_local"] and known["large_copy"]["ranks"][0]["numa_node"] == method["numa_node"]


@pytest.mark.parametrize(
    "what",
    [
        "bench=[saxpy,reduce_sum,transpose,strided_copy]",
        *(ROOT / f"examples/{name}.yaml" for name in ("cuda_kernel", "cuda_inline", "triton_kernel", "cupy_arrays")),
    ],
)
def test_shipped_kernels_give_the_right_answer_behind_the_gate(kernrig, what):
    if str(what).endswith("triton_kernel.yaml") and describe_gpu()["capability"] < 80:
        pytest.skip("Triton needs sm_80 or later")
    for result in kernrig.quick(what):
        assert (result["status"], result["checked"], result["method"]["gate"]) == ("ok", True, True), result
        assert result["metrics"]["memory_bytes"] > 0 and result["metrics"]["host_time_us"] > 0
        assert result["kind"] == "python" or result["metrics"]["registers"] > 0
        assert not any("stream" in warning for warning in result["warnings"])


def test_every_collective_gives_the_right_answer_and_an_exact_trace_on_two_gpus(kernrig, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    results = kernrig.quick("suite=collectives", "size=1MiB", "trace=5")
    assert len(results) == 10
    for result in results:
        assert (result["status"], result["checked"], result["method"]["backend"]) == ("ok", True, "nccl"), result

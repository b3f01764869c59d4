"""The commands that users begin with, on two pretended GPUs."""

import json
import re

import pytest

from runner.metrics import is_metric
from tests.support.shipped import ROOT

pytestmark = pytest.mark.mock_gpu


def test_the_smoke_suite_runs_on_the_gpu(kernrig):
    results = kernrig.quick("bench.matmul.axes.n=1024", "bench.copy.axes.size=16MiB", "bench.saxpy.axes.n=2**20")
    assert {(result["bench"], result["device"], result["status"], result["checked"]) for result in results} == {
        *((bench, "cuda:0", "ok", True) for bench in ("matmul", "copy", "saxpy")),
        ("all_reduce", "cpu", "ok", True),
    }


def test_the_doctor_finds_nothing_wrong_and_tells_each_gpus_own_peak(kernrig):
    shown = kernrig("doctor").stdout
    assert re.findall(r"peak (\d+) GB/s", shown) == ["3352", "3200"]
    for subject in ("nvcc", "saxpy", "event timer", "graph timer", "cupti timer", "illegal address", "collectives"):
        assert re.search(f"^ok +{subject} ", shown, re.MULTILINE), shown


@pytest.mark.parametrize(
    "arguments",
    [
        ("bench=[saxpy,reduce_sum,transpose,strided_copy]", "n=101", "stride=3"),
        (ROOT / "examples/cuda_kernel.yaml", "n=300"),
        (ROOT / "examples/cuda_program.yaml", "n=300"),
        (ROOT / "examples/cuda_inline.yaml", "rows=2"),
        (ROOT / "examples/triton_kernel.yaml", "n=5000"),
        (ROOT / "examples/cupy_arrays.yaml", "rows=4", "cols=256"),
    ],
    ids=lambda arguments: str(arguments[0]).rpartition("/")[2],
)
def test_shipped_kernels_give_the_right_answer(kernrig, arguments):
    for result in kernrig.quick(*arguments):
        assert (result["status"], result["checked"], result["device"]) == ("ok", True, "cuda:0"), result
        assert all(map(is_metric, result["metrics"])), result["metrics"]


def test_a_missing_barrier_is_wrong_and_the_case_after_a_cuda_error_is_measured(kernrig):
    kernrig.write("transpose.cu", (ROOT / "conf/bench/transpose.cu").read_text().replace("__syncthreads();", ""))
    text = (ROOT / "conf/bench/transpose.yaml").read_text().replace("transpose:", "mine:", 1)
    text += """
poke:
  kind: cuda
  code: "__global__ void poke(int* x, long long step) { x[step] = 1; }"
  entry: poke
  axes: {step: [2**44, 0]}
  tensors: {x: {shape: [1], dtype: int32, fill: output}}
  args: [x, step]
  launch: {grid: 1, block: 1}
  check: {expect: {x: 1}}
"""
    file = kernrig.write("faults.yaml", "bench:\n" + "".join(f"  {line}\n" for line in text.splitlines()))
    naive, tiled, *poked = kernrig.quick(file, "n=70", code=1)
    assert (naive["status"], tiled["status"]) == ("ok", "wrong")
    assert [result["status"] for result in poked] == ["error", "ok"]
    assert "illegal memory access" in poked[0]["reason"]


def test_each_gpu_is_measured_by_a_worker_that_touches_no_other(kernrig, journal):
    results = kernrig.quick("bench=saxpy", "n=1000", "device=all", "parallel=true")
    assert {result["device"]: result["metrics"]["power_w"] for result in results} == {"cuda:0": 300, "cuda:1": 301}
    contexts = [(entry["pid"], entry["gpu"]) for entry in journal.events("context")]
    workers = {(entry["pid"], entry["gpu"]) for entry in journal.events("work") if entry["name"] == "saxpy"}
    assert len(workers) == 2
    assert sorted(each for each in contexts if each[0] in dict(workers)) == sorted(workers)


def test_with_parallel_the_gpus_are_measured_at_the_same_time(kernrig):
    meeting = """
        import pathlib, time
        def setup(device):
            pathlib.Path(f"here-{device.index}").touch()
            while not pathlib.Path(f"here-{1 - device.index}").exists():
                time.sleep(0.01)
            return time.time
    """
    kernrig.write("meeting.py", meeting)
    file = kernrig.write("meeting.yaml", "{kind: python, setup: 'meeting.py:setup'}")
    results = kernrig.quick(file, "device=all", "parallel=true", "timeout.case=30s")
    assert [result["status"] for result in results] == ["ok", "ok"]


def test_each_job_stores_the_devices_that_its_own_workers_see(kernrig):
    kernrig.quick("-m", "bench=copy", "size=1MiB", "env.CUDA_VISIBLE_DEVICES=0,1")
    jobs = [json.loads((kernrig.latest / name / "run.json").read_text()) for name in "01"]
    assert [job["environment"]["devices"][1]["uuid"][:6] for job in jobs] == ["GPU-a0", "GPU-a1"]


def test_the_power_of_the_last_second_is_not_a_short_cases_and_throttling_is_told(kernrig):
    (result,) = kernrig.quick("bench=saxpy", "n=1000", env={"MOCK_GPU_INSTANT_POWER": "0", "MOCK_GPU_THROTTLE": "4"})
    assert "power_w" not in result["metrics"] and result["metrics"]["sm_clock_mhz"] == 1200
    assert any("throttled (power cap" in warning for warning in result["warnings"])


def test_profile_mode_makes_exactly_its_calls_and_leaves_cupti_alone(kernrig, journal):
    options = ("--profile", "profile.calls=2", "counters=true", "measure.timer=cupti")
    (result,) = kernrig.quick("bench=saxpy", "n=1000", *options)
    seen = [entry.get("name", entry["event"]) for entry in journal.events("launch", "profiler start", "profiler stop")]
    assert seen == ["saxpy", "profiler start", "saxpy", "saxpy", "profiler stop"]
    assert not journal.events("cupti", "timed") and result["method"]["cupti"] is False


def test_planning_builds_without_starting_the_driver(kernrig, journal, tmp_path):
    kernrig("plan", "bench=saxpy", env={"KERNRIG_CACHE": str(tmp_path / "empty"), "CUDA_VISIBLE_DEVICES": ""})
    assert len({entry["pid"] for entry in journal.events("cuInit")}) <= 1  # the probe's


@pytest.mark.parametrize("memory_mib", [2000, 700])
def test_a_case_that_fits_is_checked_where_float64_copies_do_not(kernrig, memory_mib):
    env = {"MOCK_GPU_MEMORY": str(memory_mib * 2**20)}
    text = "{kind: python, call: torch.Tensor.add_, tensors: {x: {shape: [2**26]}, y: {shape: [2**26]}}, args: [y, x]}"
    (result,) = kernrig.quick(
        kernrig.write("big.yaml", text[:-1] + ", check: {expect: {y: x + y}}}"), "timeout.case=10m", env=env
    )
    assert (result["status"], result["checked"]) == ("ok", True), result


def test_a_state_that_fills_the_card_is_checked_from_the_host(kernrig):
    text = """
        kind: python
        call: torch.Tensor.add_
        tensors: {y: {shape: [2**26], fill: zeros}}
        args: [y, 1]
        check: {expect: {y: y + 1}}
    """
    (result,) = kernrig.quick(
        kernrig.write("big.yaml", text), "timeout.case=10m", env={"MOCK_GPU_MEMORY": str(480 * 2**20)}
    )
    assert (result["status"], result["checked"]) == ("ok", True), result


def test_a_check_with_no_room_leaves_the_case_timed_and_says_so(kernrig):
    text = """
        kind: python
        call: torch.Tensor.neg_
        tensors: {x: {shape: [2**26]}}
        args: [x]
        check: {reference: torch.neg}
    """
    (result,) = kernrig.quick(kernrig.write("big.yaml", text), env={"MOCK_GPU_MEMORY": str(400 * 2**20)})
    assert (result["status"], result["checked"]) == ("ok", False) and "time_us" in result["metrics"]
    assert "not checked, for want of memory" in result["warnings"][0]

"""What only a GPU can show. Run them on one that nothing else is using."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
from pytest import approx

from runner.cli.selfcheck import LEAST_BANDWIDTH_PCT, RUNS
from runner.config.fields import COUNTERS
from tests.support.shipped import ROOT

pytestmark = pytest.mark.gpu
needs_ncu = pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")

SPIN = r"""
__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
extern "C" __global__ void spin(long long duration_ns) {
  const unsigned long long end = now_ns() + duration_ns;
  while (now_ns() < end) {}
}
"""
SPIN_BENCHMARK = """
kind: cuda
source: spin.cu
entry: spin
axes: {duration_us: [5, 20, 100, 1000]}
args: [1000 * duration_us]
launch: {grid: 1, block: 1}
"""
PEERS = """
import json, statistics
import cupy, numpy, torch, triton.testing
from cupyx.profiler import benchmark

spin = cupy.RawKernel(open("spin.cu").read(), "spin")
def launcher(duration_us):
    return lambda: spin((1,), (1,), (numpy.int64(1000 * duration_us),))
x, y = torch.randn(2, 2**27, device="cuda")
calls = {"100": launcher(100), "1000": launcher(1000), "copy": lambda: y.copy_(x)}
print(json.dumps({
    "do_bench": {name: 1e3 * triton.testing.do_bench(call, return_mode="median") for name, call in calls.items()},
    "cupy": {us: 1e6 * statistics.median(benchmark(launcher(us), n_repeat=500).gpu_times[0]) for us in (5, 20)},
}))
"""


def measure(kernrig, *arguments, code=0):
    kernrig(*arguments, "mlflow.enabled=false", "measure.budget=300ms", code=code)
    return kernrig.results()


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """The results of the doctor's cases, by benchmark and variant."""
    folder = tmp_path_factory.mktemp("known")
    command = [sys.executable, "-m", "runner", RUNS[1][0].file, "mlflow.enabled=false"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    results = map(json.loads, (folder / "outputs/latest/results.jsonl").read_text().splitlines())
    return {result["axes"].get("variant", result["bench"]): result for result in results}


def test_the_doctor_finds_nothing_wrong(kernrig):
    assert "event timer" in kernrig("doctor").stdout


@pytest.mark.parametrize(
    "what",
    [
        "bench=[saxpy,reduce_sum,transpose,strided_copy]",
        *(ROOT / f"examples/{name}.yaml" for name in ("cuda_kernel", "cuda_inline", "triton_kernel", "cupy_arrays")),
    ],
)
def test_shipped_kernels_give_the_right_answer_behind_the_gate(kernrig, what):
    for result in kernrig.quick(what):
        assert (result["status"], result["checked"], result["method"]["gate"]) == ("ok", True, True), result
        assert result["metrics"]["memory_bytes"] > 0 and result["metrics"]["host_time_us"] > 0
        assert result["kind"] == "python" or result["metrics"]["registers"] > 0
        assert not any("stream" in warning for warning in result["warnings"])


def test_a_large_copy_comes_near_the_peak(known):
    metrics = known["large_copy"]["metrics"]
    assert LEAST_BANDWIDTH_PCT < metrics["bandwidth_pct"] <= 100
    assert metrics["memory_bytes"] == approx(2**30, rel=0.01) and metrics["sm_clock_mhz"] > 0


def test_times_agree_with_do_bench_and_beat_cupys_timer_on_short_kernels(kernrig, known):
    kernrig.write("spin.cu", SPIN)
    results = measure(kernrig, kernrig.write("spin.yaml", SPIN_BENCHMARK))
    ours = {str(result["axes"]["duration_us"]): result["metrics"]["time_us"] for result in results}
    ours["copy"] = known["large_copy"]["metrics"]["time_us"]
    peers = json.loads(subprocess.check_output([sys.executable, "-c", PEERS], cwd=kernrig.folder))
    print({"kernrig": ours, **peers})
    for name, time_us in peers["do_bench"].items():
        assert ours[name] == approx(time_us, rel=0.02, abs=1)
    for true_us, time_us in peers["cupy"].items():
        assert abs(ours[true_us] - int(true_us)) < abs(time_us - int(true_us))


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


def test_every_collective_gives_the_right_answer_and_an_exact_trace_on_two_gpus(kernrig, gpus):
    if gpus < 2:
        pytest.skip("needs two GPUs")
    results = kernrig.quick("suite=collectives", "size=1MiB", "trace=5")
    assert len(results) == 10
    for result in results:
        assert (result["status"], result["checked"], result["method"]["backend"]) == ("ok", True, "nccl"), result


def test_times_between_two_ticks_of_the_clock_are_told_apart(kernrig):
    kernrig.write(
        "spin.cu", "__global__ void spin(long long cycles) { for (auto t = clock64(); clock64() - t < cycles;); }"
    )
    text = SPIN_BENCHMARK.replace("[5, 20, 100, 1000]", "[8, 8.5, 9]")  # here thousands of cycles
    first, second, third = (result["metrics"]["time_us"] for result in measure(kernrig, kernrig.write("s.yaml", text)))
    assert second - first == approx((third - first) / 2, rel=0.3)


def test_a_product_that_loads_the_gpu_is_sampled_for_half_a_second(kernrig):
    kernrig("bench=matmul", "n=8192", "dtype=bfloat16", "mlflow.enabled=false")
    (result,) = kernrig.results()
    assert result["metrics"]["samples"] * result["metrics"]["time_us"] > 0.15e6
    assert result["metrics"].get("power_w", 1) > 0


@pytest.mark.parametrize("arguments", [("bench=saxpy", "n=2**30"), ("bench=attention", "seq=16384")])
def test_a_large_case_that_fits_is_checked_and_timed(kernrig, arguments):
    kernrig(*arguments, "mlflow.enabled=false", "measure.samples=3", "timeout.case=20m", timeout=1500, code=0)
    (result,) = kernrig.results()
    assert (result["status"], result["checked"]) == ("ok", True)


def test_work_on_another_stream_is_caught(kernrig):
    kernrig.write(
        "side.py",
        """
        import torch

        def setup(x):
            side = torch.cuda.Stream()
            def call():
                with torch.cuda.stream(side):
                    x.neg_()
            return call
        """,
    )
    file = kernrig.write(
        "side.yaml",
        """
        kind: python
        setup: side.py:setup
        tensors: {x: {shape: [2**27]}}
        variants: {event: {measure: {timer: event}}, graph: {measure: {timer: graph}}}
        """,
    )
    event, graph = measure(kernrig, file, code=1)
    assert "another stream" in " ".join(event["warnings"])
    assert graph["status"] == "error" and "graph" in graph["reason"]


def counted(kernrig):
    results = measure(kernrig, "bench=strided_copy", "stride=[1,4]", "n=2**25", "counters=true")
    if reason := next((warning for warning in results[0]["warnings"] if "no counters" in warning), None):
        pytest.skip(reason)
    return [{name: result["metrics"][f"counters.{name}"] for name in COUNTERS} for result in results]


def test_load_efficiency_follows_the_stride(kernrig):
    assert [counters["load_efficiency"] for counters in counted(kernrig)] == approx([100, 25], abs=2)


@needs_ncu
def test_profile_ncu_keeps_a_report_whose_counters_match_ours(kernrig):
    ours = counted(kernrig)
    flags = f"profile.args=['--metrics','{','.join(COUNTERS.values())}']"
    results = measure(kernrig, "bench=strided_copy", "stride=[1,4]", "n=2**25", "profile=ncu", flags)
    assert all("profiled_time_us" in result["metrics"] and "time_us" not in result["metrics"] for result in results)
    rows = []
    for report in sorted(kernrig.latest.rglob("*.ncu-rep")):
        table = subprocess.check_output(["ncu", "--import", report, "--csv", "--page", "raw"], text=True)
        rows += [row for row in csv.DictReader(table.splitlines()) if row["Kernel Name"]]
    assert [row["Kernel Name"] for row in rows] == ["strided_copy"] * 2
    for counters, row in zip(ours, rows, strict=True):
        theirs = {name: float(row[metric]) for name, metric in COUNTERS.items()}
        print(counters, theirs)
        assert counters == approx(theirs, abs=10)


@needs_ncu
def test_started_under_ncu_it_switches_to_profile_mode(kernrig):
    counted(kernrig)  # ncu needs the same access to counters
    run = [sys.executable, "-m", "runner", "bench=saxpy", "n=1000", "counters=true", "mlflow.enabled=false"]
    subprocess.run(["ncu", "--profile-from-start=off", "--clock-control=none", *run], cwd=kernrig.folder, check=True)
    (result,) = kernrig.results()
    assert result["method"]["cupti"] is False and "profiled_time_us" in result["metrics"]

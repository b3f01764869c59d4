"""Times on a real GPU, which nothing else may be using. No margin is below one tick of the coarsest clock."""

import json
import subprocess
import sys

import pytest
from pytest import approx

from tests.support.shipped import ROOT

pytestmark = pytest.mark.gpu
SPIN = ROOT / "tests/gpu/code/spin.yaml"
TICK_US = 2.048
MARGIN_US = 2 * TICK_US  # one tick of the events, and one of the clock that the kernel spins on

PEERS = """
import json, statistics, sys
import cupy, numpy, torch, triton.testing
from cupyx.profiler import benchmark

spin = cupy.RawKernel(open(sys.argv[1]).read(), "spin")
def launcher(duration_us):
    return lambda: spin((1,), (1,), (numpy.int64(1000 * duration_us),))
x, y = torch.randn(2, 2**27, device="cuda")
calls = {"100": launcher(100), "1000": launcher(1000), "copy": lambda: y.copy_(x)}
print(json.dumps({
    "do_bench": {name: 1e3 * triton.testing.do_bench(call, return_mode="median") for name, call in calls.items()},
    "cupy": {us: 1e6 * statistics.median(benchmark(launcher(us), n_repeat=500).gpu_times[0]) for us in (5, 20)},
}))
"""


def timed(kernrig, *arguments, code=0):
    kernrig(*arguments, "mlflow.enabled=false", code=code)
    return kernrig.results()


def test_short_kernels_read_their_length_and_one_fixed_cost(kernrig, record_property):
    """The record keeps their samples, which show what the clock's ticks and its scatter are."""
    results = timed(kernrig, SPIN, f"duration_us={[10 + step / 2 for step in range(13)]}", "measure.samples=2000")
    costs_us = [result["metrics"]["time_us"] - result["axes"]["duration_us"] for result in results]
    record_property("fixed_costs_us", costs_us)
    assert len(costs_us) == 13 and max(costs_us) - min(costs_us) < MARGIN_US


def test_times_agree_with_do_bench_and_are_no_further_off_than_cupys(kernrig, known, record_property):
    ours = {str(result["axes"]["duration_us"]): result["metrics"]["time_us"] for result in timed(kernrig, SPIN)}
    ours["copy"] = known["large_copy"]["metrics"]["time_us"]
    peers = json.loads(subprocess.check_output([sys.executable, "-c", PEERS, SPIN.with_suffix(".cu")], timeout=120))
    record_property("times_us", {"kernrig": ours, **peers})
    for name, time_us in peers["do_bench"].items():
        assert ours[name] == approx(time_us, rel=0.05 if name == "copy" else 0.02, abs=MARGIN_US)
    for true_us, time_us in peers["cupy"].items():
        assert abs(ours[true_us] - int(true_us)) < abs(time_us - int(true_us)) + TICK_US


def test_a_product_that_loads_the_gpu_is_sampled_for_half_a_second(kernrig):
    (result,) = timed(kernrig, "bench=matmul", "n=8192", "dtype=float16")
    assert result["metrics"]["samples"] * result["metrics"]["time_us"] > 0.15e6
    assert result["metrics"].get("power_w", 1) > 0
    assert not {"above_peak_flops", "other_stream"} & set(result["warning_codes"])


def test_work_on_another_stream_is_caught(kernrig):
    side = """
        import torch

        def setup(x):
            side = torch.cuda.Stream()
            def call():
                with torch.cuda.stream(side):
                    x.neg_()
            return call
    """
    text = """
        kind: python
        setup: side.py:setup
        tensors: {x: {shape: [2**27]}}
        variants: {event: {measure: {timer: event}}, graph: {measure: {timer: graph}}}
    """
    kernrig.write("side.py", side)
    event, graph = timed(kernrig, kernrig.write("side.yaml", text), "measure.budget=300ms", code=1)
    assert event["status"] == "error" and "another stream" in event["reason"]
    assert graph["status"] == "error" and "graph" in graph["reason"]

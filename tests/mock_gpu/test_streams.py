"""What is launched on which stream, and what lies between the timing events."""

import pytest

from tests.support.shipped import ROOT

pytestmark = pytest.mark.mock_gpu
CODE = ROOT / "tests/gpu/code"
TWICE = f"""
kind: cuda
source: {CODE}/program.cu
entry: twice
tensors: {{x: {{shape: [64]}}, out: {{shape: [64], fill: output}}}}
args: [out, x, {{count: 64, factor: 2}}]
globals: {{offset: 7}}
check: {{expect: {{out: 2 * x + 7}}}}
"""


@pytest.mark.parametrize(
    ("timer", "stream", "replayed"),
    [("event", "default", False), ("graph", "blocking", True), ("cupti", None, False), ("host", None, False)],
)
def test_each_timer_times_the_kernel_alone(kernrig, journal, timer, stream, replayed):
    (result,) = kernrig.quick("bench=saxpy", "n=1000", "bench.saxpy.reset=[y]", f"measure.timer={timer}")
    assert (result["status"], result["checked"], result["method"]["timer"]) == ("ok", True, timer)
    assert "fallback" not in result["method"] and result["method"]["cache"] == "cold"
    assert journal.timed()[-3:] == ([[("saxpy", stream)]] * 3 if stream else [])
    assert bool(journal.events("replay")) == replayed
    assert bool(journal.events("cupti")) == (timer == "cupti")


@pytest.mark.parametrize("timer", ["event", "graph"])
def test_plain_launches_of_a_host_function_lie_between_the_events(kernrig, journal, timer):
    (result,) = kernrig.quick(kernrig.write("twice.yaml", TWICE), f"measure.timer={timer}")
    assert (result["method"]["timer"], result["method"]["gate"]) == ("event", True)
    assert journal.timed()[-3:] == [[("scale", "default"), ("shift", "default")]] * 3


def test_a_threads_own_default_stream_is_timed_too(kernrig, journal):
    kernrig.quick(kernrig.write("twice.yaml", TWICE + "options: [--default-stream per-thread]"))
    assert journal.timed()[-1] == [("scale", "per-thread"), ("shift", "per-thread")]


def test_the_device_is_idle_when_the_checked_call_begins(kernrig, journal):
    kernrig.quick(kernrig.write("twice.yaml", TWICE))
    order = [entry.get("name", entry["event"]) for entry in journal.events("work", "synchronize")]
    assert order[order.index("scale") - 1] == "synchronize"


def test_a_variable_under_reset_is_filled_before_each_call_and_outside_the_events(kernrig, journal):
    kernrig.quick(kernrig.write("twice.yaml", TWICE + "reset: [offset]"), "bench.twice.check=false")
    order = [entry["name"] for entry in journal.events("work") if entry["name"] in ("memcpy", "scale")]
    before_calls = [order[index - 1] for index, name in enumerate(order) if name == "scale"]
    assert before_calls[-5:] == ["memcpy"] * 5  # three samples, and the calls that measure memory
    assert journal.timed()[-1] == [("scale", "default"), ("shift", "default")]


def test_without_cupy_torchs_ops_are_timed_with_no_gate(kernrig):
    kernrig.write("hidden/cupy.py", "raise ImportError('it is broken')")
    path = f"{kernrig.folder}/hidden:{ROOT}/tests/mock_gpu/site"
    (result,) = kernrig.quick("bench=copy", "size=1MiB", env={"PYTHONPATH": path})
    assert (result["status"], result["method"]["gate"]) == ("ok", False)
    assert "it is broken" in result["method"]["fallback"]
    assert result["metrics"]["memory_bytes"] == 2 * 2**20  # without the buffer that flushes the cache


def test_checked_work_that_the_events_never_see_is_timed_by_the_host(kernrig):
    kernrig.write(
        "side.py",
        """
        import torch

        def setup(x, out):
            side = torch.cuda.Stream()
            def call():
                with torch.cuda.stream(side):
                    torch.neg(x, out=out)  # so brief that it has ended before the stop event
            return call
        """,
    )
    tensors = "{x: {shape: [64]}, out: {shape: [64], fill: output}}"
    text = f"kind: python\nsetup: side.py:setup\ntensors: {tensors}\ncheck: {{expect: {{out: -x}}}}"
    (result,) = kernrig.quick(kernrig.write("side.yaml", text))
    assert result["method"]["timer"] == "host" and "timed_by_host" in result["warning_codes"]


STRAYS_ON_ONE_RANK = f"""
import itertools
import cupy
import torch.distributed as dist

def setup(x, stray_calls):
    spin = cupy.RawKernel(open("{CODE}/spin.cu").read(), "spin")
    side, calls = cupy.cuda.Stream(non_blocking=True), itertools.count()
    def call():
        dist.all_reduce(x, dist.ReduceOp.MAX)
        if dist.get_rank() == 1 and next(calls) < stray_calls:
            spin((1,), (1,), (cupy.int64(100_000_000),), stream=side)
    return call
"""


@pytest.mark.parametrize(("stray_calls", "timer"), [(5, "event"), (1000, "host")])
def test_all_ranks_make_the_calls_that_settle_one_ranks_doubt_about_its_streams(kernrig, stray_calls, timer):
    kernrig.write("strays.py", STRAYS_ON_ONE_RANK)
    text = f"""
        kind: python
        setup: strays.py:setup
        axes: {{world_size: 2, stray_calls: {stray_calls}}}
        tensors: {{x: {{shape: [64]}}}}
        measure: {{batch: 1}}
    """
    (result,) = kernrig.quick(kernrig.write("strays.yaml", text))
    assert (result["status"], result["method"]["timer"]) == ("ok", timer), result["reason"]
    assert "other_stream" not in result["warning_codes"]


def test_a_driver_that_cannot_hold_all_streams_still_gates_the_current_one(kernrig):
    (result,) = kernrig.quick("bench=saxpy", "n=1000", env={"MOCK_GPU_NO_CONTEXT_WAIT": "1"})
    assert (result["status"], result["method"]["timer"], result["method"]["gate"]) == ("ok", "event", True)


def test_records_that_cupti_keeps_losing_leave_no_time(kernrig):
    file = kernrig.write("twice.yaml", TWICE)
    (result,) = kernrig.quick(file, "measure.timer=cupti", env={"MOCK_GPU_KEPT_RECORDS": "17"}, code=1)
    assert (result["status"], "time_us" in result["metrics"]) == ("error", False)
    assert "CUPTI" in result["reason"]

"""CUPTI's headers and its host half are real here. The half that needs a GPU is simulated."""

import ctypes
import importlib.metadata
import math
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from runner.config.fields import COUNTERS
from runner.worker.device import Timed
from runner.worker.profiling import cupti
from runner.worker.profiling.counters import collect
from runner.worker.timing.cupti_activities import Recorder, device_work
from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture(scope="module")
def wheel():
    try:
        return importlib.metadata.distribution("nvidia-cuda-cupti")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cupti")


@pytest.fixture(scope="module")
def library(wheel):
    if not wheel.version.startswith("13.0."):
        pytest.skip("later versions of CUPTI crash when they plan with no driver")
    return cupti.load_library()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_structs_functions_and_constants_match_nvidias_headers(wheel, tmp_path):
    headers = ("cupti_profiler_target", "cupti_profiler_host", "cupti_range_profiler", "cupti_target")
    lines = ["#include <cstddef>", "#include <type_traits>", *(f"#include <{name}.h>" for name in headers)]
    claims = [
        f"CUPTI_PROFILER_TYPE_RANGE_PROFILER == {cupti.RANGE_PROFILER}",
        f"CUPTI_UserRange == {cupti.USER_RANGE} && CUPTI_UserReplay == {cupti.USER_REPLAY}",
        f"CUPTI_ERROR_INVALID_METRIC_NAME == {cupti.INVALID_METRIC_NAME}",
    ]
    for call in cupti.CALLS:
        struct = cupti.struct(call)
        name = struct.__name__
        claims.append(f"std::is_same_v<decltype(cupti{call.replace('_', '')}), CUptiResult({name}*)>")
        # Later versions add fields at the end.
        claims.append(f"{name}_STRUCT_SIZE {'==' if wheel.version < '13.1' else '>='} {cupti.struct_size(call)}")
        for field, _ in struct._fields_:
            place = getattr(struct, field)
            claims.append(f"offsetof({name}, {field}) == {place.offset} && sizeof({name}::{field}) == {place.size}")
    include = next(Path(file.locate()).parent for file in wheel.files if file.name == "cupti_target.h")
    code = "\n".join([*lines, *(f"static_assert({claim});" for claim in claims)])
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{include}", "-xc++", "-"]
    done = subprocess.run(command, input=code, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_real_library_plans_the_five_counters_for_gh100(library):
    with cupti.Cupti(library).plan("GH100", ["no__such.sum", *COUNTERS.values(), "dram__bytes_read"]) as plan:
        assert plan.metrics == list(COUNTERS.values())
        assert plan.passes == 3 and any(plan.image)


class HalfSimulated:
    """Planning goes to the real library, and the calls that need a GPU are answered here."""

    def __init__(self, library, log):
        self.library, self.log = library, log
        self.failures, self.values, self.passes, self.dropped, self.chip = {}, {}, 3, 0, b"GH100"

    def __getattr__(self, function):
        name = function.removeprefix("cupti").removeprefix("RangeProfiler")
        if name.startswith("ProfilerHost") and "Evaluate" not in name:
            return getattr(self.library, function)
        return lambda reference: self.log.append(name) or self.failures.get(name) or self.answer(name, reference._obj)

    def answer(self, name, struct):
        if name == "DeviceGetChipName":
            struct.pChipName = self.chip
        elif name == "GetCounterDataSize":
            struct.counterDataSize = 64
        elif name == "Stop":
            struct.isAllPassSubmitted = self.log.count("Stop") >= self.passes
        elif name == "DecodeData":
            struct.numOfRangeDropped = self.dropped
        elif name == "GetCounterDataInfo":
            struct.numTotalRanges = 1
        elif name == "ProfilerHostEvaluateToGpuValues":
            values = (ctypes.c_double * struct.numMetrics).from_address(struct.pMetricValues)
            metrics = (ctypes.c_char_p * struct.numMetrics).from_address(struct.ppMetricNames)
            values[:] = [self.values.get(metric.decode(), math.nan) for metric in metrics]
        return 0


@pytest.fixture
def gpu(library, monkeypatch):
    gpu = SimulatedGpu()
    gpu.name, gpu.cupti = "cuda:0", HalfSimulated(library, gpu.log)
    gpu.timed = Timed(lambda: gpu.launch(5), reset=lambda: gpu.log.append("reset"))
    monkeypatch.setattr(cupti, "load_library", lambda: gpu.cupti)
    monkeypatch.setattr(cupti, "current_context", lambda: 1)
    return gpu


def test_each_pass_starts_alike_and_values_come_back_under_the_names_asked_for(gpu):
    gpu.cupti.values = {COUNTERS["load_efficiency"]: 25.0, "dram__bytes_read.sum": 4096.0}
    names = ("dram__bytes_read.sum", "no__such.sum", "load_efficiency", "store_efficiency")
    values, (unknown, undefined) = collect(names, gpu.timed, gpu)
    assert values == {"dram__bytes_read.sum": 4096.0, "load_efficiency": 25.0}
    assert "GH100 has no counter no__such.sum" in unknown.text and "store_efficiency has no value" in undefined.text
    passes = gpu.log[gpu.log.index("SetConfig") + 1 : gpu.log.index("DecodeData")]
    assert passes == ["reset", "flush", "Start", "PushRange", "kernel", "PopRange", "Stop"] * 3
    assert gpu.log[-2:] == ["Disable", "ProfilerDeInitialize"]


def test_an_efficiency_of_zero_is_no_value_since_a_graphs_kernels_read_that(gpu):
    gpu.cupti.values = {COUNTERS["load_efficiency"]: 0.0, COUNTERS["l1_hit_rate"]: 0.0}
    values, (warning,) = collect(("load_efficiency", "l1_hit_rate"), gpu.timed, gpu)
    assert (values, warning.code) == ({"l1_hit_rate": 0.0}, "empty_counter:load_efficiency")


def test_the_gate_is_closed_from_before_a_range_until_after_it(gpu):
    is_held, answer = {}, gpu.cupti.answer

    def watching(name, struct):
        is_held[name] = bool(gpu.gates) and gpu.gates[-1].opened_us is None
        return answer(name, struct)

    gpu.cupti.answer = watching
    collect(("dram_throughput",), gpu.timed, gpu)
    assert {name for name in is_held if is_held[name]} == {"PushRange", "PopRange"}


@pytest.mark.parametrize(
    ("push_waits", "duration_ns", "is_kept"), [(False, 1e5, True), (True, 1e5, False), (True, 1e7, True)]
)
def test_a_rate_is_left_out_if_the_gpu_idled_for_much_of_its_range(gpu, push_waits, duration_ns, is_kept):
    answer = gpu.cupti.answer

    def waiting(name, struct):
        if push_waits and name == "PushRange":
            gpu.synchronize()
        return answer(name, struct)

    gpu.cupti.answer = waiting
    gpu.cupti.values = {COUNTERS["dram_throughput"]: 68.0, COUNTERS["l1_hit_rate"]: 5.0}
    gpu.cupti.values["gpu__time_duration.sum"] = duration_ns
    values, warnings = collect(("dram_throughput", "l1_hit_rate"), gpu.timed, gpu)
    assert values == {"l1_hit_rate": 5.0} | ({"dram_throughput": 68.0} if is_kept else {})
    assert [warning.code for warning in warnings] == ([] if is_kept else ["diluted_counter:dram_throughput"])


def test_a_warm_timing_gets_warm_counters(gpu):
    collect(("l2_hit_rate",), gpu.timed, gpu, cold=False)
    assert "kernel" in gpu.log and "flush" not in gpu.log


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"failures": {"Enable": 35}}, "NVreg_RestrictProfilingToAdminUsers=0"),
        ({"failures": {"Start": 26, "Disable": 7}}, "dcgmi profile --pause"),
        ({"failures": {"PushRange": 39}}, "another profiler"),
        ({"failures": {"SetConfig": 8}}, "cuptiRangeProfilerSetConfig returned 8"),
        ({"chip": b"XY999"}, "newer CUDA"),
        ({"passes": math.inf}, "fewer counters"),
        ({"dropped": 1}, "did not record"),
    ],
)
def test_a_failure_gives_its_cure_and_no_values(gpu, changes, words):
    vars(gpu.cupti).update(changes, values={COUNTERS["l2_hit_rate"]: 50.0})
    values, (warning,) = collect(("l2_hit_rate",), gpu.timed, gpu)
    assert values == {} and words in warning.text
    assert gpu.log[-1] == "ProfilerDeInitialize"


def test_nothing_follows_a_failed_initialisation_since_it_would_crash(gpu):
    gpu.cupti.failures = {"ProfilerInitialize": 999}
    assert "returned 999" in collect(("l2_hit_rate",), gpu.timed, gpu)[1][0].text
    assert gpu.log[-1] == "ProfilerInitialize"


def test_several_ranks_make_no_calls_for_counters(gpu):
    values, (warning,) = collect(("l2_hit_rate",), Timed(gpu.timed.call, several_ranks=True), gpu)
    assert (values, gpu.log) == ({}, []) and "in step" in warning.text


def test_host_events_and_annotations_are_no_device_work():
    def event(device, annotation, start_ns):
        facts = {"device_type": device, "is_user_annotation": annotation, "start_ns": start_ns, "duration_ns": 5}
        return SimpleNamespace(**{name: lambda value=value: value for name, value in facts.items()})

    events = [event(DeviceType.CPU, False, 1), event(DeviceType.CUDA, True, 2), event(DeviceType.CUDA, False, 3)]
    assert device_work(events) == [(3, 8)]


class LossyProfiler:
    """Stands in for torch's, and for the gate. It drops the first `lost` kernels of a session, and all from `full`."""

    lost, full = 0, None

    def launch(self, name):
        start_ns = 10 * len(self.kernels)
        facts = {"name": name, "start_ns": start_ns, "duration_ns": 5, "is_user_annotation": False}
        facts["device_type"] = SimpleNamespace(name="CUDA")
        self.kernels.append(SimpleNamespace(**{key: lambda fact=fact: fact for key, fact in facts.items()}))

    def launch_gate(self):
        self.launch("kernrig_gate")

    def __call__(self, activities, record_shapes):
        self.kernels = []
        results = SimpleNamespace(events=lambda: self.kernels[self.lost : self.full])
        return nullcontext(SimpleNamespace(profiler=SimpleNamespace(kineto_results=results)))


def test_records_lost_at_either_end_of_a_session_are_noticed(monkeypatch):
    profiler = LossyProfiler()
    monkeypatch.setattr("runner.worker.timing.cupti_activities.profile", profiler)

    def work():
        for _ in range(3):
            profiler.launch("saxpy")

    assert Recorder(lambda: None, None).record(work) == ([(0, 5), (10, 15), (20, 25)], None)
    recorder = Recorder(lambda: None, profiler.launch_gate)
    for profiler.lost in range(40):
        activities, is_whole = recorder.record(work)
        assert (len(activities), is_whole) == (3, True)
    for profiler.lost, profiler.full in [(17, None), (19, None), (0, 18), (0, 16)]:
        assert Recorder(lambda: None, profiler.launch_gate).record(work).is_whole is False

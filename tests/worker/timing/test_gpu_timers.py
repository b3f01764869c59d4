"""The timers against a simulated GPU, whose kernels take a known time on a virtual clock."""

import random
from itertools import chain, cycle
from statistics import median

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx

from runner.worker.device import Timed
from runner.worker.timing.gpu import Activity, Reading, TimerError
from runner.worker.timing.gpu_timers import GpuTimer, busy_ns
from tests.support.simulated_gpu import CAPPED, COOL, EVENT_US, Sensors, SimulatedGpu


def measure(gpu, call, timer="auto", cache="auto", batch=None, samples=5, **timed):
    timer = GpuTimer(gpu, Timed(call, **timed), timer, cache, batch)
    times_us = [timer.sample(batch or 1) for _ in range(samples)]
    while timer.needs_trial(samples):
        timer.make_trial()
    return median(times_us), timer.report(samples)


def syncing(gpu):
    def call():
        gpu.launch(5)
        gpu.wait_for(gpu.pending)

    return call


@pytest.mark.parametrize("launch_us", [5, 30, 3000])
def test_the_launch_cost_is_reported_beside_the_time_and_not_in_it(launch_us):
    gpu = SimulatedGpu(launch_us=launch_us)
    time_us, report = measure(gpu, lambda: gpu.launch(5))
    assert time_us == approx(5 + EVENT_US)
    assert report.metrics["host_time_us"] == approx(launch_us)
    assert report.method == {"timer": "event", "gate": True, "cache": "cold"}
    assert report.warnings == []


def test_without_a_gate_the_launch_cost_gets_in_and_the_result_says_so():
    gpu = SimulatedGpu(has_gate=False)
    time_us, report = measure(gpu, lambda: gpu.launch(5))
    assert time_us > gpu.launch_us
    assert report.method["gate"] is False
    assert report.method["fallback"] == "no gate: CuPy cannot be used"
    assert "Install it" in report.warnings[0].text


@pytest.mark.parametrize("timer", ["event", "graph", "cupti"])
@pytest.mark.parametrize(
    ("cache", "batch", "expected"), [("auto", None, "cold"), ("warm", 1, "warm"), ("auto", 8, "warm")]
)
def test_the_cache_is_as_reported_and_its_flush_is_not_timed(timer, cache, batch, expected):
    gpu = SimulatedGpu()
    time_us, report = measure(gpu, lambda: gpu.launch(100, cold_us=50), timer, cache, batch)
    assert (report.method["timer"], report.method["cache"], report.warnings) == (timer, expected, [])
    assert time_us == approx(150 if expected == "cold" else 100, abs=EVENT_US + 0.01)


@pytest.mark.parametrize("timer", ["event", "graph", "cupti", "host"])
def test_a_reset_comes_before_each_call_and_its_flush_and_is_not_timed(timer):
    gpu = SimulatedGpu()

    def reset():
        gpu.log.append("reset")
        gpu.queue(5000, 10)

    watch = GpuTimer(gpu, Timed(lambda: gpu.launch(100), reset), timer, "cold", None)
    watch.sample(1)
    gpu.log.clear()
    assert watch.max_batch == 1
    assert 100 <= watch.sample(2) < 150
    assert gpu.log == ["reset", "flush", "kernel"] * 2


def test_code_that_synchronises_costs_two_timeouts_and_none_of_the_samples():
    gpu = SimulatedGpu()
    timer = GpuTimer(gpu, Timed(syncing(gpu)), "auto", "auto", None)
    times_us = [timer.sample(1) for _ in range(50)]
    report = timer.report(50)
    assert 2e6 < gpu.now_us < 2.1e6
    assert max(times_us) == approx(min(times_us))
    assert report.method["gate"] is False and "waits for the GPU" in report.method["fallback"]
    assert "measure.timer=cupti" in report.warnings[0].text


def test_a_first_allocation_that_waits_is_not_taken_for_the_codes_habit():
    gpu = SimulatedGpu()
    calls = iter([syncing(gpu)])
    _, report = measure(gpu, lambda: next(calls, lambda: gpu.launch(5))())
    assert report.method["gate"] is True and gpu.now_us < 1e4


def test_one_pause_of_the_host_does_not_cost_the_gate():
    gpu = SimulatedGpu()
    pauses = iter([0, 0, 0, 2e6])

    def call():
        gpu.now_us += next(pauses, 0)
        gpu.launch(5)

    timer = GpuTimer(gpu, Timed(call), "auto", "auto", None)
    times_us = [timer.sample(1) for _ in range(10)]
    assert times_us[-1] == approx(5 + EVENT_US)
    assert "1 of 10 samples" in timer.report(10).warnings[0].text
    assert timer.report(8).warnings == []


@pytest.mark.parametrize("timer", ["event", "graph"])
@pytest.mark.parametrize("paused_call", range(4))
def test_one_pause_before_the_samples_costs_neither_the_gate_nor_the_graph(timer, paused_call):
    gpu = SimulatedGpu()
    pauses = iter([0] * paused_call + [2e6])

    def call():
        gpu.now_us += next(pauses, 0)
        gpu.launch(5)

    watch = GpuTimer(gpu, Timed(call), timer, "auto", None)
    for _ in range(8):
        watch.sample(1)
    assert watch.report(5).method == {"timer": timer, "gate": True, "cache": "cold"}


def test_code_that_starts_to_synchronise_later_loses_the_gate():
    gpu = SimulatedGpu()
    calls = iter([lambda: gpu.launch(5)] * 4)
    _, report = measure(gpu, lambda: next(calls, syncing(gpu))(), samples=30)
    assert gpu.now_us < 3.1e6
    assert "28 of 30 samples" in report.warnings[0].text


def test_blocking_launches_are_not_blamed_on_the_code():
    gpu = SimulatedGpu(blocking_launches=True)
    _, report = measure(gpu, lambda: gpu.launch(5))
    assert gpu.now_us < 2.1e6
    assert "CUDA_LAUNCH_BLOCKING" in report.warnings[0].text


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_opens_the_gate(error):
    gpu = SimulatedGpu()
    errors = []

    def call():
        if errors:
            raise errors[0]

    timer = GpuTimer(gpu, Timed(call), "event", "cold", None)
    errors.append(error)
    with pytest.raises(error):
        timer.sample(1)
    gpu.synchronize()
    assert gpu.now_us < 1e4


def test_a_batch_too_long_for_the_launch_queue_is_gated_in_parts():
    gpu = SimulatedGpu(queue_depth=100)
    timer = GpuTimer(gpu, Timed(lambda: [gpu.launch(2) for _ in range(4)]), "event", "warm", 200)
    timer.sample(200)
    gpu.log.clear()
    assert timer.sample(200) == approx(8, rel=0.02)
    assert gpu.log.count("kernel") == 800
    assert timer.report(1).method["gate"] is True
    assert gpu.now_us < 1.2e6


@pytest.mark.parametrize("timer", ["event", "graph"])
def test_work_on_another_stream_is_warned_of(timer):
    gpu = SimulatedGpu()
    time_us, report = measure(gpu, lambda: (gpu.launch(10), gpu.launch(500, stream="other")), timer)
    assert time_us < 20
    assert "another stream is missing" in report.warnings[0].text


def on_a_busy_host(seed, can_join):
    draw = random.Random(seed)
    return SimulatedGpu(pause=lambda: draw.uniform(30, 300) * (draw.random() < 0.2), can_join=can_join)


@pytest.mark.parametrize("timer", ["event", "graph"])
@pytest.mark.parametrize("samples", [1, 3, 10])
@pytest.mark.parametrize("can_join", [True, False])
def test_pauses_of_the_host_neither_look_like_another_stream_nor_hide_one(timer, samples, can_join):
    def codes(seed, stream):
        gpu = on_a_busy_host(seed, can_join)
        _, report = measure(gpu, lambda: (gpu.launch(5), gpu.launch(500, stream)), timer, samples=samples)
        return [warning.code for warning in report.warnings]

    assert [seed for seed in range(200) if codes(seed, "shared")] == []
    assert [seed for seed in range(20) if codes(seed, "other") != ["other_stream"]] == []


@pytest.mark.parametrize("timer", ["event", "graph"])
@pytest.mark.parametrize("batch", [None, 200])
def test_with_an_old_driver_a_host_that_is_always_slow_after_long_work_is_not_taken_for_another_stream(timer, batch):
    gpu = SimulatedGpu(pause=lambda: 2000 * any(each.duration_us == 100 for each in gpu.pending), can_join=False)
    assert measure(gpu, lambda: gpu.launch(100), timer, batch=batch)[1].warnings == []


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 50, 4000]), min_size=1, max_size=9), st.integers(0, 40), st.booleans())
@example([4000, 4000, 0, 0, 0, 0], 0, False)
def test_no_pattern_of_stalls_looks_like_another_stream(stalls_us, calm_waits, several_ranks):
    pauses, stalls = (chain([0] * calm_waits, cycle(stalls_us)) for _ in range(2))
    gpu = SimulatedGpu(pause=lambda: next(pauses), stall=lambda: next(stalls))
    _, report = measure(gpu, lambda: gpu.launch(5), several_ranks=several_ranks)
    assert "other_stream" not in [warning.code for warning in report.warnings]


@pytest.mark.parametrize("tick_us", [1.024, 2.048])
def test_on_a_coarse_clock_a_kernel_that_does_nothing_is_told_from_no_kernel(tick_us):
    def codes(seed, launches):
        draw = random.Random(seed)
        gpu = SimulatedGpu(tick_us=tick_us, stall=lambda: draw.uniform(0, 10))
        _, report = measure(gpu, lambda: launches and gpu.launch(1.0), samples=3)
        return [warning.code for warning in report.warnings]

    assert [seed for seed in range(30) if codes(seed, launches=True)] == []
    assert [seed for seed in range(30) if codes(seed, launches=False) != ["empty_events"]] == []


@pytest.mark.parametrize(
    ("stream", "duration_us", "trials"), [("shared", 500, 0), ("other", 500, 16), ("other", 1e6, 2)]
)
def test_only_a_suspicion_costs_more_calls_and_slow_code_few(stream, duration_us, trials):
    gpu = SimulatedGpu()
    _, report = measure(gpu, lambda: gpu.launch(duration_us, stream), several_ranks=True, samples=5)
    assert gpu.log.count("kernel") == 5 + 2 * trials
    assert ("other_stream" in [warning.code for warning in report.warnings]) == bool(trials)


@pytest.mark.parametrize(("batch", "words"), [(None, "nothing between them"), (200, "another stream is missing")])
def test_a_kernel_on_another_stream_that_ends_at_once_is_warned_of_too(batch, words):
    gpu = SimulatedGpu()
    _, report = measure(gpu, lambda: gpu.launch(2, stream="other"), batch=batch)
    assert words in report.warnings[0].text


@pytest.mark.parametrize(("timer", "low", "high"), [("cupti", 500, 500), ("host", 530, 540)])
def test_the_timers_that_the_warning_offers_see_the_other_stream(timer, low, high):
    gpu = SimulatedGpu()
    time_us, report = measure(gpu, lambda: gpu.launch(500, stream="other"), timer)
    assert low <= time_us <= high and report.warnings == []


def test_a_graph_is_captured_once_for_each_batch_size():
    gpu = SimulatedGpu()
    calls = []
    timer = GpuTimer(gpu, Timed(lambda: calls.append(gpu.launch(2))), "graph", "warm", None)
    calls.clear()
    assert [timer.sample(100) for _ in range(3)] == approx([2 + EVENT_US / 100] * 3)
    assert timer.sample(10) == approx(2 + EVENT_US / 10)
    assert len(calls) == 110


def test_a_graph_of_code_that_synchronises_falls_back_on_events():
    gpu = SimulatedGpu()
    _, report = measure(gpu, syncing(gpu), "graph")
    assert report.method["timer"] == "event"
    assert "no graph" in report.method["fallback"] and "no gate" in report.method["fallback"]
    assert "not graph" in report.warnings[0].text


def test_ranks_that_cannot_be_captured_fall_back_on_events_without_trying():
    gpu = SimulatedGpu()
    _, report = measure(gpu, syncing(gpu), "graph", several_ranks=True, uncapturable="a barrier waits")
    assert (report.method["timer"], report.method["fallback"]) == ("event", "no graph: a barrier waits")


def test_a_failed_or_empty_capture_is_an_error():
    gpu = SimulatedGpu(has_gate=False)
    with pytest.raises(TimerError, match=r"not permitted when stream is capturing\). Set measure.timer=event"):
        measure(gpu, syncing(gpu), "graph")
    with pytest.raises(TimerError, match="graph is empty"):
        measure(gpu, lambda: gpu.launch(5, stream="other"), "graph")


def test_cupti_counts_kernels_and_not_the_gaps_between_them():
    gpu = SimulatedGpu()
    time_us, report = measure(gpu, lambda: (gpu.launch(3), gpu.launch(4)), "cupti")
    assert time_us == approx(7)
    assert report.method["cupti"] is True and "host_time_us" not in report.metrics
    assert busy_ns([Activity(20, 30), Activity(0, 10), Activity(5, 12), Activity(6, 7)]) == 22


@pytest.mark.parametrize(("traceable", "launches"), [(False, 1), (True, 0)])
def test_no_records_is_an_error(traceable, launches):
    gpu = SimulatedGpu(traceable=traceable)
    with pytest.raises(TimerError, match="recorded no work"):
        measure(gpu, lambda: [gpu.launch(5) for _ in range(launches)], "cupti")


@pytest.mark.parametrize(
    ("launches", "is_whole", "codes"),
    [
        ([2, 0, 2, 3], [True], []),
        ([2], [True, False, False], []),
        ([3], [False], ["lost_records"]),
        ([2], [None], []),
        ([2, 2, 1], [None], ["lost_records"]),
    ],
)
def test_a_sample_that_lost_records_is_taken_again_and_launches_may_vary(launches, is_whole, codes):
    counts, gpu = cycle(launches), SimulatedGpu(is_whole=cycle(is_whole).__next__)
    time_us, report = measure(gpu, lambda: [gpu.launch(5) for _ in range(next(counts))], "cupti")
    assert (time_us, [warning.code for warning in report.warnings]) == (approx(10), codes)


@pytest.mark.parametrize("timer", ["auto", "graph", "cupti", "host"])
def test_ranks_make_the_same_calls_whatever_their_gpus_do_and_are_never_gated(timer):
    counts = set()
    for gpu in (SimulatedGpu(), SimulatedGpu(has_gate=False, launch_us=2e6), SimulatedGpu(queue_depth=4)):
        _, report = measure(gpu, lambda gpu=gpu: gpu.launch(100), timer, batch=20, several_ranks=True)
        counts.add(gpu.log.count("kernel"))
        assert gpu.gates == [] and report.method["cache"] == "warm"
        assert ("fallback" in report.method) == (timer == "cupti")
    assert len(counts) == 1


@pytest.mark.parametrize(("duration_us", "warned"), [(5, True), (500, False)])
def test_a_collective_that_python_cannot_issue_fast_enough_is_warned_of(duration_us, warned):
    gpu = SimulatedGpu()
    _, report = measure(gpu, lambda: gpu.launch(duration_us), batch=20, several_ranks=True)
    assert any(warning.code == "launch_bound" for warning in report.warnings) == warned


def test_the_graph_timer_is_not_advised_for_what_cannot_be_captured():
    gpu = SimulatedGpu()
    _, report = measure(gpu, lambda: gpu.launch(5), batch=20, several_ranks=True, uncapturable="a straggler waits")
    assert report.warnings == []


def test_a_drain_is_inside_the_timing_once_a_batch():
    gpu = SimulatedGpu(launch_us=0)
    time_us, _ = measure(gpu, lambda: gpu.launch(100), batch=10, drain=lambda: gpu.launch(1000), several_ranks=True)
    assert time_us == approx(200, rel=0.01)


def test_throttled_samples_are_flagged_and_kept():
    gpu = SimulatedGpu()
    timer = GpuTimer(gpu, Timed(lambda: gpu.launch(30_000)), "auto", "auto", None)
    for reading in [CAPPED, COOL, COOL, CAPPED, CAPPED, COOL]:  # the first is warm-up
        gpu.sensors.reading = reading
        timer.sample(1)
    report = timer.report(5)
    assert report.throttled == [2, 3]
    assert "power cap, down to 1200 MHz) in 2 of 5 samples" in report.warnings[0].text
    assert {"sm_clock_mhz": 1980, "power_w": 300, "temperature_c": 50}.items() <= report.metrics.items()


@pytest.mark.parametrize(("samples", "power_w"), [(5, None), (50, 650)])
def test_the_mean_power_of_a_second_counts_only_once_that_second_is_the_cases(samples, power_w):
    gpu = SimulatedGpu(sensors=Sensors(COOL._replace(power_w=None, second_power_w=650)))
    _, report = measure(gpu, lambda: gpu.launch(30_000), samples=samples)
    assert report.metrics.get("power_w") == power_w


def test_short_samples_share_a_reading():
    gpu = SimulatedGpu(sensors=Sensors(CAPPED))
    _, report = measure(gpu, lambda: gpu.launch(5), samples=500)
    assert report.throttled == list(range(500))
    assert 1 < gpu.sensors.reads < 10


@pytest.mark.parametrize("reading", [COOL._replace(clock_reasons=0x4), CAPPED._replace(clock_reasons=0x3), Reading()])
def test_idling_a_set_clock_or_a_limit_that_costs_nothing_is_no_throttling(reading):
    gpu = SimulatedGpu(sensors=Sensors(reading))
    _, report = measure(gpu, lambda: gpu.launch(5))
    assert report.throttled == [] and report.warnings == []
    assert all(value > 0 for value in report.metrics.values())


@pytest.mark.parametrize(("sensors", "words"), [(Sensors(others=1), "another process"), (None, "NVML does not answer")])
def test_company_and_silent_sensors_are_warned_of(sensors, words):
    gpu = SimulatedGpu(sensors=sensors)
    _, report = measure(gpu, lambda: gpu.launch(5))
    assert words in report.warnings[0].text
    assert gpu.log[0] == "reset peak" and report.metrics["memory_bytes"] == 4096

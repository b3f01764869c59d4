"""Kernels of a few ticks, and kernels that a power limit slows, from the simulated GPU through to a verdict."""

import random

import pytest
from pytest import approx

from runner.config.settings import Measure
from runner.results.measurement import Measurement
from runner.stats.samples import find_ticks
from runner.stats.sequential import paired_estimate
from runner.stats.summary import summarise
from runner.stats.verdict import allow_for_ticks, verdict_of
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.timing.gpu_timers import GpuTimer
from runner.worker.timing.sampler import Sampler
from tests.support.simulated_gpu import COOL, EVENT_US, SimulatedGpu


def measure(gpu, duration_us, batch=None, facts=None, full_budget_s=None, **settings):
    timer = GpuTimer(gpu, Timed(lambda: gpu.launch(duration_us() - EVENT_US)), "auto", "auto", batch, facts)
    sampler = Sampler(timer, ProcessGroups(), lambda: gpu.now_us / 1e6)
    sampled = sampler.run(Measure.model_validate(settings), batch, full_budget_s=full_budget_s)
    method = {**timer.report(1).method, "batch": sampled.batch, "stop": sampled.stop}
    return summarise([Measurement(times_us=sampled.times_us, method=method)])


def ticking(true_us, jitter_us, seed=0, tick_us=1.024):
    """With jitter, the host's launches also take varying times, so kernels start anywhere within a tick."""
    gpu, generator = SimulatedGpu(tick_us=tick_us), random.Random(seed)

    def duration_us():
        gpu.now_us += generator.uniform(0, 10) if jitter_us else -gpu.now_us % tick_us
        return generator.gauss(true_us, jitter_us)

    return measure(gpu, duration_us)


@pytest.mark.parametrize("true_us", [5.5, 5.75, 6.5])
@pytest.mark.parametrize(("jitter_us", "tick_us"), [(0.01, 1.024), (0.4, 1.024), (0.05, 0.7)])
def test_with_jitter_a_time_between_two_ticks_is_read_within_two_percent(true_us, jitter_us, tick_us):
    for seed in range(3):
        summary = ticking(true_us, jitter_us, seed, tick_us)
        assert summary.metrics["time_us"] == approx(true_us, rel=0.02)
        assert (summary.method["stop"], summary.warnings) == ("precision", [])


@pytest.mark.parametrize(("old_us", "new_us"), [(5.5, 5.75), (5.75, 6.5), (5.2, 6.1)])
def test_without_jitter_it_warns_and_no_verdict_claims_more_than_the_clock_can_tell(old_us, new_us):
    old, new = ticking(old_us, 0), ticking(new_us, 0)
    assert old.method["stop"] == "tick" and "coarse clock" in old.warnings[0].text
    assert old.metrics["resolution_us"] == approx(1.024)
    times = [[side.metrics["time_us"]] * 24 for side in (old, new)]
    estimate = allow_for_ticks(paired_estimate(*times, alpha=0.01), [old], [new])
    verdict = verdict_of("case", "cuda:0", estimate, 0.03, (times[0][0], times[1][0]), 24)
    assert verdict.verdict == "inconclusive" and verdict.detectable > 0.15
    assert verdict.low < new_us / old_us < verdict.high


def on_a_b200(true_us, seed, in_step=False, **settings):
    """As in its published times, three readings in four lie within 0.13 µs of a tick, and all on a grid of 32 ns."""
    generator = random.Random(seed)

    def scatter():
        return 0.032 * round(generator.gauss(0, 2.2) if generator.random() < 0.75 else generator.uniform(-32, 32))

    def duration_us():
        gpu.now_us += -gpu.now_us % 2.048 if in_step else generator.uniform(0, 10)
        return generator.gauss(true_us, 0.02)

    gpu = SimulatedGpu(tick_us=2.048, scatter=scatter)
    return measure(gpu, duration_us, **settings).metrics


@pytest.mark.parametrize("true_us", [10.5, 11.0, 11.5])
def test_a_time_between_two_scattered_ticks_is_read_within_two_percent(true_us):
    for seed in range(3):
        metrics = on_a_b200(true_us, seed)
        assert metrics["time_us"] == approx(true_us, rel=0.02) and "resolution_us" not in metrics


@pytest.mark.parametrize("samples", [1, 3, 10, 50, 400])
def test_on_scattered_ticks_a_time_is_right_or_has_its_resolution(samples):
    for seed in range(min(300, 8000 // samples)):
        true_us = random.Random(-seed).uniform(4, 60)
        metrics = on_a_b200(true_us, seed, samples=samples, warmup=1)
        assert metrics["time_us"] == approx(true_us, rel=0.02) or metrics["resolution_us"] >= 1.024


@pytest.mark.parametrize("true_us", [10.5, 11.0, 11.5])
def test_a_kernel_that_starts_in_step_with_scattered_ticks_has_its_resolution(true_us):
    assert on_a_b200(true_us, 0, in_step=True)["resolution_us"] == approx(2.048)


def test_on_a_fine_clock_a_steady_time_near_a_multiple_of_a_tick_is_no_tick():
    generator = random.Random(0)
    summary = measure(SimulatedGpu(tick_us=0.032), lambda: generator.gauss(10.3, 0.05), facts={"fine_clock": True})
    assert summary.metrics["time_us"] == approx(10.3, abs=0.03) and "resolution_us" not in summary.metrics


def test_outliers_and_readings_off_the_ticks_do_not_move_the_time():
    samples = [5.12] * 600 + [6.144] * 360 + [5.088, 6.112] * 15 + [900.0] * 10
    assert find_ticks(samples, 1).median_us() == approx(5.51, abs=0.03)
    assert find_ticks([sample / 4 for sample in samples], 4).tick_us == approx(0.256)


def test_no_tick_is_seen_in_a_fine_clock_or_in_code_with_two_speeds():
    generator = random.Random(0)
    assert find_ticks([round(generator.gauss(5, 0.2), 3) for _ in range(5000)], 1) is None
    assert find_ticks([generator.gauss(generator.choice([2, 4]), 0.01) for _ in range(500)], 1) is None


@pytest.mark.parametrize("kernel_us", [1000, 8000])
def test_a_power_limit_that_sets_in_late_is_waited_for(kernel_us):
    gpu = SimulatedGpu()
    summary = measure(gpu, lambda: kernel_us * (1 if gpu.now_us < 0.25e6 else 1.3))
    assert summary.metrics["time_us"] == approx(1.3 * kernel_us)


def test_a_short_round_gives_way_to_a_heavy_kernel_and_to_ticks_but_not_to_noise():
    short = {"warmup": "10ms", "budget": "50ms", "full_budget_s": 1.0}
    gpu, generator = SimulatedGpu(), random.Random(0)
    assert measure(gpu, lambda: 1000 if gpu.now_us < 0.25e6 else 1300, **short).metrics["time_us"] == approx(1300)
    assert "resolution_us" not in on_a_b200(4.9, 0, **short)
    light = SimulatedGpu()
    assert measure(light, lambda: generator.uniform(10, 40), **short).method["stop"] == "budget" and light.now_us < 1e5


def test_sampling_goes_on_while_the_clock_moves_and_stops_soon_where_nothing_does():
    assert measure(SimulatedGpu(), lambda: 20.3).metrics["samples"] < 300
    gpu = SimulatedGpu()

    def duration_us():
        gpu.sensors.reading = COOL._replace(sm_clock_mhz=1980 - gpu.now_us // 2000)
        return 20.3

    assert measure(gpu, duration_us).method["stop"] == "budget"


def test_sampling_goes_on_while_the_times_creep():
    gpu = SimulatedGpu()
    summary = measure(gpu, lambda: 20 + gpu.now_us / 2e5, budget="400ms")
    assert summary.method["stop"] == "budget"

"""A cost that only some calls have is in the time, and what a busy machine adds is not."""

import itertools
import random
import statistics

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx

from runner.config.settings import Measure
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.timing.cpu import HostTimer
from runner.worker.timing.gpu_timers import GpuTimer
from runner.worker.timing.periods import PeriodFinder
from runner.worker.timing.sampler import Sampler
from tests.support.simulated_gpu import SimulatedGpu

quickly = settings(max_examples=40, deadline=None, derandomize=True, database=None)


class Machine:
    """A host on a virtual clock. Every `slice_us`, something that its kernel does not count takes `lost_us`."""

    def __init__(self, slice_us=float("inf"), lost_us=0.0):
        self.now_us, self.calls = 0.0, 0
        self._slice_us, self._lost_us, self._left_us = slice_us, lost_us, slice_us

    def spin(self, time_us):
        while time_us >= self._left_us:
            self.now_us += self._left_us + self._lost_us
            time_us, self._left_us = time_us - self._left_us, self._slice_us
        self.now_us += time_us
        self._left_us -= time_us

    def timer(self, costs_us, reset=False, is_sure=False):
        def call():
            self.calls += 1
            self.spin(next(costs_us))

        timed = Timed(call, reset=(lambda: self.spin(20)) if reset else None)
        timer = HostTimer(timed, lambda: None, clock=lambda: round(self.now_us * 1e3))
        history = timer.history
        timer.history = lambda: history()._replace(is_sure=is_sure)
        return timer


def sample(machine, timer, left_s=100, looks_further=False, **keys):
    """Sample as a case does. Gives the time, and the period if one was found."""
    groups, keys = ProcessGroups(), Measure.model_validate({"warmup": "20ms", "budget": "50ms", **keys})
    sampler = Sampler(timer, groups, lambda: machine.now_us / 1e6)
    sampled = sampler.run(keys, keys.batch)
    finder = PeriodFinder(timer, groups, lambda: machine.now_us / 1e6, lambda pause_s: machine.spin(1e6 * pause_s))
    if looks_further:
        finder.look_further(left_s)
    if period := finder.find(left_s):
        sampled = sampler.run(keys, sampled.batch, period=period.calls)
    return statistics.median(sampled.times_us), period


def every(period, call_us, extra_us, phase=0, jitter=0.01):
    draw = random.Random(period)
    for number in itertools.count(phase):
        yield (call_us + extra_us * (number % period == 0)) * draw.lognormvariate(0, jitter)


@quickly
@given(
    period=st.sampled_from([2, 3, 7, 10, 16, 100]) | st.integers(2, 120),
    call_us=st.sampled_from([3, 11, 40, 150, 1000, 30_000]),
    share=st.floats(0.3, 20),
    phase=st.integers(0, 120),
    reset=st.booleans(),
)
@example(period=100, call_us=30_000, share=1, phase=1, reset=False)
@example(period=35, call_us=3, share=2, phase=0, reset=False)
@example(period=2, call_us=1000, share=0.3, phase=0, reset=True)
def test_the_time_is_that_of_whole_periods(period, call_us, share, phase, reset):
    machine, cost_us = Machine(), call_us * (1 + share)
    timer = machine.timer(every(period, call_us, share * call_us * period, phase), reset)
    warmup = f"{max(100_000, 3 * period * cost_us)}us"
    time_us, _ = sample(machine, timer, warmup=warmup)
    assert time_us == approx(cost_us, rel=0.06)


@pytest.mark.parametrize("phase", range(10))
@pytest.mark.parametrize("call_us", [1000, 50_000])
def test_every_tenth_call_shows_however_long_the_calls_are(call_us, phase):
    machine = Machine()
    time_us, period = sample(machine, machine.timer(every(10, call_us, 10 * call_us, phase)))
    assert (time_us, period.calls) == (approx(2 * call_us, rel=0.02), 10)
    assert "1 in every 10 took" in period.warning().text


def test_a_period_within_a_longer_one_and_a_call_that_is_quicker_than_the_rest():
    machine = Machine()
    nested = map(sum, zip(every(10, 300, 3000), every(100, 0, 60_000), strict=True))
    assert sample(machine, machine.timer(nested), warmup="100ms")[0] == approx(1200, rel=0.02)
    assert sample(machine, machine.timer(every(4, 1000, -900)))[0] == approx(775, rel=0.02)


@quickly
@given(call_us=st.floats(3, 50_000), jitter=st.floats(0, 0.15), first_us=st.floats(0, 1e5), seed=st.integers(0, 99))
def test_ordinary_code_is_called_no_more_often(call_us, jitter, first_us, seed):
    machine, draw = Machine(), random.Random(seed)
    costs_us = (call_us * draw.lognormvariate(0, jitter) + first_us * (not number) for number in itertools.count())
    timer = machine.timer(costs_us, is_sure=True)
    Sampler(timer, ProcessGroups(), lambda: machine.now_us / 1e6).run(Measure(warmup="20ms", budget="50ms"), None)
    calls = machine.calls
    assert PeriodFinder(timer, ProcessGroups()).find() is None
    assert machine.calls == calls


@quickly
@given(call_us=st.sampled_from([250, 400, 1000, 2000]), calls_in_slice=st.sampled_from([3, 4, 10, 16, 25]))
def test_a_machine_that_stalls_in_step_with_the_calls_is_not_taken_for_the_code(call_us, calls_in_slice):
    machine = Machine(slice_us=call_us * calls_in_slice, lost_us=10 * call_us)
    assert sample(machine, machine.timer(itertools.repeat(call_us))) == (approx(call_us), None)


@pytest.mark.parametrize("seed", range(5))
def test_slow_calls_in_no_order_count_only_where_the_machine_cannot_have_caused_them(seed):
    def time_us(is_sure):
        machine, draw = Machine(), random.Random(seed)
        costs_us = (300 + 6000 * (draw.random() < 0.1) for _ in itertools.count())
        return sample(machine, machine.timer(costs_us, is_sure=is_sure), budget="1s", warmup="100ms")[0]

    assert (time_us(True), time_us(False)) == (approx(900, rel=0.2), approx(300))


@pytest.mark.parametrize(("period", "call_us"), [(100, 10_000), (1000, 1500), (1000, 500), (1000, 120), (600, 60)])
def test_looking_further_comes_to_a_long_period(period, call_us):
    def time_us(looks_further):
        machine = Machine()
        timer = machine.timer(every(period, call_us, period * call_us, phase=1))
        return sample(machine, timer, looks_further=looks_further, budget="5ms")[0]

    assert (time_us(False), time_us(True)) == (approx(call_us, rel=0.02), approx(2 * call_us, rel=0.02))


def test_the_search_keeps_within_the_time_that_is_left():
    machine = Machine()
    timer = machine.timer(every(1000, 10_000, 200_000, phase=995))
    assert sample(machine, timer, left_s=1)[1] is None
    assert machine.now_us < 1.6e6


@pytest.mark.parametrize("timer", ["event", "cupti", "host"])
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("period", [2, 10, 100])
def test_each_timer_of_a_gpu_has_the_kernel_of_every_nth_call(timer, cache, period):
    gpu, costs_us = SimulatedGpu(launch_us=1), every(period, 100, 200 * period)
    gpu_timer = GpuTimer(gpu, Timed(lambda: gpu.launch(next(costs_us))), timer, cache, None)
    assert sample(gpu, gpu_timer, warmup="100ms")[0] == approx(300, rel=0.03)


STEPS = """
    import itertools
    import time

    import torch.distributed as dist

    def setup(x, slow_rank):
        steps, rank = itertools.count(1), dist.get_rank() if dist.is_initialized() else 0
        def step():
            if next(steps) % 5 == 0 and rank == slow_rank:
                time.sleep(0.05)
        return step

    def buffered(x):
        buffer, steps = [], 0
        def step():
            nonlocal steps
            steps += 1
            time.sleep(0.003)
            buffer.append(2 * x)
            if len(buffer) == 60:
                buffer.clear()
                time.sleep(0.09)
        return step
"""
BENCHMARK = """
    kind: python
    setup: steps.py:setup
    tensors: {x: {shape: [4]}}
    measure: {warmup: 15, samples: 3, batch: 1}
    variants:
      alone: {axes: {slow_rank: 0}, reset: [x]}
      ranks: {axes: {slow_rank: 1, world_size: 2}}
"""


@pytest.mark.slow
def test_a_buffer_that_is_seldom_flushed_is_left_to_fill_and_its_flush_is_timed(measure, kernrig):
    kernrig.write("steps.py", STEPS)
    text = "{kind: python, setup: 'steps.py:buffered', tensors: {x: {shape: [4]}}, measure: {samples: 1}}"
    (result,) = measure(kernrig.write("buffered.yaml", text), quick=False).results
    assert result.metrics["time_us"] >= 4500 and "restored" not in result.method


def test_a_case_stores_its_period_with_a_reset_and_with_ranks(measure, kernrig):
    kernrig.write("steps.py", STEPS)
    for result in measure(kernrig.write("steps.yaml", BENCHMARK), quick=False).results:
        assert result.metrics["time_us"] >= 10_000  # a sleep is never short
        assert result.method["period"] % 5 == 0 and "uneven_calls" in result.warning_codes

"""Sampling against a clock that only the samples move."""

import itertools
import random

from runner.config.settings import Measure
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.timing.cpu import HostTimer
from runner.worker.timing.sampler import Sampler


def sample(times_us, batch=None, reset=None, groups=None, **settings):
    now, calls, costs = [0], [], iter(times_us)

    def call():
        calls.append(next(costs))
        now[0] += round(calls[-1] * 1000)

    def slow_reset():
        now[0] += 10**6

    timer = HostTimer(Timed(call, reset=slow_reset if reset else None), lambda: None, clock=lambda: now[0])
    return Sampler(timer, groups or ProcessGroups(), lambda: now[0] / 1e9).run(
        Measure.model_validate(settings), batch
    ), calls


def test_counts_are_exact():
    sampled, calls = sample(itertools.repeat(5), batch=20, warmup=5, samples=3)
    assert (len(calls), sampled.times_us, sampled.stop) == (65, [5, 5, 5], "count")


def test_a_short_call_is_batched_and_a_long_one_is_not():
    assert sample(itertools.repeat(1), warmup="1ms")[0].batch == 256
    assert sample(itertools.repeat(1000), warmup="1ms")[0].batch == 1


def test_slow_first_calls_fix_neither_the_batch_nor_the_time():
    sampled, _ = sample(itertools.chain([3000] * 3, itertools.repeat(10)), warmup="20ms")
    assert (sampled.batch, set(sampled.times_us), sampled.stop) == (32, {10}, "precision")


def test_a_reset_stays_outside_the_time_and_forces_single_calls():
    sampled, _ = sample(itertools.repeat(2), reset=True, warmup=0)
    assert (sampled.batch, sampled.times_us) == (1, [2] * 10)


def test_noise_is_sampled_until_precision_or_budget():
    def noisy(spread):
        generator = random.Random(0)
        return (1000 * generator.lognormvariate(0, spread) for _ in itertools.count())

    precise, _ = sample(noisy(0.05), warmup=0, budget="10s")
    assert (precise.stop, 50 < len(precise.times_us) < 500) == ("precision", True)
    spent, _ = sample(noisy(1), warmup=0, budget="200ms")
    assert spent.stop == "budget"
    assert 0.2e6 <= sum(spent.times_us) < 0.3e6


def test_ten_samples_are_taken_whatever_the_budget():
    assert len(sample(itertools.cycle([1e6, 2e6]), warmup=0, budget="1ms")[0].times_us) == 10


def test_a_rank_goes_by_the_slowest_of_its_team():
    class WithSlowPeer(ProcessGroups):
        def largest(self, values):
            return values if len(values) == 1 else [*(max(value, 5000) for value in values[:-1]), values[-1]]

    assert sample(itertools.repeat(1), warmup=0, groups=WithSlowPeer())[0].batch == 1


def test_a_batch_that_was_asked_for_gives_way_to_a_reset():
    assert sample(itertools.repeat(2), batch=8, reset=True, warmup=0, samples=3)[0].batch == 1


def test_sampling_ends_at_the_limit_whatever_the_budget(monkeypatch):
    monkeypatch.setattr("runner.worker.timing.sampler.MAX_SAMPLES", 50)
    sampled, _ = sample(itertools.cycle([1000, 5000]), warmup=0, budget="1h")
    assert (sampled.stop, len(sampled.times_us)) == ("limit", 50)

"""The one rule for ties, on generated samples, and seeds, which never compete."""

import csv
import io
import random
import re
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import ConfigError
from runner.report.formats import render
from runner.report.winners import keep_best
from runner.results.measurement import Measurement
from runner.results.ranking import rankings_of
from runner.results.series import Point, widest_tie
from runner.stats.summary import summarise
from tests.folders import make_run, make_sweep, result
from tests.report.test_winners import CHECKED, winners, winners_of


def sampled(samples, **fields):
    metrics = summarise([Measurement(times_us=samples)]).metrics
    return result(time_us=metrics["time_us"], metrics=metrics, checked=True, **fields)


def is_tie(*sides):
    faster, slower = sorted(
        (Point(tuple(map(sampled, side))) for side in sides), key=lambda one: one.metrics["time_us"]
    )
    return slower.metrics["time_us"] <= faster.metrics["time_us"] * widest_tie(faster.noise, slower.noise)


def disturbed(generator, time_us, share, count=40):
    """Samples of which a share have waited for up to a hundred times as long."""
    waits = [generator.uniform(10, 100) if index < share * count else 1 for index in range(count)]
    return [time_us * generator.uniform(1, 1.1) * wait for wait in waits]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.floats(1.5, 20), st.floats(0, 0.45), st.floats(0, 0.45), st.integers(1, 3))
def test_no_tail_of_slow_samples_ties_cases_that_lie_far_apart(seed, ratio, first_share, second_share, rounds):
    generator = random.Random(seed)
    fast = [disturbed(generator, 10, first_share) for _ in range(rounds)]
    assert not is_tie(fast, [disturbed(generator, 10 * ratio, second_share) for _ in range(rounds)])


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.5, 1.0])
def test_equal_cases_tie_however_noisy_they_are(sigma):
    generator = random.Random(1)
    pairs = [[[[generator.lognormvariate(3, sigma) for _ in range(40)]] for _ in "ab"] for _ in range(100)]
    assert all(is_tie(*pair) for pair in pairs)


@pytest.mark.parametrize(("lucky", "ties"), [([], False), ([10.0], True)])
def test_the_page_its_heat_map_best_and_the_ranking_agree(tmp_path, lucky, ties):
    generator = random.Random(0)
    samples = {(1, 1): disturbed(generator, 10, 0), (1, 2): disturbed(generator, 47, 0.4) + lucky}
    samples |= {(2, warps): disturbed(generator, 500, 0) for warps in (1, 2)}
    results = [sampled(times, axes={"block": block, "warps": warps}) for (block, warps), times in samples.items()]
    assert statistics.median(samples[1, 2]) > 4.5 * statistics.median(samples[1, 1])
    run = make_run(tmp_path, results, config={"bench": {"kernel": CHECKED}})
    assert winners_of([run]).summary == ("too noisy to call." if ties else "block=1,warps=1 is fastest.")
    assert len(re.findall(r'<td class="tied"', render([run], "html"))) == ties
    best = keep_best([run], ["block", "warps"])
    (row,) = csv.DictReader(io.StringIO(render(best, "csv")))
    assert bool(row["within_noise"]) == ("within noise" in render(best, "table")) == ties

    candidates = [sampled(samples[1, warps], axes={"variant": f"v{warps}"}, candidate=True) for warps in (1, 2)]
    (ranking,) = rankings_of([make_run(tmp_path, candidates)])
    assert [one.rank for one in ranking.candidates] == [1, 1 if ties else 2]


@pytest.mark.parametrize(
    ("axis", "keys"),
    [
        ("seed", {}),
        ("data_seed", {}),
        ("trial", {"let": {"seed": "trial + 1"}}),
        ("trial", {"let": {"shifted": "trial + 1"}, "kwargs": {"rng_seed": "shifted"}}),
    ],
)
def test_a_seed_has_no_winner(tmp_path, axis, keys):
    results = [result(axes={axis: value}, time_us=10 * value, checked=True) for value in (1, 2)]
    assert winners(tmp_path, results, {**CHECKED, **keys}) is None
    with pytest.raises(ConfigError, match="luckiest"):
        keep_best([make_run(tmp_path, results, config={"bench": {"kernel": keys}})], [axis])


def test_variants_are_compared_at_each_swept_seed(tmp_path):
    def job(seed):
        times = {"a": 10 * seed, "b": 5 * seed}
        return {"seed": seed}, [
            result(axes={"seed": seed, "variant": name}, time_us=times[name], baseline="a", checked=True)
            for name in times
        ]

    assert winners_of(make_sweep(tmp_path, [job(1), job(3)])).summary == "b is fastest in 2 of 2 comparisons."

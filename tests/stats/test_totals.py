"""The total cost in the verdicts of `ab` and `compare`, on simulated rounds."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from runner.ab.compare import compare
from runner.ab.decision import CasePair
from runner.stats.sequential import Sequential
from tests.folders import make_run, result


def one_round(draw, call_us=100.0, chance=0.0, dear_us=0.0, number=0, metric="time_own_us"):
    """A round of 100 calls, some of which are dear. The machine stalls in one round of twenty."""
    speed = draw.lognormvariate(0, 0.01)
    mean_us = call_us + dear_us * sum(draw.random() < chance for _ in range(100)) / 100
    stall = 1 + draw.expovariate(3) * (draw.random() < 0.05)
    return result(time_us=speed * call_us, metrics={metric: speed * mean_us * stall}, round=number)


def ab(seed, old, new, test=Sequential(1)):  # noqa: B008
    draw, case = random.Random(seed), SimpleNamespace(name="c")
    pair = CasePair((case, case), "cpu")
    while not pair.is_decided and len(pair.results[0]) < test.max_rounds:
        for results, costs in zip(pair.results, (old, new), strict=True):
            results.append(one_round(draw, *costs))
        if test.looks_at(len(pair.results[0])):
            pair.decide_from_rounds(test, 0.03)
    return pair.verdict.verdict


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ((100,), (100,), "same"),
        ((100, 0.2, 150), (100, 0.2, 150), "same"),
        ((100,), (80,), "faster"),
        ((100,), (100, 0.2, 150), "slower"),
        ((100, 0.1, 200), (100, 0.1, 600), "slower"),
        ((100,), (50, 0.05, 2000), "slower"),
    ],
)
def test_the_verdict_is_that_of_all_calls_together(old, new, verdict):
    assert Counter(ab(seed, old, new) for seed in range(20)) == {verdict: 20}


def test_a_cost_that_most_rounds_miss_holds_a_pass_back():
    assert {ab(seed, (100,), (100, 0.005, 10_000)) for seed in range(5)} <= {"inconclusive", "slower"}


@pytest.mark.parametrize(("metric", "verdict"), [("time_own_us", "slower"), ("time_mean_us", "inconclusive")])
def test_compare_blames_the_code_only_for_a_mean_without_waits(tmp_path, metric, verdict):
    def run(mean_us):
        return [make_run(tmp_path, [result(time_us=100, metrics={metric: mean_us + n}, round=n) for n in range(5)])]

    assert [compare(run(100), run(mean_us), 0.03, ())[0].verdict for mean_us in (100, 150)] == ["same", verdict]


def test_a_period_that_only_one_side_has_found_is_no_change(tmp_path):
    def run(time_us, method):
        rounds = [
            result(time_us=time_us, metrics={"time_own_us": 150 + n / 9}, method=method, round=n) for n in range(5)
        ]
        return [make_run(tmp_path, rounds)]

    assert compare(run(100, {}), run(150, {"period": 40}), 0.03, ())[0].verdict == "same"

"""The statistics of `ab`, on seeded noise with a long tail and a drifting machine."""

import functools
import math
import random
from collections import Counter

import pytest
from scipy.stats import wilcoxon

from runner.stats.sequential import Sequential, paired_estimate
from runner.stats.verdict import Estimate, judge

sequential = functools.cache(Sequential)


def trial(generator, slowdown, cases=1, max_rounds=192, threshold=0.03, noise=0.06):
    old, new, test = [], [], sequential(cases, max_rounds)
    while len(old) < max_rounds:
        machine = 1 + 0.3 * math.sin(len(old) / 7)
        for times, factor in ((old, 1), (new, slowdown)):
            hiccup = generator.uniform(1, 2) if generator.random() < 0.1 else 1
            times.append(100 * factor * machine * hiccup * generator.lognormvariate(0, noise))
        if test.looks_at(len(old)) and (verdict := judge(test.estimate(old, new), threshold)) != "inconclusive":
            break
    return verdict


def rates(slowdown, trials, **options):
    generator = random.Random(1)
    return {
        word: count / trials
        for word, count in Counter(trial(generator, slowdown, **options) for _ in range(trials)).items()
    }


def test_identical_sides_rarely_alarm_and_are_mostly_the_same():
    found = rates(1, 500)
    assert found.get("slower", 0) + found.get("faster", 0) <= 0.01
    assert found["same"] >= 0.75


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.1, "slower"), (1 / 1.1, "faster")])
def test_a_tenth_is_caught(slowdown, verdict):
    assert rates(slowdown, 200)[verdict] >= 0.95


def test_too_few_pairs_decide_nothing():
    assert rates(2, 20, max_rounds=6) == rates(2, 20, cases=50, max_rounds=12) == {"inconclusive": 1}


@pytest.mark.parametrize("pairs", [12, 24, 48])
def test_the_interval_leaves_out_no_change_exactly_when_scipys_test_rejects_it(pairs):
    generator, rejections = random.Random(pairs), Counter()
    for _ in range(100):
        logs = [generator.gauss(3 / math.sqrt(pairs), 1) for _ in range(pairs)]
        estimate = paired_estimate([1] * pairs, [math.exp(log) for log in logs], 0.01)
        rejected = wilcoxon(logs, method="exact").pvalue <= 0.01
        assert (estimate.low > 0 or estimate.high < 0) == rejected
        rejections[bool(rejected)] += 1
    assert min(rejections[True], rejections[False]) > 10


@pytest.mark.slow
def test_over_all_its_looks_the_interval_misses_the_truth_within_the_budget():
    generator, test = random.Random(2), Sequential(1, 48)

    def misses():
        new = [generator.lognormvariate(0, 0.1) for _ in range(48)]
        estimates = (test.estimate([1] * pairs, new[:pairs]) for pairs in range(49) if test.looks_at(pairs))
        return any(not each.low <= 0 <= each.high for each in estimates)

    assert 0 < sum(misses() for _ in range(1500)) <= 15


def test_a_clear_change_takes_nine_pairs_and_more_with_more_cases():
    assert (Sequential(1).first, Sequential(8).first, Sequential(1, least_rounds=20).first) == (9, 12, 20)
    assert judge(Sequential(1).estimate([1] * 9, [1.1] * 9), 0.03) == "slower"


def test_the_margin_of_same_shrinks_with_the_threshold():
    assert rates(1.02, 100, threshold=0.01, noise=0.02).get("same", 0) <= 0.01
    assert judge(Estimate(*map(math.log, (1.0, 0.96, 1.04))), 0.03) == "same"


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ((1.04, 1.035, 1.045), "slower"),  # within 5%, but a change beats `same`
        ((1.02, 1.01, 1.03), "same"),
        ((1.2, 0.99, 1.4), "inconclusive"),
        ((1.02, 1.001, 1.06), "inconclusive"),
        ((0.9, 0.85, 0.99), "faster"),
    ],
)
def test_verdicts(ratios, verdict):
    assert judge(Estimate(*map(math.log, ratios)), 0.03) == verdict

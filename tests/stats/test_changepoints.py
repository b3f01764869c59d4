"""Change points: the error rates, and what a short series can and cannot tell."""

import numpy as np
import pytest

from runner.stats.changepoints import fit_steps
from tests.stats.histories import FEW_RUNS, FIFTY_RUNS, simulate


def starts(times):
    return [step.start for step in fit_steps(times, 0.03).changes]


@pytest.mark.slow
@pytest.mark.parametrize("model", [FEW_RUNS, FIFTY_RUNS], ids=["few", "fifty"])
def test_steady_series_rarely_change_and_steps_are_placed(model):
    generator = np.random.default_rng(0)
    assert sum(bool(starts(simulate(generator, model._replace(step=1))[0])) for _ in range(1500)) <= 30
    stepped = (simulate(generator, model) for _ in range(1500))
    assert sum(any(abs(start - true) <= 1 for start in starts(times)) for times, true in stepped) >= 1425


def test_a_doubling_between_two_outliers_is_found():
    (step,) = fit_steps([100, 101, 160, 99, 100, 200, 320, 201, 199, 200], 0.03).changes
    assert step == (5, 5, 5, pytest.approx(2))


def test_a_change_outlasts_each_ordinary_run():
    generator, checked = np.random.default_rng(1), 0
    for _ in range(150):
        times, _ = simulate(generator, FEW_RUNS._replace(runs=(6, 8), step=3, margin=2))
        if starts(times):
            checked += 1
            assert starts([*times, 3 * np.exp(generator.normal(0, 0.1))]), times
    assert checked > 100


def test_a_change_that_was_sure_stays_while_it_is_likely():
    times = [161, 100, 145, 123, 239, 197, 415, 180]  # not sure as a whole, but without its last run
    assert starts(times[:-1]) == starts(times) == [4]


def test_a_change_goes_if_the_runs_come_back():
    times = [101, 98, 104, 95, 100, 102, 190, 195]
    assert starts(times) == [6] and not starts([*times, 100, 101])


@pytest.mark.parametrize("times", [[5], [5] * 9, [100] * 9 + [101] * 9, [10] * 5 + [1000] + [10] * 5, [5, 5, 1, 5, 5]])
def test_one_odd_run_or_a_small_step_is_nothing(times):
    fit = fit_steps(times, 0.03)
    assert not fit.changes and not fit.possible


@pytest.mark.parametrize(
    ("times", "start"),
    [([5, 9], 1), ([5, 5, 5, 5, 9], 4), ([10] * 30 + [900], 30), ([10, 30, 31, 30], 1), ([9] * 8 + [3], 8)],
)
def test_an_odd_run_at_an_end_is_only_a_possible_change(times, start):
    fit = fit_steps(times, 0.03)
    assert not fit.changes and [step.start for step in fit.possible] == [start]


def test_each_step_of_a_long_series_is_found_once():
    noise = np.exp(np.random.default_rng(2).normal(0, 0.02, 300))
    assert starts(np.repeat([1, 1.3, 1.7, 1, 5, 1], [100, 20, 30, 95, 5, 50]) * noise) == [100, 120, 150, 245, 250]


def test_an_outlier_beside_a_step_leaves_its_place_open():
    (step,) = fit_steps([100, 108, 93, 102, 97, 165, 205, 190, 214, 198], 0.03).changes
    assert step.earliest <= 5 and step.latest >= 6


def test_a_new_level_may_be_far_noisier_than_the_old():
    generator = np.random.default_rng(3)
    for _ in range(20):
        assert starts(np.exp([*generator.normal(0, 0.002, 100), *generator.normal(0.7, 0.03, 7)]))

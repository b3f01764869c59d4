"""Hydra's Optuna sweeper, choosing jobs by their figures."""

import statistics
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from runner.errors import ConfigError
from runner.results.folder import open_run
from runner.runs.optimize import figures_of

TUNE = Path(__file__).parents[2] / "examples" / "tune.yaml"
FATES = """
defaults:
  - override hydra/sweeper: optuna
  - override hydra/sweeper/sampler: grid
objective: time_us
bench:
  nap:
    kind: python
    call: subjects.py:nap
    axes: {fate: slow, n: [1, 2]}
    let: {length: "2**50 if fate == 'skipped' and n == 2 else 1"}
    tensors: {x: {shape: [length]}}
    args: [fate]
    check: {expect: {result: 1}}
hydra: {mode: MULTIRUN, sweeper: {n_jobs: 1}}
"""
SUBJECTS = """
import time

def nap(fate):
    time.sleep(0.01 * (fate == "slow"))
    return 2 if fate == "wrong" else 1
"""


def best_of(kernrig):
    return YAML(typ="safe").load(kernrig.latest / "optimization_results.yaml")


def test_the_example_searches_an_interval_and_returns_the_stored_figure(kernrig):
    results = kernrig.quick(TUNE, "block=tag(log,int(interval(1024,65536)))", "hydra.sweeper.n_trials=3")
    assert len(results) == 3 and all(1024 <= result["axes"]["block"] <= 65536 for result in results)
    fastest = min(results, key=lambda result: result["metrics"]["time_us"])
    assert best_of(kernrig)["best_params"] == fastest["axes"]
    assert best_of(kernrig)["best_value"] == fastest["metrics"]["time_us"]
    assert f"Best trial: block={fastest['axes']['block']}," in kernrig.last.stderr
    with pytest.raises(ConfigError, match="Did you mean 'time_us'"):
        figures_of(open_run(kernrig.latest / "0"), "time")


def test_a_trial_that_is_wrong_skipped_or_invalid_cannot_win(kernrig):
    kernrig.write("subjects.py", SUBJECTS)
    search = ["fate=choice(slow,wrong,skipped)", "measure.cache=choice(warm,tepid)"]
    results = kernrig.quick(kernrig.write("fates.yaml", FATES), *search, code=1)
    assert sorted(result["status"] for result in results) == ["ok", "ok", "ok", "skipped", "wrong", "wrong"]
    assert kernrig.last.stderr.count("is invalid") == 3
    slow = [result["metrics"]["time_us"] for result in results if result["axes"]["fate"] == "slow"]
    assert best_of(kernrig)["best_params"] == {"fate": "slow", "measure.cache": "warm"}
    assert best_of(kernrig)["best_value"] == pytest.approx(statistics.fmean(slow))
    assert "Best trial: fate=slow" in kernrig.last.stderr
    assert "Failed: not every trial" in (kernrig.latest / "report.html").read_text()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("objective=null", "needs a figure"),
        ("block=256", "nothing to choose"),
        ("hydra.sweeper.direction=[minimize,maximize]", "one metric"),
    ],
)
def test_a_search_that_cannot_work_is_refused(kernrig, argument, message):
    assert message in kernrig(TUNE, argument, code=2).stderr
    assert not (kernrig.folder / "outputs").exists()

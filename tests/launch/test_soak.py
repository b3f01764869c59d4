import signal

import pytest

from runner.launch.soak import trend_pct
from runner.results.folder import open_runs
from tests.cluster.network import wait_for

TIRING = """
import time
began = time.monotonic()
def double(x, fails_after):
    return x * (2 if time.monotonic() - began < fails_after else 3)
"""
SOAK = """
kind: python
call: own.py:double
axes: {fails_after: 1000}
tensors: {x: {shape: [8]}}
args: [x, fails_after]
check: {expect: {result: 2 * x}}
"""


@pytest.fixture
def soak(kernrig):
    kernrig.write("own.py", TIRING)
    return kernrig.write("soak.yaml", SOAK)


@pytest.mark.slow
def test_a_soak_outlasts_the_deadline_of_a_case_and_keeps_few_samples(measure, soak):
    finished = measure(soak, "measure.duration=6s", "timeout.case=5s", "measure.batch=1", quick=False)
    (result,) = finished.results
    assert result.checked and result.elapsed_s >= 6 and result.metrics["windows"] >= 10
    assert result.metrics["worst_window_us"] >= result.metrics["time_min_us"] and "trend_pct" in result.metrics
    assert result.metrics["samples"] <= 2000 * result.metrics["windows"] and not list(
        finished.path.glob("*.unfinished.json")
    )


@pytest.mark.slow
def test_an_answer_that_goes_wrong_ends_the_soak(measure, soak):
    (result,) = measure(soak, "measure.duration=1h", "timeout.case=6s", "fails_after=3", code=1, quick=False).results
    assert result.status == "wrong" and "of a soak of 1:00:00" in result.reason


@pytest.mark.slow
def test_what_a_soak_has_measured_survives_a_kill(kernrig, soak):
    process = kernrig.start(soak, "measure.duration=1h", "timeout.case=6s", "mlflow.enabled=false")
    wait_for(lambda: list(kernrig.folder.glob("outputs/*/*.unfinished.json")), "a window")
    process.kill()
    process.communicate()
    (result,) = open_runs(kernrig.latest)[0].results
    assert result.status == "error" and "the run ended after" in result.reason and result.metrics["windows"] >= 1


def test_the_trend_is_the_change_over_the_whole_soak_whatever_one_window_does():
    times = [95.0 + at for at in range(11)]
    times[0] = 50.0
    assert trend_pct([60.0 * at for at in range(11)], times) == pytest.approx(10)


@pytest.mark.slow
def test_resume_measures_an_interrupted_soak_again(kernrig, soak):
    process = kernrig.start(soak, "measure.duration=8s", "mlflow.enabled=false")
    wait_for(lambda: list(kernrig.folder.glob("outputs/*/*.unfinished.json")), "a window")
    process.send_signal(signal.SIGINT)
    assert "kernrig resume" in process.communicate()[1]
    kernrig("resume")
    (result,) = open_runs(kernrig.latest)[0].results
    assert result.status == "ok" and result.elapsed_s >= 8

"""The whole command on simulated GPUs: what the device finds must reach the results."""

import pytest
from pytest import approx

from tests.support.shipped import ROOT
from tests.support.simulated_gpu import EVENT_US

STARTUP = f"""
import sys
if "runner.worker" in sys.orig_argv:
    sys.path.append({str(ROOT)!r})
    from tests.support import simulated_worker
    simulated_worker.install()
"""
BENCHMARK = """
kind: python
call: tests.support.simulated_worker:kernel
axes: {duration_us: 100}
args: [duration_us]
work: {bytes: 5e7}
"""


@pytest.fixture(scope="module")
def startup(tmp_path_factory):
    """One folder for all tests, which thereby share a fork server."""
    folder = tmp_path_factory.mktemp("startup")
    (folder / "sitecustomize.py").write_text(STARTUP)
    return folder


@pytest.fixture
def run(kernrig, startup, monkeypatch):
    log = kernrig.write("log", "")
    monkeypatch.setenv("SIMULATION_LOG", str(log))

    def run(*arguments):
        log.write_text("")
        results = kernrig.quick(kernrig.write("simulated.yaml", BENCHMARK), *arguments, f"env.PYTHONPATH={startup}")
        return results, log.read_text().split()

    return run


def test_each_gpus_time_rates_and_warnings_are_stored(run):
    results, _ = run("device=all", "parallel=true", "duration_us=[10,100]")
    found = {(result["device"], result["axes"]["duration_us"]): result for result in results}
    assert len(found) == 4
    sound = found["cuda:0", 100]
    assert sound["metrics"]["time_us"] == approx(100 + EVENT_US)
    assert sound["metrics"]["bandwidth_pct"] == approx(50 * 100 / (100 + EVENT_US))
    assert {"host_time_us", "memory_bytes", "sm_clock_mhz"} <= sound["metrics"].keys()
    assert {"timer": "event", "cache": "cold", "gate": True, "cupti": False}.items() <= sound["method"].items()
    assert sound["warnings"] == []
    assert "peak" in found["cuda:0", 10]["warnings"][0]
    assert "throttled" in found["cuda:1", 100]["warnings"][0]


def test_cupti_is_reached_with_counters_on_and_not_in_profile_mode(run):
    (result,), log = run("counters=true")
    assert "cupti" in log and result["method"]["cupti"] is True
    assert "call" not in log[log.index("cupti") :]  # the real CUPTI finds no GPU, and the timing stands
    assert result["status"] == "ok" and "no counters" in result["warnings"][0]

    (result,), log = run("counters=true", "measure.timer=cupti", "--profile", "profile.calls=2")
    assert log == ["call", "start", "call", "call", "stop"]
    assert result["method"]["cupti"] is False and result["warnings"] == []

"""What `make test-gpu` leaves behind, and the order of its tests."""

import json
import socket
import subprocess
import sys

import pytest

from runner.results.measurement import Measurement
from runner.stats.summary import summarise
from tests.support.shipped import ROOT

pytestmark = pytest.mark.mock_gpu


def run_pytest(*words):
    return subprocess.check_output([sys.executable, "-m", "pytest", "-q", *map(str, words)], cwd=ROOT, text=True)


def test_the_record_has_the_card_and_samples_that_give_its_figures_again(tmp_path):
    path, test = tmp_path / "record.json", "tests/gpu/test_training.py::test_a_copy_from_pinned_memory"
    run_pytest(test, "--mock-gpu", "--gpu-record", path, "--basetemp", tmp_path / "runs")
    record = json.loads(path.read_text())
    assert (
        record["mock"]
        and record["machine"]["gpus"][0]["name"] == "Mock GPU"
        and "driver" in record["machine"]["versions"]
    )
    assert record["tests"][test]["outcome"] == "passed"
    (result,) = record["tests"][test]["results"]
    again = summarise([Measurement(times_us=result["samples"]["times_us"][0], method=result["method"])])
    assert again.metrics["time_us"] == pytest.approx(result["metrics"]["time_us"], abs=0.001)
    assert not [own for own in (f'"{socket.gethostname()}"', str(tmp_path), str(ROOT)) if own in path.read_text()]


def test_the_doctor_comes_first_and_the_long_build_after_the_basics():
    names = [line for line in run_pytest("tests/gpu", "-m", "gpu", "--collect-only").splitlines() if "::" in line]
    modules = list(dict.fromkeys(name.partition("::")[0] for name in names))
    assert "doctor" in names[0] and modules.index("tests/gpu/test_extension.py") > modules.index(
        "tests/gpu/test_hopper.py"
    )

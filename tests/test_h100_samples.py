"""What a real H100 and its compute-sanitizer gave, through the code that reads it."""

import json

import pytest
from pytest import approx

from runner.launch.sanitizer import REPORT_FILE, sanitizer_fault
from runner.results.measurement import Measurement
from runner.stats.summary import summarise
from tests.support.shipped import ROOT

SAMPLES = ROOT / "tests/gpu/samples/h100"


@pytest.mark.parametrize("count", [10, 200])
def test_a_short_kernel_reads_its_length_and_a_fixed_cost_with_no_warning(count):
    method = {"timer": "event", "fine_clock": True, "batch": 1, "stop": "count"}
    for length_us, times_us in json.loads((SAMPLES / "spin_us.json").read_text()).items():
        summary = summarise([Measurement(times_us=times_us[:count], method=method)])
        assert summary.metrics["time_us"] - float(length_us) == approx(3.08, abs=0.12)
        assert summary.warnings == []


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        ("memcheck", "24 errors: Invalid __global__ read of size 4 bytes in stray_read at sanitizer.cu:13"),
        ("racecheck", "between a write in race at sanitizer.cu:21 and a read in race at sanitizer.cu:22"),
        ("initcheck", "1,000 errors: Uninitialized __global__ memory read of size 4 bytes in early_read"),
    ],
)
def test_a_report_with_errors_makes_the_case_wrong(tool, words):
    fault = sanitizer_fault(tool, SAMPLES, [{REPORT_FILE: f"{tool}.log"}], None)
    assert fault.status == "wrong" and words in fault.reason


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_clean_report_is_no_fault(tool):
    assert sanitizer_fault(tool, SAMPLES, [{REPORT_FILE: f"{tool}_clean.log"}], None) is None

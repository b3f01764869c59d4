"""Hardware counters and Nsight Compute, on a real GPU."""

import csv
import shutil
import subprocess

import pytest
from pytest import approx

from runner.config.fields import COUNTERS
from tests.conftest import COMMAND, Kernrig

pytestmark = pytest.mark.gpu
needs_ncu = pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
STRIDES = ("bench=strided_copy", "stride=[1,4]", "n=2**25")


@pytest.fixture(scope="module", autouse=True)  # ncu needs the same access to counters
def counted(tmp_path_factory):
    results = Kernrig(tmp_path_factory.mktemp("counters")).quick(*STRIDES, "counters=true")
    if reason := next((warning for warning in results[0]["warnings"] if "no counters" in warning), None):
        pytest.skip(reason)
    return [{name: result["metrics"][f"counters.{name}"] for name in COUNTERS} for result in results]


def test_load_efficiency_follows_the_stride(counted):
    assert [counters["load_efficiency"] for counters in counted] == approx([100, 25], abs=2)


@needs_ncu
def test_profile_ncu_keeps_a_report_whose_counters_match_ours(kernrig, counted, record_property):
    results = kernrig.quick(*STRIDES, "profile=ncu", f"profile.args=['--metrics','{','.join(COUNTERS.values())}']")
    assert all("profiled_time_us" in result["metrics"] and "time_us" not in result["metrics"] for result in results)
    rows = []
    for report in sorted(kernrig.latest.rglob("*.ncu-rep")):
        table = subprocess.check_output(["ncu", "--import", report, "--csv", "--page", "raw"], text=True)
        rows += [row for row in csv.DictReader(table.splitlines()) if row["Kernel Name"]]
    assert [row["Kernel Name"] for row in rows] == ["strided_copy"] * 2
    theirs = [{name: float(row[metric]) for name, metric in COUNTERS.items()} for row in rows]
    record_property("ncu", theirs)
    assert counted == [approx(each, abs=5) for each in theirs]


def test_a_rate_of_the_sms_is_right_or_left_out(kernrig, record_property):
    rate = "sm__warps_active.avg.pct_of_peak_sustained_elapsed"
    (result,) = kernrig.quick("bench=strided_copy", "stride=4", "n=2**23", f"counters=[{rate}]")
    record_property("warps_active_pct", value := result["metrics"].get(f"counters.{rate}"))
    assert value > 60 if value is not None else f"diluted_counter:{rate}" in result["warning_codes"]


@needs_ncu
def test_profile_ncu_finds_the_uncoalesced_accesses_of_a_stride(kernrig):
    runs = []
    for stride in (1, 4):
        words = ("bench=strided_copy", f"stride={stride}", "n=2**25", "profile=ncu", "profile.calls=2")
        (result,) = kernrig.quick(*words, "profile.args=['--set','full','--metrics','sm__cycles_active.max']")
        assert [(row["name"], row["launches"]) for row in result["profiled_kernels"]] == [("strided_copy", 2)]
        assert 0 < result["metrics"]["kernel_time_us"] < result["metrics"]["profiled_time_us"]
        assert result["metrics"]["counters.sm__cycles_active.max"] > 0
        assert any(row["rule"] == "UncoalescedGlobalAccess" for row in result["findings"]) == (stride == 4)
        runs.append(kernrig.latest)
    assert "UncoalescedGlobalAccess" in kernrig("compare", *runs).stdout


@needs_ncu
def test_started_under_ncu_it_switches_to_profile_mode(kernrig):
    run = [*COMMAND, "bench=saxpy", "n=1000", "counters=true", "mlflow.enabled=false"]
    ncu = ["ncu", "--profile-from-start=off", "--clock-control=none"]
    subprocess.run([*ncu, *run], cwd=kernrig.folder, check=True, timeout=120)
    (result,) = kernrig.results()
    assert result["method"]["cupti"] is False and "profiled_time_us" in result["metrics"]

"""Profile mode through the command, watched from inside the ranks."""

import json
import shutil
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import pytest

from runner.worker.device import Timed
from runner.worker.profiling import profile_mode

needs_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="needs nsys")

WITNESS = """
import atexit, json, os, sys
from pathlib import Path
import nvtx, torch, torch.distributed as dist

log = []

def noting(owner, name):
    real = getattr(owner, name)
    def noted(*arguments, **keywords):
        log.append(" ".join([name, *(each for each in arguments if isinstance(each, str))]))
        return real(*arguments, **keywords)
    setattr(owner, name, noted)

noting(nvtx, "push_range")
noting(nvtx, "pop_range")
noting(torch.autograd.profiler, "_enable_profiler")
sys.addaudithook(lambda event, what: event.startswith("ctypes.dl") and "cupti" in str(what) and log.append("cupti"))

@atexit.register  # it runs only in a process that exits normally
def testify(rank=dist.get_rank()):
    Path(__file__).with_name(f"rank{rank}.json").write_text(json.dumps({
        "log": log,
        "modules": [name for name in sys.modules if ".worker.profiling." in name or "cupti" in name],
        "nvperf": "libnvperf" in Path("/proc/self/maps").read_text(),
        "kineto": os.environ.get("KINETO_USE_DAEMON"),
    }))

def call(x):
    log.append("call")
    dist.all_reduce(x)
"""
BENCHMARK = """
kind: python
call: witness.py:call
device: cpu
axes: {world_size: 2}
tensors: {x: {shape: [8]}}
args: [x]
check: {expect: {x: x - 1000}}  # it would fail, were it made
require: [{that: time_us < 0}]
counters: true
trace: true
measure: {timer: cupti}
"""


@pytest.fixture
def witnessed(kernrig):
    kernrig.write("witness.py", WITNESS)
    return kernrig.write("watched.yaml", BENCHMARK)


def test_every_rank_makes_exactly_the_calls_asked_for_and_cupti_stays_off(kernrig, witnessed):
    words = ["--profile", "profile.warmup=2", "profile.calls=3", "mlflow.enabled=false"]
    done = kernrig(witnessed, *words, env={"KINETO_USE_DAEMON": "1"})
    (result,) = kernrig.results()
    assert (result["status"], result["checked"], result["trace"]) == ("ok", False, None)
    assert [name for name in result["metrics"] if "time" in name] == ["profiled_time_us"]
    assert (result["method"]["profile"], result["method"]["cupti"]) == ("external", False)
    for rank in range(2):
        seen = json.loads((kernrig.folder / f"rank{rank}.json").read_text())
        assert seen["log"] == ["call", "call", f"push_range {result['case']}", "call", "call", "call", "pop_range"]
        assert not [name for name in seen["modules"] if name.endswith(("cupti", "counters", "activities"))]
        assert (seen["nvperf"], seen["kineto"]) == (False, None)
    notice = " ".join(done.stderr.split())
    assert notice.count("counters") == 1 and "trace" in notice and "cupti" in notice
    config = json.loads((kernrig.latest / "run.json").read_text())["config"]["bench"]["watched"]
    assert not config["counters"] and not config["trace"] and config["measure"]["timer"] != "cupti"


def test_a_profilers_variables_turn_the_mode_on_and_deadlines_still_hold(kernrig):
    file = kernrig.write("sleep.yaml", "{kind: python, call: time.sleep, axes: {s: [0, 600]}, args: [s], device: cpu}")
    fine, hung = kernrig.quick(file, "timeout.case=2s", env={"NSYS_PROFILING_SESSION_ID": "1"}, code=1)
    assert "profiled_time_us" in fine["metrics"] and hung["status"] == "timeout"
    assert "nsys" in kernrig.last.stderr and "profile mode" in kernrig.last.stderr.lower()


def test_ranks_meet_once_their_profilers_run_and_again_before_any_stops(monkeypatch):
    log = []
    for name in ("start", "stop"):
        monkeypatch.setattr(profile_mode.torch.cuda.profiler, name, lambda name=name: log.append(name))
    device = SimpleNamespace(name="cuda:0", synchronize=lambda: None)
    groups = SimpleNamespace(meet=lambda: log.append("meet"))
    profile_mode.run_profiled("case", Timed(lambda: log.append("call")), device, groups, warmup=1, calls=2)
    assert log == ["call", "meet", "start", "meet", "call", "call", "meet", "stop"]


def ranges_in(report):
    """Each NVTX range's text and process."""
    database = report.with_suffix(".sqlite")
    subprocess.run(["nsys", "export", "--type=sqlite", f"--output={database}", report], check=True, capture_output=True)
    query = """SELECT coalesce(text, value), globalTid >> 24 FROM NVTX_EVENTS
               LEFT JOIN StringIds ON id = textId WHERE end IS NOT NULL"""
    return sqlite3.connect(database).execute(query).fetchall()


ALL_REDUCE = ["bench=all_reduce", "world_size=2", "size=[1KiB,4KiB]", "device=cpu", "mlflow.enabled=false"]


def assert_a_range_for_each_case_and_rank(results, reports):
    ranges = [each for report in reports for each in ranges_in(report)]
    assert len(results) == 2
    for result in results:
        processes = [process for text, process in ranges if text == result["case"]]
        assert len(processes) == len(set(processes)) == 2


@needs_nsys
def test_profile_nsys_keeps_reports_with_the_ranges_of_all_ranks(kernrig):
    kernrig(*ALL_REDUCE, "profile=nsys")
    results = kernrig.results()
    reports = [kernrig.latest / name for result in results for name in result["files"] if name.endswith(".nsys-rep")]
    assert_a_range_for_each_case_and_rank(results, reports)


@needs_nsys
def test_started_under_nsys_all_ranks_are_in_its_report(kernrig):
    nsys = ["nsys", "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--output=outer"]
    subprocess.run([*nsys, sys.executable, "-m", "runner", *ALL_REDUCE], cwd=kernrig.folder, check=True, timeout=240)
    assert_a_range_for_each_case_and_rank(kernrig.results(), [kernrig.folder / "outer.nsys-rep"])

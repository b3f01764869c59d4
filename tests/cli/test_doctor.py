"""The doctor here, and its verdicts on results that are made up for the purpose."""

from types import SimpleNamespace

import pytest

from runner import api
from runner.cli import doctor
from runner.cli.doctor import RUNS, judge_counters, judge_kernels, judge_timing
from runner.protocol import GpuInfo, Machine
from runner.results.records import Result

HOST = {"host": "node", "cores": 2, "memory_bytes": 2**33}


def result(bench, status="ok", axes=None, **fields):
    return Result(case=bench, bench=bench, kind="cuda", axes=axes or {}, host="h", device="d", status=status, **fields)


def spin(time_us, **method):
    return result("spin", axes={"variant": "event", "duration_us": 200}, metrics={"time_us": time_us}, method=method)


def no_time(timer, error_type):
    return result("spin", "error", {"variant": timer, "duration_us": 200}, error_type=error_type)


def copy(share):
    return result("large_copy", metrics={"bandwidth_gb_s": 1, "bandwidth_pct": share})


def test_with_no_gpu_it_says_so_within_80_columns(kernrig):
    output = kernrig("doctor", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "none. Python functions" in output and "Self-check" not in output
    assert all(len(line) <= 80 or "/" in line for line in output.splitlines())
    assert not (kernrig.folder / "outputs").exists()


def test_the_self_checks_runs_are_valid_and_compile(measure):
    benches = {case.bench for request, _ in RUNS for case in api.plan(request).cases}
    assert benches >= {"saxpy", "transpose", "spin", "illegal_address", "one_rank"}


def test_a_gpu_that_cannot_be_used_fails_with_the_cure(monkeypatch, capsys):
    machine = Machine(**HOST, gpu_problem="Update the driver", missing={"cupy": "pip install it"})
    monkeypatch.setattr(doctor, "probe_machine", lambda: machine)
    assert doctor.main([]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "FAILED GPU Update the driver" in output and "pip install it" in output


@pytest.mark.parametrize(("time_us", "code"), [(203, 0), (260, 1)])
def test_the_self_check_decides_the_exit_code(monkeypatch, capsys, tmp_path, time_us, code):
    gpu = GpuInfo(index=0, name="made up", uuid="", memory_bytes=2**34, sm_count=1, capability=90)
    monkeypatch.setattr(doctor, "probe_machine", lambda: Machine(**HOST, gpus=(gpu,)))
    monkeypatch.setattr(doctor, "RUNS", [(api.Request(), judge_timing)])
    monkeypatch.setattr(doctor.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(api, "run", lambda *_: SimpleNamespace(results=[spin(time_us)]))
    assert doctor.main([]) == code
    assert f"{time_us} µs for a kernel of 200 µs" in capsys.readouterr().out
    assert len(list(tmp_path.iterdir())) == code  # the logs stay only after a failure


@pytest.mark.parametrize(
    ("judge", "results", "states"),
    [
        (judge_kernels, [result("a", checked=True), result("b", "wrong"), result("c")], "ok FAILED FAILED"),
        (judge_kernels, [result("a", "skipped", reason="no CuPy")], "note"),
        (judge_timing, [spin(2), spin(203, fallback="no gate")], "FAILED FAILED"),
        (judge_timing, [no_time("cupti", "TimerError")], "note"),
        (judge_timing, [no_time("cupti", "RuntimeError"), no_time("event", "TimerError")], "FAILED FAILED"),
        (judge_timing, [copy(70), copy(50), copy(130)], "ok note FAILED"),
        (judge_timing, [result("illegal_address", "error"), copy(90)], "ok ok"),
        (judge_timing, [result("illegal_address"), copy(90)], "FAILED ok"),
        (judge_timing, [result("illegal_address", "error"), result("large_copy", "error")], "FAILED FAILED"),
        (judge_timing, [result("synchronising", method={"gate": gate}) for gate in (False, True)], "ok FAILED"),
        (
            judge_counters,
            [result("s", axes={"stride": stride}, metrics={"counters.load_efficiency": 25}) for stride in (4, 1)],
            "ok FAILED",
        ),
        (judge_timing, [result("one_rank", method={"backend": name}) for name in ("nccl", "gloo")], "ok note"),
        (
            judge_counters,
            [result("s", axes={"stride": 1}, warnings=["no counters: no permission"], warning_codes=["no_counters"])],
            "note",
        ),
    ],
)
def test_verdicts(judge, results, states):
    assert [verdict.state for verdict in judge(results)] == states.split()

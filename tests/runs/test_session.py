"""Whole runs, as a user makes them."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

import runner
from runner.errors import ConfigError
from runner.results.folder import open_runs
from tests.mlflow.stores import Copy

PROBE = """
    import json, os, sys, torch

    def record(log):
        with open(log, "a") as file:
            env = {name: value for name, value in os.environ.items() if name.startswith("MY_")}
            seen = {"pid": os.getpid(), "threads": torch.get_num_threads(), "env": env}
            print(json.dumps(seen), file=file)
        print("the token is", os.environ.get("MY_TOKEN"))
        return lambda: None

    def crash(n):
        if n < 5:
            os.abort()
"""


@pytest.fixture
def recorder(kernrig):
    kernrig.write("probe.py", PROBE)
    log = kernrig.folder / "seen.jsonl"
    kernrig.write("probe.yaml", f"kind: python\nsetup: probe.py:record\naxes: {{n: 1}}\nlet: {{log: \"'{log}'\"}}")
    kernrig.write("crash.yaml", "kind: python\ncall: probe.py:crash\naxes: {n: 1..6:+1, other: a}\nargs: [n]")
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def test_two_world_sizes_give_twelve_checked_results_and_two_curves(kernrig):
    done = kernrig(
        "bench=all_reduce", "world_size=[2,4]", "size=1KiB..1MiB:x4", "measure.samples=3", "measure.warmup=1"
    )
    results = kernrig.results()
    assert [(result["status"], result["checked"]) for result in results] == [("ok", True)] * 12
    assert results[5]["case"] == "all_reduce[world_size=2,size=1MiB,dtype=float32]"
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert done.stderr.splitlines()[-1] == f"12 ok. Results: outputs/{kernrig.latest.name}"
    info = json.loads((kernrig.latest / "run.json").read_text())
    assert (info["format"], info["status"], info["id"]) == (1, "finished", kernrig.latest.name)
    assert (kernrig.latest / "report.html").is_file()
    copy = Copy(kernrig.folder / "outputs")
    assert [len(copy.curve(run)) for run in copy.runs()] == [6, 6]


def test_a_sweep_has_a_folder_per_job_one_store_and_one_exit_code(kernrig):
    kernrig("bench=all_reduce,all_gather", "-m", "dtype=float32,bfloat16", "size=1KiB", "measure.samples=2")
    assert sorted(path.name for path in kernrig.latest.iterdir() if path.is_dir()) == ["0", "1", "2", "3"]
    assert len(list(kernrig.folder.rglob("mlflow.db"))) == 1
    assert len(Copy(kernrig.folder / "outputs").runs()) == 4


def test_a_sweep_goes_on_after_a_failure_unless_it_fails_fast(measure, recorder):
    assert [result.status for result in measure("-m", "crash.yaml", "n=1,5", code=1).results] == ["crashed", "ok"]
    stopped = measure("-m", "crash.yaml", "n=[1,6],5", "fail_fast=true", code=1)
    assert [result.status for result in stopped.results] == ["crashed"]


def test_rounds_and_variables_get_fresh_processes_and_cases_share_one(measure, recorder, monkeypatch):
    monkeypatch.setenv("MY_MODE", "inherited")
    finished = measure("probe.yaml", "n=[1,2]", "rounds=2", "threads=3", "env.MY_MODE=[fast,null]")
    seen = recorder()
    assert [found["env"].get("MY_MODE") for found in seen] == ["fast", "fast", None, None] * 2
    assert [found["pid"] for found in seen[::2]] == [found["pid"] for found in seen[1::2]]
    assert (len({found["pid"] for found in seen}), {found["threads"] for found in seen}) == (4, {3})
    assert [(result.round, result.axes["MY_MODE"]) for result in finished.results[::2]] == [
        (0, "fast"), (0, None), (1, "fast"), (1, None)
    ]  # fmt: skip


def test_a_series_is_given_up_after_three_crashes_and_resume_failed_runs_the_rest(measure, recorder, kernrig):
    finished = measure("crash.yaml", "other=[a,b]", "n=[1,2,3,5]", code=1)
    assert [result.status for result in finished.results] == ["crashed", "crashed", "crashed", "skipped"] * 2
    assert "resume --failed" in finished.results[3].reason
    assert len(runner.run("resume", finished).results) == len(kernrig.results()) == 8
    again = runner.run("resume", "latest", "--failed")
    assert (again.exit_code, [result.status for result in again.results if result.axes["n"] == 5]) == (1, ["ok", "ok"])


def test_a_secret_is_never_stored_and_resume_asks_for_it_again(kernrig, recorder):
    secret = "hunter2-hunter2"
    done = kernrig("-m", "probe.yaml", f"env.MY_TOKEN={secret}", "measure.samples=1", "tags.url=http://me:pw0rd@host/")
    stored = b"".join(path.read_bytes() for path in (kernrig.folder / "outputs").rglob("*") if path.is_file())
    shown = done.stdout + done.stderr + kernrig("probe.yaml", f"env.MY_TOKEN={secret}", "--cfg", "all").stdout
    assert recorder()[0]["env"]["MY_TOKEN"] == secret
    assert not re.search("hunter2|pw0rd", shown + stored.decode(errors="replace"))
    (kernrig.latest / "0" / "results.jsonl").write_text("")
    assert "env.MY_TOKEN" in kernrig("resume", "latest", code=2).stderr
    kernrig("resume", "latest", "mlflow.enabled=false", env={"MY_TOKEN": secret})
    assert recorder()[1]["env"]["MY_TOKEN"] == secret


def test_require_and_fail_on(measure, recorder):
    def required(*conditions, code):
        return measure("probe.yaml", f"bench.probe.require=[{','.join(conditions)}]", code=code).results[0]

    assert required("time_us > 0", "{where: n > 1, that: false}", code=0).status == "ok"
    missed = required("time_us < 0", code=1)
    assert (missed.status, missed.metrics["samples"], "time_us is" in missed.reason) == ("missed", 3, True)
    assert "busbw_gb_s was not measured" in required("time_us > 0 or busbw_gb_s > 1", code=1).reason
    partly = ("bench=all_gather", "size=[4,1KiB]")
    assert [result.status for result in measure(*partly).results] == ["skipped", "ok"]
    measure(*partly, "fail_on=skipped", code=1)
    measure("bench=all_gather", "size=4", code=1)


def test_counters_and_gpu_timers_on_the_cpu_are_said_to_be_left_out(measure, recorder):
    (result,) = measure(
        "probe.yaml", "device=cpu", "counters=true", "measure.timer=graph", "measure.cache=cold"
    ).results
    assert (result.method["timer"], result.method["cupti"], result.method["batch"]) == ("host", False, 1)
    assert "fallback" in result.method
    assert sum("need" in warning and "GPU" in warning for warning in result.warnings) == 2


def test_a_terminal_gets_a_bar_and_no_line_per_case(kernrig):
    ours, theirs = pty.openpty()
    words = ("bench=barrier", "measure.samples=2", "mlflow.enabled=false")
    process = kernrig.start(*words, stderr=theirs, env={"TERM": "xterm", "LC_ALL": "C.UTF-8"})
    process.communicate(timeout=120)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert ("━" in shown, "[1/1]" in shown, "1 ok" in shown) == (True, False, True)


def test_python_runs_what_the_command_would_from_an_unguarded_script(kernrig):
    script = """
        import sys, runner
        run = runner.run("bench=barrier", "measure.samples=2", "mlflow.enabled=false")
        print("seen", run.exit_code, list(runner.load(run)["status"]), len(runner.load(run.id)), "torch" in sys.modules)
    """
    done = subprocess.run(
        [sys.executable, kernrig.write("script.py", script)], cwd=kernrig.folder, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == "seen 0 ['ok'] 1 False", done.stderr
    with pytest.raises(ConfigError, match="all_reduce"):
        runner.run("bench=al_reduce")


def test_each_job_stores_the_versions_that_its_own_workers_have(measure, kernrig):
    kernrig.write("other/triton-9.9.dist-info/METADATA", "Metadata-Version: 2.1\nName: triton\nVersion: 9.9")
    file = kernrig.write("t.yaml", "{kind: python, call: time.time}")
    finished = measure("-m", file, f"env.PYTHONPATH=null,{kernrig.folder / 'other'}")
    usual, other = (run.info.environment["versions"].get("triton") for run in open_runs(finished.path))
    assert other == "9.9" != usual

"""Nothing is lost, however a run ends."""

import json
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import runner
from runner.errors import ConfigError
from runner.results.folder import open_runs
from tests.conftest import COMMAND
from tests.mlflow.stores import Copy

BLOCKING = """
    import os, time
    import torch.distributed as dist
    import helper

    def call(n, gate):
        if n == 3 and dist.get_rank() == 1 and not os.path.exists(gate):
            open(gate, "w").close()
            time.sleep(600)
        dist.barrier()
"""
BRIEFLY = ("measure.samples=2", "measure.warmup=0")


@pytest.fixture
def blocked(kernrig):
    """Starts a run, and gives it with all its processes once rank 0 is blocked in the third of four cases."""
    kernrig.write("blocking.py", BLOCKING)
    kernrig.write("helper.py", "")
    gate = kernrig.folder / "gate"
    kernrig.write(
        "b.yaml", f"kind: python\ncall: blocking.py:call\naxes: {{n: 1..4:+1, world_size: 2}}\nargs: [n, \"'{gate}'\"]"
    )
    started = []

    def start(*words):
        started.append(kernrig.start("b.yaml", *BRIEFLY, *words))
        while not gate.exists():
            assert started[0].poll() is None, started[0].communicate()
            time.sleep(0.05)
        return started[0], psutil.Process(started[0].pid).children(recursive=True)

    yield start
    for process in started:
        process.kill()


def survivors(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, processes))


def test_after_sigkill_no_process_is_left_and_resume_completes_folder_and_copy(kernrig, blocked):
    process, children = blocked()
    assert "in use" in kernrig("resume", "latest", code=2).stderr
    children[-1].suspend()
    process.kill()
    assert len(children) >= 3
    assert survivors(children) == []

    before = kernrig.results()
    with (kernrig.latest / "results.jsonl").open("a") as file:
        file.write('{"case": "b[n=3,wor')
    assert len(open_runs(kernrig.latest)[0].results) == 2
    kernrig.write("b.yaml", "edited: [")
    kernrig.write("helper.py", "CHANGED = True")
    assert "helper.py changed" in kernrig("resume", "latest", code=2).stderr
    kernrig.write("helper.py", "")

    kernrig("resume", kernrig.latest.name)
    after = kernrig.results()
    assert (after[:2], [result["axes"]["n"] for result in after]) == (before, [1, 2, 3, 4])
    copy = Copy(kernrig.folder / "outputs")
    assert [(run.info.status, len(copy.curve(run))) for run in copy.runs()] == [("FINISHED", 4)]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_shows_what_was_measured_and_how_to_resume(kernrig, blocked, measure, number, code):
    process, children = blocked("-m", "seed=1,2", "mlflow.enabled=false")
    process.send_signal(number)
    table, notices = process.communicate(timeout=30)
    assert (process.returncode, survivors(children), "time" in table) == (code, [], True)
    assert notices.splitlines()[-1] == f"Interrupted: 2 ok. Finish with: kernrig resume outputs/{kernrig.latest.name}"
    assert [run.info.status for run in open_runs(kernrig.latest)] == ["interrupted", "pending"]
    assert (runner.run("resume").exit_code, len(kernrig.results())) == (0, 8)


def test_a_retry_on_another_host_replaces_the_failure(measure, kernrig):
    path = measure("bench=barrier").path / "results.jsonl"
    failed = {**json.loads(path.read_text()), "host": "an-earlier-allocation", "status": "timeout"}
    path.write_text(json.dumps(failed) + "\n")
    assert [result.status for result in runner.run("resume").results] == ["timeout"]
    assert [result.status for result in runner.run("resume", "--failed").results] == ["ok"]


def test_a_run_is_not_finished_on_other_hardware(measure):
    path = measure("bench=barrier", "device=cpu").path / "results.jsonl"
    path.write_text(path.read_text().replace('"device":"cpu"', '"device":"cuda:0"'))
    with pytest.raises(ConfigError, match="cuda:0, where it would not run now"):
        runner.run("resume")


def test_a_run_is_not_finished_with_another_torch(measure):
    folder = measure("bench=copy", "size=[1KiB,2KiB]").path
    first, _ = (folder / "results.jsonl").read_text().splitlines(keepends=True)
    (folder / "results.jsonl").write_text(first)
    info = json.loads((folder / "run.json").read_text())
    info["environment"]["versions"]["torch"] = "1.0"
    (folder / "run.json").write_text(json.dumps(info))
    with pytest.raises(ConfigError, match=r"began with .*torch 1\.0"):
        runner.run("resume")


def test_a_folder_that_cannot_be_written(kernrig):
    kernrig.write("a_file", "")
    message = kernrig("bench=barrier", "output_dir=a_file/below", code=2).stderr
    assert ("cannot write to" in message, "Traceback" in message) == (True, False)


def test_a_disk_that_fills_up_keeps_what_was_stored(kernrig):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    words = ("bench=copy", "size=64..6400:+64", *BRIEFLY, "mlflow.enabled=false")
    done = subprocess.run([*COMMAND, *words], cwd=kernrig.folder, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "cannot write" in done.stderr.splitlines()[-1]
    assert 0 < len(open_runs(kernrig.latest)[0].results) < 100
    shutil.move(kernrig.folder / "outputs", kernrig.folder / "roomier")
    kernrig("resume", "latest", "output_dir=roomier")
    assert len(kernrig.results(kernrig.folder / "roomier" / "latest")) == 100

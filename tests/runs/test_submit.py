"""Hydra's submitit_local launcher. Slurm itself is in tests/cluster/test_slurm.py."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest

from tests.cluster.network import wait_for

SECRET = "swordfish-0123456789"
SUBJECTS = """
import json, os

def note(fate):
    seen = [os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ["MY_TOKEN"]]
    with open("calls", "a") as log:
        print(json.dumps(seen), file=log)
    print("the token is", os.environ["MY_TOKEN"])
    if fate == "raises":
        raise ValueError("as planned")
"""
LOCAL = ["-m", "hydra/launcher=submitit_local"]


def test_local_jobs_take_turns_keep_their_gpus_and_store_no_secret(kernrig):
    kernrig.write("subjects.py", SUBJECTS)
    kernrig.write(
        "note.yaml", "{kind: python, call: 'subjects.py:note', axes: {fate: well}, args: [fate], device: cpu}"
    )
    arguments = [*LOCAL, "note.yaml", "fate=raises,well", f"env.MY_TOKEN={SECRET}", "mlflow.enabled=true"]
    results = kernrig.quick(*arguments, env={"CUDA_VISIBLE_DEVICES": "3,5"}, code=1)
    assert [(result["axes"]["fate"], result["status"]) for result in results] == [("raises", "error"), ("well", "ok")]
    assert "as planned" in kernrig.last.stderr and "1 ok, 1 error" in kernrig.last.stderr

    calls = [json.loads(line) for line in (kernrig.folder / "calls").read_text().splitlines()]
    assert {(visible, token) for visible, token in calls} == {("3,5", SECRET)}
    events = sorted(kernrig.latest.glob(".submitit/*/*.pkl"), key=lambda path: path.stat().st_mtime_ns)
    assert [path.stem.rpartition("_")[2] for path in events] == ["submitted", "result"] * 2

    files = [path for path in (kernrig.folder / "outputs").rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in kernrig.last.stdout + kernrig.last.stderr
    with closing(sqlite3.connect(kernrig.folder / "outputs/mlflow.db")) as database:
        assert sorted(status for (status,) in database.execute("select status from runs")) == ["FAILED", "FINISHED"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_local_job_ends_with_the_sweep_and_stores_no_failure(kernrig, number):
    kernrig.write(
        "subjects.py",
        "import os, time\ndef wait():\n    print(os.getpid(), file=open('pid', 'w'))\n    time.sleep(1000)\n",
    )
    kernrig.write("wait.yaml", "{kind: python, call: 'subjects.py:wait'}")
    sweep = kernrig.start(*LOCAL, "wait.yaml", "seed=1,2", "mlflow.enabled=false", start_new_session=True)
    noted = kernrig.folder / "pid"
    worker = psutil.Process(int(wait_for(lambda: noted.exists() and noted.read_text(), "the job")))
    (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)
    told = sweep.communicate(timeout=120)[1]
    assert number == signal.SIGKILL or (sweep.returncode == 130 and "kernrig resume" in told)
    assert "Traceback" not in told
    assert psutil.wait_procs([worker], timeout=30)[1] == []
    assert kernrig.results() == []


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([*LOCAL, "hydra.launcher.nodes=2"], {}, "only one node"),
        ([*LOCAL, "hydra.launcher.tasks_per_node=2"], {}, "must be 1"),
        (LOCAL, {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}, "each launched"),
        (["-m", "hydra/launcher=submitit_slurm"], {"PATH": "/nowhere"}, "no Slurm here"),
    ],
)
def test_a_launch_that_is_refused_leaves_nothing(kernrig, arguments, env, message):
    told = kernrig(*arguments, "bench=barrier", "mlflow.enabled=false", env=env, code=2).stderr
    assert message in told and "Traceback" not in told
    assert list(kernrig.folder.glob("outputs/*")) == []


def test_each_variant_gets_its_own_secret_and_hydras_are_not_stored(kernrig):
    kernrig.write("f.py", "import os\ndef f(own): assert os.environ['A_KEY'] == own and os.environ['B_TOKEN']")
    variants = {name: {"env": {"A_KEY": name}, "args": [repr(name)]} for name in ("one", "two")}
    kernrig.write("b.yaml", json.dumps({"kind": "python", "call": "f.py:f", "check": False, "variants": variants}))
    assert len(kernrig.quick(*LOCAL, "b.yaml", f"hydra.job.env_set.B_TOKEN={SECRET}")) == 2
    assert [path for path in kernrig.latest.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


@pytest.mark.cold  # a process remembers the secrets of its earlier commands
@pytest.mark.parametrize(
    ("command", "given", "secret"),
    [
        (["ab", "n=1", "n=2", "--max-rounds=1"], "hydra.job.env_set.B_TOKEN={}", "pin4711"),
        (["-m", "n=1"], "hydra.job.env_set={{B_TOKEN:{}}}", "pin4711"),
        (["-m", "n=1"], "+bench.b.description={}", SECRET),
    ],
)
def test_a_sweeps_command_line_is_stored_without_secrets(kernrig, command, given, secret):
    keys = {"kind": "python", "call": "math.sqrt", "axes": {"n": 1}, "args": ["n"], "env": {"A_TOKEN": SECRET}}
    kernrig.write("b.yaml", json.dumps({"bench": {"b": keys}, "hydra": {"job": {"env_set": {"B_TOKEN": "none"}}}}))
    kernrig.quick(*command, "b.yaml", given.format(secret))
    assert [path for path in kernrig.latest.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []

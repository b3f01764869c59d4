"""srun and submitit_slurm on a real Slurm of two nodes."""

import json
import re
import signal
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster.network import BIN, Network, wait_for
from tests.cluster.slurm import Slurm, why_no_slurm
from tests.conftest import QUICK

pytestmark = pytest.mark.slurm

EXAMPLES = Path(__file__).parents[2] / "examples"
SECRET = "swordfish-0123456789"
SUBJECTS = """
import os, time
from pathlib import Path

def step(fate, number):
    assert len(os.environ["MY_TOKEN"]) == 20
    if fate == "raises":
        raise ValueError("as planned")
    while fate == "waits" and number == 2 and not Path("go").exists():
        Path("held").write_text(os.environ.get("SLURM_JOB_ID", ""))
        time.sleep(0.05)
"""
STEPS = """
kind: python
call: subjects.py:step
axes: {fate: well, number: [1, 2]}
args: [fate, number]
"""
# Notes each Python process that opens an SQLite database.
STARTUP = """
import os, sys
def watch(event, details):
    if event == "sqlite3.connect":
        with open(os.path.dirname(__file__) + "/connections", "a") as log:
            print(os.environ.get("SLURM_JOB_ID", "submitter"), file=log)
sys.addaudithook(watch)
"""
SUBMIT = [BIN / "kernrig", "-m", "hydra/launcher=submitit_slurm", "measure.warmup=1", "measure.samples=3"]


@pytest.fixture(scope="module")
def slurm(namespaces):
    if problem := why_no_slurm():
        pytest.skip(problem)
    with tempfile.TemporaryDirectory() as folder, closing(Network(Path(folder), 2)) as network:  # short, for sockets
        yield Slurm(network, Path(folder))


@pytest.fixture
def start(slurm, kernrig):
    kernrig.write("subjects.py", SUBJECTS)
    kernrig.write("steps.yaml", STEPS)
    yield lambda *command, **options: slurm.start(*command, folder=kernrig.folder, **options)
    slurm.assert_nothing_is_left()


def hosts_of(results):
    return [[rank["host"] for rank in result["ranks"]] for result in results]


@pytest.mark.parametrize(
    ("step", "typed", "hosts"),
    [
        ("bash --norc", "{kernrig}; exit", ["node0", "node0"]),
        ("bash --norc", "srun --overlap --nodes=2 {kernrig}; exit", ["node0", "node1"]),
        ("{kernrig}", "", ["node0", "node1"]),
    ],
    ids=["typed", "typed srun", "the task itself"],
)
def test_what_is_typed_into_a_step_with_a_terminal_runs_locally(start, kernrig, step, typed, hosts):
    command = " ".join([str(BIN / "kernrig"), "bench=barrier", "world_size=2", *QUICK])
    terminal = f"""
        import os, pty, sys
        pid, terminal = pty.fork()
        if not pid:
            os.execvp("srun", "srun --nodes=2 --pty {step.format(kernrig=command)}".split())
        shown = b""
        try:
            while {bool(typed)} and b"#" not in shown:
                shown += os.read(terminal, 1000)
            os.write(terminal, b"{typed.format(kernrig=command)}\\n")
            while data := os.read(terminal, 1000):
                sys.stdout.buffer.write(data)
        except OSError:
            os.waitpid(pid, 0)
    """
    done = start(BIN / "python", kernrig.write("terminal.py", terminal)).wait()
    assert hosts_of(kernrig.results()) == [hosts], done.stdout


@pytest.mark.parametrize("per_node", [1, 2])
def test_srun_gives_one_run(start, kernrig, per_node):
    arguments = ["bench=all_reduce", "size=4KiB", "world_size=all", *QUICK]
    done = start("srun", "--nodes=2", f"--ntasks-per-node={per_node}", BIN / "kernrig", *arguments).wait()
    assert hosts_of(kernrig.results()) == [["node0"] * per_node + ["node1"] * per_node]
    assert len(list(kernrig.folder.glob("outputs/2*"))) == 1 and done.stderr.count("Results:") == 1


@pytest.mark.parametrize(
    "launch",
    [
        "export WORLD_SIZE=4 MASTER_ADDR=node0; srun {}",
        "srun sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29511 exec {}'",
    ],
    ids=["exported by the script", "set by enroot's hook"],
)
def test_torchs_variables_under_srun(start, kernrig, launch):
    script = launch.format(" ".join([str(BIN / "kernrig"), "bench=barrier", "world_size=all", *QUICK]))
    start("sbatch", "--wait", "--nodes=2", "--ntasks-per-node=2", f"--wrap={script}").wait()
    assert hosts_of(kernrig.results()) == [["node0", "node0", "node1", "node1"]]


def test_a_step_of_one_task_and_a_batch_script_are_local_runs(start, kernrig):
    arguments = [BIN / "kernrig", "bench=barrier", *QUICK]
    start("salloc", "--nodes=2", "srun", "--nodes=1", "--ntasks=1", "--nodelist=node1", *arguments).wait()
    assert hosts_of(kernrig.results()) == [["node1", "node1"]]
    start("sbatch", "--wait", "--nodes=2", "--ntasks=4", f"--wrap={' '.join(map(str, arguments))}").wait()
    assert hosts_of(kernrig.results()) == [["node0", "node0"]]


def test_a_node_that_does_not_join_is_named(start):
    script = f'[ "$SLURM_PROCID" = 1 ] || exec {BIN}/kernrig bench=barrier timeout.init=2s'
    assert "(on node1) did not join" in start("srun", "--nodes=2", "sh", "-c", script).wait(code=1).stderr


def test_the_shipped_example_spans_two_nodes(start, kernrig):
    start(BIN / "kernrig", EXAMPLES / "slurm.yaml", "hydra.launcher.nodes=2", *QUICK).wait()
    results = kernrig.results()
    assert {result["axes"]["op"] for result in results} == {"all_reduce", "all_gather"}
    assert hosts_of(results) == [["node0", "node1"]] * 6


def test_a_failing_and_a_cancelled_job_leave_the_others_whole(start, kernrig):
    watched = {"PYTHONPATH": str(kernrig.write("startup/sitecustomize.py", STARTUP).parent)}
    sweep = start(*SUBMIT, "steps.yaml", "fate=raises,waits,well", f"env.MY_TOKEN={SECRET}", env=watched)
    held = kernrig.folder / "held"
    wait_for(held.exists, "the job that waits")
    start("scancel", re.search(r"Slurm: \S+ (\S+),", wait_for(lambda: sweep.stderr, "job ids"))[1]).wait()
    told = sweep.wait(code=1).stderr
    assert "as planned" in told and "job 1 did not finish" in told

    def statuses():
        return [[result["status"] for result in kernrig.results(kernrig.latest / job)] for job in "012"]

    assert statuses() == [["error", "error"], ["ok"], ["ok", "ok"]]
    assert json.loads((kernrig.latest / "1/run.json").read_text())["status"] == "interrupted"
    assert set((kernrig.folder / "startup/connections").read_text().split()) == {"submitter"}
    with closing(sqlite3.connect(kernrig.folder / "outputs/mlflow.db")) as database:
        assert sorted(status for (status,) in database.execute("select status from runs")) == [
            "FAILED",
            "FINISHED",
            "KILLED",
        ]
    files = [path for path in (kernrig.folder / "outputs").rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []

    kernrig.write("go", "")
    start("srun", BIN / "kernrig", "resume", f"env.MY_TOKEN={SECRET}").wait(code=1)
    assert statuses()[1] == ["ok", "ok"]


def test_an_interrupt_cancels_the_jobs(start, slurm, kernrig):
    sweep = start(
        *SUBMIT, "steps.yaml", "fate=waits", "seed=range(6)", f"env.MY_TOKEN={SECRET}", "mlflow.enabled=false"
    )
    wait_for((kernrig.folder / "held").exists, "a job")
    sweep.process.send_signal(signal.SIGINT)
    assert "kernrig resume" in sweep.wait(code=130).stderr
    slurm.assert_nothing_is_left()
    assert {result["status"] for result in kernrig.results()} == {"ok"}


def test_fail_fast_cancels_the_rest(start, kernrig):
    arguments = ["steps.yaml", "fate=raises,waits", "fail_fast=true", f"env.MY_TOKEN={SECRET}", "mlflow.enabled=false"]
    assert "1 of 2 jobs did not finish" in start(*SUBMIT, *arguments).wait(code=1).stderr


def test_a_refused_submission_leaves_no_folder(start, kernrig):
    told = (
        start(*SUBMIT, "bench=barrier", "hydra.launcher.partition=absent", "mlflow.enabled=false").wait(code=2).stderr
    )
    assert "partition" in told and "Traceback" not in told
    assert list(kernrig.folder.glob("outputs/*")) == []


def test_optuna_sends_its_trials_to_slurm(start, kernrig):
    search = ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2", "mlflow.enabled=false"]
    assert "Best trial: block=" in start(*SUBMIT, EXAMPLES / "tune.yaml", *search).wait().stderr
    assert [result["status"] for result in kernrig.results()] == ["ok", "ok"]

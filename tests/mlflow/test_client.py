"""The embedded store is written by MLflow's client, in few calls and in steps that a kill may come between."""

import itertools
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from runner.mlflow import mlflow_internals
from runner.results.folder import open_run
from runner.results.writer import RunWriter
from tests.folders import SIZES, all_reduce, make_run
from tests.mlflow.stores import Copy, killed_after, publish

pytestmark = pytest.mark.usefixtures("in_process")

RELEASED = Path(__file__).parents[1] / "released/71929f0/stored.tar.gz"
ARTIFACTS = ["config.yaml", "plot.svg", "results.jsonl"]


@pytest.fixture
def calls(monkeypatch):
    """How often kernrig has called each method of the client."""
    from mlflow import MlflowClient

    counts = Counter()

    class CountingClient:
        def __init__(self, uri):
            self.client = MlflowClient(uri)

        def __getattr__(self, name):
            counts[name] += 1
            return getattr(self.client, name)

    monkeypatch.setattr("runner.mlflow.client.MlflowClient", CountingClient)
    return counts


def test_a_series_takes_few_calls_and_a_second_sync_writes_nothing(outputs, calls, monkeypatch):
    publish([], outputs)  # the fixture's store has moved, and this mends it
    calls.clear()
    monkeypatch.delattr(mlflow_internals, "sqlite3")  # from now on it is left to the client
    run = make_run(outputs, all_reduce(2, range(1, 31)) + all_reduce(3) + all_reduce(4))
    publish([run], outputs)
    for_each_series = {"create_run": 1, "log_batch": 2, "log_artifact": 3, "set_terminated": 1}
    assert {name: calls[name] / 3 for name in for_each_series} == for_each_series
    assert calls.total() == 3 * 8 + 6

    calls.clear()
    publish([run], outputs)
    assert calls == {"search_experiments": 1, "get_experiment_by_name": 1, "search_runs": 2, "get_experiment": 1}


def test_a_first_copy_may_be_killed_before_any_call(outputs):
    run = make_run(outputs, all_reduce())
    for count in itertools.count():
        line = None
        with killed_after(count):
            line = publish([run], outputs, experiment=str(count))
        publish([run], outputs, experiment=str(count))
        copy = Copy(outputs, str(count))
        (logged,) = copy.runs()
        assert (logged.info.status, copy.artifacts(logged)) == ("FINISHED", ARTIFACTS)
        assert [step for step, _ in copy.curve(logged)] == SIZES
        if line:
            break
    assert count > 8


def test_lost_artifacts_come_back_despite_a_kill_and_a_param_that_differs(outputs):
    run = make_run(outputs, all_reduce(), config={"seed": 1})
    publish([run], outputs)
    RunWriter.reopen(run).update(config={"seed": 2})  # as if another release had spelt the param differently
    copy = Copy(outputs)
    for count in range(7):
        shutil.rmtree(outputs / "mlartifacts")
        with killed_after(count):
            publish([open_run(run.path)], outputs)
        publish([open_run(run.path)], outputs)
        assert [copy.artifacts(logged) for logged in copy.runs()] == [ARTIFACTS]


def test_a_store_whose_creation_was_cut_short_is_created_anew(tmp_path):
    for name in (".draft-mlflow.db", ".draft-mlflow.db-journal"):
        (tmp_path / name).write_text("half of the tables " * 50)
    publish([make_run(tmp_path, all_reduce())], tmp_path)
    assert Copy(tmp_path).statuses() == ["FINISHED"]
    assert not list(tmp_path.glob(".draft*"))


def test_rows_that_a_release_wrote_itself_keep_the_users_work(kernrig):
    subprocess.run(["tar", "-xzf", RELEASED], cwd=kernrig.folder, check=True)
    outputs = kernrig.folder / "outputs"
    copy = Copy(outputs)
    before = copy.runs()
    edited, deleted, *untouched = before
    users = {"mlflow.note.content": "my note", "mlflow.runName": "my name", "mine": "kept"}
    for name, value in users.items():
        copy.client.set_tag(edited.info.run_id, name, value)
    copy.client.delete_run(deleted.info.run_id)
    assert "0 series copied, 1 left deleted" in kernrig("sync").stdout

    copy.client.set_tag(edited.info.run_id, "kernrig.digest", "of other results")
    assert "1 series copied, 1 left deleted" in kernrig("sync").stdout
    replaced, *rest = copy.runs()
    assert replaced.info.run_id != edited.info.run_id and replaced.data.tags.items() >= users.items()
    assert copy.curve(replaced) == copy.curve(edited) != []
    assert [run.info.run_id for run in rest] == [run.info.run_id for run in untouched]

"""A real server with basic auth, behind a relay that is sometimes slow and sometimes busy."""

import itertools
import uuid

import pytest
import requests

from runner.config.schema import Mlflow
from runner.mlflow import connection
from runner.mlflow.publisher import Publisher
from runner.results.folder import open_run
from runner.results.writer import RunWriter
from tests.folders import all_reduce, make_run, result
from tests.mlflow.stores import PASSWORD, Copy, killed_after, outage, publish, relay

pytestmark = pytest.mark.slow


def signed(url, user, password=PASSWORD):
    return url.replace("://", f"://{user}:{password}@")


def ask(url, path, **body):
    reply = requests.post(f"{url}/api/{path}", json=body, auth=("admin", PASSWORD), timeout=60)
    assert reply.ok, reply.text
    return reply.json()


@pytest.fixture(scope="module")
def url(guarded_server):
    for user in ("editor", "reader", "stranger"):
        ask(guarded_server, "2.0/mlflow/users/create", username=user, password=PASSWORD)
    return guarded_server


def shared_experiment(url, **settings):
    """The name of a new experiment of the admin's, with EDIT for `editor` and READ for `reader`."""
    name = uuid.uuid4().hex
    experiment_id = ask(url, "2.0/mlflow/experiments/create", name=name, **settings)["experiment_id"]
    for user, permission in (("editor", "EDIT"), ("reader", "READ")):
        resource = {"resource_type": "experiment", "resource_id": experiment_id}
        ask(url, "3.0/mlflow/users/permissions/grant", username=user, permission=permission, **resource)
    return name


def words(url, user, experiment, **password):
    return [f"mlflow.uri={signed(url, user, **password)}", f"mlflow.experiment={experiment}"]


def test_an_editor_copies_and_a_reader_reads_pages_through_outages(url, kernrig):
    experiment, outputs = shared_experiment(url), kernrig.folder / "measured"
    runs = [make_run(outputs, all_reduce(2, scale=scale) + all_reduce(3)) for scale in (1, 2)]
    with relay(url, delays=[0, 2, 0, 1], answers=outage(5, at="runs/create")) as front:
        assert (
            "4 series copied"
            in kernrig("sync", f"output_dir={outputs}", *words(front.url, "editor", experiment)).stdout
        )
    copy = Copy(signed(url, "admin"), experiment)
    assert copy.statuses() == ["FINISHED"] * 4

    for number in range(199):  # begun by another machine, and enough to end the first page within the last run
        tags = {"kernrig.run": "29990101-000000-000-0000", "kernrig.series": str(number)}
        copy.client.create_run(copy.experiment.experiment_id, 1, tags)
    for at in ("get-by-name", "runs/search", ".json.gz"):
        cache = {"KERNRIG_CACHE": str(kernrig.folder / at)}
        with relay(url, delays=[1, 0, 2], answers=outage(5, at)) as front:
            stored = kernrig("history", "--json", *words(front.url, "reader", experiment), env=cache)
        assert stored.stdout == kernrig("history", "--json", f"output_dir={outputs}").stdout
        assert runs[1].id in stored.stdout and PASSWORD not in stored.stderr


def test_an_editor_finishes_the_copy_after_resume_without_deleting(url, kernrig):
    experiment = shared_experiment(url)
    *begun, last = all_reduce()
    run = make_run(kernrig.folder / "outputs", begun, status="interrupted")
    kernrig("sync", *words(url, "editor", experiment))
    copy = Copy(signed(url, "admin"), experiment)
    (old,) = copy.runs()
    copy.client.set_tag(old.info.run_id, "mlflow.runName", "mine")
    writer = RunWriter.reopen(run)
    writer.append(last)
    writer.update(status="finished")
    assert "1 series copied" in kernrig("sync", *words(url, "editor", experiment)).stdout
    assert "0 series copied" in kernrig("sync", *words(url, "editor", experiment)).stdout
    assert {one.info.run_name: one.info.status for one in copy.runs()} == {"mine": "FINISHED", "(old) mine": "KILLED"}
    assert (
        not {"kernrig.run", "kernrig.views", "kernrig.status"} & copy.client.get_run(old.info.run_id).data.tags.keys()
    )
    stored = kernrig("report", "--format", "csv", "output_dir=empty", *words(url, "reader", experiment))
    assert (stored.stdout, stored.stderr) == (kernrig("report", "--format", "csv").stdout, "")


def test_an_editors_copy_may_be_killed_before_any_call(url, tmp_path, in_process):
    store = {"uri": signed(url, "editor"), "experiment": shared_experiment(url)}
    run = make_run(tmp_path, [result()])
    publish([run], tmp_path, **store)
    copy = Copy(signed(url, "admin"), store["experiment"])
    copy.client.set_tag(copy.runs()[0].info.run_id, "mlflow.runName", "mine")
    for calls in itertools.count(0, 3):
        RunWriter.reopen(run).append(result(time_us=100 + calls))
        line = None
        with killed_after(calls):
            line = publish([open_run(run.path)], tmp_path, **store)
        publish([open_run(run.path)], tmp_path, **store)
        (shown,) = [one for one in copy.runs() if "kernrig.run" in one.data.tags]
        assert (shown.info.run_name, shown.info.status, shown.data.metrics["time_us"]) == (
            "mine",
            "FINISHED",
            100 + calls,
        )
        if line:
            break
    assert {one.info.run_name for one in copy.runs()} == {"mine", "(old) mine"}


def test_a_refusal_names_the_experiment_and_the_cure(url, kernrig):
    experiment = shared_experiment(url)
    make_run(kernrig.folder / "outputs", [result()])
    for command, user, password, cure in [
        ("sync", "editor", "wrong-password", "MLFLOW_TRACKING_PASSWORD"),
        ("sync", "reader", PASSWORD, "Ask its owner for EDIT"),
        ("history", "stranger", PASSWORD, "Ask its owner for READ"),
    ]:
        stderr = kernrig(command, *words(url, user, experiment, password=password), code=3).stderr
        assert f"the experiment '{experiment}'" in stderr and cure in stderr and password not in stderr
    copy = Copy(signed(url, "admin"), experiment)
    copy.client.delete_experiment(copy.experiment.experiment_id)
    assert "may not restore" in kernrig("sync", *words(url, "editor", experiment), code=3).stderr


def test_a_busy_server_holds_up_no_case_and_is_given_up_in_the_end(url, tmp_path, monkeypatch):
    experiment, run, notices = shared_experiment(url), make_run(tmp_path, all_reduce()), []
    with relay(url, answers=outage(8, at="runs/create")) as front:
        publisher = Publisher(Mlflow(uri=signed(front.url, "editor"), experiment=experiment), tmp_path, notices.append)
        publisher.complete(run)
        assert front.requests[-1][1].endswith("runs/create") and "503" in notices[0] and not publisher.copied
        assert publisher.finish([run]).startswith("Curves: ")
    assert (publisher.problem, Copy(signed(url, "admin"), experiment).statuses()) == (None, ["FINISHED"])

    monkeypatch.setattr(connection, "SERVER_TIMEOUT_S", 4)
    with relay(url, answers=lambda path: 503) as front:
        publisher = Publisher(Mlflow(uri=front.url), tmp_path)
        publisher.wait()
    assert "503, also after 4 s" in publisher.problem


def test_files_that_a_server_does_not_take_are_said_to_stay_here(url, kernrig):
    # Such a location is what --no-serve-artifacts gives each new experiment.
    experiment = shared_experiment(url, artifact_location=str(kernrig.folder / "files"))
    make_run(kernrig.folder / "outputs", [result()])
    stay = f"stay on the disk of the machine that made the copy, under {kernrig.folder / 'files'}"
    assert stay in kernrig("sync", *words(url, "editor", experiment)).stdout
    (kernrig.folder / "files").rename(kernrig.folder / "on another machine")
    assert stay in kernrig("report", "output_dir=empty", *words(url, "reader", experiment), code=3).stderr

import base64
import itertools
import signal
import socket
import time

import psutil
import pytest

from runner.config.schema import Mlflow
from runner.mlflow import connection
from runner.mlflow.publisher import Publisher
from tests.folders import SIZES, all_reduce, make_run, result
from tests.mlflow.stores import Copy, free_port, relay
from tests.nccl_logs import text_log

IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}  # a server that has answered before is waited for


def test_a_server_gets_curves_and_artifacts_and_nobody_sees_the_password(kernrig, server):
    with relay(server) as front:
        host = f"127.0.0.1:{front.server_port}"
        log = kernrig.write("a.log", text_log())
        done = kernrig("import", log, f"mlflow.uri=http://me:hunter2@{host}", "mlflow.experiment=it's [odd]")
        assert "credentials are not stored" in kernrig("sync", "latest", code=2).stderr
        again = kernrig("sync", env={"MLFLOW_TRACKING_URI": f"http://me:hunter2@{host}"})
    assert front.authorizations == {f"Basic {base64.b64encode(b'me:hunter2').decode()}"}
    assert f"Curves: http://{host}/#/experiments/" in done.stderr
    assert "0 series copied" in again.stdout

    copy = Copy(server, "it's [odd]")
    (logged,) = copy.runs()
    assert copy.curve(logged) == [(one["axes"]["size"], one["metrics"]["time_us"]) for one in kernrig.results()]
    stored = [path.read_text() for path in kernrig.latest.iterdir() if path.is_file()]
    assert "hunter2" not in str([done.stdout, done.stderr, again.stdout, again.stderr, stored, logged.to_dictionary()])
    assert not (kernrig.folder / "outputs/mlflow.db").exists()


@pytest.mark.slow
def test_sync_completes_a_copy_that_a_dying_server_left_half_made(kernrig, server):
    long = [result("long", {"n": n}, x="n", series_length=300) for n in range(1, 301)]
    run = make_run(kernrig.folder / "outputs", all_reduce(2) + all_reduce(3) + long)
    uploads = itertools.count(1)
    with relay(server, dies_at=lambda path: "mlflow-artifacts" in path and next(uploads) == 5) as front:
        uri = f"mlflow.uri=http://127.0.0.1:{front.server_port}"
        assert "incomplete" in kernrig("sync", uri, "mlflow.experiment=dying", code=3, env=IMPATIENT).stderr
    copy = Copy(server, "dying")
    assert copy.statuses() == ["FINISHED", "RUNNING"]

    assert "2 series copied" in kernrig("sync", run.id, f"mlflow.uri={server}", "mlflow.experiment=dying").stdout
    assert copy.statuses() == ["FINISHED"] * 3
    assert [step for step, _ in copy.curve(copy.runs()[1])] == SIZES
    assert len(copy.curve(copy.runs()[2])) == 300


@pytest.mark.slow
def test_a_kill_during_an_upload_leaves_no_temporary_file(kernrig, server):
    make_run(kernrig.folder / "outputs", all_reduce())
    scratch = kernrig.folder / "tmp"
    scratch.mkdir()
    uploading = []

    def kill_at_upload(path):
        if "mlflow-artifacts" in path and not uploading:
            uploading.extend(scratch.rglob("results.jsonl"))
            process.kill()
        return bool(uploading)

    with relay(server, dies_at=kill_at_upload) as front:
        uri = f"mlflow.uri=http://127.0.0.1:{front.server_port}"
        process = kernrig.start("sync", uri, "mlflow.experiment=killed", env={"TMPDIR": str(scratch)})
        process.communicate(timeout=120)
    deadline = time.monotonic() + 30
    while any(scratch.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert uploading and not any(scratch.iterdir())


@pytest.mark.slow
def test_ui_links_to_a_server_that_takes_no_view(kernrig, server):
    make_run(kernrig.folder / "outputs", all_reduce())
    with relay(server, dies_at=lambda path: "set-experiment-tag" in path) as front:
        done = kernrig(
            "ui", f"mlflow.uri=http://127.0.0.1:{front.server_port}", "mlflow.experiment=no views", env=IMPATIENT
        )
    assert done.stdout.startswith("All runs: ") and "no view" in done.stderr


def test_a_server_that_is_down_costs_no_result(kernrig):
    uri = f"mlflow.uri=http://me:hunter2@127.0.0.1:{free_port()}"
    stderr = kernrig("import", kernrig.write("a.log", text_log()), uri, code=3).stderr
    assert "Connection refused" in stderr
    assert f"kernrig sync outputs/{kernrig.latest.name}" in stderr
    assert "hunter2" not in stderr
    assert len(kernrig.results()) == 4


def test_a_server_that_hangs_is_given_up_once(tmp_path, silent_server, monkeypatch):
    monkeypatch.setattr(connection, "SERVER_TIMEOUT_S", 0.5)
    children = psutil.Process().children()
    publisher = Publisher(Mlflow(uri=f"http://127.0.0.1:{silent_server.getsockname()[1]}"), tmp_path)
    publisher.wait()
    assert "no answer within 0.5 s. MLFLOW_HTTP_REQUEST_TIMEOUT" in publisher.problem
    run = make_run(tmp_path, all_reduce())
    publisher.complete(run)
    assert psutil.Process().children() == children
    assert publisher.finish([run]) is None


@pytest.mark.slow
def test_a_slow_server_gets_its_copy_after_the_last_case(tmp_path, server, monkeypatch):
    monkeypatch.setattr(connection, "MEASURING_TIMEOUT_S", 0.5)
    run, notices = make_run(tmp_path, all_reduce()), []
    with relay(server, delays=[30, 1.5]) as front:
        settings = Mlflow(uri=f"http://127.0.0.1:{front.server_port}", experiment="slow")
        publisher = Publisher(settings, tmp_path, on_delay=notices.append)
        publisher.complete(run)
        assert (publisher.copied, publisher.problem) == (0, None)
        assert publisher.finish([run]).startswith("Curves: ")
    (notice,) = notices
    assert notice.endswith("so the copy to MLflow is made after the last case")
    assert (publisher.problem, Copy(server, "slow").statuses()) == (None, ["FINISHED"])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_gets_out_of_a_request_and_leaves_no_process(kernrig, silent_server, number, code):
    make_run(kernrig.folder / "outputs", all_reduce())
    process = kernrig.start("sync", f"mlflow.uri=http://127.0.0.1:{silent_server.getsockname()[1]}")
    with silent_server.accept()[0] as request:
        request.settimeout(60)
        request.recv(1, socket.MSG_PEEK)  # the request is on its way
        process.send_signal(number)
        assert process.communicate(timeout=60) == ("", "")
        assert request.makefile("rb").read().startswith(b"GET ")  # it ends when the client's process does
    assert process.returncode == code

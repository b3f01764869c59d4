"""`ui` on stores that can and cannot be written, and what it leaves behind."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest

from runner.config.schema import Mlflow
from runner.mlflow.address import resolve
from runner.mlflow.ui import temporary_copy
from runner.results.writer import RunWriter
from tests.conftest import COMMAND
from tests.folders import all_reduce, make_run
from tests.mlflow.stores import Copy, free_port, publish

NAMESPACE = ["unshare", "--map-root-user", "--mount"]
READ_ONLY = [*NAMESPACE, "sh", "-c", 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"']


@contextlib.contextmanager
def ui(tmp_path, prefix, arguments, number):
    """Gives a function that makes a request. The signal must then leave no process and no temporary file."""
    port, scratch = free_port(), tmp_path / "tmp"
    scratch.mkdir()

    def request(path, **body):
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)) as reply:
            return reply.read()

    command = [*prefix, *COMMAND, "ui", *map(str, arguments), "--port", str(port)]
    options = {"cwd": tmp_path, "env": {**os.environ, "TMPDIR": str(scratch)}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            assert process.stdout.readline().startswith("Curves: "), process.stderr.read()
            family = psutil.Process(process.pid).children(recursive=True)
            yield request
        finally:
            process.send_signal(number)
    left = [one for one in psutil.wait_procs(family, timeout=5)[1] if one.status() != psutil.STATUS_ZOMBIE]
    for member in left:
        member.kill()
    assert not left and not list(scratch.glob("kernrig*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_ui_shows_a_read_only_store_that_was_moved_and_refuses_notes(tmp_path, outputs):
    if subprocess.run([*NAMESPACE, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    whole, stale, bare = (make_run(outputs, all_reduce()) for _ in range(3))
    publish([whole, stale, bare], outputs)
    copy = Copy(outputs)
    for run in copy.runs():
        copy.client.set_tag(run.info.run_id, "mine", "kept")
        if run.data.tags["kernrig.run"] == bare.id:
            shutil.rmtree(outputs / "mlartifacts" / run.info.run_id)
    RunWriter.reopen(stale).append(all_reduce(scale=2)[0])
    ids = [whole.id, stale.id, bare.id, make_run(outputs, all_reduce()).id]
    archive = outputs.rename(tmp_path / "archive")
    before = contents(archive)

    with ui(tmp_path, [*READ_ONLY, archive], [*ids, f"output_dir={archive}"], signal.SIGKILL) as request:
        reply = request("ajax-api/2.0/mlflow/runs/search", experiment_ids=[copy.experiment.experiment_id])
        runs = [(run["info"]["run_id"], run["data"]["tags"]) for run in json.loads(reply)["runs"]]
        tags = {run_id: {tag["key"]: tag["value"] for tag in pairs} for run_id, pairs in runs}
        shown = {own["kernrig.run"]: own.get("mine") for own in tags.values()}
        assert len(runs) == 4 and shown == dict(zip(ids, ["kept"] * 3 + [None], strict=True))
        for run_id, own in tags.items():
            stored = (archive / own["kernrig.run"] / "results.jsonl").read_bytes()
            lines = request(f"get-artifact?path=results.jsonl&run_uuid={run_id}").splitlines()
            assert set(lines) == set(stored.splitlines()[-4:])
        with pytest.raises(urllib.error.HTTPError) as refusal:
            request("ajax-api/2.0/mlflow/runs/set-tag", run_id=run_id, key="mlflow.note.content", value="lost")
        assert b"read-only, so the change was not saved" in refusal.value.read()
    assert contents(archive) == before


@pytest.mark.slow
def test_ui_keeps_a_note_in_a_store_that_can_be_written(tmp_path, outputs):
    make_run(outputs, all_reduce())
    with ui(tmp_path, [], [], signal.SIGHUP) as request:
        (run,) = Copy(outputs).runs()
        request("ajax-api/2.0/mlflow/runs/set-tag", run_id=run.info.run_id, key="mlflow.note.content", value="mine")
    assert Copy(outputs).runs()[0].data.tags["mlflow.note.content"] == "mine"


def test_a_temporary_copy_recovers_from_a_change_that_was_cut_short_and_leaves_the_original_so(
    tmp_path, outputs, in_process
):
    publish([make_run(outputs, all_reduce())], outputs)
    with contextlib.closing(sqlite3.connect(outputs / "mlflow.db")) as connection:
        connection.execute("PRAGMA cache_size = 1")  # so that the change reaches the file before its commit
        connection.execute("UPDATE tags SET value = hex(zeroblob(50000))")
        archive = shutil.copytree(outputs, tmp_path / "archive", symlinks=True)
    before = contents(archive)
    assert archive / "mlflow.db-journal" in before
    (tmp_path / "scratch").mkdir()
    copy = Copy(temporary_copy(resolve(Mlflow(), archive), tmp_path / "scratch").output_dir)
    assert [run.data.tags["kernrig.status"] for run in copy.runs()] == ["ok"]
    assert contents(archive) == before

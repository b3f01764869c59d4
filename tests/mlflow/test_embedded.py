import contextlib
import re
import shutil
import signal
import socket
import statistics
import time

import psutil
import pytest

from runner.config.schema import Mlflow
from runner.mlflow import ui
from runner.mlflow.address import resolve
from runner.mlflow.publisher import Publisher
from runner.results.records import Trace
from runner.results.series import gather_series
from runner.results.writer import RunWriter, lock_folder
from tests.folders import SIZES, all_reduce, make_run, result
from tests.mlflow.stores import Copy, publish


def test_a_series_is_one_run_whose_steps_are_its_sizes(outputs):
    sizes = [*SIZES, 8 * 2**30]
    trace = Trace(calls=1, expected=[1], counted=[1], files=["traces/a/0.json", "../mlflow.db"])
    results = [
        one
        for number, scale in enumerate([1, 9, 2])
        for one in all_reduce(2, sizes, scale, round=number, series_length=15, trace=trace)
    ]
    odd = result("it's [odd] 100%", {"a/b=(c)": "µ\0"}, metrics={"counters.x%": 1})
    config = {"tags": {"sha": "12e4", "a,b": "c"}, "bench": {"all_reduce": {"timeout": {"op": 60}}}}
    run = make_run(outputs, [*results, odd], config=config, environment={"git_commit": "abc"})
    (run.path / "traces/a").mkdir()
    (run.path / "traces/a/0.json").write_text("{}")
    children = psutil.Process().children()

    with Publisher(Mlflow(), outputs) as publisher:
        publisher.wait()
        publisher.copy(run, gather_series([odd, *reversed(results)]))
        publisher.complete(run)
        assert "kernrig ui output_dir=" in publisher.finish([run])
        assert (publisher.problem, publisher.copied) == (None, 2)
        assert psutil.Process().children() == children

    copy = Copy(outputs)
    logged, other = copy.runs()
    assert copy.statuses() == ["FINISHED"] * 2
    assert copy.curve(logged) == [(size, 2 * (100 + size / 1000)) for size in sizes]
    assert logged.data.metrics["best.time_us"] == 202.048
    assert logged.data.metrics["best.busbw_gb_s"] == pytest.approx(0.5, rel=1e-3)
    params = {"bench": "all_reduce", "kind": "collective", "device": "cpu", "world_size": "2", "timeout.op": "60"}
    assert logged.data.params.items() >= params.items()
    tags = {"kernrig.run": run.id, "kernrig.status": "ok", "sha": "12e4", "mlflow.source.git.commit": "abc"}
    assert logged.data.tags.items() >= tags.items()
    assert copy.artifacts(logged) == ["config.yaml", "plot.svg", "results.jsonl", "traces"]
    assert copy.artifacts(logged, "traces/a") == ["traces/a/0.json"]
    assert (other.data.params["bench"], copy.curve(other)) == (odd.bench, [(0, 10)])


def test_a_resumed_series_replaces_its_killed_copy(outputs, in_process):
    run = make_run(outputs, all_reduce()[:2] + all_reduce(4), status="interrupted")
    publisher = Publisher(Mlflow(), outputs)
    publisher.complete(run)
    copy = Copy(outputs)
    assert copy.statuses() == ["KILLED", "FINISHED"]
    untouched = copy.runs()[1].info.run_id

    writer = RunWriter.reopen(run)
    for one in all_reduce(scale=2):
        writer.append(one)
    publisher.complete(writer.snapshot())
    assert copy.statuses() == ["FINISHED", "FINISHED"]
    assert copy.curve(copy.runs()[0]) == [(size, 2 * (100 + size / 1000)) for size in SIZES]
    assert copy.runs()[1].info.run_id == untouched


def test_sync_rebuilds_a_store_and_mends_a_move_whatever_the_path(kernrig, request):
    first, moved = kernrig.folder / "é ?%20#", kernrig.folder / "moved"
    run = make_run(first, all_reduce() + all_reduce(4))
    assert "2 series copied" in kernrig("sync", run.path).stdout
    assert sorted(path.name for path in kernrig.folder.iterdir()) == [first.name]
    first.rename(moved)
    request.getfixturevalue("in_process")
    assert "0 series copied" in kernrig("sync", "output_dir=moved").stdout
    copy = Copy(moved)
    assert [copy.artifacts(logged) for logged in copy.runs()] == [["config.yaml", "plot.svg", "results.jsonl"]] * 2

    shutil.rmtree(moved / "mlartifacts")
    assert "2 series copied" in kernrig("sync", "output_dir=moved").stdout
    assert [len(copy.artifacts(logged)) for logged in copy.runs()] == [3, 3]
    assert not first.exists()


def test_sync_passes_over_a_damaged_run_and_spares_one_that_is_going(kernrig, outputs, in_process):
    damaged = make_run(outputs, all_reduce())
    (damaged.path / "results.jsonl").write_text("{\n\n")
    going = make_run(outputs, all_reduce() + all_reduce(4)[:1], status="running")
    with lock_folder(going.path):
        stderr = kernrig("sync", code=3).stderr
    assert "results.jsonl:1 is damaged" in stderr
    assert "still going" in stderr
    assert Copy(outputs).statuses() == ["FINISHED"]


def test_a_deleted_experiment_stays_deleted_and_gives_up_its_name(outputs, in_process):
    old = Copy(outputs)
    old.client.create_run(old.experiment.experiment_id)
    old.client.delete_experiment(old.experiment.experiment_id)
    publish([make_run(outputs, all_reduce())], outputs)
    assert Copy(outputs).statuses() == ["FINISHED"]
    assert old.client.get_experiment(old.experiment.experiment_id).lifecycle_stage == "deleted"


@pytest.mark.slow
def test_the_environment_may_choose_the_experiment_by_its_id(kernrig, outputs):
    make_run(outputs, all_reduce())
    chosen = {"MLFLOW_EXPERIMENT_ID": Copy(outputs).client.create_experiment("by id", outputs.as_uri())}
    kernrig("sync", env=chosen)
    assert (Copy(outputs, "by id").statuses(), Copy(outputs).statuses()) == (["FINISHED"], [])
    assert "no such experiment" in kernrig("sync", env={"MLFLOW_EXPERIMENT_ID": "99"}, code=3).stderr
    assert "Unset one" in kernrig("sync", env=chosen | {"MLFLOW_EXPERIMENT_NAME": "other"}, code=3).stderr


def test_a_name_and_a_colour_that_the_user_gave_are_kept(outputs, in_process):
    run = make_run(outputs, all_reduce(2) + all_reduce(4))
    publish([run], outputs)
    copy = Copy(outputs)
    first = copy.runs()[0].info.run_id
    copy.client.update_run(first, name="mine")
    copy.client.set_tag(first, "mlflow.runColor", "#010203")
    other = make_run(outputs, all_reduce(2))
    publish([run, other], outputs)
    looks = {one.info.run_id: (one.info.run_name, one.data.tags["mlflow.runColor"]) for one in copy.runs()}
    assert looks[first] == ("mine", "#010203")
    assert len({colour for _, colour in looks.values()}) == 3


def test_links_name_the_port_that_the_ui_is_on(outputs, in_process):
    run, address = make_run(outputs, all_reduce()), resolve(Mlflow(), outputs)
    with ui.announcing(address, 5123):
        assert publish([run], outputs).startswith("Curves: http://127.0.0.1:5123/#/")
    assert publish([run], outputs).startswith("Curves: run `kernrig ui ")


def test_links_avoid_a_port_that_something_else_has(outputs, in_process, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(ui, "DEFAULT_PORT", taken.getsockname()[1])
        line = publish([make_run(outputs, all_reduce())], outputs)
    told, linked = map(int, re.search(r"--port (\d+) .*127.0.0.1:(\d+)", line).groups())
    assert told == linked > ui.DEFAULT_PORT


def test_the_link_of_a_failed_run_leads_to_the_failure(outputs, in_process):
    (line,) = publish([make_run(outputs, [result(status="error")])], outputs).splitlines()
    (failed,) = Copy(outputs).runs()
    assert line.startswith("Failure: ") and f"/runs/{failed.info.run_id}?" in line
    mixed = all_reduce(2, status="error") + all_reduce(3, status="timeout") + all_reduce(4)
    lines = publish([make_run(outputs, mixed)], outputs).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["Failures", "Curves"]


@pytest.mark.slow
def test_eight_runs_create_one_store_at_once(tmp_path):
    runs = [make_run(tmp_path, all_reduce()) for _ in range(8)]
    with contextlib.ExitStack() as stack:
        publishers = [stack.enter_context(Publisher(Mlflow(), tmp_path)) for _ in runs]
        for publisher, run in zip(publishers, runs, strict=True):
            publisher.complete(run)
    assert [publisher.problem for publisher in publishers] == [None] * 8
    assert sorted(logged.data.tags["kernrig.run"] for logged in Copy(tmp_path).runs()) == sorted(run.id for run in runs)


def test_a_series_that_had_ended_is_copied_after_ctrl_c(kernrig, outputs):
    kernrig.write("b.yaml", "{kind: python, call: time.sleep, axes: {s: [0.001, 80.5]}, args: [s]}")  # in one worker
    process = kernrig.start("b.yaml", "measure.warmup=1", "measure.samples=3", "mlflow.enabled=true")
    while not any(path.stat().st_size for path in outputs.glob("*/results.jsonl")):
        assert process.poll() is None
        time.sleep(0.05)
    time.sleep(0.5)  # until it is in the long case
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert [(run.data.params["s"], run.info.status) for run in Copy(outputs).runs()] == [("0.001", "FINISHED")]


def test_a_damaged_store_is_kept_and_the_cure_is_named(kernrig):
    make_run(kernrig.folder / "outputs", all_reduce())
    store = kernrig.write("outputs/mlflow.db", "not a database, but long enough to have a header " * 9)
    assert "`kernrig sync` rebuilds it" in kernrig("sync", code=3).stderr
    assert store.read_text().startswith("not a database")


@pytest.mark.parametrize("command", ["sync", "ui"])
def test_without_runs_nothing_is_created(kernrig, command):
    assert "holds no runs" in kernrig(command, code=2).stderr
    assert not any(kernrig.folder.iterdir())


def test_a_run_logs_the_speed_up_of_its_medians_once_and_prints_each_link_on_a_line(
    kernrig, outputs, measure, in_process, capsys
):
    variants = "{a: {args: [0.004]}, b: {args: [0.001]}, c: {args: [never]}}"
    file = kernrig.write("b.yaml", f"{{kind: python, call: time.sleep, axes: {{never: -1}}, variants: {variants}}}")
    finished = measure(file, "rounds=3", "mlflow.enabled=true", code=1)
    copy = Copy(outputs)
    a, b, _ = copy.runs()
    times = [
        statistics.median(one.metrics["time_us"] for one in finished.results if one.axes["variant"] == name)
        for name in "ab"
    ]
    assert (a.data.metrics["speedup"], b.data.metrics["speedup"]) == (1, times[0] / times[1])
    assert len(copy.client.search_runs([copy.experiment.experiment_id], run_view_type=3)) == 3  # deleted ones too
    assert re.search(r"^Failure: .*\nCurves: ", capsys.readouterr().err, re.MULTILINE)

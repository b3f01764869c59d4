import shutil

import psutil
import pytest

from runner.config.schema import Mlflow
from runner.pipeline.publish import Publisher
from runner.results.records import Trace
from runner.results.series import gather_series
from runner.results.writer import RunWriter, hold
from tests.folders import SIZES, all_reduce, make_run, result
from tests.tracking.stores import Copy, publish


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

    publisher = Publisher(Mlflow(), outputs)
    publisher.start()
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


def test_a_resumed_series_replaces_its_killed_copy(outputs):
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
    publisher.close()
    assert copy.statuses() == ["FINISHED", "FINISHED"]
    assert copy.curve(copy.runs()[0]) == [(size, 2 * (100 + size / 1000)) for size in SIZES]
    assert copy.runs()[1].info.run_id == untouched


def test_sync_rebuilds_a_store_and_mends_a_move_whatever_the_path(kernrig):
    first, moved = kernrig.folder / "é ?%20#", kernrig.folder / "moved"
    run = make_run(first, all_reduce() + all_reduce(4))
    assert "2 series copied" in kernrig("sync", run.path).stdout
    assert sorted(path.name for path in kernrig.folder.iterdir()) == [first.name]
    first.rename(moved)
    assert "0 series copied" in kernrig("sync", "output_dir=moved").stdout
    copy = Copy(moved)
    assert [copy.artifacts(logged) for logged in copy.runs()] == [["config.yaml", "plot.svg", "results.jsonl"]] * 2

    shutil.rmtree(moved / "mlartifacts")
    assert "2 series copied" in kernrig("sync", "output_dir=moved").stdout
    assert [len(copy.artifacts(logged)) for logged in copy.runs()] == [3, 3]
    assert not first.exists()


def test_sync_passes_over_a_damaged_run_and_spares_one_that_is_going(kernrig, outputs):
    damaged = make_run(outputs, all_reduce())
    (damaged.path / "results.jsonl").write_text("{\n\n")
    going = make_run(outputs, all_reduce() + all_reduce(4)[:1], status="running")
    with hold(going.path):
        stderr = kernrig("sync", code=3).stderr
    assert "results.jsonl:1 is damaged" in stderr
    assert "still going" in stderr
    assert Copy(outputs).statuses() == ["FINISHED"]


def test_a_deleted_experiment_stays_deleted_and_gives_up_its_name(outputs):
    old = Copy(outputs)
    old.client.create_run(old.experiment.experiment_id)
    old.client.delete_experiment(old.experiment.experiment_id)
    publish([make_run(outputs, all_reduce())], outputs)
    assert Copy(outputs).statuses() == ["FINISHED"]
    assert old.client.get_experiment(old.experiment.experiment_id).lifecycle_stage == "deleted"


def test_eight_runs_create_one_store_at_once(tmp_path):
    runs = [make_run(tmp_path, all_reduce()) for _ in range(8)]
    publishers = [Publisher(Mlflow(), tmp_path) for _ in runs]
    for publisher in publishers:
        publisher.start()
    for publisher, run in zip(publishers, runs, strict=True):
        publisher.complete(run)
        publisher.close()
    assert [publisher.problem for publisher in publishers] == [None] * 8
    assert sorted(logged.data.tags["kernrig.run"] for logged in Copy(tmp_path).runs()) == sorted(run.id for run in runs)


def test_a_damaged_store_is_kept_and_the_cure_is_named(kernrig):
    make_run(kernrig.folder / "outputs", all_reduce())
    store = kernrig.write("outputs/mlflow.db", "not a database, but long enough to have a header " * 9)
    assert "`kernrig sync` rebuilds it" in kernrig("sync", code=3).stderr
    assert store.read_text().startswith("not a database")


@pytest.mark.parametrize("command", ["sync", "ui"])
def test_without_runs_nothing_is_created(kernrig, command):
    assert "holds no runs" in kernrig(command, code=2).stderr
    assert not any(kernrig.folder.iterdir())

"""Jobs of a sweep that differ only along x are one curve."""

import json
import statistics

import pytest

from runner.mlflow import curves, publisher
from runner.mlflow.views import View
from runner.report.overview import mean_speedups
from runner.report.rows import gather_sections
from runner.results.folder import open_runs
from runner.results.writer import RunWriter
from tests.folders import make_sweep, result
from tests.mlflow.stores import Copy, publish

pytestmark = pytest.mark.usefixtures("in_process")


def point(n, time_us=10.0, axes=None, **fields):
    return result(axes={"n": n, **(axes or {})}, time_us=time_us, x="n", **fields)


def rivals(n, speedup):
    return [point(n, time_us, {"variant": name}, baseline="a") for name, time_us in (("a", 8), ("b", 8 / speedup))]


def shown(copy, runs):
    """The runs that the view's filter selects."""
    return copy.client.search_runs([copy.experiment.experiment_id], json.loads(View(runs).state())["searchFilter"])


def test_the_mean_speed_up_is_the_terminals_even_where_a_sweeper_repeats_a_trial(outputs):
    jobs = make_sweep(outputs, [({"n": n}, rivals(n, ratio)) for n, ratio in ((4, 8), (1, 1), (4, 2), (2, 16))])
    publish(jobs, outputs)
    copy = Copy(outputs)
    _, mine = copy.runs()
    assert copy.curve(mine, "by n/speedup") == [(1, 1), (2, pytest.approx(16)), (4, pytest.approx(4))]
    assert "b is 4.00x over a" in mean_speedups(gather_sections(jobs))[0]
    assert mine.data.metrics["speedup.geomean"] == pytest.approx(4)
    assert (mine.data.tags["kernrig.run"], "n" in mine.data.params) == (jobs[0].path.parent.name, False)
    assert len(shown(copy, jobs)) == 2


def test_only_what_differs_along_x_is_joined_on_whichever_host_a_queue_chose(outputs):
    swept = [
        ({"n": n, "seed": seed}, [point(n, axes={"seed": seed}, host=f"node{n}"), result("no_x", {"seed": seed})])
        for seed in (1, 2)
        for n in (1, 2)
    ]
    jobs = make_sweep(outputs, swept)
    publish(jobs, outputs)
    copy = Copy(outputs)
    assert sorted(len(copy.curve(run)) for run in shown(copy, jobs)) == [1, 1, 1, 1, 2, 2]
    assert copy.runs()[0].data.params["host"] == "node1, node2"
    publish(jobs[:1], outputs)
    assert sorted(len(copy.curve(run)) for run in shown(copy, jobs[:1])) == [1, 2]


def test_other_models_of_device_and_the_sides_of_a_comparison_are_not_joined(tmp_path):
    jobs = make_sweep(tmp_path, [({"n": n}, [point(n)]) for n in (1, 2)])
    for job, name in zip(jobs, ("fast", "slow"), strict=True):
        RunWriter.reopen(job).update(environment={"devices": [{"host": "node1", "device": "cpu", "name": name}]})
    assert len(curves.curves_of(open_runs(jobs[0].path.parent))) == 2
    assert curves.curves_of(make_sweep(tmp_path, [({"n": n}, [point(n)]) for n in (1, 2)], paired=True)) == []


def test_a_curve_is_killed_until_its_last_job_is_resumed_and_keeps_the_users_work(outputs):
    first, last = make_sweep(outputs, [({"n": 1}, [point(1)]), ({"n": 2}, [])])
    writer = RunWriter.reopen(last)
    writer.update(status="pending")
    publish([first], outputs)
    copy = Copy(outputs)
    assert copy.statuses() == ["KILLED"]
    copy.client.set_tag(copy.runs()[0].info.run_id, "mine", "kept")

    (last.path / "logs/k.rank0.log").write_text("words")
    writer.append(point(2, status="error", files=["logs/k.rank0.log"]))
    writer.update(status="failed")
    publish([writer.snapshot()], outputs)
    (curve,) = copy.runs()
    assert (curve.info.status, curve.data.tags["mine"]) == ("FAILED", "kept")
    assert copy.artifacts(curve, "logs") == ["logs/rank0.k.log"]


def test_the_dots_of_an_earlier_release_stay_as_they_are_beside_the_curve(outputs):
    jobs = make_sweep(outputs, [({"n": n}, [point(n)]) for n in (1, 2)])
    with pytest.MonkeyPatch.context() as patch:
        for module in (curves, publisher):
            patch.setattr(module, "is_on_sweeps_curve", lambda run, result: False)
        publish(jobs, outputs)
    copy = Copy(outputs)
    for number, dot in enumerate(copy.runs()):
        copy.client.set_tag(dot.info.run_id, "mlflow.note.content", f"note {number}")
    dots = [dot.to_dictionary() for dot in copy.runs()]
    publish(jobs, outputs)
    assert len(dots) == 2 and [copy.client.get_run(dot["info"]["run_id"]).to_dictionary() for dot in dots] == dots
    assert [len(copy.curve(run)) for run in shown(copy, jobs)] == [2]


GRID = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1", "objective=time_us"]


@pytest.mark.parametrize(
    "words",
    [[], *(pytest.param(words, marks=pytest.mark.slow) for words in (GRID, ["hydra/launcher=submitit_local"]))],
    ids=["plain", "sweeper", "launcher"],
)
def test_a_sweep_logs_its_curve_once_and_sync_agrees(kernrig, outputs, measure, words):
    finished = measure("-m", "bench=copy", "size=1KiB,2KiB", "mlflow.enabled=true", *words)
    assert "0 series copied" in kernrig("sync").stdout
    copy = Copy(outputs)
    (curve,) = copy.client.search_runs([copy.experiment.experiment_id], run_view_type=3)  # deleted ones too
    times = {}
    for one in finished.results:
        times.setdefault(one.axes["size"], []).append(one.metrics["time_us"])
    assert copy.curve(curve) == sorted((size, pytest.approx(statistics.median(times[size]))) for size in times)

"""Outputs folders that releases made, each opened in another place, as after a move."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

import runner
from runner import api
from runner.errors import ConfigError
from runner.pickling import unpack
from runner.results.folder import open_runs
from tests.mlflow.stores import Copy, publish

HERE = Path(__file__).parent
SORTS = {
    "ac8341c": ["run", "sweep", "ab", "import"],
    "71929f0": ["run", "sweep", "ab", "soak", "bisection", "import"],
}
PAIRED = {"ab", "bisection"}
each_release = pytest.mark.parametrize("release", SORTS)
each_folder = pytest.mark.parametrize(("release", "sort"), [(key, sort) for key in SORTS for sort in SORTS[key]])


@pytest.fixture
def stored(release, kernrig, monkeypatch):
    """By sort: the folder's `path`, and the `rows` and `samples` that the release itself read from it."""
    subprocess.run(["tar", "-xzf", HERE / release / "stored.tar.gz"], cwd=kernrig.folder, check=True)
    monkeypatch.chdir(kernrig.folder)
    read = json.loads(Path("read.json").read_text())
    return {sort: {**each, "path": kernrig.folder / "outputs" / each["id"]} for sort, each in read.items()}


def assert_loads_as(run, rows):
    now = json.loads(runner.load(run).to_json(orient="records"))
    assert rows and [{key: row[key] for key in old} for row, old in zip(now, rows, strict=True)] == rows


@each_folder
def test_a_folder_opens_whole(stored, sort):
    path = stored[sort]["path"]
    assert_loads_as(path, stored[sort]["rows"])
    samples = [run.samples(result) for run in open_runs(path) for result in run.results]
    assert [each and each.times_us for each in samples] == stored[sort]["samples"]
    assert sort == "import" or all(samples)
    assert runner.run("report", path, "-o", "page.html").exit_code == 0
    assert stored[sort]["rows"][0]["bench"] in Path("page.html").read_text()


@each_release
def test_latest_is_the_last_folder(stored):
    assert_loads_as("latest", stored["import"]["rows"])


@each_folder
def test_a_folder_compares_with_itself(stored, sort):
    assert runner.run("compare", stored[sort]["path"], stored[sort]["path"]).exit_code == 0


@each_release
def test_history_has_all_but_the_paired_folders(stored):
    seen = [(trend.case, each.time_us) for trend in api.history() for each in trend.sightings]
    rows = [row for sort in stored.keys() - PAIRED for row in stored[sort]["rows"]]
    assert len(seen) == len(rows) and dict(seen) == pytest.approx({row["case"]: row["time_us"] for row in rows})
    assert runner.run("history", "-o", "history.html").exit_code == 0


@each_release
def test_paired_folders_are_not_resumed(stored):
    for sort in stored.keys() & PAIRED:
        with pytest.raises(ConfigError, match="in one sitting"):
            runner.run("resume", stored[sort]["path"])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "sort"), [("ac8341c", "sweep"), ("71929f0", "sweep"), ("71929f0", "soak")])
def test_resume_measures_from_the_stored_config(stored, sort, measure):
    path = stored[sort]["path"]
    (open_runs(path)[-1].path / "results.jsonl").write_text("")
    results = measure("resume", path, quick=False).results
    assert [(each.case, each.status) for each in results] == [(row["case"], "ok") for row in stored[sort]["rows"]]
    assert ("windows" in results[-1].metrics) == (sort == "soak")


@pytest.mark.slow
@each_release
def test_the_store_keeps_its_runs_and_curves(stored, kernrig, measure):
    outputs = kernrig.folder / "outputs"
    store = Copy(outputs)
    curves = {run.info.run_id: store.curve(run) for run in store.runs()}
    run_names = {run.info.run_id: run.info.run_name for run in store.runs()}
    assert len(curves) >= 6 and all(curves.values())
    for sort in sorted(stored.keys() & {"run", "sweep", "soak"}):
        assert runner.run("resume", stored[sort]["path"]).exit_code == 0
        assert_loads_as(stored[sort]["path"], stored[sort]["rows"])
    assert runner.run("sync").exit_code == 0
    assert {each.info.run_id: store.curve(each) for each in store.runs()} == curves
    for each in store.runs():
        assert str(outputs) in each.info.artifact_uri and "results.jsonl" in store.artifacts(each)

    run = stored["run"]["path"]
    assert "Curves: " in publish(open_runs(run), outputs)
    assert {each.info.run_id: each.info.run_name for each in store.runs()} == run_names
    (shown,) = [each for each in store.runs() if each.data.tags["kernrig.run"] == run.name]
    assert store.curve(shown, "by size/time_us") == curves[shown.info.run_id]


def test_a_function_that_a_release_pickled_for_an_unfinished_run_is_loaded(tmp_path):
    # What 71929f0 writes for lru_cache(maxsize=7)(math.sqrt), in pickle's text protocol.
    call = b"crunner.parcels\n_decorated\n(Vfunctools.lru_cache\n(Vmaxsize\nI7\ndcmath\nsqrt\ntR."
    (tmp_path / "function").write_bytes(pickle.dumps(([], {})) + call)
    function = unpack(tmp_path / "function").value
    assert (function(9), function.cache_parameters()["maxsize"]) == (3, 7)

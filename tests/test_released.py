"""What the released kernrig accepted and stored, made by that very code from this repository's history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.results.folder import open_runs
from tests.conftest import QUICK
from tests.mlflow.stores import Copy, publish
from tests.nccl_logs import text_log
from tests.planning import machine, names, plan
from tests.support.shipped import ROOT

RELEASED = "ac8341c"
PLANNING = """
import json, pathlib
from tests.planning import machine, plan
def cases(path, gpus):
    return [[case.name, case.device, case.skip] for case in plan(path, on=[machine(gpus)])]
files = [path for path in sorted(pathlib.Path("examples").resolve().glob("*.yaml")) if "hydra" not in path.read_text()]
print(json.dumps({str(path): [cases(path, 0), cases(path, 2)] for path in files}))
"""
STORING = """
import json, sys, runner
quick = sys.argv[1:]
made = [
    runner.run("bench=copy", "size=[1KiB,4KiB]", *quick),
    runner.run("-m", "bench=all_reduce", "size=1KiB", "dtype=float32,int32", *quick),
    runner.run("ab", "size=1KiB", "size=2KiB", "bench=copy", "--max-rounds=2", *quick),
]
runner.run("import", "all_reduce.log")
frames = {path: runner.load(path) for path in [*(str(run.path) for run in made), "latest"]}
json.dump({path: json.loads(frame.to_json(orient="records")) for path, frame in frames.items()}, open("frames", "w"))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The released tree."""
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASED}, which a shallow clone lacks")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def as_released(tree, script, *arguments, cwd):
    script = f"import runner; assert runner.__file__.startswith({str(tree)!r})\n{script}"
    env = {**os.environ, "PYTHONPATH": str(tree)}
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_released_example_plans_to_the_same_cases(released):
    before = json.loads(as_released(released, PLANNING, cwd=released))
    assert len(before) > 15
    for path, plans in before.items():
        for gpus, cases in zip((0, 2), plans, strict=True):
            assert [[case.name, case.device, case.skip] for case in plan(Path(path), on=[machine(gpus)])] == cases


@pytest.mark.parametrize(
    "name", ["compiler", "libraries", "globals", "stream", "cublas_handle", "cluster", "experiment"]
)
def test_an_axis_may_be_named_like_a_newer_key(kernrig, name):
    file = kernrig.write("b.yaml", f"{{kind: python, call: time.sleep, axes: {{{name}: 1}}, args: [{name}]}}")
    assert names(file, f"{name}=[2,3]", config_dirs=(ROOT / "examples/conf",)) == [f"b[{name}=2]", f"b[{name}=3]"]


@pytest.mark.slow
def test_a_run_a_sweep_an_ab_an_import_and_their_store_open_whole(released, kernrig, measure):
    kernrig.write("all_reduce.log", text_log())
    as_released(released, STORING, *QUICK[:-1], cwd=kernrig.folder)
    frames = json.loads((kernrig.folder / "frames").read_text())
    store = Copy(kernrig.folder / "outputs")
    curves = {run.info.run_id: store.curve(run) for run in store.runs()}
    run_names = {run.info.run_id: run.info.run_name for run in store.runs()}
    assert len(frames) == 4 and len(curves) >= 6 and all(curves.values())
    for path, rows in frames.items():
        now = json.loads(runner.load(path).to_json(orient="records"))
        assert [{key: row[key] for key in old} for row, old in zip(now, rows, strict=True)] == rows
        assert runner.run("report", path, "-o", "page.html").exit_code == 0
    run, sweep, *_ = frames
    assert all(each.samples(result) for each in open_runs(kernrig.folder / run) for result in each.results)
    assert runner.run("compare", sweep, sweep).exit_code == 0
    assert runner.run("resume", sweep).exit_code == 0
    assert runner.run("sync").exit_code == 0
    assert {each.info.run_id: store.curve(each) for each in store.runs()} == curves

    assert "Curves: " in publish(open_runs(kernrig.folder / run), kernrig.folder / "outputs")
    assert {each.info.run_id: each.info.run_name for each in store.runs()} == run_names
    (shown,) = [each for each in store.runs() if each.data.tags["kernrig.run"] == Path(run).name]
    assert store.curve(shown, "by size/time_us") == curves[shown.info.run_id]

import json

import pytest

from tests.folders import all_reduce, make_run


@pytest.fixture
def run(kernrig):
    return make_run(kernrig.folder / "outputs", all_reduce())


def test_the_latest_run_is_shown_by_default(kernrig, run):
    assert "101 µs" in kernrig("report").stdout


def test_the_files_name_tells_the_format(kernrig, run):
    kernrig("report", run.id, "-o", "new folder/a.json")
    assert json.loads((kernrig.folder / "new folder/a.json").read_text())["benchmarks"][0]["name"] == "all_reduce"


def test_several_runs_are_exported_together_and_each_once(kernrig, run):
    other = make_run(kernrig.folder / "elsewhere", all_reduce(), status="interrupted")
    done = kernrig("report", "--format", "CSV", "latest", other.path, run.path)
    assert [line.split(",")[0] for line in done.stdout.splitlines()] == ["run", *[run.id] * 4, *[other.id] * 4]
    assert f"{other.id} has not finished" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "htlm"], "Did you mean 'html'"),
        (["lastest"], "Did you mean 'latest'"),
        (["-o", "outputs"], "cannot write outputs"),
        (["-o", "outputs/latest/results.jsonl", "--format", "csv"], "part of a run's record"),
    ],
)
def test_bad_arguments_are_named_and_lose_nothing(kernrig, run, arguments, message):
    assert message in kernrig("report", *arguments, code=2).stderr
    assert len(kernrig.results()) == 4

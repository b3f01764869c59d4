"""`history`, and the formats that keep a verdict."""

import csv
import io
import json

import jsonschema
import pytest
from junitparser import Error, Failure, JUnitXml, Skipped

import runner
from runner import api
from runner.errors import ConfigError
from runner.results.verdicts import Verdict, as_json
from tests.folders import make_run, make_sweep, result
from tests.support.repositories import git


def stored(folder, time_us, shape=1, model="Card", commit=None, **tags):
    config = {"bench": {"kernel": {"kind": "python", "tensors": {"x": {"shape": [shape]}}}}, "tags": tags}
    environment = {"devices": [{"host": "node1", "device": "cpu", "name": model}]} | (
        {"git_commit": commit} if commit else {}
    )
    return make_run(folder, [result(axes={"n": 1}, time_us=time_us)], config=config, environment=environment)


def printed(capsys, *words):
    runner.run(*words)
    return capsys.readouterr().out


def test_a_step_is_named_and_another_definition_or_device_is_none(tmp_path, capsys):
    runs = [stored(tmp_path, time_us, branch="main") for time_us in [10] * 5 + [12] * 5]
    for _ in range(5):
        stored(tmp_path, 50, shape=2, branch="main")
        stored(tmp_path, 70, model="Other", branch="main")
        stored(tmp_path, 90, branch="other")
    (stored(tmp_path, 1, branch="main").path / "results.jsonl").write_text("damaged\n")
    words = ["history", "kernel[n=*]", "--tag", "branch=main", f"output_dir={tmp_path}"]
    (change,) = json.loads(printed(capsys, *words, "--json", "-o", f"{tmp_path}/h.html"))["changes"]
    assert (change["case"], change["run"], change["ratio"]) == ("kernel[n=1]", runs[5].id, pytest.approx(1.2))
    assert (tmp_path / "h.html").read_text().count("<svg") == 3
    text = printed(capsys, *words)
    assert "has another tensors.x.shape" in text and "has another device" in text and "slower, 1.200×" in text
    with pytest.raises(ConfigError, match="no case with a time matches"):
        api.history("kernel[n=2]", output_dir=tmp_path)


def test_runs_are_followed_by_commit_whenever_they_were_made(tmp_path):
    git(tmp_path, "init")
    commits = [
        git(tmp_path, "commit", "--allow-empty", "--message=A change") and git(tmp_path, "rev-parse", "HEAD")
        for _ in range(8)
    ]
    for number in reversed(range(8)):
        stored(tmp_path / "outputs", 10 if number < 4 else 20, commit=commits[number])
    ((by_commit,), (by_time,)) = (
        api.history(by=by, output_dir=tmp_path / "outputs")[0].shifts for by in (None, "time")
    )
    assert (by_commit.commit, by_commit.ratio, by_time.ratio) == (commits[4], pytest.approx(2), pytest.approx(0.5))


def test_commits_that_cannot_be_put_in_order_are_told_of(tmp_path, capsys):
    for commit in "ab":
        stored(tmp_path, 10, commit=commit * 40)
    for words, is_told in (([], True), (["--by", "time"], False)):
        runner.run("history", f"output_dir={tmp_path}", *words)
        assert ("in the order of time" in capsys.readouterr().err) == is_told


def test_the_latest_run_with_a_tag_is_a_baseline_and_the_frame_has_it(tmp_path):
    _, baseline, _, new = (stored(tmp_path, 10, commit="a" * 40, branch=name) for name in ("main", "main", "x", "main"))
    assert [run.id for run in api.compare("tag:branch=main", "latest", output_dir=tmp_path).runs] == [
        baseline.id,
        new.id,
    ]
    row = runner.load("tag:branch=x", tmp_path).iloc[0]
    assert (row["commit"], row["tags.branch"], row["started"][:2]) == ("a" * 40, "x", "20")


VERDICTS = [
    Verdict("kernel[n=1]", "cpu", "same", 1.0, 0.99, 1.01, 0.03, 10, 10, 9),
    Verdict("kernel[n=2]", "cpu", "slower", 2.0, 1.876, 2.33, 0.1, 10, 20, 9),
    Verdict("kernel[n=3]", "cpu", "inconclusive", 1.0, None, None, None, 10, 10, 2),
    Verdict("kernel[n=4]", "cpu", "failed", reason="error: <b>\x01 & @all"),
]


@pytest.fixture
def compared(tmp_path):
    sides = [({"side": side}, [result(axes={"n": n}, time_us=10) for n in (1, 2, 3)]) for side in "AB"]
    folder = make_sweep(tmp_path, sides, paired=True)[0].path.parent
    (folder / "verdicts.json").write_text(as_json(VERDICTS))
    return folder


@pytest.mark.parametrize("name", ["table", "md", "html", "junit", "github"])
def test_every_format_has_the_verdict_with_its_ratios_written_one_way(compared, capsys, name):
    text = printed(capsys, "report", compared, "--format", name).replace("\\u00d7", "×")
    assert "slower" in text and "1.876× to 2.330×" in text and "2.000×" in text


def test_the_comment_has_the_worst_first_and_the_csv_a_column(compared, capsys):
    rows = [
        line.split("|")[1].strip()
        for line in printed(capsys, "report", compared, "--format", "md").splitlines()
        if "|" in line
    ]
    assert rows[2:] == ["failed", "slower", "inconclusive", "same"]
    table = csv.DictReader(io.StringIO(printed(capsys, "report", compared, "--format", "csv")))
    assert [row["verdict"] for row in table] == ["", "", "", "same", "slower", "inconclusive"]


def test_junit_is_read_back(compared, tmp_path):
    plain = make_run(
        tmp_path,
        [result(axes={"n": n}, status=status, reason="why") for n, status in enumerate(["ok", "wrong", "crashed"])],
    )
    for run, kinds in ((compared, [[Failure], [Failure], [Skipped], []]), (plain.path, [[], [Failure], [Error]])):
        runner.run("report", run, "-o", tmp_path / "r.xml")
        (suite,) = JUnitXml.fromfile(str(tmp_path / "r.xml"))
        assert [list(map(type, case.result)) for case in suite] == kinds and suite.tests == len(kinds)
    with pytest.raises(ConfigError, match=r"r\.pdf tells no format"):
        runner.run("report", compared, "-o", tmp_path / "r.md", "-o", tmp_path / "r.pdf")
    assert not (tmp_path / "r.md").exists()


def test_the_dashboards_get_what_their_formats_ask_for(compared, capsys):
    figure = {
        "properties": {key: {"type": "number"} for key in ("value", "lower_value", "upper_value")},
        "required": ["value"],
    }
    bencher = json.loads(printed(capsys, "report", compared, "--format", "bencher"))
    jsonschema.validate(
        bencher, {"type": "object", "additionalProperties": {"type": "object", "additionalProperties": figure}}
    )
    assert bencher["kernel[n=2]"]["latency"]["value"] == 10_000 and bencher["kernel[n=2]"]["ratio"]["value"] == 2
    github = json.loads(printed(capsys, "report", compared, "--format", "github"))
    assert [(each["name"], each["unit"], each["value"]) for each in github] == [
        (f"kernel[n={n}]", "us", 10) for n in (1, 2, 3)
    ]
    assert all(each.keys() <= {"name", "unit", "value", "range", "extra"} for each in github)

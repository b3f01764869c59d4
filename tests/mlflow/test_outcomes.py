"""What MLflow shows of an `ab`."""

import json

import pytest

from runner.mlflow.curves import own_figures
from runner.mlflow.layout import build_entry
from runner.mlflow.views import View
from runner.results.folder import open_runs
from runner.results.verdicts import Verdict, as_json
from runner.results.writer import RunWriter
from tests.folders import make_sweep, result
from tests.mlflow.stores import Copy


def case(n, block=1, bench="k", **fields):
    return result(bench, {"n": n, "block": block}, x="n", **fields)


def verdict(on, word, ratio=None, **fields):
    interval = {"low": ratio * 0.9, "high": ratio * 1.1, "old_us": 1, "new_us": ratio} if ratio else {}
    return Verdict(on.case, "cpu", word, ratio, **interval, **fields)


def compared(tmp_path, old, new, verdicts, fail_on=()):
    sides = make_sweep(tmp_path, [({"side": "A"}, old), ({"side": "B"}, new)], paired=True)
    for side in sides:
        RunWriter.reopen(side).update(config={"fail_on": list(fail_on)})
    (sides[0].path.parent / "verdicts.json").write_text(as_json(verdicts))
    return open_runs(sides[0].path.parent)


def entries(side):
    return [build_entry(figures, "", None) for figures in own_figures(side)]


def test_the_table_has_the_worst_case_with_its_own_ratio_interval_and_x(tmp_path):
    cases = [case(1), case(2), case(4)]
    verdicts = [verdict(cases[0], "same", 1), verdict(cases[1], "slower", 2), verdict(cases[2], "faster", 0.5)]
    sides = compared(tmp_path, cases, cases, verdicts)
    (old,), (new,) = map(entries, sides)
    cells = {f"tags.`{name}`": value for name, value in new["tags"].items()}
    cells |= {f"metrics.`{name}`": value for name, value, _ in new["metrics"]}
    row = [cells[column] for column in json.loads(View(sides).state())["selectedColumns"] if column in cells]
    assert row[:6] == ["slower", "n=2", 2, 1.8, 2.2, "fails: 1 slower, 1 same, 1 faster"] and 0.5 not in row
    assert (old["status"], new["status"]) == ("FINISHED", "FAILED")
    assert new["texts"]["verdicts.json"] == as_json(sides[1].verdicts)


A1, A2, B1, B2 = case(1), case(2), case(1, 2), case(2, 2)
SAME = verdict(B1, "same", 1)


@pytest.mark.parametrize(
    ("old", "new", "verdicts", "fail_on", "word"),
    [
        ([A1, case(2, status="error")], [B1, B2], [SAME, verdict(A2, "failed")], [], "failed"),
        ([A1, A2], [B1], [SAME, verdict(A2, "missing")], [], "missing"),
        ([A1, A2], [B1, B2], [SAME, verdict(B2, "same", 1, memory_failure="grew")], ["memory"], "failed"),
        ([A1, A2], [B1, B2], [SAME, verdict(B2, "inconclusive", 1)], ["inconclusive"], "failed"),
        ([A1, A2], [B1, B2], [SAME, verdict(B2, "inconclusive", 1)], [], "inconclusive"),
        ([A1, case(2, status="skipped")], [B1, B2], [SAME, verdict(B2, "new")], ["skipped"], "failed"),
        ([case(2, status="skipped")], [B2], [verdict(B2, "new")], [], "failed"),
    ],
)
def test_the_verdict_is_no_better_than_the_commands_outcome(tmp_path, old, new, verdicts, fail_on, word):
    (entry,) = entries(compared(tmp_path, old, new, verdicts, fail_on)[1])
    assert (entry["tags"]["kernrig.verdict"], entry["tags"]["kernrig.worst"]) == (word, "n=2")
    passes = word == "inconclusive"
    assert (entry["status"] == "FINISHED", entry["tags"]["kernrig.ab"].startswith("passes")) == (passes, passes)


def test_a_series_that_side_b_lacks_fails_on_side_a(tmp_path):
    lost = case(1, bench="lost")
    old, new = map(entries, compared(tmp_path, [A1, lost], [B1], [SAME, verdict(lost, "missing")]))
    assert [entry["tags"].get("kernrig.verdict") for entry in (*old, *new)] == [None, "missing", "same"]
    assert new[0]["tags"]["kernrig.ab"] == "fails: 1 missing, 1 same"


def test_the_sides_are_named_by_what_they_are(kernrig, outputs, in_process):
    kernrig.quick("ab", ".", "env.MODE=x", "bench=copy", "size=1KiB", "--max-rounds=2", "mlflow.enabled=true")
    names = [run.info.run_name.partition(" · ")[0] for run in Copy(outputs).runs()]
    assert names == ["without env.MODE=x", "env.MODE=x"] and "Verdicts: " in kernrig.last.stderr

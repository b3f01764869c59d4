"""The sum of a call's parts and what their variants predict, from run folders with known figures."""

import csv
import io
import json

import pytest

from runner.report.formats import render
from runner.results.prediction import predictions_of
from runner.results.ranking import rankings_of
from runner.results.records import Leader
from runner.warning_codes import summary_of
from tests.folders import make_run, result

CALLS = {"mm": {64: 2, 128: 1}, "add": {64: 10}}


def part(bench, name, *times_us, more=None, **fields):
    """A variant's results, one for each row. A text in place of a time is a status."""
    results = []
    for (size, calls), time_us in zip(CALLS[bench].items(), times_us, strict=False):
        own = {"status": time_us, "reason": "why"} if isinstance(time_us, str) else {}
        pairing = {"baseline": "torch", "baseline_case": f"{bench}[variant=torch,n={size},calls={calls}]"}
        known = {"part_of": "model", "checked": True, **pairing, **own, **fields}
        axes = {"variant": name, "n": size, "calls": calls, **(more or {})}
        results.append(result(bench, axes, None if own else time_us, **known))
    return results


def run_of(folder, *variants, whole=(1000,), **info):
    """A model whose products take 600 µs, and whose additions take 200."""
    wholes = [result("model", {"batch": batch}, time_us) for batch, time_us in enumerate(whole)]
    parts = [*part("mm", "torch", 100, 400), *part("add", "torch", 20), *(one for own in variants for one in own)]
    config = {"bench": {name: {"points": [{"n": 64, "calls": 1}]} for name in CALLS}}
    return make_run(folder, [*wholes, *parts], config=config, command=["my ops.yaml"], **info)


def predicted(run):
    (prediction,) = predictions_of([run])
    return {(gain.variant, *gain.benches): prediction.speedup_of(gain) for gain in prediction.gains}


def text_of(run):
    return " ".join(render([run], "table").split())


def test_the_sum_stands_beside_the_whole_call(tmp_path):
    text = text_of(run_of(tmp_path))
    assert "its parts add up to 800 µs, which is 80% of the 1.00 ms that the whole call takes" in text
    assert "60.0% 600 µs 3 mm 20.0% 200 µs 10 add" in text and "predict" not in text


def test_each_variant_predicts_the_whole_alone_and_with_those_of_its_name(tmp_path):
    run = run_of(tmp_path, part("mm", "mine", 50, 200), part("add", "mine", 10), part("add", "slow", 60))
    assert predicted(run) == pytest.approx(
        {("mine", "mm"): 1 / 0.7, ("mine", "add"): 1 / 0.9, ("mine", "mm", "add"): 1 / 0.6, ("slow", "add"): 1 / 1.4}
    )
    assert "This is a prediction" in text_of(run)
    assert "kernrig ab git:HEAD . 'my ops.yaml' bench=model" in text_of(run)
    assert all("1.43x" in render([run], name) for name in ("table", "md", "html"))
    rows = {(row["bench"], row["variant"]): row for row in csv.DictReader(io.StringIO(render([run], "csv")))}
    assert float(rows["add", "slow"]["predicted_speedup"]) == pytest.approx(1 / 1.4)


def test_a_prediction_has_a_range_where_the_sum_falls_short_of_the_call(tmp_path):
    slow = part("mm", "slow", 300, 1200)
    assert "up to 2.5 times slower" in text_of(run_of(tmp_path / "short", slow))  # 600 of 800 µs are tripled
    assert "up to" not in text_of(run_of(tmp_path / "whole", slow, whole=(810,))).replace("add up to", "")


def test_the_json_formats_that_have_a_place_for_a_prediction_give_it(tmp_path):
    run = run_of(tmp_path, part("mm", "mine", 50, 200))
    (prediction,) = json.loads(render([run], "nvbench"))["predictions"]
    assert (prediction["sum_us"], prediction["gains"][0]["speedup"]) == pytest.approx((800, 1 / 0.7))
    extras = {entry["name"]: entry["extra"] for entry in json.loads(render([run], "github")) if "extra" in entry}
    assert list(extras) == ["model[batch=0]"]
    assert extras["model[batch=0]"].startswith("predicted with mine in mm: 1.43 times faster; up to 1.6 times")


def test_a_run_is_ranked_and_predicted_only_once(tmp_path):
    run = run_of(tmp_path, part("add", "c0", 5, candidate=True))
    for work_out in (rankings_of, predictions_of):
        assert work_out([run])[0] is work_out([run])[0]


def test_the_sum_tells_of_its_parts_warnings(tmp_path):
    hot = part("add", "torch", 20, round=1, warnings=["hot"], warning_codes=["throttled"])
    assert f'rest on a time that warns of "{summary_of("throttled")}"' in text_of(run_of(tmp_path, hot))


def test_parts_that_exceed_the_whole_count_by_their_shares(tmp_path):
    run = run_of(tmp_path, part("mm", "free", 1e-6, 1e-6), whole=[500])
    assert predicted(run) == pytest.approx({("free", "mm"): 4})
    assert "The parts are slower alone" in text_of(run)


@pytest.mark.parametrize(
    ("variant", "speedup", "remark"),
    [
        (part("mm", "v", 1, "wrong"), None, "wrong in 1 of 2 cases"),
        (part("mm", "v", 1, 1, warnings=["a view"], warning_codes=["returns_view"]), None, summary_of("returns_view")),
        (part("mm", "v", 50, "skipped"), 1 / 0.9, "no case for 1 call"),
        (part("mm", "v", 50, 200, checked=False), 1 / 0.7, "not checked"),
        (part("mm", "v", 50, 200, warnings=["hot"], warning_codes=["throttled"]), 1 / 0.7, summary_of("throttled")),
        (part("mm", "v", 99, 400), 1 / 0.998, "within noise"),
    ],
)
def test_a_variant_predicts_only_what_it_has_shown(tmp_path, variant, speedup, remark):
    run = run_of(tmp_path, variant)
    assert predicted(run) == pytest.approx({("v", "mm"): speedup})
    assert remark in text_of(run).partition("predicted speed-ups")[2]


def test_each_tile_size_of_a_variant_has_its_own_prediction(tmp_path):
    run = run_of(tmp_path, *(part("add", "v", time_us, more={"tile": tile}) for tile, time_us in ((8, 10), (16, 20))))
    assert predicted(run) == pytest.approx({("v tile=8", "add"): 1 / 0.9, ("v tile=16", "add"): 1})


def test_candidates_predict_by_their_fresh_rounds(tmp_path):
    again = Leader(bench="add", variant="c1", rounds=8, speedup=2, low=1.9, high=2.1, verdict="faster", spread=1.1)
    candidates = [part("add", name, 5, candidate=True) for name in ("c0", "c1")]
    assert predicted(run_of(tmp_path, *candidates, leaders=[again])) == pytest.approx({("c1", "add"): 1 / 0.9})


@pytest.mark.parametrize(("whole", "why"), [((), "model was not run"), ((1000, 2000), "model has 2 cases")])
def test_there_is_no_prediction_without_one_whole_call(tmp_path, whole, why):
    run = run_of(tmp_path, part("add", "v", 10), whole=whole)
    assert predicted(run) == {("v", "add"): None} and f"since {why}" in text_of(run)


def test_rows_that_a_further_axis_repeats_are_not_added_up(tmp_path):
    run = run_of(tmp_path, part("add", "torch", 20, more={"dtype": "float16"}))
    assert "no sum, since add has several values of dtype" in text_of(run)

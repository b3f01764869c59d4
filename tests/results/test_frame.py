import math

from runner.results.frame import to_frame
from tests.folders import SIZES, all_reduce, make_run, make_sweep, result


def test_a_row_for_each_result_with_axes_and_metrics_as_columns(tmp_path):
    run = make_run(tmp_path, [*all_reduce(), *all_reduce(round=1), result("broken", status="error", reason="no")])
    frame = to_frame([run])
    assert list(frame["size"][:8]) == SIZES * 2
    assert list(frame["round"]) == [0] * 4 + [1] * 4 + [0]
    assert (frame["time_us"][0], frame["method.batch"][0], frame["run"][0]) == (101.024, 1, run.id)
    assert math.isnan(frame["time_us"][8])
    assert frame["reason"][8] == "no"


def test_an_axis_never_takes_the_place_of_another_column(tmp_path):
    frame = to_frame([make_run(tmp_path, [result(axes={"status": "x", "samples": 5}, metrics={"samples": 40})])])
    assert list(frame.loc[0, ["status", "axis.status", "samples", "axis.samples"]]) == ["ok", "x", 40, 5]


def test_swept_settings_are_columns(tmp_path):
    runs = make_sweep(tmp_path, [({"side": side}, [result()]) for side in "AB"])
    assert list(to_frame(runs)["side"]) == ["A", "B"]


def test_a_run_without_results_still_has_its_columns(tmp_path):
    frame = to_frame([make_run(tmp_path, [])])
    assert frame.empty
    assert {"case", "status"} <= set(frame.columns)

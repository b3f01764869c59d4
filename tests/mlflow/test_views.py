import base64
import json
import zlib

import pytest

from runner.mlflow.colours import distinct_colours
from runner.mlflow.figures import figures_of
from runner.mlflow.layout import build_entry
from runner.mlflow.views import View
from runner.results.series import gather_series
from tests.folders import all_reduce, make_run, make_sweep, result


def state(*runs):
    text = View(list(runs)).state()
    assert len(text) <= 5000
    packed = text.removeprefix("deflate;")
    return json.loads(text if packed == text else zlib.decompress(base64.b64decode(packed)))


def names(*runs):
    return [label["name"].rpartition(" #")[0] for label in View(list(runs)).labels()]


def curve(bench, x, steps, time_us=10.0, axes=None, **fields):
    return [result(bench, {x: step, **(axes or {})}, time_us, x=x, **fields) for step in steps]


def variants(times_us):
    """Two sizes each. The first is the baseline."""
    first = next(iter(times_us))
    return [
        result(axes={"n": n, "variant": name}, time_us=time_us, x="n", baseline=first)
        for name, times in times_us.items()
        for n, time_us in zip((1, 2), times, strict=True)
    ]


def test_the_speed_up_is_charted_first_and_its_mean_is_the_first_figure(tmp_path):
    run = make_run(tmp_path, variants({"torch": (8, 16), "mine": (4, 2)}))
    baseline, mine = View([run]).labels()
    assert {("by n/speedup", 2, 1), ("by n/speedup", 8, 2)} <= set(mine["metrics"])
    assert [label["metrics"][-1] for label in (baseline, mine)] == [
        ("speedup.geomean", 1, 0),
        ("speedup.geomean", pytest.approx(4), 0),
    ]
    saved = state(run)
    assert saved["compareRunCharts"][0]["metricKey"] == "by n/speedup"
    assert saved["selectedColumns"][0] == "metrics.`speedup.geomean`"


def test_names_begin_with_what_differs_and_sort_by_number(tmp_path):
    run = make_run(tmp_path, all_reduce(16) + all_reduce(2) + all_reduce(4))
    assert names(run) == [f"world_size={ranks} · all_reduce dtype=float32 cpu" for ranks in (2, 4, 16)]
    run = make_run(tmp_path, variants({"z": (1, 1), "tile128": (1, 1), "tile32": (1, 1)}))
    assert [name.split()[0] for name in names(run)] == ["z", "tile32", "tile128"]
    jobs = make_sweep(tmp_path, [({"alpha": alpha}, [result()]) for alpha in (10, -0.5, 2.5, -3)])
    assert [name.split()[0] for name in names(*jobs)] == ["alpha=-3", "alpha=-0.5", "alpha=2.5", "alpha=10"]


@pytest.mark.parametrize(
    ("info", "word", "column"),
    [
        (lambda value: {"config": {"tags": {"pr": value}}}, "pr={}", "tags.`pr`"),
        (lambda value: {"environment": {"git_commit": value}}, "commit={}", "tags.`mlflow.source.git.commit`"),
        (lambda value: {"environment": {"versions": {"torch": value}}}, "torch={}", "tags.`version.torch`"),
        (lambda value: {"config": {"bench": {"kernel": {"threads": value}}}}, "threads={}", "params.`threads`"),
    ],
)
def test_two_runs_are_told_apart_by_what_differs_between_them(tmp_path, info, word, column):
    runs = [make_run(tmp_path, [result()], **info(value)) for value in "12"]
    assert sorted(name.split()[0] for name in names(*runs)) == [word.format(1), word.format(2)]
    assert state(*runs)["selectedColumns"][0] == column


def test_runs_that_differ_in_nothing_are_told_apart_by_their_ids(tmp_path):
    runs = [make_run(tmp_path, [result()]) for _ in range(2)]
    assert {name.split()[0] for name in names(*runs)} == {f"#{run.id[-4:]}" for run in runs}


@pytest.mark.parametrize(
    ("steps", "charts"),
    [
        ([1, 1000], [("by n/time_us", "log")]),
        ([0, 1, 2, 4], [("by n/time_us", "linear")]),
        ([-4, 1, 4096], [("by n/time_us", "linear")]),
        ([0, 1, 4096], [("by n/time_us", "log"), ("by n/time_us at 0", None)]),
        ([7], [("by n/time_us", None)]),
    ],
)
def test_every_point_has_a_place_in_a_chart(tmp_path, steps, charts):
    run = make_run(tmp_path, curve("kernel", "n", steps))
    assert [(chart["metricKey"], chart.get("xAxisScaleType")) for chart in state(run)["compareRunCharts"]] == charts
    assert {key for key, _ in charts} <= {name for name, _, _ in View([run]).labels()[0]["metrics"]}


def test_unlike_x_axes_share_no_chart(tmp_path):
    run = make_run(tmp_path, curve("a", "n", [1, 2]) + curve("b", "size", [1, 2]) + [result("c")])
    keys = [chart["metricKey"] for chart in state(run)["compareRunCharts"]]
    logged = [{name for name, _, _ in label["metrics"]} for label in View([run]).labels()]
    assert logged == [{key} for key in keys] and len(keys) == 3


@pytest.mark.parametrize(("count", "is_whole"), [(20, True), (400, False)])
def test_a_view_fits_the_tag_of_an_older_server(tmp_path, count, is_whole):
    run = make_run(tmp_path, [one for n in range(count) for one in curve(f"b{n}", f"x{n * 7919}", [1, 2])])
    kept = len(state(run)["compareRunCharts"])
    assert kept >= 20 and (kept == count) == is_whole


def test_no_two_lines_have_one_colour():
    colours = distinct_colours(["#1f6fd0", "#1f6fd0", *[None] * 2000, "#e8590c"])
    assert (len(set(colours)), colours[0], colours[-1]) == (2003, "#1f6fd0", "#e8590c")


def test_speed_ups_over_unlike_baselines_say_so(tmp_path):
    runs = [make_run(tmp_path, variants({first: (8, 8), "mine": (4, 4)})) for first in ("torch", "slow")]
    assert {" ".join(name.split()[:2]) for name in names(*runs)} > {"baseline=torch mine", "baseline=slow mine"}


def test_a_line_with_a_gap_says_that_cases_failed(tmp_path):
    results = [*curve("k", "n", (1, 4)), *curve("k", "n", (2,), None, status="error")]
    assert names(make_run(tmp_path, results)) == ["(1 failed) · k cpu"]


def test_the_jobs_of_a_sweep_over_x_are_named_by_it(tmp_path):
    jobs = make_sweep(tmp_path, [({"n": n}, curve("k", "n", (n,))) for n in (16, 4)])
    assert [name.split()[0] for name in names(*jobs)] == ["n=4", "n=16"]


def test_a_long_reason_is_wrapped_to_the_width_of_the_page(tmp_path):
    reason = "word " * 60 + "at f.py:3"
    run = make_run(tmp_path, [result(status="error", time_us=None, reason=reason)])
    (figures,) = figures_of(run, gather_series(run.results))
    note = build_entry(figures, "", None)["tags"]["mlflow.note.content"]
    assert max(map(len, note.splitlines())) <= 64 and " ".join(note.split()).endswith(reason)

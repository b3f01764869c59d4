import base64
import itertools
import json
import math
import zlib

import numpy
import pytest

from runner.mlflow.colours import free_colour
from runner.mlflow.curves import own_figures
from runner.mlflow.figures import figures_of
from runner.mlflow.layout import build_entry, series_id
from runner.mlflow.names import plain_name
from runner.mlflow.schema import led_by
from runner.mlflow.views import View
from runner.results.series import gather_series
from tests.folders import all_reduce, make_run, make_sweep, result
from tests.report.test_prediction import part, run_of


def state(*runs):
    text = View(list(runs)).state()
    assert len(text) <= 5000
    packed = text.removeprefix("deflate;")
    return json.loads(text if packed == text else zlib.decompress(base64.b64decode(packed)))


def name_of(label, runs):
    by_id = {series_id(figures): figures for run in runs for figures in own_figures(run)}
    return led_by(label["words"], plain_name(by_id[label["identity"]["series"]])).rpartition(" #")[0]


def names(*runs):
    return [name_of(label, runs) for label in View(list(runs)).labels()]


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
        ([7], [("by n/time_us at 7", None)]),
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


def oklab(colour):
    """A colour in Ottosson's perceptual space, where a distance of about 0.02 can just be seen."""
    encoded = numpy.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = numpy.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    cones = numpy.cbrt([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]] @ linear)
    return [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]] @ cones


def test_forty_colours_can_be_told_apart_and_more_still_differ():
    colours = {}
    for _ in range(300):
        colours[free_colour(colours)] = None
    assert len(colours) == 300
    assert min(itertools.starmap(math.dist, itertools.combinations(map(oklab, list(colours)[:40]), 2))) > 0.08


def test_speed_ups_over_unlike_baselines_say_so(tmp_path):
    runs = [make_run(tmp_path, variants({first: (8, 8), "mine": (4, 4)})) for first in ("torch", "slow")]
    assert {" ".join(name.split()[:2]) for name in names(*runs)} > {"baseline=torch mine", "baseline=slow mine"}


def test_a_line_with_a_gap_says_that_cases_failed(tmp_path):
    results = [*curve("k", "n", (1, 4)), *curve("k", "n", (2,), None, status="error")]
    assert names(make_run(tmp_path, results)) == ["(1 failed) · k cpu"]


def test_a_warning_stands_in_words_in_the_legend_and_before_the_figures(tmp_path):
    warned = {"warning_codes": ["crowded_threads"], "warnings": ["its threads waited, which is slow. Stop other work"]}
    run = make_run(tmp_path, curve("k", "n", (1, 4)) + curve("k", "n", (2,), 2700, **warned))
    assert names(run) == ["k (⚠ n=2: its threads waited) cpu"]
    assert View([run]).labels()[0]["tags"]["kernrig.caveats"] == "n=2: its threads waited, which is slow"
    assert state(run)["selectedColumns"][0] == "tags.`kernrig.caveats`"


def test_a_metric_of_the_users_gets_a_chart_and_a_column(tmp_path):
    results = curve("k", "n", (1, 2), metrics={"tokens": 5, "samples": 9})
    run = make_run(tmp_path, results, config={"bench": {"k": {"metrics": {"tokens": "n / time_us"}}}})
    assert [chart["metricKey"] for chart in state(run)["compareRunCharts"]] == ["by n/time_us", "by n/tokens"]
    assert ("by n/tokens", 5, 2) in View([run]).labels()[0]["metrics"]
    assert "metrics.`tokens`" in state(run)["selectedColumns"]


def test_a_captured_call_has_its_prediction_in_the_table(tmp_path):
    run = run_of(tmp_path, part("mm", "mine", 50, 200, warnings=["noisy"], warning_codes=["high_noise"]))
    told = {label["words"][0]: label["tags"].get("kernrig.prediction") for label in View([run]).labels()}
    assert told["model"].startswith("Its measured parts add up to 80% of it. Predicted with mine in mm: 1.43 times")
    assert "the noise is over 25%" in told["model"]
    assert told["mm"] is None and "tags.`kernrig.prediction`" in state(run)["selectedColumns"]


def test_the_winner_of_each_problem_and_the_baseline_are_on_the_first_page(tmp_path):
    results = [
        result(axes={"dtype": dtype, "variant": f"v{n}"}, time_us=scale * (500 - n), baseline="v0", baseline_case=first)
        for dtype, scale in (("float16", 1), ("float32", 9))
        for first in [f"kernel[dtype={dtype},variant=v0]"]
        for n in range(110)
    ]
    run = make_run(tmp_path, results)
    key = state(run)["orderByKey"].removeprefix("tags.").strip("`")
    labels = sorted(View([run]).labels(), key=lambda label: label["tags"][key])
    leading = {" ".join(label["words"]) for label in labels[:4]}
    assert leading == {f"{variant} dtype=float{bits}" for variant in ("v0", "v109") for bits in (16, 32)}


def test_a_long_reason_is_wrapped_to_the_width_of_the_page(tmp_path):
    reason = "word " * 60 + "at f.py:3"
    run = make_run(tmp_path, [result(status="error", time_us=None, reason=reason)])
    (figures,) = figures_of(run, gather_series(run.results))
    note = build_entry(figures, "", None)["tags"]["mlflow.note.content"]
    assert max(map(len, note.splitlines())) <= 64 and " ".join(note.split()).endswith(reason)

"""Whatever shows or compares a time follows the table of warnings, for every code in it."""

import json

import pytest

from runner.ab.compare import compare
from runner.launch.outcome import _speedup
from runner.mlflow import layout
from runner.mlflow.figures import figures_of
from runner.report.exports import render_github, render_junit
from runner.report.heatmaps import grid_maps
from runner.report.overview import mean_speedups
from runner.report.roles import find_roles
from runner.report.rows import gather_sections
from runner.report.winners import find_winners, keep_best
from runner.results.series import gather_series
from runner.runs import optimize
from runner.stats.history import find_trends
from runner.warning_codes import WARNINGS, Consequence, consequence_of, summary_of
from tests.folders import make_run, result


def variant(name, time_us, code=None, timer="host", **fields):
    warned = {"warnings": [f"text of {code}"], "warning_codes": [code]} if code else {}
    return result(
        axes={"variant": name},
        time_us=time_us,
        baseline="a",
        baseline_case="kernel[variant=a]",
        checked=True,
        method={"timer": timer},
        **warned,
        **fields,
    )


def credits(folder, slow, fast):
    """Which of the readers of a run credit `fast`, which is five times as fast as `slow`."""
    run = make_run(folder, [slow, fast])
    (section,) = sections = gather_sections([run])
    old, new = (make_run(folder, [side.model_copy(update={"axes": {}, "case": "kernel"})]) for side in (slow, fast))
    (trend, *_) = find_trends([old] * 10 + [new] * 10, lambda _: True, 0.03)
    return {
        "stored": _speedup(fast, slow)[0] == {"speedup": 5},
        "table": section.rows[1].speedup == 5,
        "mean": bool(mean_speedups(sections)),
        "winner": find_winners(section, find_roles(section)).summary == "b is fastest.",
        "mlflow": figures_of(run, gather_series(run.results))[1].speedups == {0: 5},
        "verdict": compare([old], [new], 0.03, ())[0].verdict == "faster",
        "history": bool(trend.shifts),
    }


@pytest.mark.parametrize("code", WARNINGS)
def test_every_reader_follows_the_table(tmp_path, code):
    has_credit = consequence_of(code) in (Consequence.CAVEAT, Consequence.REMARK)
    seen = credits(tmp_path, variant("a", 10), variant("b", 2, code))
    assert seen == dict.fromkeys(seen, has_credit)

    run = make_run(tmp_path, [variant("a", 10), variant("b", 2, code)])
    (best,) = keep_best([run], ["variant"])[0].results
    assert best.axes["variant"] == ("b" if has_credit else "a")
    assert bool(optimize.figures_of(run, "time_us")) == has_credit


def test_nothing_is_earned_over_a_time_without_credit(tmp_path):
    assert not any(credits(tmp_path, variant("a", 10, "interpreter"), variant("b", 2)).values())


def test_an_accepted_warning_costs_nothing(tmp_path):
    assert all(credits(tmp_path, variant("a", 10), variant("b", 2, "remembers", accepted=["remembers"])).values())


@pytest.mark.parametrize(
    ("first", "second", "is_one_clock"),
    [("host", "event", False), ("event", "host", False), ("event", "cupti", False), ("event", "graph", True)],
)
def test_no_ratio_divides_two_clocks(tmp_path, first, second, is_one_clock):
    slow, fast = variant("a", 10, timer=first), variant("b", 2, timer=second)
    assert set(credits(tmp_path, slow, fast).values()) == {is_one_clock}
    assert len(keep_best([make_run(tmp_path, [slow, fast])], ["variant"])[0].results) == (1 if is_one_clock else 2)


@pytest.mark.parametrize(("fields", "verdict"), [({"code": "cannot_fail"}, "slower"), ({"timer": "event"}, "failed")])
def test_a_slowdown_never_passes_for_a_warning_or_a_clock(tmp_path, fields, verdict):
    old, new = make_run(tmp_path, [variant("a", 2)]), make_run(tmp_path, [variant("a", 10, **fields)])
    assert compare([old], [new], 0.03, ())[0].verdict == verdict


def test_where_nothing_can_win_nothing_is_picked(tmp_path):
    run = make_run(tmp_path, [variant("a", 10, "interpreter"), variant("b", 2, "interpreter")])
    (section,) = gather_sections([run])
    table = find_winners(section, find_roles(section))
    assert (table.summary, table.columns[-1].cells) == (
        "no time can win.",
        [f'b and a cannot win, for "{summary_of("interpreter")}"'],
    )
    assert len(keep_best([run], ["variant"])[0].results) == 2


def test_a_map_shows_a_time_without_credit_and_gives_the_star_to_another(tmp_path):
    cells = [result(axes={"block": b, "warps": w}, time_us=10.0 * b + w) for b in (1, 2) for w in (1, 5)]
    cells[0] = cells[0].model_copy(update={"warnings": ["a view"], "warning_codes": ["returns_view"]})
    config = {"bench": {"kernel": {"check": {"expect": {"result": "1"}}}}}
    (section,) = gather_sections([make_run(tmp_path, cells, config=config)])
    (drawn,), _ = grid_maps(section, find_roles(section))
    kinds = {cell.text: cell.kind for row in drawn.rows for cell in row}
    assert (kinds["11.0 µs"], kinds["15.0 µs"]) == ("skipped", "best")


def test_a_caveat_goes_wherever_the_figure_goes(tmp_path):
    run = make_run(tmp_path, [variant("a", 10), variant("b", 2, "throttled")])
    (section,) = sections = gather_sections([run])
    entry = layout.build_entry(figures_of(run, gather_series(run.results))[1], "", None)
    old, new = make_run(tmp_path, [variant("b", 10)]), make_run(tmp_path, [variant("b", 2, "throttled")])
    places = {
        "mean": mean_speedups(sections)[0],
        "winner": find_winners(section, find_roles(section)).columns[-1].cells[0],
        "tag": entry["tags"]["kernrig.warnings"],
        "description": entry["tags"]["mlflow.note.content"],
        "verdict": compare([old], [new], 0.03, ())[0].reason,
        "history": find_trends([old] * 10 + [new] * 10, lambda _: True, 0.03)[0].shifts[0].warnings,
        "github": json.loads(render_github([run]))[1]["extra"],
        "junit": render_junit([run], None, ()),
    }
    assert [place for place, text in places.items() if "throttled" not in text] == []

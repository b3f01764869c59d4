"""Who the top of a page calls the fastest, and when it calls nobody."""

import pytest

from runner.report.roles import find_roles
from runner.report.rows import gather_sections
from runner.report.winners import find_winners
from tests.folders import make_run, make_sweep, result

CHECKED = {"tensors": {"x": {"shape": ["n"]}}, "check": {"expect": {"result": "x.sum()"}}}


def variant(name, time_us, n=1, metrics=None, axes=None, **fields):
    axes = {"n": n, "variant": name, **(axes or {})}
    return result(axes=axes, time_us=time_us, metrics=metrics, **{"baseline": "a", "checked": True, **fields})


def winners_of(runs):
    (section,) = gather_sections(runs)
    return find_winners(section, find_roles(section))


def winners(folder, results, definition=None):
    return winners_of([make_run(folder, results, config={"bench": {"kernel": definition}} if definition else {})])


def test_each_size_has_its_own_winner_and_lead(tmp_path):
    times = {("a", 1): 10, ("b", 1): 20, ("a", 2): 90, ("b", 2): 30, ("a", 3): 200, ("b", 3): 50}
    found = winners(tmp_path, [variant(name, time, n) for (name, n), time in times.items()])
    assert found.summary == "b is fastest in 2 of 3 comparisons, a in 1."
    assert list(zip(*(column.cells for column in found.columns), strict=True)) == [
        ("n=1", "a", "10.0 µs", "2.00x over b"),
        ("n=2", "b", "30.0 µs", "3.00x over a"),
        ("n=3", "b", "50.0 µs", "4.00x over a"),
    ]


@pytest.mark.parametrize(
    ("rival", "summary"),
    [
        ([variant("b", 5)], "b is fastest."),
        ([variant("b", 5, checked=False)], "b (not checked) is fastest."),
        ([variant("b", 5), variant("b", 5, n=2, status="wrong")], "b (which also fails) is fastest."),
        ([variant("b", 5, status="missed")], "only one passed."),
        ([variant("b", 5), variant("b", 5, status="wrong", round=1)], "only one passed."),
        ([variant("b", 5), variant("b", 5, status="crashed", round=1)], "only one passed."),
        ([variant("b", 9.9)], "too close to call."),
        ([variant("b", 8, metrics={"noise_pct": 60})], "too close to call."),
        ([variant("b", 8, metrics={"resolution_us": 4})], "too close to call."),
        ([variant("b", 5), variant("b", 11, round=1)], "too close to call."),
        ([variant("b", 500, metrics={"noise_pct": 300})], "a is fastest."),
        ([variant("b", 5, metrics={"samples": 1})], "too few samples to call."),
    ],
)
def test_only_a_clear_lead_of_a_case_that_passed_wins(tmp_path, rival, summary):
    assert winners(tmp_path, [variant("a", 10), *rival]).summary == summary


@pytest.mark.parametrize("other", [{"n": 2}, {"device": "cuda:1"}, {"host": "node2"}, {"status": "skipped"}])
def test_variants_that_never_met_have_no_winner(tmp_path, other):
    assert winners(tmp_path, [variant("a", 10), variant("b", 5, **other)]) is None


@pytest.mark.parametrize(
    ("axis", "definition", "rate", "summary"),
    [
        ("block", CHECKED, None, "block=1 is fastest."),
        ("block", {"work": {"flops": "100"}}, "tflops", "block=1 is fastest."),
        ("n", CHECKED, None, None),
        ("k", {**CHECKED, "let": {"n": "2 * k"}}, None, None),
        ("size", CHECKED, None, None),
        ("dtype", CHECKED, None, None),
        ("block", {"call": "f"}, None, None),
        ("block", None, "tflops", None),
        ("depth", {"work": {"items": "100"}}, "items_per_s", None),
        ("depth", {"init": {"layers": "depth"}, "work": {"bytes": "100"}}, "bandwidth_gb_s", None),
    ],
)
def test_an_axis_has_a_winner_only_if_its_values_do_the_same_work(tmp_path, axis, definition, rate, summary):
    results = [
        result(axes={axis: value}, time_us=time, metrics={rate: 100 / time} if rate else {}, checked=True)
        for value, time in ((1, 10), (2, 20))
    ]
    found = winners(tmp_path, results, definition)
    assert (found and found.summary) == summary


def test_a_variants_own_axis_competes_unless_it_sizes_the_input(tmp_path):
    results = [variant("a", 10), variant("b", 2, axes={"m": 1}), variant("b", 20, axes={"m": 2})]
    assert winners(tmp_path, results, {"variants": {"a": {}, "b": {"args": ["m"]}}}).summary == "b m=1 is fastest."
    assert winners(tmp_path, results, {"variants": {"a": {}, "b": {"tensors": {"x": {"shape": ["m"]}}}}}) is None


def test_variants_with_unlike_tasks_are_said_to_be_so(tmp_path):
    results = [variant("a", 10, metrics={"tflops": 1}), variant("b", 5, metrics={"tflops": 1})]
    definition = {**CHECKED, "variants": {"a": {}, "b": {"tensors": {"x": {"shape": ["n // 2"]}}}}}
    summary = winners(tmp_path, results, definition).summary
    assert summary == "b is fastest. The variants differ in their tensors and work."


def test_a_case_that_several_jobs_measured_enters_with_its_median(tmp_path):
    runs = make_sweep(tmp_path, [({}, [variant("a", 10), variant("b", time)]) for time in (5, 20, 21)])
    assert winners_of(runs).summary == "a is fastest."


def test_a_tie_within_one_variant_does_not_hide_its_lead_over_another(tmp_path):
    results = [variant("a", 10), variant("b", 2, axes={"m": 1}), variant("b", 2.01, axes={"m": 2})]
    found = winners(tmp_path, results, {"variants": {"a": {}, "b": {"args": ["m"]}}})
    assert found.summary == "b is fastest."
    assert [column.cells for column in found.columns] == [["b"], ["2.00 µs"], ["5.00x over a"]]


def test_the_only_case_that_passed_is_not_called_the_fastest(tmp_path):
    found = winners(tmp_path, [variant("a", 10), variant("b", 5, status="missed")])
    assert [column.cells for column in found.columns] == [["only a passed; 1 rival failed"]]

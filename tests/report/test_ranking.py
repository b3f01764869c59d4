"""Rankings of candidates, from run folders with known figures."""

import csv
import io
import json
import math
import random
import statistics
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import ConfigError
from runner.report.formats import FORMATS, render
from runner.results.ranking import rankings_of
from runner.results.records import Leader
from runner.stats.leaders import judge_leader, leaders_test
from tests.folders import make_run, make_sweep, result

SIZES = (1, 2)


def variant(name, *times_us, bench="op", **fields):
    """The results of one variant. A text in place of a time is a status, and None leaves the case out."""
    results = []
    for size, time_us in zip(SIZES, times_us, strict=False):
        own = {"status": time_us, "reason": f"{name} is {time_us}"} if isinstance(time_us, str) else {}
        pairing = {"baseline": "ref", "baseline_case": f"{bench}[variant=ref,n={size}]"}
        known = {"candidate": name != "ref", "checked": name != "ref", **pairing, **own, **fields}
        if time_us is not None:
            results.append(result(bench, {"variant": name, "n": size}, None if own else time_us, **known))
    return results


def leader(name, speedup, verdict="faster", width=1.01, spread=1.02, bench="op"):
    low, high = speedup / width, speedup * width
    fields = {"speedup": speedup, "low": low, "high": high, "verdict": verdict, "spread": spread}
    return Leader(bench=bench, variant=name, rounds=8, **fields)


def run_of(folder, *variants, leaders=(), ref=(100, 400)):
    results = [one for results in (variant("ref", *ref), *variants) for one in results]
    return make_run(folder, results, leaders=list(leaders))


def ranking_of(*arguments, **options):
    (ranking,) = rankings_of([run_of(*arguments, **options)])
    return ranking


def places(ranking):
    return [(candidate.name, candidate.rank) for candidate in ranking.candidates]


def text_of(run):
    return " ".join(render([run], "table").split())


@pytest.fixture
def mixed(tmp_path):
    return run_of(
        tmp_path,
        variant("cheat", 1, "wrong"),
        variant("lopsided", 25, 800),
        variant("even", 50, 200),
        variant("twin", 50.5, 200),
        variant("slow", 400, 1600),
        variant("picky", 1, "skipped"),
        variant("view", 1, 1, warnings=["a view"], warning_codes=["returns_view"]),
        variant("typo", "error", "error", error_type="SyntaxError"),
        variant("typo2", "error", "error", error_type="SyntaxError"),
        variant("unchecked", 2, 2, checked=False),
        leaders=[leader("even", 1.9), leader("twin", 1.91), leader("lopsided", 1.4)],
    )


def test_those_that_are_right_at_every_case_come_first_by_their_geometric_mean(mixed):
    (ranking,) = rankings_of([mixed])
    assert places(ranking) == [
        *[("twin", 1), ("even", 1), ("lopsided", 3), ("slow", 4), ("unchecked", 5)],
        *[("view", None), ("picky", None), ("cheat", None), ("typo", None), ("typo2", None)],
    ]
    assert ranking.candidates[2].first_speedup == pytest.approx(math.sqrt(4 * 0.5))
    assert ranking.winner.name == "twin"
    assert ranking.fast_p == {0: 0.5, 0.5: 0.3, 0.8: 0.3, 1: 0.3, 1.5: 0.2, 2: 0}


def test_the_terminal_has_one_ranking_with_its_ties_and_causes(mixed):
    text = text_of(mixed)
    assert "5 of 10 candidates right at all 2 cases. twin is 1.91x (1.89 to 1.93) as fast as ref" in text
    assert "Tied with it: even." in text and "1= even" in text and "3 lopsided" in text
    assert "2 SyntaxError typo, typo2: typo is error" in text
    assert "even 50.0 µs 2.0% 2.00x" in text
    assert "Geometric mean speed-up" not in text and "fast_0 50%" in text


def test_two_hundred_candidates_fit_one_screen(tmp_path):
    many = [variant(f"c{n}", 50 + n, "wrong" if n % 8 == 0 else 200) for n in range(200)]
    assert len(render([run_of(tmp_path, *many)], "table").splitlines()) < 50


def test_the_json_gives_each_failure_its_case_and_its_reason(mixed):
    (ranking,) = json.loads(render([mixed], "ranking"))["rankings"]
    assert (ranking["winner"], ranking["causes"]["SyntaxError"]) == ("twin", 2)
    by_name = {candidate["name"]: candidate for candidate in ranking["candidates"]}
    assert (by_name["even"]["speedup"], by_name["even"]["first_speedup"]) == (1.9, pytest.approx(2))
    cases = [(case["axes"]["n"], case["speedup"], case["reason"]) for case in by_name["cheat"]["cases"]]
    assert cases == [(1, 100, None), (2, None, "cheat is wrong")]
    assert (by_name["cheat"]["speedup"], by_name["cheat"]["cause"]) == (None, "wrong")


def test_every_format_has_the_ranking(mixed):
    texts = {name: render([mixed], name) for name in FORMATS}
    for name in ("md", "html", "junit", "nvbench"):
        assert "as fast as ref, measured again" in texts[name], name
    ElementTree.fromstring(texts["junit"])
    ranks = {row["variant"]: row["ranking.rank"] for row in csv.DictReader(io.StringIO(texts["csv"]))}
    assert (ranks["lopsided"], ranks["cheat"]) == ("3", "")
    assert json.loads(texts["bencher"])["op[variant=slow,n=1]"]["rank"] == {"value": 4}
    extras = {entry["name"]: entry.get("extra") for entry in json.loads(texts["github"])}
    assert extras["op[variant=even,n=2]"].startswith("rank 1 of 10, tied, 1.90x")
    assert 'id="winners"' not in texts["html"]


def test_a_name_stays_text(tmp_path):
    run = run_of(tmp_path, variant("<script>@x|\x1b[2J", 50, 200), variant("<img src=x>", "wrong", 1))
    assert "<script" not in render([run], "html") and "<img" not in render([run], "html")
    assert "<script" not in render([run], "md") and "\x1b" not in render([run], "table")


def test_first_figures_claim_nothing_that_the_leaders_did_not_confirm(tmp_path):
    """The first variant was measured at a bad moment, so all look faster."""
    many = [variant(f"c{n}", 60 + n, 240 + n) for n in range(10)]
    run = run_of(tmp_path, *many, leaders=[leader(f"c{n}", 1.01, "same") for n in (0, 2, 4)])
    (ranking,) = rankings_of([run])
    assert ranking.winner is None and ranking.fast_p[1] == ranking.fast_p[1.5] == 0
    assert places(ranking)[:4] == [("c0", 1), ("c2", 1), ("c4", 1), ("c1", 1)]
    table, _, ranked = text_of(run).partition("Ranking")
    assert "None is shown to be faster than ref" in ranked and "1.67x" in ranked and "1.67x" not in table


@pytest.mark.parametrize(
    ("variants", "ref", "why"),
    [
        ([variant("a", 50, 200)], (100, 400), "the leaders were not measured again"),
        ([variant("a", 50, 200, checked=False)], (100, 400), "no answer was checked"),
        ([variant("a", 50, None)], (100, 400), "none is right at every case"),
        ([variant("a", 50, 200)], (100, "crashed"), "ref has no time"),
    ],
)
def test_the_answer_says_why_there_is_no_winner(tmp_path, variants, ref, why):
    assert f"No winner, since {why}" in text_of(run_of(tmp_path, *variants, ref=ref))


def test_without_a_first_variant_s_time_the_order_is_that_of_the_times(tmp_path):
    ranking = ranking_of(tmp_path, variant("a", 50, 200), variant("b", 25, 100), ref=("error", "error"))
    assert places(ranking) == [("b", 1), ("a", 2)] and ranking.fast_p == {0: 1}


def test_a_noisy_candidate_is_not_tied_past_a_better_one(tmp_path):
    noisy = variant("noisy", 90, 360, metrics={"noise_pct": 300.0})
    ranking = ranking_of(tmp_path, variant("a", 50, 200), variant("b", 70, 280), noisy)
    assert places(ranking) == [("a", 1), ("b", 2), ("noisy", 2)]


def test_leaders_that_dropped_out_are_told_apart_by_their_own_rounds(tmp_path):
    known = {"bench": "op", "rounds": 3, "verdict": "inconclusive", "scatter": 1.04, "spread": 2}
    leaders = [Leader(variant="a", speedup=0.8, **known), Leader(variant="b", speedup=1, **known)]
    assert places(ranking_of(tmp_path, variant("a", 80, 320), variant("b", 99, 400), leaders=leaders)) == [
        ("b", 1),
        ("a", 2),
    ]


def test_a_case_that_all_variants_skip_is_asked_of_none(tmp_path):
    ranking = ranking_of(tmp_path, variant("a", 50, "skipped"), ref=(100, "skipped"))
    assert (ranking.candidates[0].standing, ranking.candidates[0].speedup) == ("right", pytest.approx(2))


def test_fast_p_over_several_benchmarks_counts_each_as_one_problem(tmp_path):
    easy = [*variant("ref", 100), *variant("a", 40)]
    hard = [one for name in "bcd" for one in variant(name, "wrong", bench="hard")]
    run = make_run(tmp_path, [*easy, *variant("ref", 100, bench="hard"), *hard])
    assert json.loads(render([run], "ranking"))["fast_p"]["2"] == 0.5


def test_each_job_of_a_sweep_has_its_own_ranking(tmp_path):
    jobs = [({"seed": seed}, [*variant("ref", 100), *variant("a", 50 * seed)]) for seed in (1, 4)]
    runs = make_sweep(tmp_path, jobs)
    assert [ranking.candidates[0].speedup for ranking in rankings_of(runs)] == pytest.approx([2, 0.5])
    assert "op (seed=4): 1 of 1" in render(runs, "table")


def test_a_run_without_candidates_has_no_ranking_to_export(tmp_path):
    with pytest.raises(ConfigError, match="no candidates"):
        render([run_of(tmp_path)], "ranking")


outcomes = st.floats(1, 1000) | st.sampled_from(["wrong", "timeout", "skipped", None])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(1, 1000), outcomes), min_size=1, max_size=8))
def test_no_candidate_stands_below_one_that_is_clearly_worse(tmp_path_factory, figures):
    ranking = ranking_of(tmp_path_factory.mktemp("o"), *(variant(f"c{n}", *two) for n, two in enumerate(figures)))
    means = {f"c{n}": statistics.geometric_mean(two) for n, two in enumerate(figures) if isinstance(two[1], float)}
    ranks = dict(places(ranking))
    assert list(ranks)[: len(means)] == sorted(means, key=list(ranks).index)
    assert {name for name, rank in ranks.items() if rank} == means.keys()
    for name, mean in means.items():
        assert all(ranks[name] < ranks[other] for other in means if means[other] > 1.031 * mean)
        assert all(ranks[name] <= ranks[other] for other in means if means[other] > mean)
    assert ranking.fast_p[0] == len(means) / len(figures)


def claims(generator, speedup, noise):
    """Whether any of three leaders is called faster, if all have this true speed-up and are looked at to the end."""
    test, rounds = leaders_test(3), [result()]
    for _ in range(3):
        old, new = ([generator.lognormvariate(0, noise) / factor for _ in range(24)] for factor in (1, speedup))
        looks = filter(test.looks_at, range(1, 25))
        if any(judge_leader("", "", test, old[:n], new[:n], rounds, rounds).verdict == "faster" for n in looks):
            return True
    return False


def test_equal_leaders_are_seldom_called_faster_and_better_ones_nearly_always():
    generator = random.Random(0)
    assert sum(claims(generator, 1.0, noise=0.3) for _ in range(300)) <= 15
    assert sum(claims(generator, 1.15, noise=0.05) for _ in range(50)) == 50

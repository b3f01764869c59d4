"""`kernrig compare`."""

import json
import random

import pytest

from runner.cli.main import main
from tests.folders import make_run, make_sweep, result


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *words, code=0, **info):
        folders = [make_run(tmp_path, old).path, make_run(tmp_path, new, **info).path]
        assert main(["compare", *map(str, folders), "--json", *words]) == code
        run.printed = capsys.readouterr()
        return [case["verdict"] for case in json.loads(run.printed.out)["cases"]] if code != 2 else run.printed.err

    return run


def rounds(time_us, count, spread=0.002, **fields):
    generator = random.Random(time_us)
    return [result(time_us=time_us * generator.lognormvariate(0, spread), round=n, **fields) for n in range(count)]


def test_a_run_that_has_not_finished_is_named_first(tmp_path, capsys):
    old, new = make_run(tmp_path, [result("a")], status="interrupted"), make_run(tmp_path, [result("a"), result("b")])
    main(["compare", str(old.path), str(new.path)])
    printed = "".join(capsys.readouterr())
    assert "the old run has not finished" in printed and "the new run has not" not in printed


def test_one_round_is_judged_cautiously(compare):
    assert compare(rounds(10, 1), rounds(13, 1)) == ["inconclusive"]
    assert "weaker than `kernrig ab`" in compare.printed.err
    assert compare(rounds(10, 1), rounds(13, 1), "fail_on=inconclusive", code=1) == ["inconclusive"]
    assert compare(rounds(10, 1), rounds(20, 1), code=1) == ["slower"]
    assert json.loads(compare.printed.out)["cases"][0]["ratio"] == pytest.approx(2, rel=0.02)


def test_the_interval_widens_with_the_number_of_cases(compare):
    def width(count):
        sides = ([one for n in range(count) for one in rounds(time_us, 5, axes={"n": n})] for time_us in (10, 10.01))
        compare(*sides)
        first = json.loads(compare.printed.out)["cases"][0]
        return first["high"] - first["low"]

    assert width(30) > 1.25 * width(1)


def test_rounds_sharpen_it(compare):
    assert compare(rounds(10, 5), rounds(11, 5), code=1) == ["slower"]
    assert compare(rounds(10, 5), rounds(11, 5), "--threshold", "20%") == ["same"]
    assert compare(rounds(10, 5), rounds(9, 5)) == ["faster"]
    assert compare(rounds(10, 5), rounds(10.01, 5)) == ["same"]
    assert compare(rounds(10, 5, spread=0.3), rounds(11, 5, spread=0.3)) == ["inconclusive"]


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ([result("b", status="crashed", reason="x")], "failed"),
        ([result("b"), result("b", status="wrong", round=1)], "failed"),
        ([result("b", status="missed")], "failed"),
        ([result("b", status="skipped", device="cuda", reason="no GPU")], "missing"),
        ([], "missing"),
    ],
)
def test_a_case_that_failed_vanished_or_is_skipped_fails(compare, now, verdict):
    assert compare([result("a"), result("b")], [result("a"), *now], code=1) == ["inconclusive", verdict]


def test_a_new_case_passes_but_having_none_in_common_does_not(compare):
    assert compare([result("a")], [result("a"), result("b")]) == ["inconclusive", "new"]
    assert compare([result("a", status="skipped")], [result("b")], code=1) == ["new"]


def test_axes_can_be_ignored_unless_that_confuses_cases(compare):
    old, new = [result(axes={"block": 128})], [result(axes={"block": 256})]
    assert compare(old, new, code=1) == ["missing", "new"]
    assert compare(old, new, "--ignore", "block") == ["inconclusive"]
    assert "cannot be told apart" in compare(old + new, new, "--ignore", "block", code=2)
    assert "Did you mean 'block'" in compare(old, new, "--ignore", "blok", code=2)


def test_the_device_counts_only_where_a_side_has_several(compare):
    first, second = (result(device=f"cuda:{index}") for index in range(2))
    assert len(compare([first], [second])) == 1
    assert compare([first, second], [second], code=1)[0] == "missing"


def test_what_differs_is_listed_and_profile_runs_are_refused(compare):
    old, new = ([result(method={"cache": cache})] for cache in ("cold", "warm"))
    compare(old, new, environment={"versions": {"torch": "2.13"}})
    assert json.loads(compare.printed.out)["differences"] == ["torch: none -> 2.13", "kernel's cache: cold -> warm"]
    assert "profile mode" in compare(old, [result(method={"profile": "nsys"})], code=2)


def test_a_sweep_stands_for_all_its_jobs(tmp_path, capsys):
    for time_us in (10, 30):
        make_sweep(tmp_path, [({"n": n}, [result(axes={"n": n}, time_us=time_us)]) for n in (1, 2)])
    assert main(["compare", min(path.name for path in tmp_path.iterdir()), "latest", f"output_dir={tmp_path}"]) == 1
    assert capsys.readouterr().out.count("slower") == 2


def test_a_small_gain_is_the_same_and_nothing_below_the_threshold_is_called_detectable(compare):
    assert compare(rounds(10, 20, device="cuda:0"), rounds(9.8, 20, device="cuda:0")) == ["same"]
    (case,) = json.loads(compare.printed.out)["cases"]
    assert case["high"] < 1 and case["detectable"] == 0.03


def test_one_noisy_round_is_trusted_less_than_a_quiet_one(compare):
    def sides(noise_pct):
        return ([result(time_us=time_us, metrics={"noise_pct": noise_pct})] for time_us in (10, 20))

    assert compare(*sides(2), code=1) == ["slower"]
    assert compare(*sides(80)) == ["inconclusive"]


def test_a_step_of_one_tick_is_no_verdict(compare):
    def sides(**metrics):
        return (rounds(time_us, 5, 0, device="cuda:0", metrics=metrics) for time_us in (5.12, 6.144))

    assert compare(*sides(), code=1) == ["slower"]
    assert compare(*sides(resolution_us=1.024)) == ["inconclusive"]


def warned(results, code, count=None):
    update = {"warning_codes": [code], "warnings": ["what was seen. What to do"]}
    return [each.model_copy(update=update) for each in results[:count]] + results[count or len(results) :]


@pytest.mark.parametrize(
    ("new_us", "crowded", "count", "verdict"),
    [
        (5, 0, 3, "inconclusive"),
        (5, 0, 2, "faster"),
        (5, 1, 5, "faster"),
        (10.01, 0, 5, "inconclusive"),
        (10.01, 1, 5, "inconclusive"),
        (20, 0, 5, "slower"),
        (20, 1, 5, "slower"),
    ],
)
def test_threads_that_waited_for_a_core_cannot_hide_a_slowdown(compare, new_us, crowded, count, verdict):
    sides = [rounds(time_us, 5, device="cuda:0") for time_us in (10, new_us)]
    sides[crowded] = warned(sides[crowded], "crowded_threads", count)
    assert compare(*sides, code=int(verdict == "slower")) == [verdict]
    assert (f"side {'AB'[crowded]}: what was seen" in compare.printed.out) == (count > 2)


@pytest.mark.parametrize(
    ("code", "verdict"), [("other_stream", "inconclusive"), ("cannot_fail", "inconclusive"), ("shared_gpu", "faster")]
)
def test_a_verdict_repeats_a_warning_that_bears_on_it(compare, code, verdict):
    assert compare(rounds(10, 5), warned(rounds(5, 5), code)) == [verdict]
    assert json.loads(compare.printed.out)["cases"][0]["reason"].startswith("side B: what was seen")

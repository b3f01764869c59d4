"""`kernrig ab`, on real processes."""

import json

import pytest

from runner.errors import ConfigError
from runner.results.folder import open_runs
from tests.tracking.stores import Copy

WORK = """
    import os, time

    def prepare(x):
        with open({log!r}, "a") as file:
            print({side!r}, os.getpid(), x.sum().item(), file=file)
        return lambda: time.sleep({sleep_s})
"""


def test_two_files_and_modules_of_one_name_are_interleaved_and_judged(kernrig):
    log = kernrig.folder / "log"
    for side, sleep_s in (("old", 0.0005), ("new", 0.008)):
        kernrig.write(f"{side}/work.py", WORK.format(log=str(log), side=side, sleep_s=sleep_s))
        kernrig.write(f"{side}/b.yaml", "kind: python\nsetup: work:prepare\ntensors: {x: {shape: [8]}}")
    done = kernrig("ab", "old/b.yaml", "new/b.yaml", "--json", code=1)
    (case,) = json.loads(done.stdout)["cases"]
    assert (case["verdict"], 1 < case["low"] <= case["ratio"] <= case["high"]) == ("slower", True)

    sides, pids, sums = zip(*(line.split() for line in log.read_text().splitlines()[2:]), strict=True)
    assert (len(set(pids)), len(set(sums))) == (2 * case["rounds"], 1)
    assert set(zip(sides[::2], sides[1::2], strict=True)) == {("old", "new"), ("new", "old")}
    runs = open_runs(kernrig.latest)
    assert [len(run.results) for run in runs] == [case["rounds"]] * 2
    assert len({result.method["batch"] for run in runs for result in run.results}) == 1
    assert len(Copy(kernrig.folder / "outputs").runs()) == 2


@pytest.fixture
def sleeper(kernrig):
    return kernrig.write("s.yaml", "kind: python\ncall: time.sleep\naxes: {n: 1, s: 0}\nargs: [s * n]")


def verdicts(capsys):
    return [(case["verdict"], case["rounds"]) for case in json.loads(capsys.readouterr().out)["cases"]]


def test_only_undecided_cases_get_more_rounds_up_to_the_limit(measure, sleeper, capsys):
    measure("ab", "s=0.004", "s=0.00001", sleeper, "n=[0,1]", "--max-rounds", "26", "--threshold", "0", "--json")
    (_, unchanged), changed = verdicts(capsys)
    assert (changed[0], changed[1] <= unchanged <= 26) == ("faster", True)


def test_sides_may_be_settings_and_an_undecided_case_can_fail(measure, sleeper, capsys):
    words = ("ab", "threads=1", "threads=2 env.NCCL_X=1", sleeper, "--max-rounds=2", "--json")
    measure(*words)
    assert verdicts(capsys) == [("inconclusive", 2)]
    measure(*words, "fail_on=[inconclusive]", code=1)


@pytest.mark.parametrize("sides", [("s=0", "s=-1"), ("s=-1", "s=0")])
def test_a_side_that_fails_fails_the_comparison(measure, sleeper, capsys, sides):
    measure("ab", *sides, sleeper, "--json", code=1)
    assert verdicts(capsys) == [("failed", 0)]


def test_two_files_may_differ_in_an_axis_of_one_value(measure, kernrig, sleeper, capsys):
    other = kernrig.write("other.yaml", sleeper.read_text().replace("s: 0", "s: 0.0001"))
    measure("ab", sleeper, other, "n=[1,2]", "--max-rounds=1", "--json")
    assert verdicts(capsys) == [("inconclusive", 1)] * 2


def test_sides_with_nothing_in_common_or_in_profile_mode_are_refused(measure, sleeper):
    with pytest.raises(ConfigError, match="no case in common"):
        measure("ab", "n=[1,2]", "n=[3,4]", sleeper)
    with pytest.raises(ConfigError, match="profile"):
        measure("ab", "n=1", "n=2", sleeper, "--profile")

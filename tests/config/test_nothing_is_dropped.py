"""Whatever a user sets takes effect, is refused, or gets a notice."""

import json
import os
import subprocess

import pytest

from runner.cli.main import find_command
from runner.errors import ConfigError
from runner.results.folder import open_runs
from tests.conftest import COMMAND
from tests.planning import config, jobs, names, plan

VARIANTS = """
bench:
  a:
    kind: python
    call: math.sin
    args: [1]
    variants:
      plain: {}
      own: {call: math.cos, measure: {samples: 7}, kwargs: {k: 1}}
      prepared: {setup: time.time, args: null, kwargs: null}
      kernel: {kind: triton, call: a.b, launch: {grid: 1}}
"""


@pytest.fixture
def variants(kernrig):
    return lambda *words: config(kernrig.write("v.yaml", VARIANTS), *words).bench["a"].variants


@pytest.mark.parametrize("word", ["bench.a.call=math.tan", "bench.a={call: math.tan}"])
def test_the_command_line_beats_a_variants_key(variants, word):
    whole = variants(word)
    assert [(whole[name].call, whole[name].setup) for name in ("plain", "own", "prepared")] == [("math.tan", None)] * 3


def test_it_reaches_into_a_variants_mapping_and_leaves_the_rest(variants):
    own = variants("bench.a.measure.budget=3s", "bench.a.kwargs.j=2")["own"]
    assert (own.measure.samples, own.measure.budget_s, own.kwargs) == (7, 3, {"k": 1, "j": 2})


@pytest.mark.parametrize("order", [1, -1])
def test_an_override_for_one_variant_beats_one_for_all(variants, order):
    whole = variants(*["bench.a.variants.own.call=math.exp", "bench.a.call=math.tan"][::order])
    assert (whole["own"].call, whole["plain"].call) == ("math.exp", "math.tan")


def test_a_path_for_a_variant_is_relative_to_the_working_folder(kernrig, monkeypatch):
    monkeypatch.chdir(kernrig.folder)
    kernrig.write("f.py", "")
    whole = config(kernrig.write("deep/v.yaml", VARIANTS), "bench.a.call=f.py:f").bench["a"].variants
    assert whole["own"].call == f"{kernrig.folder}/f.py:f"


def required(kernrig, requirement, *words, **keys):
    keys = {"kind": "python", "call": "time.time", "axes": {"n": "1K", "mode": ["fast"], "dtype": "half"}, **keys}
    return jobs(kernrig.write("r.yaml", json.dumps({**keys, "require": [requirement]})), *words)


@pytest.mark.parametrize(
    ("requirement", "words"),
    [
        ("time_us", "is no condition"),
        ("'time_us < 1'", "is no condition"),
        ("time_us < 1 or 5", "is no condition"),
        ("time_us - 100", "is no condition"),
        ({"that": True}, "is no condition"),
        ({"that": []}, "is no condition"),
        ("time_us != 'x'", "It is a number"),
        ({"where": "mode == 'fast' or 'slow'", "that": "time_us < 1"}, "'slow' alone is no condition"),
        ("time_ms < 1", "Did you mean 'time_us'?"),
        ({"where": "sampels > 1", "that": "time_us < 1"}, "Did you mean 'samples'?"),
        ("counters.l1_hitrate > 1", "Did you mean 'l1_hit_rate'?"),
        ("device_type != 'GPU'", "device_type is never 'GPU'"),
        ({"where": "'CPU' == device_type", "that": "time_us < 1"}, "Did you mean 'cpu'?"),
        ({"where": ["n > 1", "variant in ['mine', 'Other']"], "that": "time_us < 1"}, "Did you mean 'other'?"),
        ({"where": "mode == 'FAST'", "that": "time_us < 1"}, "Did you mean 'fast'?"),
        ({"where": "n == '1K'", "that": "time_us < 1"}, "without quotes"),
        ({"where": "dtype == 'flaot16'", "that": "time_us < 1"}, "Did you mean 'float16'?"),
    ],
)
def test_a_requirement_that_cannot_fail_is_refused(kernrig, requirement, words):
    with pytest.raises(ConfigError) as refusal:
        required(kernrig, requirement, variants={"mine": {}, "other": {}})
    assert words in str(refusal.value)


def test_a_misspelt_objective_is_refused():
    assert config("objective=counters.l1_hit_rate").objective
    with pytest.raises(ConfigError, match="Did you mean 'busbw_gb_s'"):
        config("objective=busbw_gbs")


def test_an_op_must_be_spelt_as_cases_have_it(kernrig):
    requirement = {"where": "op == 'allreduce'", "that": "time_us < 1"}
    with pytest.raises(ConfigError, match="Did you mean 'all_reduce'"):
        required(kernrig, requirement, kind="collective", call=None, axes={"op": "allreduce", "size": 4})


@pytest.mark.parametrize("where", ["variant == 'other'", "mode == 'slow'", "dtype == 'bf16'", "device_type == 'cuda'"])
def test_one_that_another_run_could_meet_is_allowed(kernrig, where):
    requirement = {"where": where, "that": "time_us < 1 if n > 1 else true"}
    assert required(kernrig, requirement, "variant=mine", variants={"mine": {}, "other": {}})


def test_a_list_under_where_means_all_of_it_and_an_idle_requirement_gets_a_notice(measure, kernrig, capsys):
    text = """
        kind: python
        call: time.time
        axes: {n: [1, 2, 3]}
        require:
          - {where: [n > 1, n < 3], that: time_us < 0}
          - {where: n > 1M, that: time_us < 0}
          - {where: n == 3, that: n}
    """
    results = measure(kernrig.write("r.yaml", text), code=1).results
    assert [result.status for result in results] == ["ok", "missed", "missed"]
    assert "no condition" in results[2].reason
    assert capsys.readouterr().err.count("no case has") == 1


def benchmark(kernrig, text):
    return kernrig.write("b.yaml", "kind: python\ncall: builtins.print\n" + text)


@pytest.mark.parametrize(
    ("text", "words", "values"),
    [
        ('axes: {v: ["3.10", "3.1", "007", "12e3"]}', (), ["3.10", "3.1", "007", "12e3"]),
        ('x-v: &v ["3.9", "3.10"]\naxes: {v: *v}', (), ["3.9", "3.10"]),
        ('points: [{v: "3.1"}, {v: "3.10"}]', (), ["3.1", "3.10"]),
        ('points: [{v: "3.1"}, {v: "3.10"}]', ("v=3.10",), ["3.10"]),
        ('axes: {v: ["3.10"]}', ("v=[3.9,3.10]",), ["3.9", "3.10"]),
        ("axes: {v: 1}", ("v=['3.1','3.10']",), ["3.1", "3.10"]),
        ('axes: {v: ["1024", "1e6", "1MiB", "0.5"]}', (), [1024, 10**6, 2**20, 0.5]),
        ("axes: {v: [0.10, 0.20]}", (), [0.1, 0.2]),
    ],
)
def test_quoted_text_that_a_number_would_change_stays_text(kernrig, text, words, values):
    assert [case.values["v"] for case in plan(benchmark(kernrig, text), *words)] == values


@pytest.mark.parametrize(
    ("text", "words", "cases", "notice"),
    [
        ("axes: {n: [1K, 1024]}", (), 1, "1K and 1024 are one number"),
        ("points: [{n: 1K}, {n: 2}, {n: 1024}]", (), 2, "row 3 has the values of row 1"),
        ("points: [{n: 1}, {n: 2}]", ("n=[1,3]",), 1, "no row of `points` has n=3"),
        ("points: [{n: 1}, {n: 2}]", ("n=1..8",), 2, None),
        ("tensors: {x: {shape: 1, fill: ones, high: 5}}", (), 1, "`high` does nothing with fill: ones"),
    ],
)
def test_what_has_no_effect_gets_a_notice(kernrig, text, words, cases, notice):
    (job,) = jobs(file := benchmark(kernrig, text), *words)
    assert len(names(file, *words)) == cases
    assert [notice in text for text in job.notices] == [True] if notice else job.notices == ()


def test_shared_memory_for_triton_gets_a_notice(kernrig):
    (job,) = jobs(kernrig.write("t.yaml", "{kind: triton, call: a.b, launch: {grid: 1, shared: 64}}"))
    assert ["`shared` has no effect" in notice for notice in job.notices] == [True]


def test_high_bounds_a_uniform_fill(measure, kernrig):
    text = """
        kind: python
        call: torch.max
        tensors: {x: {shape: [100000], fill: uniform, high: 2.5}}
        args: [x]
        check: {expect: {result: 2.5}, rtol: 0.1%}
    """
    assert measure(kernrig.write("u.yaml", text)).results[0].checked


@pytest.mark.parametrize("name", ["outputs", "runs"])
def test_any_output_dir_in_a_file_is_relative_to_it(kernrig, name):
    assert config(kernrig.write("deep/b.yaml", f"output_dir: {name}")).output_dir == str(kernrig.folder / "deep" / name)
    assert config(kernrig.write("deep/c.yaml", "seed: 1")).output_dir == os.path.abspath("outputs")


@pytest.mark.parametrize(
    "words",
    [
        ("bench.x.kind=python", "bench.x.call=time.time"),
        ("bench.x={kind: python, call: time.time}",),
        ("bench={x: {kind: python, call: time.time}}",),
    ],
)
def test_a_benchmark_made_of_overrides_runs_alone(words):
    assert list(config(*words).bench) == ["x"]
    assert {"x", "copy"} <= config(*words, "bench.copy.check=false").bench.keys()


@pytest.mark.parametrize("flag", ["-cd", "-cn", "--config-name", "--max-rounds", "-o"])
def test_a_flag_and_its_value_may_stand_before_the_command(flag):
    module, rest = find_command([flag, "x", "plan"])
    assert (module.__name__, rest) == ("runner.cli.plan", [flag, "x"])


@pytest.mark.parametrize(("redirection", "code"), [(">/dev/full", 1), (">&-", 0), (">&- 2>&-", 0)])
def test_a_full_or_closed_stdout_gives_no_traceback(redirection, code):
    done = subprocess.run(["sh", "-c", f'"$@" list {redirection}', "sh", *COMMAND], capture_output=True, text=True)
    assert done.returncode == code
    assert done.stderr == ("kernrig: error: cannot write to stdout: No space left on device\n" if code else "")


@pytest.mark.parametrize(
    ("text", "words", "budget_s"),
    [
        ("", (), 0.05),
        ("", ("measure.budget=1s",), 1),
        ("", ("measure={budget: 1s}",), 1),
        ("x-m: &m {budget: 1s}\nmeasure: *m", (), 1),
        ("variants: {one: {measure: {budget: 1s}}}", (), 1),
    ],
)
def test_ab_keeps_a_budget_that_was_set_and_stores_what_it_used(measure, kernrig, text, words, budget_s):
    file = benchmark(kernrig, text)
    measure("ab", "seed=0", "seed=0", file, *words, "measure.samples=3", "--max-rounds=1", quick=False)
    for run in open_runs(kernrig.latest):
        stored = run.info.config["bench"]["b"]["measure"]
        assert (stored["budget"], stored["warmup"]) == (budget_s, "0.01s")


def test_in_ab_rounds_is_the_fewest_before_a_verdict(measure, kernrig, capsys):
    file = kernrig.write("s.yaml", "{kind: python, call: time.sleep, axes: {s: 0}, args: [s]}")
    measure("ab", "s=0.002", "s=0", file, "rounds=14", "--json")
    assert json.loads(capsys.readouterr().out)["cases"][0]["rounds"] == 14
    measure("ab", "s=0", "s=0", file, "rounds=14", "--max-rounds=1")
    assert "rounds is 14, but the first verdict comes after 1" in capsys.readouterr().err

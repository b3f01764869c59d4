"""A swept value that names a case is the value that the case got."""

import itertools

import pytest

from runner.errors import ConfigError
from tests.planning import jobs, names, plan

FILE = """
bench:
  p:
    kind: python
    call: time.time
    args: [0]
    kwargs: {p: 0}
    axes: {n: 0}
    variants: {a: {}, b: {kwargs: {p: 0}}}
  q: {kind: python, call: time.time, axes: {n: 0}}
"""
# Each swept key, with where a variant of `p` holds it.
SWEPT = {
    "bench.p.kwargs.p": lambda whole: whole.kwargs.get("p"),
    "bench.p.args.0": lambda whole: whole.args[0],
    "env.A": lambda whole: whole.env.get("A"),
    "threads": lambda whole: whole.threads,
    "measure.samples": lambda whole: whole.measure.samples,
}
RIVALS = [
    "bench.p.kwargs={p:3}",
    "bench.p={kwargs:{p:3}}",
    "bench.p.kwargs=null",
    "~bench.p.kwargs",
    "bench.p.variants.a.kwargs.p=3",
    "bench.p.variants.b.kwargs.p=3",
    "bench.p.args=[3]",
    "bench.p.variants.a.args.0=3",
    "bench.p.env.A=3",
    "env={A:3}",
    "bench.p.threads=1",
    "measure={samples:3}",
    "bench.p.measure.samples=3",
]


@pytest.fixture
def file(kernrig):
    return kernrig.write("two.yaml", FILE)


@pytest.mark.parametrize("key", SWEPT)
def test_a_sweep_is_refused_or_its_names_are_true(file, key):
    accepted = 0
    for rival, order in itertools.product(RIVALS, (1, -1)):
        words = [f"{key}=1,2", rival][::order]
        try:
            made = jobs(file, *words, multirun=True)
        except ConfigError as refusal:
            assert "would cancel the sweep" in str(refusal)
            continue
        accepted += 1
        for job in made:
            (value,) = job.swept.values()
            got = [str(SWEPT[key](whole)) for whole in job.config.bench["p"].variants.values()]
            assert got == [str(value)] * 2, words
    assert accepted >= len(RIVALS)


@pytest.mark.parametrize(
    "words",
    [
        ("bench.p.kwargs={p:3}", "bench.p.kwargs.p=1,2"),
        ("bench.p.args=[3]", "bench.p.args.0=1,2"),
        ("bench.p.threads=1,2", "threads=1"),
        ("measure={samples:1},{samples:2}", "measure.batch=2"),
    ],
)
def test_a_sweep_that_wins_is_not_refused(file, words):
    assert len(jobs(file, *words, multirun=True)) == 2


@pytest.mark.parametrize(
    "words",
    [
        ("bench.p.args=[1],[2]", "bench.p.args.0=3"),
        ("bench.p.args=[1],[2]", "bench.p.variants.a.args.0=3"),
        ("seed=1,2", "~seed"),
        ("x-a.b=1,2", "x-a={b:3}"),
        ("n=1,2", "bench.p.axes.n=3", "bench.q.axes.n=3"),
        ("bench.p.variants.a.threads=1,2", "threads=3"),
    ],
)
def test_other_ways_to_cancel_a_sweep(file, words):
    with pytest.raises(ConfigError, match="would cancel the sweep"):
        jobs(file, *words, multirun=True)


def test_a_sweep_that_a_file_declares_is_not_cancelled_either(kernrig):
    file = kernrig.write("s.yaml", FILE + "hydra: {mode: MULTIRUN, sweeper: {params: {bench.p.kwargs.p: '1,2'}}}")
    with pytest.raises(ConfigError, match="would cancel the sweep"):
        jobs(file, "bench.p.kwargs={p:3}")
    assert len(jobs(file, "bench.p.kwargs.p=3")) == 1


def test_a_sweep_that_reaches_no_variant_is_refused(file):
    with pytest.raises(ConfigError, match="reaches none of the variants"):
        jobs(file, "bench.p.variants.a.threads=1,2", "variant=b", multirun=True)


def test_one_benchmark_may_pin_a_swept_axis_since_its_cases_show_their_own(file):
    cases = plan(file, "n=1,2", "bench.p.axes.n=3", multirun=True)
    assert {(case.bench, case.values["n"]) for case in cases} == {("p", 3), ("q", 1), ("q", 2)}


@pytest.mark.parametrize("text", ['"3.10","3.9"', "'3.9','3.10',4", '"1","2"', '"007","8"', "3.10,3.9"])
@pytest.mark.parametrize("key", ["n", "bench.q.axes.n"])
def test_values_mean_the_same_with_and_without_a_sweep(file, key, text):
    def values(word, multirun):
        return [repr(case.values["n"]) for case in plan(file, "bench=q", word, multirun=multirun)]

    assert values(f"{key}={text}", True) == values(f"{key}={text}", False)
    assert names(file, "bench=q", f"n={text}", multirun=True) == names(file, "bench=q", f"n={text}")


@pytest.mark.parametrize("text", ['choice("3.10","3.9")', '["3.10"],["3.9"]'])
def test_quoted_numbers_are_text_in_any_spelling_of_a_sweep(file, text):
    assert [case.values["n"] for case in plan(file, "bench=q", f"n={text}", multirun=True)] == ["3.10", "3.9"]


def test_a_function_gives_booleans_as_a_plain_sweep_does(file):
    made = jobs(file, "bench.p.kwargs.p=choice(true,false)", multirun=True)
    assert [job.config.bench["p"].kwargs["p"] for job in made] == [True, False]

"""Arguments of different reach that set one thing: the same one wins in any order, and never in silence."""

import pytest

from tests.planning import jobs

FILE = """
bench:
  b: {kind: python, call: time.time, axes: {n: 0, m: 0}, measure: {samples: 7}, variants: {v: {}, w: {}}}
  c: {kind: collective, op: all_reduce, size: 1KiB, axes: {n: 0}}
"""


@pytest.fixture
def job(kernrig):
    return lambda *words: jobs(kernrig.write("two.yaml", FILE), *words)[0]


def value(job, path):
    bench, *keys = path.split(".")
    node = job.config.bench[bench]
    for key in keys:
        node = node[key] if isinstance(node, dict) else getattr(node, key)
    return node


@pytest.mark.parametrize(
    ("earlier", "later", "path", "kept", "whose"),
    [
        ("bench.b.axes.n=1", "n=2", "b.axes.n", 1, "b"),
        ("bench.b.axes={n: 1}", "axes.n=2", "b.axes.n", 1, "b"),
        ("bench.b.measure.samples=1", "measure.samples=2", "b.measure.samples", 1, "b"),
        ("bench.c.threads=1", "threads=2", "c.threads", 1, "c"),
        ("bench.c.env.A=1", "env.A=2", "c.env.A", "1", "c"),
        ("n=1", "bench.c={axes: {n: 2}}", "c.axes.n", 1, "c"),
        ("size=64", "bench.c.size=128", "c.axes.size", 64, "c"),
        ("bench.c.axes.size=64", "bench.c.size=128", "c.axes.size", 64, "c"),
        ("n=1", "bench.b.variants.v.axes.n=2", "b.variants.v.axes.n", 1, "the variant v of b"),
        (
            "bench.b.variants.v.call=os.getpid",
            "bench.b.call=os.getcwd",
            "b.variants.v.call",
            "os.getpid",
            "the variant v of b",
        ),
    ],
)
def test_a_later_argument_that_loses_gets_a_notice(job, earlier, later, path, kept, whose):
    made = job(earlier, later)
    assert value(made, path) == kept
    assert made.notices == (f"argument {later} does not apply to {whose}, because {earlier} beats it in either order",)
    turned = job(later, earlier)
    assert value(turned, path) == kept
    assert turned.notices == ()


@pytest.mark.parametrize(
    "words",
    [
        ("bench.b.axes.m=1", "n=2"),
        ("bench.b.axes.n=2", "n=2"),
        ("n=1", "n=2"),
        ("bench.c.axes.n=1", "bench.c={axes: {n: 2}}"),
        ("bench.b.variants.v={call: os.getpid}", "bench.b.call=os.getcwd"),
    ],
)
def test_arguments_that_do_not_clash_get_none(job, words):
    assert job(*words).notices == ()


def test_an_argument_that_is_repeated_counts_where_it_stands_last(job):
    (notice,) = job("n=3", "bench.b.axes.n=1", "n=2").notices
    assert notice.startswith("argument n=2 does not apply to b")


def test_a_mapping_beats_others_only_with_the_keys_that_it_has(job):
    assert job("n=2", "bench.b.axes={m: 1}").config.bench["b"].axes == {"n": 2, "m": 1}
    measure = job("measure={budget: 3s}").config.bench["b"].measure
    assert (measure.budget_s, measure.samples) == (3, 7)

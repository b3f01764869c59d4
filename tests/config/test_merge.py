"""The deep merge: an argument sets only the keys that it has, and gives what Hydra gives."""

import json
import random

import hydra
import pytest
from hydra.errors import HydraException
from omegaconf import OmegaConf

from runner.config.compose import Composer
from runner.config.overrides import read_value, split_word
from runner.config.request import Request
from runner.config.stored import as_yaml, dump_config, repeatable
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from tests.planning import config, jobs, names, plan

TENSORS = "{x: {shape: [8], dtype: float16}, y: {shape: [2]}}"
FILE = f"""
x-tensors: {TENSORS}
bench:
  t:
    kind: python
    call: torch.sum
    axes: {{n: 1, m: 2, k: '${{.n}}', about: '${{..description}}'}}
    description: sums
    tensors: {TENSORS}
    variants:
      inherits: {{}}
      own: {{tensors: {TENSORS}}}
      refers: {{tensors: '${{x-tensors}}'}}
"""
LABELS = ("inherits", "own", "refers")
Y = ([2], None)


@pytest.fixture
def variants(kernrig):
    return lambda *words: config(kernrig.write("t.yaml", FILE), *words).bench["t"].variants


def tensors(variant):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in variant.tensors.items()}


@pytest.mark.parametrize(
    "word",
    [
        "bench.t.tensors.x.shape=[64]",
        "bench.t.tensors.x.shape.0=64",
        "bench.t.tensors.x={shape:[64]}",
        "bench.t.tensors={x:{shape:[64]}}",
        "bench.t={tensors:{x:{shape:[64]}}}",
        "bench={t:{tensors:{x:{shape:[64]}}}}",
    ],
)
def test_a_mapping_sets_only_the_keys_that_it_has_at_every_depth(variants, word):
    assert [tensors(variant) for variant in variants(word).values()] == [{"x": ([64], "float16"), "y": Y}] * 3


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("rest", [".tensors.x.shape=[64]", ".tensors={x:{shape:[64]}}", "={tensors:{x:{shape:[64]}}}"])
def test_so_does_an_argument_for_one_variant(variants, label, rest):
    for other, variant in variants(f"bench.t.variants.{label}{rest}").items():
        assert tensors(variant) == {"x": ([64 if other == label else 8], "float16"), "y": Y}


def test_what_a_variant_inherits_still_refers_to_what_it_did(variants):
    assert variants("bench.t.variants.inherits.axes.n=5")["inherits"].axes == {"n": 5, "m": 2, "k": 5, "about": "sums"}
    changed = variants("bench.t.variants.refers.tensors.x.shape=[64]", "x-tensors.x.dtype=int8")
    assert tensors(changed["refers"])["x"] == ([64], "int8")


def test_an_argument_reaches_a_variant_that_is_a_reference(kernrig):
    text = "x-v: {code: 'k ${n}', entry: old}\nkind: cuda\nlaunch: {grid: 1, block: 1}\nvariants: {v: '${x-v}'}"
    variant = config(kernrig.write("b.yaml", text), "bench.b.entry=new").bench["b"].variants["v"]
    assert (variant.entry, variant.code) == ("new", "k ${n}")


def test_two_mappings_for_one_key_both_count(variants):
    measure = variants("measure={samples: 3}", "measure={budget: 4s}")["own"].measure
    assert (measure.samples, measure.budget_s) == (3, 4)


@pytest.mark.parametrize("multirun", [False, True])
@pytest.mark.parametrize("first", ["bench.t.tensors=null", "~bench.t.tensors"])
def test_a_mapping_replaces_a_key_that_was_first_emptied(kernrig, first, multirun):
    file = kernrig.write("t.yaml", FILE)
    bench = config(file, first, "bench.t.tensors={x:{shape:[64]}}", multirun=multirun).bench["t"]
    assert [tensors(variant) for variant in bench.variants.values()] == [{"x": ([64], None)}] * 3


@pytest.mark.parametrize("label", LABELS)
def test_null_does_that_for_one_variant_too(variants, label):
    key = f"bench.t.variants.{label}.tensors"
    assert tensors(variants(f"{key}=null", f"{key}={{x:{{shape:[64]}}}}")[label]) == {"x": ([64], None)}


def test_a_new_variant_replaces_keys_as_one_in_a_file_does(variants):
    assert tensors(variants("bench.t.variants.new={tensors:{z:{shape:[1]}}}")["new"]) == {"z": ([1], None)}


def test_files_are_merged_as_hydra_merges_them(kernrig):
    kernrig.write("base.yaml", "x-m: {samples: 3, batch: 2}\nmeasure: ${x-m}\nseed: 4")
    merged = config(kernrig.write("top.yaml", "defaults: [base]\nmeasure: {batch: 5}\nseed: ???"), "bench=barrier")
    assert (merged.measure.samples, merged.measure.batch, merged.seed) == (3, 5, 4)


def test_a_problem_is_placed_in_the_layer_that_set_the_key(kernrig):
    file = kernrig.write("c.yaml", "kind: collective\nop: all_reduce\nsize: 64\nmeasure: {cache: cold}")
    with pytest.raises(ConfigError, match=r"^argument bench\.c\.size=big: 'big' is not a number"):
        config(file, "bench.c.size=big")
    with pytest.raises(ConfigError, match=r"^argument measure=\{batch: 2\}: measure\.batch: a cold cache"):
        config(file, "measure={batch: 2}")


def test_a_setting_that_a_variant_replaces_away_is_not_set_in_it(kernrig):
    text = "kind: python\ncall: time.time\nmeasure: {budget: 1s}\nvariants: {a: {}, b: {measure: {samples: 3}}}"
    (job,) = jobs(kernrig.write("s.yaml", text))
    assert [job.origins.is_set_in("s", label, ("measure", "budget")) for label in "ab"] == [True, False]


def test_how_a_text_was_written_does_not_leak_into_other_text(kernrig):
    text = 'kind: python\ncall: time.time\naxes: {v: "3.10"}\ndescription: v${.axes.v} ${env.A}'
    first, _ = jobs(kernrig.write("b.yaml", text), "env.A='${a}',b", multirun=True)
    assert (first.config.bench["b"].description, first.swept) == ("v3.10 ${a}", {"A": "${a}"})


PRINT = "kind: python\ncall: builtins.print\n"


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("axes: {causal: [yes, no]}", (), "b.yaml:3: bench.b.axes.causal: no could be false, or text"),
        ("axes: {causal: [On, Off]}", (), "Off could be false"),
        ("axes: {causal: [true, no]}", (), "no could be false"),
        ("axes: {causal: yes}", (), "yes could be true"),
        ("x-c: [yes, no]\naxes: {causal: '${x-c}'}", (), "no could be false"),
        ("points: [{causal: yes}, {causal: no}]", (), "no could be false"),
        ("axes: {causal: [true, false]}", ("causal=no",), "argument causal=no: no could be false"),
        ("axes: {causal: [true, false]}", ("bench.b.axes={causal: off}",), "off could be false"),
    ],
)
def test_a_bare_yes_or_no_on_an_axis_is_refused(kernrig, text, words, cause):
    with pytest.raises(ConfigError, match=cause):
        config(kernrig.write("b.yaml", PRINT + text), *words)


@pytest.mark.parametrize(
    ("text", "words", "values"),
    [
        ("axes: {mode: ['yes', \"no\"]}", (), ["yes", "no"]),
        ("axes: {mode: [on, off, auto]}", (), ["on", "off", "auto"]),
        ("axes: {mode: ['on', 'off']}", ("mode=off",), ["off"]),
        ("axes: {mode: fast}", ("bench.b.axes.mode=off",), ["off"]),
        ("axes: {mode: 1}", ("mode='no'",), ["no"]),
        ("env: {mode: [on, off]}", (), ["on", "off"]),
    ],
)
def test_it_is_text_in_quotes_or_beside_other_text_and_stays_so_in_a_stored_config(kernrig, text, words, values):
    file = kernrig.write("b.yaml", PRINT + text)
    assert [case.values["mode"] for case in plan(file, *words)] == values
    stored = kernrig.write("stored.yaml", as_yaml(repeatable(dump_config(config(file, *words)))))
    assert names(stored) == names(file, *words)


def test_a_programs_own_text_and_a_kinds_own_flag_are_not_refused():
    assert config("bench=all_reduce", "overlap=no").bench["all_reduce"].axes["overlap"] == "no"
    data = {"bench": {"b": {"kind": "python", "call": "time.time", "axes": {"mode": ("on", "off")}}}}
    assert Jobs(Request(data=data)).expand()[0].config.bench["b"].axes == {"mode": ["on", "off"]}


NAMES = "abc"


def random_value(rng, depth):
    """Mostly mappings with few names, so that two values overlap at several levels."""
    if depth and rng.random() < 0.7:
        return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.choice([0, 1, 2, 2, 2, 3]))}
    if depth and rng.random() < 0.5:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([1, 2, -3, 0.5, "text", "other", True, False, None])


def random_word(rng, data):
    """An override, mostly of a key that is there."""
    key = []
    while not key or (len(key) < 4 and rng.random() < 0.4):
        if isinstance(data, list) and data:
            key.append(rng.randrange(len(data)))
            data = data[key[-1]]
        else:
            key.append(rng.choice(NAMES))
            data = data.get(key[-1]) if isinstance(data, dict) else None
    name = ".".join(map(str, ["x-data", *key]))
    prefix = rng.choice(["", "+", "++", "++", "~"])
    value = random_value(rng, 3)
    if isinstance(data, dict) and rng.random() < 0.7:  # a mapping over a mapping is where merges differ
        value = {inner: random_value(rng, 2) for inner in NAMES}
    return f"~{name}" if prefix == "~" else f"{prefix}{name}=" + json.dumps(value).replace('"', "")


@pytest.mark.parametrize("seed", range(5))
def test_overrides_of_plain_values_give_what_hydra_gives(tmp_path, seed):
    """kernrig also takes words that Hydra refuses, such as a new key without `+`, so those are left out."""
    rng = random.Random(seed)
    written = {name: random_value(rng, 3) for name in NAMES}
    file = tmp_path / "plain.yaml"
    file.write_text(json.dumps({"x-data": written, "tags": "${x-data}"}))
    composer, words = Composer(file), []
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        expected = written
        while len(words) < 8:
            word = random_word(rng, expected)
            try:
                expected = OmegaConf.to_container(hydra.compose("plain", [*words, word])["x-data"])
            except (HydraException, LookupError, TypeError, ValueError):
                continue
            words.append(word)
            origins, _ = composer.job_config([read_value(split_word(word)) for word in words], 0)
            assert json.dumps(origins.config.value["tags"]) == json.dumps(expected), (written, words)

"""An argument for a benchmark reaches its variants however the file is laid out, or the user is told."""

import itertools

import pytest

from runner.config.stored import as_yaml, dump_config, repeatable
from runner.errors import ConfigError
from tests.planning import config, jobs

KEYS = "args: [1, 2], kwargs: {p: 1}, env: {B: 1}, axes: {n: 1}, measure: {batch: 2}, tensors: {x: {shape: [2]}}"
PYTHON = "kind: python, call: time.time"
LAYOUTS = {
    "inherited": f"{{{PYTHON}, {KEYS}, variants: {{a: {{}}, b: {{call: os.getpid}}}}}}",
    "own keys": f"{{{PYTHON}, variants: {{a: {{{KEYS}}}, b: {{call: os.getpid, {KEYS}}}}}}}",
    "own kinds": f"{{variants: {{a: {{{PYTHON}, {KEYS}}}, b: {{kind: python, call: os.getpid, {KEYS}}}}}}}",
}
WORDS = [
    "bench.v.kwargs.z=9",
    "bench.v.kwargs={p:7}",
    "~bench.v.kwargs.p",
    "bench.v.env.A=9",
    "bench.v.axes.k=3",
    "bench.v.measure.samples=5",
    "bench.v.args.1=5",
    "bench.v.tensors.x.dtype=int8",
    "bench.v.tensors.z.shape=[4]",
    "bench.v={tensors:{x:{dtype:int16}}}",
    "bench.v.call=os.getcwd",
]


def variants(file, *words):
    return dump_config(config(file, *words))["bench"]["v"]["variants"]


@pytest.mark.parametrize("words", [*zip(WORDS), *itertools.pairwise(WORDS)], ids=" ".join)
def test_arguments_do_the_same_in_every_layout_and_in_a_stored_config(kernrig, words):
    files = [kernrig.write(f"{name}/v.yaml", f"bench: {{v: {text}}}") for name, text in LAYOUTS.items()]
    files.append(kernrig.write("stored/v.yaml", as_yaml(repeatable(dump_config(config(files[0]))))))
    folder = "bench.v.folder=."
    expected = variants(files[0], folder, *words)
    assert expected != variants(files[0], folder)
    for file in files:
        assert variants(file, folder, *words) == expected, file
        assert jobs(file, *words)[0].notices == ()


MIXED = """
kind: python
call: time.time
variants:
  none: {kwargs: null}
  kernel: {kind: triton, call: a.b, launch: {grid: 1}, kwargs: {BLOCK: 1}, env: {B: 1}, axes: {n: 1}}
"""


def test_the_keys_that_every_kind_has_reach_a_variant_of_another_kind(kernrig):
    kernel = config(kernrig.write("v.yaml", MIXED), "bench.v.env.A=2", "bench.v.axes.k=3").bench["v"].variants["kernel"]
    assert (set(kernel.env), set(kernel.axes)) == ({"A", "B"}, {"n", "k"})


@pytest.mark.parametrize(
    "words",
    [
        ("bench.v.kwargs.z=9",),
        ("bench.v.module=torch.nn.Identity", "variant=kernel"),
        ("bench.v={threads: 2, module: torch.nn.Identity}", "variant=kernel"),
        ("bench.v.variants.kernel.kwargs.BLOCK=2", "variant=none"),
    ],
)
def test_an_argument_that_reaches_no_variant_gets_a_notice(kernrig, words):
    (job,) = jobs(kernrig.write("v.yaml", MIXED), *words)
    (notice,) = job.notices
    assert notice.startswith(f"argument {words[0]}") and "reaches none of the variants" in notice


@pytest.mark.parametrize("word", ["bench.v.args.0=2", "bench.v.variants.none.args.0=2", "bench.v.call.0=2", "x-a.0=2"])
def test_an_index_needs_a_list(kernrig, word):
    file = kernrig.write("v.yaml", MIXED)
    with pytest.raises(ConfigError, match="the config has no"):
        config(file, word)


def test_a_variant_may_be_called_by_a_number(kernrig):
    file = kernrig.write("v.yaml", f"{{{PYTHON}}}")
    assert list(config(file, "bench.v.variants.128.threads=1").bench["v"].variants) == ["128"]

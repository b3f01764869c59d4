"""A wrong name gets a likely suggestion or none, and never a long list."""

import pytest

from runner.config.benchmark import built_in_specs
from runner.config.hints import _OTHER_WORDS, dotted_keys
from runner.config.schema import Config
from runner.errors import ConfigError, suggest
from tests.planning import jobs

PYTHON = "kind: python\ncall: time.time\n"
CUDA = "kind: cuda\ncode: x\nentry: k\n"
COLLECTIVE = "kind: collective\nop: barrier\n"


def refusal(*words):
    with pytest.raises(ConfigError) as caught:
        jobs(*words)
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "choices", "meant"),
    [
        ("sampels", "samples shared", "'samples'"),
        ("WorldSize", "world_size size", "'world_size'"),
        ("num_threads", "threads trace", "'threads'"),
        ("ops", "op options", "'op'"),
        ("block_size", "block size", "'block'"),
        ("time", "time_us time_min_us time_p95_us host_time_us", "'time_us'"),
        ("norm", "layer_norm rms_norm rotary", "'layer_norm' or 'rms_norm'"),
        ("a.yml", "a.yaml b.yaml", "'a.yaml'"),
    ],
)
def test_a_slip_or_a_part_of_a_name_is_recognised(typed, choices, meant):
    assert suggest(typed, choices.split()) == f"Did you mean {meant}?"


@pytest.mark.parametrize(
    ("typed", "choices"),
    [
        ("python", "options"),
        ("gpu", "cpu"),
        ("int4", "int8"),
        ("m", "n"),
        ("mode", "code"),
        ("all_gather", "all_scatter"),
        ("baseline", "beside"),
        ("", "weight"),
        ("layer", "layer_1 layer_2 layer_3 layer_4"),
    ],
)
def test_a_far_fetched_name_is_not_offered(typed, choices):
    assert suggest(typed, choices.split()) == f"Choose from: {', '.join(choices.split())}."


def test_a_long_list_is_cut_or_gives_way():
    names = [f"w{index:02}" for index in range(50)]
    assert suggest("bias", names).endswith("w08, w09 and 40 more.")
    assert suggest("bias", names, "See the list.") == "See the list."


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (PYTHON + "python: 3", "Did you mean 'runtime.python'? In a file, write `runtime: {python: ...}`."),
        (PYTHON + "warmup: 3", "Did you mean 'measure.warmup'? In a file, write `measure: {warmup: ...}`."),
        (PYTHON + "num_iters: 3", "Did you mean 'measure.samples'? In a file, write `measure: {samples: ...}`."),
        (PYTHON + "measure.samples: 3", "In a file, write `measure: {samples: ...}`."),
        (PYTHON + "measure: {iterations: 3}", "Did you mean 'samples'?"),
        (PYTHON + "measure: {timeout: 3s}", "Move it out of `measure`."),
        (PYTHON + "dtypes: [fp16]", "For an axis, write `axes: {dtype: ...}`."),
        (PYTHON + "gpus: 2", "Did you mean 'device'?"),
        (PYTHON + "tensors: {x: {size: 3}}", "Did you mean 'shape'?"),
        (PYTHON + "require: [{that: time_us < 1, when: true}]", "Did you mean 'where'?"),
        (PYTHON + "variants: {a: {fn: os.getpid}}", "Did you mean 'call'?"),
        (PYTHON + "baseline: a", "docs/keys.md lists every key."),
        (PYTHON + "ops: a", "docs/keys.md lists every key."),
        (PYTHON + "timeout: {total: 1s}", "Choose from: case, init, op."),
        (CUDA + "launch: {grid: 1, blocks: 1}", "Did you mean 'grid'?"),
        (CUDA + "kernel: k", "Did you mean 'entry'?"),
        (COLLECTIVE + "dtypes: [fp16]", "Did you mean 'dtype'?"),
        (COLLECTIVE + "gpus: 8", "Did you mean 'world_size' or 'device'?"),
        ("benchmarks: {}", "Did you mean 'bench'?"),
        (
            "bench: {b: {kind: python, rounds: 2}}",
            "It is a key of the whole run. Give it on the command line, or beside `bench: {NAME: {kind: ...}}`.",
        ),
        (PYTHON + "variant: {a: {}}", "Did you mean 'variants'?"),
        (PYTHON + "inputs: {x: {shape: [2]}}", "To declare a tensor, use `tensors` in place of `inputs`."),
    ],
)
def test_an_unknown_key_in_a_file(kernrig, text, hint):
    assert refusal(kernrig.write("b.yaml", text)).endswith(f"'. {hint}")


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("bench=matmul warmup=3", "Did you mean 'measure.warmup'?"),
        ("bench=matmul iters=3", "Did you mean 'measure.samples'?"),
        ("bench=matmul dtypes=fp16", "Did you mean 'dtype'?"),
        ("bench=matmul gpus=2", "Did you mean 'device'?"),
        ("bench=all_reduce gpus=2", "Did you mean 'world_size'?"),
        ("bench=matmul call=torch.mm", "Did you mean 'bench.NAME.call'?"),
        ("bench=matmul mesure.samples=3", "Did you mean 'measure.samples'?"),
        ("bench=matmul batch_size=3", "The axes are: dtype, n."),
        ("bench=matmul mode=train", "The axes are: dtype, n."),
        ("bench=matmul objective=latency", "docs/results.md lists every metric."),
        ("bench=gemm", "`kernrig list` shows them."),
    ],
)
def test_an_unknown_name_on_the_command_line(words, hint):
    assert refusal(*words.split()).endswith(hint)


def test_other_tools_words_lead_to_keys_that_exist():
    assert _OTHER_WORDS.keys() <= {key for model in (Config, *built_in_specs()) for key in dotted_keys(model)}


@pytest.mark.parametrize("written", ["4...16", "0...256:+64"])
def test_a_third_dot_in_a_range_is_not_taken_for_a_decimal_point(written):
    assert f"Did you mean '{written.replace('...', '..')}'?" in refusal("bench=matmul", f"n={written}")


def test_a_mistyped_function_gets_a_suggestion(measure, kernrig):
    kernrig.write("f.py", "def running(): pass")
    (result,) = measure(kernrig.write("f.yaml", "kind: python\ncall: f.py:runing"), code=1).results
    assert "f.py has no 'runing'. Did you mean 'running'?" in result.reason

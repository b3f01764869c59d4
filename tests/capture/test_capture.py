"""`kernrig capture` from a model to a config that runs, and variants that are checked against it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from runner import api
from tests.conftest import QUICK
from tests.planning import plan

LANGUAGE = "kind: python\nmodule: models.py:Language\ninputs: models.py:tokens\n"
FUNCTION = "kind: python\ntensors: {{x: {{shape: [{}]}}}}\nargs: [x]\ncall: models.py:{}\n"


@pytest.fixture
def capture(kernrig):
    """Capture a config that lies in one folder into another, and give the benchmarks that were written."""

    def run(text, *arguments, code=0):
        shutil.copy(Path(__file__).with_name("models.py"), kernrig.write("code/model.yaml", text).parent)
        words = ["code/model.yaml", "-o", "out/ops.yaml", "--share=100", "threads=1", *QUICK, *arguments]
        run.done = kernrig("capture", *words, code=code)
        return None if code else YAML(typ="safe").load(kernrig.folder / "out/ops.yaml")["bench"]

    return run


def calls_of(bench):
    return [row["calls"] for row in bench["points"]]


def add_variants(kernrig, name, *lines):
    path = kernrig.folder / "out/ops.yaml"
    text = path.read_text()
    (example,) = (line for line in text.splitlines() if line.endswith(f'"mine.py:{name}"}}'))
    path.write_text(text.replace(example, "\n".join(f"      {line}" for line in lines)))


def outcomes(results):
    return {(one["bench"], one["axes"].get("variant"), one["status"], one["checked"]) for one in results}


def test_a_model_becomes_ops_that_run_and_check_a_variant(capture, kernrig):
    benches = capture(LANGUAGE)
    assert sorted(calls_of(benches["linear"])) == [1, 2, 2]  # with a bias and without
    assert calls_of(benches["embedding"]) == [2]  # on other indices each time
    assert not {"view", "transpose", "detach", "dropout", "addmm", "mm"} & benches.keys()
    attention = benches["scaled_dot_product_attention"]
    assert attention["args"] == ["query", "query", "query", "attn_mask"]
    assert attention["points"][0]["query_strides"] == [128, 8, 16, 1]
    file, _, name = attention["tensors"]["attn_mask"]["file"].partition(":")
    assert np.array_equal(np.load(kernrig.folder / "out" / file)[name], np.triu(np.full((8, 8), -np.inf), 1))

    lines = 'right: {call: "../code/models.py:linear"}', 'wrong: {call: "../code/models.py:linear_without_bias"}'
    add_variants(kernrig, "linear", *lines)
    results = kernrig.quick("out/ops.yaml", "bench=[model,linear,embedding,scaled_dot_product_attention]", code=1)
    assert [one["axes"]["has_bias"] for one in results if one["status"] != "ok"] == [True, True]
    assert {one[1:] for one in outcomes(results) if one[1] in ("right", "wrong")} == {
        ("right", "ok", True), ("wrong", "ok", True), ("wrong", "wrong", True)
    }  # fmt: skip
    assert "its parts add up to" in kernrig.last.stdout


@pytest.mark.parametrize("autograd", ["none", pytest.param("backward", marks=pytest.mark.slow), "full"])
def test_classes_are_taken_whole_with_all_their_passes(capture, kernrig, autograd):
    benches = capture(LANGUAGE, "--modules", "Norm,Mlp", f"autograd={autograd}")
    assert calls_of(benches["Norm"]) == calls_of(benches["Mlp"]) == [2]
    assert benches["Norm"]["init"] == [16, 1e-5] and benches["Mlp"].get("autograd", "none") == autograd
    assert not {"rsqrt", "silu", "silu_backward", "addmm", "pow", "mean"} & benches.keys()
    products = {"none": ("linear", 1), "backward": ("mm", 2), "full": ("mm", 3)}[autograd]  # the head's alone
    assert sum(calls_of(benches[products[0]])) == products[1]

    variant = '{}: {{module: "../code/models.py:{}"}}'.format
    add_variants(kernrig, "Norm", variant("right", "FusedNorm"), variant("wrong", "NormWithoutRoot"))
    add_variants(kernrig, "Mlp", variant("right", "MlpBuiltBackwards"), variant("wrong", "MlpWithRelu"))
    assert outcomes(kernrig.quick("out/ops.yaml", "bench=[Norm,Mlp]", "variant=[right,wrong]", code=1)) == {
        (name, *outcome) for name in ("Norm", "Mlp") for outcome in (("right", "ok", True), ("wrong", "wrong", True))
    }


def test_a_module_that_its_constructor_does_not_give_is_left_to_its_ops(capture):
    benches = capture(LANGUAGE + "init: [true]", "--modules=Norm,Mlp,Linear")
    assert calls_of(benches["Norm"]) == calls_of(benches["rsqrt"]) == calls_of(benches["Linear"]) == [1]
    assert "Norm is not taken whole, since its eps is not as its constructor leaves it" in capture.done.stdout
    assert "calls of Linear within Mlp count as a part of that" in capture.done.stdout


def test_a_class_that_is_not_called_is_an_error(capture, kernrig):
    capture(LANGUAGE, "--modules=Nrom", code=1)
    assert "no module of a class 'Nrom'. Did you mean 'Norm'?" in capture.done.stderr
    assert not (kernrig.folder / "out").exists()


@pytest.mark.slow
def test_every_op_of_a_training_step_runs_and_can_be_checked(capture, kernrig):
    benches = capture("kind: python\nsetup: models.py:training_step\ntensors: {x: {shape: [2, 3, 8, 8]}}")
    assert {"convolution_backward", "foreach_addcdiv_", "bernoulli_", "nll_loss_backward"} <= benches.keys()
    assert benches["convolution"]["tensors"]["weight"]["layout"] == "channels_last"
    assert benches["native_batch_norm"]["reset"] == ["running_mean", "running_var"]  # of which its schema says nothing
    assert (
        benches["relu_"]["reset"] == ["self"]
        and "file" in benches["max_pool2d_with_indices_backward"]["tensors"]["indices"]
    )
    path = kernrig.folder / "out/ops.yaml"
    path.write_text(path.read_text().replace("      original: {}", "      original: {}\n      again: {}"))
    results = kernrig.quick(path, "variant=again")
    assert {one["bench"] for one in results} == benches.keys()
    assert [one["case"] for one in results if one["bench"] != "model" and not one["checked"]] == []


def test_values_stay_in_the_domain_of_their_op(capture, kernrig):
    benches = capture(FUNCTION.format("16, 16", "domains"))
    bounds = {name: benches[name]["tensors"]["self"] for name in ("log", "acos", "acosh", "multinomial")}
    assert bounds["log"]["low"] > 0 and bounds["acosh"]["low"] >= 1 and bounds["multinomial"]["low"] >= 0
    assert -1 <= bounds["acos"]["low"] < bounds["acos"]["high"] <= 1
    assert not (kernrig.folder / "out/ops_files").exists()


def test_ops_under_autocast_have_the_dtype_that_they_ran_in(capture):
    assert capture(FUNCTION.format("16, 16", "under_autocast"))["bmm"]["axes"] == {"dtype": "bfloat16"}


def test_an_op_that_works_otherwise_on_weights_is_taken_apart(capture):
    """Without its weight's requires_grad, this `linear` would be a bmm."""
    assert capture(FUNCTION.format("3, 4, 5", "folded")).keys() == {"model", "clone", "mm"}


@pytest.mark.dynamo
def test_custom_ops_and_their_text_run_from_the_config(capture, kernrig):
    benches = capture(FUNCTION.format("4", "with_custom_ops"))
    assert benches["captured_scaled"]["call"] == "../code/models.py:scaled"
    assert benches["captured_double_"]["reset"] == ["x"] and "mul" not in benches
    assert [one["status"] for one in kernrig.quick("out/ops.yaml")] == ["ok"] * 4
    assert benches["captured_with_workspace"]["check"]["ignore"] == ["result 1"]


def test_what_cannot_be_captured_is_named_with_its_share(capture, kernrig):
    assert capture(FUNCTION.format("4, 4", "mostly_elsewhere")).keys() == {"model", "to_sparse"}
    for text in (capture.done.stdout, (kernrig.folder / "out/ops.yaml").read_text()):
        assert "%: matmul, since its argument self is sparse" in text and "% in in_numpy (models.py:" in text


def test_many_rows_get_a_file_and_an_op_that_no_import_gives_is_named(capture, kernrig):
    assert capture(FUNCTION.format("50", "many_shapes"))["neg"]["points"] == "ops_files/neg.jsonl"
    shapes = sorted(case.values["self_shape"] for case in plan(kernrig.folder / "out/ops.yaml", "bench=neg"))
    assert shapes == [(), *((length,) for length in range(1, 50))]
    assert "captured::late, since no import is known to register it" in capture.done.stdout


def test_a_call_without_ops_writes_nothing(capture, kernrig):
    capture(FUNCTION.format("4", "in_numpy"), code=1)
    assert "makes no op that can be captured" in capture.done.stderr and not (kernrig.folder / "out").exists()


def test_a_collective_is_named_and_the_rest_is_captured(capture):
    assert capture(FUNCTION.format("4, 4", "with_collective") + "axes: {world_size: 2}").keys() == {"model", "matmul"}
    assert "c10d::allreduce_, since it is a collective" in capture.done.stdout


def test_by_default_the_small_ops_are_left_out_and_the_api_prints_nothing(measure, kernrig, capfd):
    shutil.copy(Path(__file__).with_name("models.py"), kernrig.folder)
    file = kernrig.write("model.yaml", FUNCTION.format("700, 700", "products"))
    captured = api.capture(api.Request(file, [*QUICK, "threads=1"]), "ops.yaml")
    assert [(op.name, op.calls, op.rows, op.benches) for op in captured.ops[:1]] == [("matmul", 2, 2, ["matmul"])]
    assert {op.name for op in captured.ops if not op.benches} == {"relu", "sum"}
    assert "in 2 ops: " in captured.path.read_text() and capfd.readouterr() == ("", "")


def test_the_whole_call_is_the_one_case_that_was_chosen(capture, kernrig):
    text = """
        bench:
          other: {kind: python, call: time.time}
          model:
            kind: python
            axes: {n: [4, 1K], version: ["3.10", "3.9"], flag: ['no', 'yes'], dims: [[2, 3]]}
            points: [{m: 2, label: a}, {m: 3, label: "\\\\${b}"}]
            env: {MY_TOKEN: hunter2-hunter2, MODE: fast}
            tensors: {x: {shape: [m, n]}}
            args: [x]
            check: {variant: first}
            variants: {first: {call: "models.py:products"}, second: {call: "models.py:products"}}
    """
    capture(text, code=2)
    assert "there are 33: other, " in capture.done.stderr and "as with bench=other" in capture.done.stderr
    chosen = ["bench=model", "n=1K", "version=3.9", "flag='no'", "m=3"]
    capture(text, *chosen, code=2)
    assert "Choose one, as with variant=first" in capture.done.stderr
    capture(text, *chosen, "variant=second")
    (old,), new = (
        plan(kernrig.folder / "code/model.yaml", *chosen, "variant=second"),
        plan(kernrig.folder / "out/ops.yaml"),
    )
    assert (new[0].name, new[0].values, new[0].benchmark.call) == (old.name, old.values, old.benchmark.call)
    assert all(case.env["MODE"] == "fast" and case.benchmark.threads == 1 for case in new)
    assert "env.MY_TOKEN holds a secret" in capture.done.stdout
    assert "hunter2" not in (kernrig.folder / "out/ops.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "arguments", "code", "message"),
    [
        ("{kind: collective, op: barrier, axes: {world_size: 1}}", [], 2, "needs a `python` benchmark"),
        (FUNCTION.format("4", "torch.neg") + "check: {expect: {result: x}}", [], 1, "Its status is wrong"),
        ("{kind: python, call: time.sleep, args: [60]}", ["timeout.case=1s"], 1, "Its status is timeout"),
        (LANGUAGE, ["--share=0.95"], 2, "Write 0.95% if that is meant, or else 95"),
        (LANGUAGE, ["--share=101"], 2, "at most 100%"),
        (LANGUAGE, ["--modules=nn.Linear"], 2, "bare names"),
        (LANGUAGE, ["--profile"], 2, "profile mode"),
    ],
)
def test_refusals(kernrig, text, arguments, code, message):
    shutil.copy(Path(__file__).with_name("models.py"), kernrig.write("model.yaml", text).parent)
    assert message in kernrig("capture", "model.yaml", "-o", "ops.yaml", *arguments, code=code).stderr
    assert not list(kernrig.folder.glob("ops*"))


@pytest.mark.parametrize("taken", ["out/ops.yaml", "out/ops_files/tensors.npz"])
def test_nothing_is_overwritten(capture, kernrig, taken):
    path = kernrig.write(taken, "mine")
    capture(LANGUAGE, code=2)
    assert "capture overwrites nothing" in capture.done.stderr and path.read_text() == "mine"


def test_drawn_values_have_the_scale_and_the_order_of_the_real_ones(capture, kernrig):
    benches = capture(FUNCTION.format("2, 64", "needs_its_values"))
    assert benches["clamp"]["call"] == "torch.clamp"  # as the model has it, and no dearer
    add_variants(kernrig, "clamp", 'mine: {call: "../code/models.py:unclamped"}')
    add_variants(kernrig, "searchsorted", 'mine: {call: "../code/models.py:counted_below"}')
    results = kernrig.quick("out/ops.yaml", "bench=[clamp,searchsorted]", "variant=mine", code=1)
    assert outcomes(results) == {("clamp", "mine", "wrong", True), ("searchsorted", "mine", "ok", True)}


def test_a_workspace_is_not_compared(capture):
    benches = capture("kind: python\nsetup: models.py:recurrent")
    assert benches["mkldnn_rnn_layer"]["check"]["ignore"] == ["result 3"]

"""`module`, `init` and `inputs`."""

import pytest

from runner.errors import ConfigError

PROBLEM = {"init": "@get_init_inputs", "inputs": "@get_inputs"}


def verdicts(results):
    return {name.rpartition("=")[2]: (each.status, each.checked) for name, each in results.items()}


def test_a_reference_class_is_built_from_the_same_seed(run):
    classes = ["Net", "Renamed", "Transposed", "NoNorm"]
    variants = {name: {"module": f"@{name}"} for name in classes}
    results = run(**PROBLEM, variants=variants, check={"reference": "@Net"}, work={"bytes": "nbytes(inputs)"}, code=1)
    assert verdicts(results) == {**dict.fromkeys(classes, ("ok", True)), "NoNorm": ("wrong", True)}
    metrics = results["variant=Net"].metrics
    assert metrics["bandwidth_gb_s"] * metrics["time_us"] * 1e3 == pytest.approx(32 * 8 * 4)


@pytest.mark.parametrize("selected", [[], ["variant=[Renamed,NoNorm]"]])
def test_variants_are_held_against_one_that_need_not_be_measured(run, selected):
    variants = {name: {"module": f"@{name}"} for name in ("Net", "Renamed", "NoNorm")}
    results = run(
        *selected, init={"width": 8}, inputs="@get_inputs", variants=variants, check={"variant": "Net"}, code=1
    )
    expected = {"Renamed": ("ok", True), "NoNorm": ("wrong", True)}
    assert verdicts(results) == expected | ({} if selected else {"Net": ("ok", False)})


def test_a_module_runs_in_eval_mode_without_gradients_unless_asked(run):
    keys = {"module": "@TellsItsMode", "inputs": "@get_inputs", "axes": {"dtype": "bf16"}, "code": 1}
    assert run(**keys)["dtype=bfloat16"].reason == "training False, gradients False, torch.bfloat16"
    (result,) = run("autograd=full", **keys).values()
    assert (result.status, result.reason) == ("skipped", "training True, gradients True, torch.bfloat16")
    assert not result.files


@pytest.mark.parametrize("inputs", ["@get_inputs", "@with_own_seed"])
def test_an_answer_must_follow_the_inputs(run, inputs):
    variants = {name: {"call": f"@{name}"} for name in ("double", "memoised")}
    results = run(inputs=inputs, variants=variants, check={"expect": {"result": "2 * x"}}, code=1)
    assert verdicts(results) == {"double": ("ok", True), "memoised": ("wrong", True)}


def test_code_may_rely_on_what_holds_for_fixed_inputs(run):
    (result,) = run(call="@relies_on_sums_of_one", inputs="@with_own_seed", check={"reference": "@row_sums"}).values()
    assert result.method["held"] == ["x"]


def test_tensors_are_found_inside_one_argument_and_an_empty_one_is_an_output(run):
    variants = {name: {"call": f"@{name}"} for name in ("into_output", "into_new", "returns_its_output")}
    results = run(
        inputs={"call": "@nested", "unpack": False},
        points=[{"size": 100, "seed": 7}],
        variants=variants,
        check={"reference": "@into_output"},
        code=1,
    )
    assert [each.status for each in results.values()] == ["ok", "ok", "wrong"]
    assert all(each.checked and not {"changes_input"} & set(each.warning_codes) for each in results.values())


def test_a_rows_seed_reaches_the_inputs(run):
    results = run(call="@tells_its_input", inputs="@seeded", points=[{"seed": 4242}, {"seed": 5}], code=1)
    assert [each.reason for each in results.values()] == ["4242.0", "5.0"]


def test_reset_reaches_an_argument_by_its_parameters_name(run):
    (result,) = run(
        call="@sorts", inputs="@get_inputs", reset=["x"], check={"expect": {"x": "x.sort().values"}}
    ).values()
    assert result.checked and result.method["batch"] == 1 and "restored" not in result.method
    (result,) = run(call="@sorts", inputs="@get_inputs", reset=["xs"], code=1).values()
    assert "'xs', but the call reaches nothing by that name. Did you mean 'x'?" in result.reason


def test_with_setup_a_reference_gets_what_it_declares(run):
    tensors = {"x": {"shape": [4, "n"]}, "w": {"shape": ["n", 2]}}
    (result,) = run(setup="@setup_product", axes={"n": 8}, tensors=tensors, check={"reference": "@product"}).values()
    assert result.checked and result.method["held"] == ["w"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"module": "@Nett"}, "b.yaml:1: bench.b.module: subjects.py has no 'Nett'. Did you mean 'Net'?"),
        ({"module": "@Net", "inputs": "@nested"}, "nested asks for 'size', which is no axis"),
        ({"module": "@Net", "init": ["width"]}, "unknown name 'width'"),
        ({"module": "@Net", "call": "@double"}, "needs either `call` or `setup` or `module`"),
        ({"call": "@double", "init": [1]}, "`init` is for a `module`"),
        ({"call": "@double", "inputs": "@get_inputs", "args": [1]}, "no `args` beside it"),
        ({"call": "@double", "autograd": "back"}, "Did you mean 'backward'"),
        ({"call": "@double", "check": {"variant": "torch"}}, "there is no variant 'torch'"),
        ({"call": "@double", "autograd": "backward", "measure": {"batch": 4}}, "the batch must be 1"),
    ],
)
def test_what_plan_can_know_is_refused(run, keys, message):
    with pytest.raises(ConfigError) as refusal:
        run(**keys)
    assert message in str(refusal.value)


def test_a_table_is_part_of_the_code_and_weights_of_one_hide_nothing(run):
    variants = {name: {"module": f"@{name}"} for name in ("MaskedLater", "OtherMask", "GainLast", "NoGain")}
    results = run(**PROBLEM, variants=variants, check={"reference": "@Masked", "weights": "shared"}, code=1)
    assert list(verdicts(results).values()) == [("ok", True), ("wrong", True), ("wrong", True), ("ok", False)]
    assert "ignores_weights" in results["variant=NoGain"].warning_codes


def test_code_that_lacks_weights_of_one_is_not_called_checked(run):
    (result,) = run(**PROBLEM, module="@GainLeftOut", check={"reference": "@Masked"}).values()
    assert not result.checked and "lacks_weights" in result.warning_codes


@pytest.mark.dynamo
def test_torchscript_is_checked_with_its_gradients(run):
    variants = {name: {"module": f"@{name}"} for name in ("scripted_net", "Transposed", "NoNorm")}
    keys = {**PROBLEM, "init": {"width": 8}, "autograd": "full"}
    results = run(**keys, variants=variants, check={"reference": "@scripted_net"}, code=1)
    assert [each.status for each in results.values()] == ["ok", "ok", "wrong"]
    assert next(iter(results.values())).checked


@pytest.mark.dynamo
def test_results_are_found_in_dicts_of_any_order_and_in_objects(run):
    variants = {name: {"call": f"@{name}"} for name in ("as_dict_reversed", "with_wrong_field")}
    results = run(inputs="@get_inputs", autograd="full", variants=variants, check={"reference": "@as_dict"}, code=1)
    assert list(verdicts(results).values()) == [("ok", True), ("wrong", True)]


@pytest.mark.parametrize("check", [{"reference": "@Net"}, {"variant": "Renamed"}])
@pytest.mark.dynamo
def test_a_backward_pass_may_not_leave_out_weights_that_the_reference_trains(run, check):
    variants = {name: {"module": f"@{name}"} for name in ("Renamed", "Net", "Frozen", "WithPlainTensors")}
    keys = {**PROBLEM, "autograd": "full", "variants": variants, "check": check}
    results = run("variant=[Net,Frozen,WithPlainTensors]", **keys, code=1)
    assert verdicts(results) == {"Net": ("ok", True), "Frozen": ("wrong", True), "WithPlainTensors": ("ok", False)}
    _, frozen, plain = results.values()
    assert "freeze it in the reference too" in frozen.reason and "lacks_gradient" in plain.warning_codes

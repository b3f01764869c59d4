"""A reference's weights, a function that returns one, and what the check allows a model: ties, autocast and dropout."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

FILE = Path(__file__).with_name("approximations.py")
X = {"tensors": {"x": {"shape": [32, 16]}}, "args": ["x"]}


@pytest.fixture
def run(measure, kernrig):
    """Measures these functions of approximations.py as variants under one key, and gives their results in order."""

    def run(key, names, code=1, **keys):
        variants = {name: {key: f"@{name}"} for name in names.split()}
        text = json.dumps({"kind": "python", **X, "variants": variants, **keys}).replace('"@', f'"{FILE}:')
        return measure(kernrig.write("b.yaml", text), "threads=1", code=code).results

    return run


def is_right(result):
    return result.status == "ok" and result.checked


@pytest.mark.parametrize("check", [{"reference": "@network"}, {"variant": "network"}])
def test_a_reference_keeps_its_weights_and_a_message_says_if_sharing_would_pass(run, check):
    _, permuted, later, ruined = run("module", "network permuted drawn_later ruined", check=check)
    assert is_right(permuted)
    for result in (later, ruined):
        assert result.status == "wrong" and result.reason.endswith("set check.weights: shared")


def test_shared_weights_are_the_codes(run):
    (later,) = run("module", "drawn_later", code=0, check={"reference": "@network", "weights": "shared"})
    assert is_right(later)


def test_sharing_is_not_suggested_where_it_would_not_help(run):
    (result,) = run("module", "drawn_later", check={"reference": "@Tied"})
    assert result.status == "wrong" and "check.weights" not in result.reason


@pytest.mark.parametrize(
    ("key", "name", "reference", "why"),
    [
        ("call", "identity", "network", "the code has no weights"),
        ("module", "network", "identity", "the reference has no weights"),
        ("module", "network", "Tied", "no weights match"),
    ],
)
def test_sharing_nothing_is_an_error(run, key, name, reference, why):
    (result,) = run(key, name, check={"reference": f"@{reference}", "weights": "shared"})
    assert result.status == "error" and why in result.reason


def test_a_cosine_tells_rounded_weights_from_ruined_ones(run):
    quantised, ruined = run("module", "quantised ruined", check={"reference": "@network", "cosine": 0.99})
    assert is_right(quantised) and ruined.status == "wrong"


@pytest.mark.dynamo
def test_a_layer_that_torch_has_quantised_lacks_no_weights(run):
    packed, ruined = run("module", "packed packed_and_ruined", check={"reference": "@with_zero_bias", "cosine": 0.99})
    assert is_right(packed) and ruined.status == "wrong" and "no weights by that name" not in ruined.reason


@pytest.mark.parametrize(("name", "text"), [("cannot_load", "no checkpoint"), ("module_for", "returns a module")])
def test_a_function_that_fails_to_make_the_reference_says_why(run, name, text):
    (result,) = run("module", "network", check={"reference": f"@{name}"})
    assert result.status == "error" and text in result.reason


def test_the_file_of_compare_is_found_beside_the_config_and_recorded(measure, kernrig):
    shutil.copy(FILE, kernrig.write("sub/judges.py", ""))
    check = {"expect": {"result": "x + 0"}, "compare": "judges.py:same_best"}
    finished = measure(
        kernrig.write("sub/b.yaml", json.dumps({"kind": "python", "call": "torch.sinh", **X, "check": check}))
    )
    assert is_right(finished.results[0])
    assert hashlib.sha256(FILE.read_bytes()).hexdigest() in (finished.path / "run.json").read_text()


@pytest.mark.dynamo
def test_gradients_through_a_relu_at_zero_pass_and_a_wrong_one_does_not(run):
    right, wrong = run(
        "module", "TiedInAnotherOrder TiedWithWrongGradient", autograd="full", check={"reference": "@Tied"}
    )
    assert is_right(right), right.reason
    assert wrong.status == "wrong" and ".grad" in wrong.reason


PRODUCT = {"tensors": {"x": {"shape": [32, 64]}, "w": {"shape": [64, 32]}}, "args": ["x", "w"]}


def test_only_what_autocast_lowers_is_judged_at_its_dtype(run):
    names = "under_autocast drops_a_term_under_autocast rounds_beside_autocast casts_by_itself"
    right, *wrong = run("call", names, **PRODUCT, check={"reference": "@projected"})
    assert is_right(right) and right.method["autocast"] == "bfloat16"
    assert [result.status for result in wrong] == ["wrong"] * 3
    assert "of result 1 differ" in wrong[1].reason


def test_code_may_be_more_exact_than_a_reference_under_autocast(run):
    (result,) = run("call", "projected", code=0, **PRODUCT, check={"reference": "@under_autocast"})
    assert is_right(result)


def test_code_that_draws_other_numbers_by_itself_is_told_what_to_set(run):
    (result,) = run("call", "dropout_of_its_own", check={"reference": "@dropout"})
    assert result.status == "wrong" and "check.compare" in result.reason


@pytest.mark.slow
def test_autocast_is_seen_in_compiled_code(run):
    (result,) = run("call", "under_autocast", code=0, **PRODUCT, compile="default", check={"reference": "@projected"})
    assert is_right(result) and result.method["graphs"] == 1 and result.method["autocast"] == "bfloat16"


@pytest.mark.slow
def test_compiled_dropout_is_checked_as_far_as_it_can_be(run):
    names = "dropout unscaled_dropout no_dropout_once_compiled other_power_once_compiled infinite_once_compiled"
    right, *wrong = run("call", names, compile="default", check={"reference": "@dropout"})
    assert (right.status, right.checked) == ("ok", False) and "other_random_numbers" in right.warning_codes
    assert [result.status for result in wrong] == ["wrong"] * 4


@pytest.mark.dynamo
@pytest.mark.parametrize("check", [{}, {"cosine": 0.99}], ids=["default", "cosine"])
def test_a_gradient_that_is_zero_but_for_rounding_need_only_be_as_small(run, check):
    names = "normalised_under_autocast normalised_with_a_bias_gradient"
    right, wrong = run("module", names, autograd="full", check={"reference": "@normalised", **check})
    assert is_right(right), right.reason
    assert wrong.status == "wrong" and "module.0.bias.grad" in wrong.reason


def test_all_ranks_join_the_reference_where_one_needs_other_answers(run):
    keys = {"axes": {"world_size": 2}, "check": {"reference": "@summed_gate"}}
    (result,) = run("call", "summed_gate_by_product", code=0, **keys)
    assert is_right(result) and result.metrics["error_max"] > 0.01


def test_a_reference_may_set_up_an_object_that_is_called(kernrig):
    code = """
        class Step:
            def __init__(self, x):
                self.x = x

            def __call__(self):
                return 2 * self.x

        def step(x):
            return Step(x)

        def plain(x):
            return lambda: x + x
    """
    kernrig.write("o.py", code)
    config = "{kind: python, setup: 'o.py:plain', tensors: {x: {shape: [8]}}, check: {reference: 'o.py:step'}}"
    assert kernrig.quick(kernrig.write("o.yaml", config))[0]["checked"]

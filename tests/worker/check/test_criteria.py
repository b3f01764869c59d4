"""Tolerances by output, `cosine` and `compare`."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.benchmark import parse_benchmark
from runner.errors import BadValue
from tests.support.checking import check_of, inputs_of
from tests.worker.check import approximations

FILE = Path(__file__).with_name("approximations.py")


def outcome(function, reference="identity", x=None, **check):
    """What is wrong with a function of x, or else its warnings."""
    if "compare" in check:
        check["compare"] = f"{FILE}:{check['compare']}"
    if "expect" not in check:
        check["reference"] = f"{FILE}:{reference}"
    inputs = inputs_of({"x": {"shape": [16, 64], **(x or {})}}, check)
    checked = check_of(inputs, lambda: function(inputs.tensors["x"]))
    assert checked.holds == (not checked.failed and not checked.warnings)
    return checked.wrong or [warning.code for warning in checked.warnings]


def one_step_off(x, factor=1):
    codes, scale = approximations.quantise(x)
    codes[0, 0] -= 1 if codes[0, 0] > 0 else -1
    return codes, scale * factor


def test_the_tolerance_that_a_message_names_is_for_that_output_alone():
    assert "set check.tolerances: {result 0: {atol: 1}}" in outcome(one_step_off, "quantise")
    tolerances = {"result 0": {"atol": 1}}
    assert outcome(one_step_off, "quantise", tolerances=tolerances) == []
    assert "result 1 differ" in outcome(lambda x: one_step_off(x, 1.001), "quantise", tolerances=tolerances)


def test_the_narrowest_name_decides_each_of_rtol_and_atol():
    tolerances = {"result 1": {"atol": 0}, "result": {"atol": 1, "rtol": "2 / 1000"}}
    assert outcome(lambda x: one_step_off(x, 1.001), "quantise", tolerances=tolerances) == []
    assert "result 1 differ" in outcome(lambda x: one_step_off(x, 1.003), "quantise", tolerances=tolerances)


def test_a_name_that_fits_no_output_is_an_error_that_lists_them():
    with pytest.raises(BadValue, match="names 'result 2', but what is compared is result 0, result 1"):
        outcome(one_step_off, "quantise", tolerances={"result 2": {"atol": 1}})


@pytest.mark.parametrize("std", [1, 100], ids=["small scale", "large scale"])
def test_a_plain_atol_for_the_codes_does_not_vouch_for_their_scale(std):
    assert outcome(one_step_off, "quantise", {"std": std}, atol=1) == []
    assert outcome(lambda x: one_step_off(x, 1.1), "quantise", {"std": std}, atol=1) == ["loose_check"]


def rounded(x, step=0.1):
    return (x / step).round() * step


@settings(max_examples=10, deadline=None)
@given(st.floats(0.01, 0.5))
def test_the_cosine_that_a_message_names_would_do(step):
    message = outcome(lambda x: rounded(x, step))
    assert outcome(lambda x: rounded(x, step), cosine=message.rpartition("set check.cosine: ")[2]) == []


def test_no_cosine_is_suggested_for_an_answer_that_is_scaled():
    assert "cosine" not in outcome(lambda x: 1.05 * x)


@settings(max_examples=15, deadline=None)
@given(st.floats(0.2, 30), st.sampled_from([-1, 1]), st.sampled_from([1e-200, 1, 1e200]))
def test_a_cosine_does_not_pass_an_answer_that_is_scaled(exponent, sign, std):
    x = {"dtype": "float64", "std": std}
    assert "times the norm" in outcome(lambda x: x * 2 ** (sign * exponent), x=x, cosine=0.99)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (torch.zeros_like, "cosine similarity of 0 "),
        (torch.neg, "cosine similarity of -1 "),
        (lambda x: rounded(x, 1.0), "cosine similarity of 0.9"),
        (lambda x: x.masked_fill(x == x.max(), torch.nan), "NaN"),
        (lambda x: x.masked_fill(x == x.max(), torch.inf), "infinite"),
        (lambda x: x.flatten().clone(), "shape"),
    ],
)
def test_what_a_cosine_refuses(function, problem):
    assert problem in outcome(function, cosine=0.99)


def test_under_a_cosine_what_is_expected_to_be_infinite_or_zero_counts_for_nothing():
    def masked(values, x):
        return values.masked_fill(x > 1, -torch.inf)

    expect = {"result": "x.masked_fill(x > 1, -inf)"}
    assert outcome(lambda x: masked(rounded(x), x), expect=expect, cosine=0.99) == []
    assert "cosine" in outcome(lambda x: masked(x.flip(0), x), expect=expect, cosine=0.99)
    assert outcome(torch.zeros_like, expect={"result": "0 * x"}, cosine=0.99) == ["cannot_fail"]
    assert "cosine" in outcome(torch.clone, expect={"result": "0 * x"}, cosine=0.99)


def test_a_mask_hides_nothing_from_a_cosine():
    expect = {"result": "x.masked_fill(x > 1, -1e9)"}
    assert outcome(lambda x: rounded(x).masked_fill(x > 1, -1e9), expect=expect, cosine=0.99) == []
    assert "cosine" in outcome(lambda x: x.flip(0).masked_fill(x > 1, -1e9), expect=expect, cosine=0.99)


def test_a_cosine_that_a_constant_has_too_proves_nothing():
    assert outcome(lambda x: x.flip(1), x={"mean": 50}, cosine=0.99) == ["loose_check"]


def test_under_a_cosine_indices_stay_exact():
    assert outcome(lambda x: (rounded(x), x.argsort(-1)), "with_ranks", cosine=0.99) == []
    assert "result 1 differ" in outcome(lambda x: (x + 0, x.argsort(-1).clamp(min=1)), "with_ranks", cosine=0.99)
    with pytest.raises(BadValue, match="cosine has nothing to judge"):
        outcome(approximations.ranks, "ranks", cosine=0.99)


@pytest.mark.parametrize("oracle", [{}, {"expect": {"result": "x + 0"}}], ids=["reference", "expect"])
@pytest.mark.parametrize(("name", "detail"), [("same_best", ""), ("asserts_same_best", ": another class")])
def test_a_function_of_the_users_judges_the_answer(name, detail, oracle):
    assert outcome(lambda x: 2 * x, compare=name, **oracle) == []
    assert outcome(torch.neg, compare=name, **oracle) == f"{name} refuses result{detail}"


def test_the_function_gets_copies_of_the_whole_result():
    def halved(x):
        codes, scale = approximations.quantise(x)
        return codes // 2, scale * 2

    assert outcome(halved, "quantise", compare="same_when_scaled") == []
    assert "refuses" in outcome(lambda x: one_step_off(x, 2), "quantise", compare="same_when_scaled")
    assert outcome(lambda x: approximations.Scores(2 * x), "scores", compare="same_scores") == []
    assert outcome(rounded, compare="spoils_its_arguments") == []


def test_the_function_gets_the_names_of_the_case_that_it_has_no_default_for(kernrig):
    kernrig.write(
        "b.yaml",
        f"""
        kind: python
        call: torch.round
        points: [{{limit: 0.5}}, {{limit: 0.1}}]
        tensors: {{x: {{shape: [256]}}}}
        args: [x]
        check: {{expect: {{result: x}}, compare: "{FILE}:within"}}
        """,
    )
    assert [result["status"] for result in kernrig.quick("b.yaml", code=1)] == ["ok", "wrong"]
    with pytest.raises(BadValue, match="compare asks for 'limit', which is no axis"):
        outcome(rounded, compare="within")


def test_the_function_judges_a_tensor_that_is_written():
    tensors = {"x": {"shape": [16, 64]}, "y": {"shape": [16, 64], "fill": "output"}}
    inputs = inputs_of(tensors, {"expect": {"y": "x"}, "compare": f"{FILE}:same_best"})
    x, y = inputs.tensors.values()
    assert check_of(inputs, lambda: y.copy_(2 * x)).holds
    assert check_of(inputs, lambda: y.copy_(-x)).wrong == "same_best refuses y"


def test_a_function_that_gives_no_verdict_checks_nothing():
    assert outcome(torch.neg, compare="forgets_to_return") == ["cannot_fail"]
    with pytest.raises(BadValue, match="must return True, False or None"):
        outcome(torch.neg, compare="returns_the_error")


@pytest.mark.parametrize(
    ("check", "key", "problem"),
    [
        ({"cosine": 0.99, "rtol": 0.1}, "rtol", "`cosine` takes the place of `rtol`"),
        ({"compare": "f.py:f", "atol": 0}, "atol", "`compare` takes the place of `atol`"),
        ({"compare": "f.py:f", "cosine": 0.9}, "cosine", "`compare` takes the place of `cosine`"),
        ({"compare": "f.py:f", "tolerances": {"result 0": {"atol": 1}}}, "tolerances", "judges the whole result"),
        ({"ignore": ["result 0"], "tolerances": {"result 0": {"atol": 1}}}, "tolerances", "under `ignore` too"),
        ({"tolerances": {"result": {}}}, "tolerances", "give `rtol` or `atol`"),
        ({"weights": "shared"}, "weights", "no weights to share"),
    ],
)
def test_keys_that_conflict_are_refused(check, key, problem):
    benchmark = parse_benchmark({"kind": "python", "call": "torch.rand", "check": {"expect": {"result": 1}, **check}})
    ((path, text),) = benchmark.problems()
    assert path[:2] == ("check", key) and problem in text


@pytest.mark.parametrize("cosine", [0, 1, 99, -0.5])
def test_a_cosine_lies_between_zero_and_one(cosine):
    with pytest.raises(ValueError, match="not between 0 and 1"):
        outcome(torch.clone, cosine=cosine)

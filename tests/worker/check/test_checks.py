"""The check passes what is right, and can fail."""

import pytest
import torch

from runner.errors import BadValue
from tests.support.checking import check_of, inputs_of

XY = {"x": {"shape": [1000]}, "y": {"shape": [1000], "fill": "output"}}


def verdict(function, tensors, **check):
    inputs = inputs_of(tensors, check)
    return check_of(inputs, lambda: function(*inputs.tensors.values())).wrong


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_matrix_product_passes_and_one_that_drops_a_term_does_not(dtype):
    tensors = {"a": {"shape": [32, 512], "dtype": dtype}, "b": {"shape": [512, 32], "dtype": dtype}}
    assert verdict(torch.matmul, tensors, expect={"result": "a @ b"}) is None
    assert "differ" in verdict(lambda a, b: a[:, 1:] @ b[1:], tensors, expect={"result": "a @ b"})


def test_a_long_sum_passes_even_where_it_cancels():
    tensors, expect = {"x": {"shape": [2**20]}}, {"result": "x.sum()"}
    inputs = inputs_of(tensors, {"expect": expect})
    x = inputs.tensors["x"]
    x[0] -= x.double().sum()
    inputs.adopt(["x"])
    assert check_of(inputs, lambda: x.view(1024, -1).sum(0).sum()).wrong is None
    assert check_of(inputs, lambda: x[256:].sum()).wrong is not None


def test_a_look_at_the_last_element_that_lacks_memory_is_told_of():
    inputs = inputs_of({"x": {"shape": [2**16], "dtype": "bfloat16"}}, {"expect": {"result": "x.sum()"}})
    x = inputs.tensors["x"]

    def without_the_last(lacks_memory):
        if lacks_memory and x[-1].abs() > 1000:
            raise torch.OutOfMemoryError
        return x[:-1].sum()

    assert "takes no account" in check_of(inputs, lambda: without_the_last(False)).wrong
    inputs.refill()
    assert "for want of memory" in str(check_of(inputs, lambda: without_the_last(True)).warnings)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x, y: y.copy_(2 * x), None),
        (lambda x, y: y[:-1].copy_(2 * x[:-1]), "1 of 1,000 values of y differ: y[999] is nan"),
        (lambda x, y: y.copy_(2.002 * x), "differ"),
        (lambda x, y: y.copy_(x.mul_(2)), None),
        (lambda x, y: y.copy_(2 * x.zero_()), "differ"),
    ],
)
def test_outputs_are_poisoned_and_expectations_use_the_inputs_as_they_were(function, problem):
    found = verdict(function, XY, expect={"y": "2 * x"})
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize(
    ("returned", "problem"), [(None, "result is None"), (torch.zeros(1000, 1), "shape"), (torch.zeros(0), "shape")]
)
def test_a_result_of_the_wrong_form(returned, problem):
    assert problem in verdict(lambda x: returned, {"x": {"shape": [1000], "fill": "zeros"}}, expect={"result": "x"})


def test_several_results_and_exact_integers():
    tensors, expect = {"x": {"shape": [50], "dtype": "int64", "high": 2**62}}, {"result": ["x.min()", "x.max()"]}
    assert verdict(torch.aminmax, tensors, expect=expect) is None
    assert "result 1" in verdict(lambda x: (x.min(), x.max() - 1), tensors, expect=expect)


def test_a_reference_is_compared_by_what_it_returns_or_writes():
    pair = {"y": XY["y"], "x": XY["x"]}
    assert verdict(lambda y, x: y.copy_(x), pair, reference="torch.Tensor.copy_") is None
    assert "y" in verdict(lambda y, x: x, pair, reference="torch.Tensor.copy_")
    assert "differ" in verdict(torch.cos, {"x": XY["x"]}, reference="torch.sin")


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(BadValue, match="could not fail"):
        verdict(lambda x, y: None, XY, expect={"y": "y + x"})
    with pytest.raises(BadValue, match="could not fail"):
        verdict(lambda x: None, {"x": {"shape": [1]}}, reference="builtins.print")


def test_tolerances_can_be_set():
    assert verdict(lambda x, y: y.copy_(1.01 * x), XY, expect={"y": "x"}, rtol="2%") is None
    assert verdict(lambda x, y: y.copy_(x + 1e-6), XY, expect={"y": "x"}, rtol=0, atol=0) is not None


def test_tensors_are_seeded_and_filled_as_asked():
    tensors = {
        "a": {"shape": [4]},
        "b": {"shape": [4], "dtype": "float8_e4m3fn"},
        "c": {"shape": [100], "dtype": "int32", "high": 3},
        "d": {"shape": [2, 2], "fill": "arange", "requires_grad": True},
        "e": {"shape": [], "fill": 2.5},
    }
    first, again, other = (inputs_of(tensors, seed=seed).tensors for seed in (0, 0, 1))
    assert torch.equal(first["a"], again["a"])
    assert not torch.equal(first["a"], other["a"])
    assert first["b"].float().abs().sum() > 0
    assert set(first["c"].tolist()) == {0, 1, 2}
    assert (first["d"].tolist(), first["d"].requires_grad, first["e"].item()) == ([[0, 1], [2, 3]], True, 2.5)


def test_nan_and_infinity_are_right_where_they_are_expected_and_loosen_nothing():
    tensors = {"x": XY["x"]}
    assert verdict(torch.sqrt, tensors, expect={"result": "x.sqrt()"}) is None
    masked = {"result": "x.masked_fill(x > 1, inf)"}
    assert verdict(lambda x: x.masked_fill(x > 1, torch.inf), tensors, expect=masked) is None
    assert "differ" in verdict(lambda x: 2 * x.masked_fill(x > 1, torch.inf), tensors, expect=masked)


def test_only_a_few_values_may_be_off_by_what_their_inputs_allow():
    tensors = {"x": {"shape": [100], "fill": 1000}, "y": {"shape": [100], "fill": 999}}
    assert "differ" in verdict(lambda x, y: x - y + 0.01, tensors, expect={"result": "x - y"})


def test_the_tensors_are_afterwards_as_they_were():
    inputs = inputs_of(XY, {"expect": {"y": "2 * x"}})
    x, y = inputs.tensors.values()
    assert check_of(inputs, lambda: y.copy_(x.mul_(2)), whole=False).wrong is None
    assert torch.equal(x, inputs_of(XY).tensors["x"]) and y.isnan().all()


def test_an_answer_that_an_earlier_call_left_does_not_count():
    inputs = inputs_of(XY, {"expect": {"y": "x"}})
    inputs.tensors["y"].copy_(inputs.tensors["x"])
    assert "is nan" in check_of(inputs, lambda: None).wrong


def test_a_mapping_must_have_the_expected_keys_and_no_others():
    tensors, expect = {"x": XY["x"]}, {"result": {"twice": "2 * x"}}
    assert verdict(lambda x: {"twice": x + x}, tensors, expect=expect) is None
    assert "result more is not in" in verdict(lambda x: {"twice": x + x, "more": x}, tensors, expect=expect)


def test_a_real_result_is_not_a_complex_one():
    assert "real, not complex" in verdict(torch.clone, {"x": XY["x"]}, reference="torch.Tensor.cfloat")

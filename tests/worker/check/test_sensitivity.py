"""Values beyond the tolerance pass where rounding moves the expected ones as far, and nowhere else."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checking import check_of, inputs_of

seeds = st.integers(0, 2**16)


def checked(function, tensors, expression, seed=0, **keys):
    inputs = inputs_of(tensors, {"expect": {"result": expression}, **keys}, seed)
    return check_of(inputs, lambda: function(*inputs.tensors.values()))


def with_ties(count):
    """x, and a y that equals it in its first values but for rounding."""
    return {"x": {"shape": [4096]}, "y": {"value": f"x * (1 + (x.abs().argsort().argsort() < 4096 - {count}) / 2) / 3"}}


def gate(x, y):
    return torch.where(x > 3 * y, x, 0.1 * y)


GATE = "x * (x > 3 * y) + 0.1 * y * (x <= 3 * y)"


@settings(max_examples=10, deadline=None)
@given(seeds, st.integers(8, 32))
def test_a_threshold_may_go_either_way_where_a_value_sits_at_it(seed, count):
    assert checked(gate, with_ties(count), GATE, seed).holds
    assert checked(gate, with_ties(count), GATE, seed, atol=1e-4).wrong


@settings(max_examples=10, deadline=None)
@given(seeds, st.integers(0, 4000))
def test_a_threshold_excuses_no_value_elsewhere(seed, rank):
    def one_is_off(x, y):
        result = gate(x, y)
        result[x.abs().argsort()[rank]] += 0.01
        return result

    assert "differ" in checked(one_is_off, with_ties(32), GATE, seed).wrong


@settings(max_examples=10, deadline=None)
@given(seeds, st.sampled_from(["float16", "bfloat16"]))
def test_terms_that_cancel_may_each_be_rounded(seed, dtype):
    tensors = {name: {"shape": [8192], "dtype": dtype} for name in "abc"}
    tensors["d"] = {"shape": [8192], "dtype": dtype, "value": "b * (1 + c / 8)"}
    expression = "a * b - a * d"
    assert checked(lambda a, b, c, d: a * b - a * d, tensors, expression, seed).holds
    assert checked(lambda a, b, c, d: (a * b - a * d) * 1.05, tensors, expression, seed).wrong
    assert checked(lambda a, b, c, d: a * b - a * d + c.roll(1) / 20, tensors, expression, seed).wrong


def test_an_answer_that_is_mostly_rounding_proves_nothing():
    tensors = {"x": {"shape": [4096], "dtype": "bfloat16", "mean": 20}}
    outcome = checked(lambda x: (x * 1.7).sin(), tensors, "(x * 1.7).sin()")
    assert outcome.holds
    outcome = checked(lambda x: (x * 17.3).sin(), tensors, "(x * 17.3).sin()")
    assert (outcome.wrong, outcome.holds, [warning.code for warning in outcome.warnings]) == (
        None,
        False,
        ["loose_check"],
    )


def test_whole_numbers_are_not_taken_to_be_rounded():
    tensors = {"x": {"shape": [256], "fill": "randint", "dtype": "float32", "low": 1}}
    assert checked(lambda x: x.floor() - (x % 4 == 0).float(), tensors, "x.floor()").wrong


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_coarse_output_is_no_reason_to_round_finer_inputs(dtype):
    tensors = {"x": {"shape": [4096], "std": 30}, "y": {"shape": [4096], "dtype": dtype, "fill": "output"}}
    inputs = inputs_of(tensors, {"expect": {"y": "x.sin()"}})
    x, y = inputs.tensors.values()
    assert check_of(inputs, lambda: y.copy_(x.sin())).holds
    assert check_of(inputs, lambda: y.copy_(x.to(y.dtype).sin())).wrong


def test_code_need_not_overflow_where_the_reference_does():
    reference = f"{Path(__file__).with_name('approximations.py')}:plain_softplus"
    inputs = inputs_of({"x": {"shape": [256], "dtype": "float16", "std": 8}}, {"reference": reference})
    x = inputs.tensors["x"]
    assert check_of(inputs, lambda: torch.nn.functional.softplus(x)).holds
    assert check_of(inputs, lambda: torch.nn.functional.softplus(x).clamp(max=12)).wrong


ATTENTION = """
import torch

class Eager(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        scores = self.q(x) @ self.k(x).mT / 32**0.5
        return scores.softmax(-1, dtype=torch.float32).to(x.dtype) @ self.v(x)

class Fused(Eager):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))
"""


def test_the_gradient_of_a_keys_bias_is_zero_but_for_rounding_even_in_float64(measure, kernrig):
    kernrig.write("m.py", ATTENTION)
    keys = "autograd: full, tensors: {x: {shape: [2, 1, 16, 32]}}, args: [x], check: {reference: 'm.py:Eager'}"
    (result,) = measure(kernrig.write("b.yaml", f"{{kind: python, module: 'm.py:Fused', {keys}}}")).results
    assert result.checked, result.warnings

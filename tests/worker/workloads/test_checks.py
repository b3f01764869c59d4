"""The check passes what is right, and can fail."""

import pytest
import torch

from runner.config.schema import Benchmark
from runner.errors import BadValue
from runner.worker.devices.cpu import CpuDevice
from runner.worker.team import Team
from runner.worker.workloads.base import Context
from runner.worker.workloads.checks import make_check
from runner.worker.workloads.tensors import Inputs

XY = {"x": {"shape": [1000]}, "y": {"shape": [1000], "fill": "output"}}


def inputs_of(tensors, check=None, seed=0):
    benchmark = Benchmark.model_validate({"kind": "python", "tensors": tensors, "args": list(tensors), "check": check})
    return Inputs(Context(benchmark, {}, seed, CpuDevice(), Team()))


def verdict(function, tensors, **check):
    inputs = inputs_of(tensors, check)
    return make_check(inputs, lambda: function(*inputs.tensors.values()))()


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
    assert make_check(inputs, lambda: x.view(1024, -1).sum(0).sum())() is None
    assert make_check(inputs, lambda: x[256:].sum())() is not None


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

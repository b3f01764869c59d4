"""Backward passes and torch.compile."""

from pathlib import Path

import pytest

X = {"tensors": {"x": {"shape": [1000]}}, "args": ["x"]}
PASSES = ["forward", "backward", "full"]


@pytest.mark.parametrize("check", [{"reference": "torch.square"}, {"expect": {"result": "x * x"}}])
@pytest.mark.dynamo
def test_a_wrong_gradient_is_wrong_and_no_gradient_piles_up(run, check):
    variants = {"right": {"call": "@Square.apply"}, "wrong": {"call": "@WrongSquare.apply"}}
    results = run(**X, autograd=PASSES, variants=variants, check=check, code=1)
    assert [each.status for each in results.values()] == ["ok"] * 4 + ["wrong"] * 2
    assert all(each.checked for each in results.values())
    assert "x.grad" in results["autograd=full,variant=wrong"].reason


@pytest.mark.dynamo
def test_the_gradients_of_parameters_are_checked(run):
    variants = {name: {"module": f"@{name}"} for name in ("Reordered", "Renamed", "FrozenWeight")}
    keys = {"init": [8], "inputs": "@get_inputs", "autograd": "backward"}
    *right, wrong = run(**keys, variants=variants, check={"reference": "@Net", "weights": "shared"}, code=1).values()
    assert [(each.status, each.checked) for each in right] == [("ok", True)] * 2
    assert wrong.status == "wrong" and "module.linear.weight.grad" in wrong.reason


@pytest.mark.dynamo
def test_gradients_that_nothing_gives_leave_it_unchecked(run):
    keys = {"module": "torch.nn.LayerNorm", "init": [1000], **X, "autograd": "full"}
    expect = {"result": "(x - x.mean()) / sqrt(x.var(correction=0) + 1e-5)"}
    (result,) = run(**keys, check={"expect": expect}).values()
    assert not result.checked and "unchecked_gradient" in result.warning_codes
    (result,) = run(**keys, check={"expect": expect, "ignore": ["module"]}).values()
    assert result.checked


def test_the_backward_pass_is_timed_alone(run, kernrig):
    kernrig.write(
        "clocked.py",
        """
        import time
        import torch

        def slow_forward(x):
            time.sleep(0.2)
            return x.sin()
        """,
    )
    results = run("measure.samples=1", "measure.warmup=0", **X, call="clocked.py:slow_forward", autograd=PASSES[1:])
    assert results["autograd=backward"].metrics["time_us"] < 200_000 <= results["autograd=full"].metrics["time_us"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"call": "@detached"}, "there is no backward pass"),
        ({"call": "@double", "args": ["x.exp()"]}, "value: x.exp()"),
    ],
)
def test_a_backward_pass_that_is_not_the_codes_is_an_error(run, keys, message):
    (result,) = run(**{**X, **keys}, autograd="backward", code=1).values()
    assert result.status == "error" and message in result.reason


def test_peak_memory_on_the_cpu(run):
    (result,) = run(**X, call="@with_temporary").values()
    assert result.metrics["memory_bytes"] == pytest.approx(17 * 4000, abs=64)


def test_an_axis_of_the_users_own_stays_theirs(run):
    results = run("compile=[5]", call="torch.ones", axes={"compile": 1, "autograd": "backward"}, args=["compile"])
    assert list(results) == ["compile=5,autograd=backward"] and "compile" not in results.popitem()[1].method


@pytest.mark.slow
def test_inductor_compiles_each_case_outside_the_timing(run):
    variants = {
        "eager": {"module": "@Net"},
        "compiled": {"module": "@Net", "compile": "default"},
        "wrong": {"module": "@FrozenWeight", "compile": "default"},
    }
    keys = {"init": [8], "inputs": "@get_inputs", "autograd": "backward", "train": False}
    _, compiled, wrong = run("timeout.case=5m", **keys, variants=variants, check={"variant": "eager"}, code=1).values()
    assert (compiled.status, compiled.checked, wrong.status) == ("ok", True, "wrong")
    assert (compiled.method["graphs"], compiled.method["graph_breaks"]) == (1, 0) and "speedup" in compiled.metrics
    assert compiled.metrics["first_call_us"] > compiled.metrics["time_us"]
    assert not {"recompiled", "ran_eagerly"} & set(compiled.warning_codes)


@pytest.mark.slow
def test_breaks_recompiles_and_eager_code_are_told_of(run):
    variants = {name: {"call": f"@{name}"} for name in ("breaks_its_graph", "not_compiled", "counting_calls")}
    variants["not_compiled"]["call"] = f"{Path(__file__).with_name('eager_subject.py')}:not_compiled"
    broken, disabled, counting = run(
        "timeout.case=5m", "measure.samples=12", **X, compile="default", variants=variants
    ).values()
    assert (broken.method["graphs"], broken.method["graph_breaks"]) == (
        2,
        1,
    ) and "ran_eagerly" not in broken.warning_codes
    assert "ran_eagerly" in disabled.warning_codes
    # The first samples had torch's attempts in them, and were taken again once it had given up.
    assert {"recompiled", "ran_eagerly"} & set(counting.warning_codes) == {"ran_eagerly"}

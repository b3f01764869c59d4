"""A key of `expect` that is an expression over the outputs."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import ConfigError
from tests.planning import plan
from tests.support.checking import check_of, inputs_of

SUM = {"y.sum()": "x.sum()"}


def check(code, expect, n=4096, dtype="float32", out=None, seed=0, **keys):
    tensors = {
        "x": {"shape": [n], "dtype": dtype},
        "y": {"shape": [8], "dtype": dtype, "fill": "output", **(out or {})},
    }
    inputs = inputs_of(tensors, {"expect": expect, **keys}, seed)
    return check_of(inputs, partial(code, *inputs.tensors.values()))


def codes(checked):
    return [warning.code for warning in checked.warnings]


def partial_sums(x, y):
    y.copy_(x.view(8, -1).sum(1))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from(["float64", "float32", "float16", "bfloat16", "int32"]), st.integers(3, 14), st.integers(0, 99))
def test_right_partial_sums_are_checked_with_a_remark(dtype, power, seed):
    checked = check(partial_sums, SUM, 2**power, dtype, seed=seed)
    assert checked.holds, (checked.wrong, checked.warnings)
    assert codes(checked) == ["checked_through:y"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize(
    "code",
    [
        lambda x, y: None,
        lambda x, y: y.zero_(),
        lambda x, y: partial_sums(2 * x, y),
        lambda x, y: partial_sums(torch.cat([x[:-1], 0 * x[:1]]), y),
        lambda x, y: y[:7].copy_(x.view(8, -1).sum(1)[:7]),
        lambda x, y, kept={}: y.copy_(kept.setdefault(id(x), (x, x.view(8, -1).sum(1)))[1]),
    ],
    ids=["nothing", "zeros", "scaled", "last", "unwritten", "stale"],
)
def test_wrong_partial_sums_are_wrong(code, dtype):
    assert check(code, SUM, dtype=dtype).wrong


@pytest.mark.parametrize(("dtype", "key"), [("int32", "y.min()"), ("float32", "y.nan_to_num(1e9).min()")])
def test_an_unwritten_value_is_found_where_the_key_would_hide_it(dtype, key):
    checked = check(lambda x, y: y[:7].fill_(x.min()), {key: "x.min()"}, dtype=dtype)
    assert checked.wrong == f"the code has not written 1 value of y, and {key} depends on that"


def test_a_part_that_the_key_leaves_out_may_stay_unwritten():
    checked = check(lambda x, y: y[:4].copy_(x[:4]), {"y[:4]": "x[:4]"})
    assert checked.holds and "only through y[:4]" in checked.warnings[0].text


def test_an_output_that_is_no_valid_index_is_wrong():
    def best(x, y, offset=0):
        y.copy_(x.topk(8).indices + offset)

    expect, out = {"x[y]": "x.topk(8).values"}, {"dtype": "int64"}
    checked = check(best, expect, out=out)
    assert checked.holds and codes(checked) == ["checked_through:y"]
    assert "out of bounds" in check(partial(best, offset=5000), expect, out=out).wrong


def test_a_key_that_held_before_the_call_proves_nothing():
    def sort(x, y):
        x.copy_(x.sort().values)

    same_values = {"x.sort().values": "x.sort().values"}
    idle = check(lambda x, y: None, same_values, ignore=["y"])
    assert not idle.holds and "code that does nothing would pass" in idle.warnings[-1].text
    assert "changes_input:x" in codes(check(sort, same_values, ignore=["y"]))
    both = {**same_values, "(x.diff() >= 0).all()": True}
    assert check(sort, both, ignore=["y"]).holds and check(lambda x, y: None, both, ignore=["y"]).wrong


@pytest.mark.parametrize(
    "expect",
    [{"(y.diff() >= 0).all()": True}, {"(y >= 0).all()": True}, {"y.mean()": 0}, {"y.shape[0]": 8}],
)
def test_a_key_that_zeros_pass_proves_nothing(expect):
    checked = check(lambda x, y: y.zero_(), expect)
    assert not checked.wrong and "cannot_fail" in codes(checked)


def test_zeros_in_an_input_too_prove_nothing():
    assert not check(lambda x, y: y.copy_(x.zero_()[:8]), {"y.sum() - x.sum()": 0}).holds


@pytest.mark.parametrize("key", ["{}.sum()", "{}.sort().values"])
def test_an_input_that_is_returned_is_not_checked_through_a_key(key):
    checked = check(lambda x, y: x, {key.format("result"): key.format("x")}, ignore=["y"])
    assert not checked.holds and "returns_view" in codes(checked)


def test_a_part_of_the_result_that_moves_no_key_is_unchecked_unless_it_is_ignored():
    def two(x, y):
        return x.sum(), 0 * x

    expect = {"result[0]": "x.sum()", "result[1].shape[0]": 4096}
    assert codes(check(two, expect, ignore=["y"])) == ["unchecked_output:result 1", "checked_through:result 0"]
    assert check(two, expect, ignore=["y", "result 1"]).holds


def centre(x):
    return x - x.mean()


def rows(x):
    return x.view(64, -1)


def with_last(y, step):
    y.view(-1)[-1] += step
    return y


def returned(code, expect, **keys):
    return check(lambda x, y: code(x), expect, ignore=["y"], **keys)


CENTRED = {"result.sum()": 0, "result.diff()": "x.diff()"}
# Keys whose terms cancel, each with right code and its wrong neighbour.
CANCELLING = [
    (CENTRED, centre, lambda x: centre(x) + 0.02),
    ({**CENTRED, "result.sum()": "(x - x.mean()).sum()"}, centre, lambda x: centre(x) + 0.02),
    ({"result.sum() - x.sum()": 0}, lambda x: rows(x).sum(1), lambda x: 1.5 * rows(x).sum(1)),
    ({"result.sum() - x.sum()": 0}, lambda x: rows(x).sum(1), lambda x: rows(x).sum(1)[:48]),
    ({"result - x.sum()": 0}, lambda x: x.sum().item(), lambda x: x[:3000].sum().item()),
    ({"result.sum(1) - 1": 0}, lambda x: rows(x).softmax(1), lambda x: with_last(rows(x).softmax(1), 0.05)),
    ({"(result - x.exp()).norm()": 0}, lambda x: x.exp(), lambda x: 1.03 * x.exp()),
    ({"(result - x.sin()).abs().max()": 0}, lambda x: x.sin(), lambda x: with_last(x.sin(), 0.2)),
]


@pytest.mark.parametrize(("expect", "right", "wrong"), CANCELLING)
@settings(max_examples=6, derandomize=True, deadline=None)
@given(dtype=st.sampled_from(["float64", "float32", "float16", "bfloat16"]), seed=st.integers(0, 999))
def test_a_key_whose_terms_cancel_allows_for_their_rounding_and_no_more(expect, right, wrong, dtype, seed):
    checked = returned(right, expect, dtype=dtype, seed=seed)
    assert checked.holds, (checked.wrong, checked.warnings)
    assert returned(wrong, expect, dtype=dtype, seed=seed).wrong


@pytest.mark.parametrize("key", ["result", "result.sum()"])
def test_an_expected_zero_in_float64_is_no_licence_for_any_value(key):
    assert returned(torch.abs, {key: 0}, dtype="float64").wrong


def test_a_users_atol_is_not_widened_for_a_key():
    assert "atol 1e-09" in returned(centre, CENTRED, atol=1e-9).wrong


def test_each_value_of_a_key_has_the_rounding_of_its_own_terms():
    def centre_rows(x):
        y = rows(x) - rows(x).mean(1, keepdim=True)
        y[0] *= 1e6
        return with_last(y, 0.01)

    assert returned(centre_rows, {"result.sum(1)": 0}).wrong.startswith("1 of 64 values of result.sum(1) differ")


def test_a_step_in_a_key_earns_no_tolerance():
    assert returned(lambda x: (4 * x).round(), {"result.floor().sum() - (4 * x).round().sum() + 1": 0}).wrong


@pytest.mark.parametrize("expect", [SUM, {"y.sum() - x.sum()": 0}, {**SUM, "(y != 0).any()": True}])
def test_huge_values_that_cancel_earn_no_check(expect):
    assert not check(lambda x, y: y.copy_(torch.tensor([1e12, -1e12] * 4)), expect).holds


def test_an_update_that_rounding_would_hide_is_not_checked():
    assert not returned(torch.clone, {"result - x": "x / 1000"}, dtype="bfloat16").holds


@pytest.mark.parametrize("expect", [{"result.sum()": "x.sum()"}, {"result.sum() - x.sum()": 0}])
def test_a_wrong_scale_does_not_hide_in_the_rounding_of_many_terms(expect):
    assert not returned(lambda x: 1.25 * x, expect, dtype="bfloat16", n=2**16).holds


def test_zeros_are_not_checked_where_the_expected_value_cancels():
    inputs = inputs_of(
        {"z": {"shape": [4096]}, "x": {"value": "z - z.mean()"}}, {"expect": {"result.sum()": "x.sum()"}}
    )
    assert not check_of(inputs, lambda: torch.zeros(8)).holds


def test_only_the_first_call_pays_for_a_keys_stand_ins():
    class Sums(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.nansum and (not args[0].any() or not args[0].abs().max() < 2**30):
                stand_ins.append(args[0])
            return func(*args, **(kwargs or {}))

    stand_ins = []
    with Sums():
        assert check(partial_sums, {"y.nansum()": "x.sum()"}).holds
    assert len(stand_ins) == 3  # poison, zeros and other values


def test_an_output_that_no_key_reads_is_unchecked():
    assert "unchecked_output:y" in codes(check(lambda x, y: x.view(8, -1).sum(1), {"result.sum()": "x.sum()"}))


def test_a_key_may_read_the_result():
    expect = {"result[0].sum()": "x.sum()"}
    checked = check(lambda x, y: [x.view(8, -1).sum(1).numpy()], expect, ignore=["y"])
    assert checked.holds and codes(checked) == ["checked_through:result 0"]
    assert check(lambda x, y: [x[:8]], expect, ignore=["y"]).wrong


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("expect: {z.sum(): 1}", "uses no tensor"),
        ("expect: {y.sum() + m: 1}", "unknown name 'm'"),
        ("expect: {'y.sum(': 1}", "unclosed bracket"),
        ("expect: {y.grad: 1}", "a gradient follows"),
        ("expect: {y + 1: 1}, ignore: [y]", "under `expect` too"),
    ],
)
def test_a_key_that_cannot_be_right_is_refused(tmp_path, keys, words):
    file = tmp_path / "b.yaml"
    file.write_text(f"{{kind: python, call: torch.sum, tensors: {{y: {{shape: [2]}}}}, args: [y], check: {{{keys}}}}}")
    with pytest.raises(ConfigError, match=words):
        plan(file)


def test_a_python_benchmark_takes_such_keys_over_declared_and_made_inputs(kernrig):
    kernrig.write(
        "f.py", "import torch\ndef parts(x): return x.view(8, -1).sum(1)\ndef make(): return [torch.randn(64)]"
    )
    kernrig.write(
        "b.yaml",
        """
        kind: python
        call: f.py:parts
        check: {expect: {result.sum(): x.sum()}}
        variants: {declared: {tensors: {x: {shape: [64]}}, args: [x]}, made: {inputs: "f.py:make"}}
        """,
    )
    results = kernrig.quick("b.yaml")
    assert [(result["checked"], "checked_through:result" in result["warning_codes"]) for result in results] == [
        (True, True)
    ] * 2


@pytest.mark.parametrize(("dtype", "scale", "holds"), [("float32", 1, True), ("bfloat16", 1.1, False)])
def test_a_wrong_scale_does_not_hide_in_the_rounding_of_a_residual(dtype, scale, holds):
    tensors = {"a": {"shape": [256, 256], "dtype": dtype}, "b": {"shape": [256, 4], "dtype": dtype}}
    inputs = inputs_of(tensors, {"expect": {"a @ result - b": 0}})
    a, b = inputs.tensors.values()
    assert check_of(inputs, lambda: scale * torch.linalg.solve(a.float(), b.float()).to(a.dtype)).holds == holds

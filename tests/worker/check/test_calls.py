"""Faults that no single call on one set of values would show."""

import ctypes
import itertools

import pytest
import torch

from runner.worker.caller import Caller
from runner.worker.check.checker import Checker
from runner.worker.device import Timed
from runner.worker.workload import Workload
from tests.support.checking import check_of, inputs_of

X = {"x": {"shape": [100]}}
XY = {**X, "y": {"shape": [100], "fill": "output"}}
TWICE = {"expect": {"result": "2 * x"}}


def whole_check(function, tensors, check, timed_calls=200):
    inputs = inputs_of(tensors, check)
    workload = Workload(Timed(lambda: function(*inputs.tensors.values())), inputs)
    checker = Checker(workload, inputs, Caller(workload.timed, inputs.context))
    checker.before_timing()
    if not checker.checked.failed:
        for _ in range(timed_calls):
            workload.timed.call()
        checker.after_timing(1e6)
    return checker.checked


def codes(checked):
    return [each.code for each in checked.warnings]


def wrong_when(condition):
    calls = itertools.count()
    return lambda x: x * (3 if condition(next(calls)) else 2)


def test_an_answer_that_is_kept_by_address_is_wrong():
    kept = {}
    checked = whole_check(lambda x: kept.setdefault(x.data_ptr(), 2 * x).clone(), X, TWICE)
    assert "does not follow x" in checked.wrong


def test_code_that_fails_only_after_many_calls_is_wrong():
    assert "after the timing" in whole_check(wrong_when(lambda call: call > 200), X, TWICE).wrong


def test_code_that_fails_now_and_then_is_wrong():
    assert whole_check(wrong_when(lambda call: call % 5 == 4), X, TWICE).failed


def test_a_state_that_is_kept_on_purpose_can_be_declared():
    assert "check.repeat: false" in whole_check(wrong_when(bool), X, TWICE).wrong
    checked = whole_check(wrong_when(bool), X, {**TWICE, "repeat": False})
    assert (checked.failed, checked.method["checked_calls"]) == (False, 1)


@pytest.mark.parametrize(("offset", "place"), [(400, "1 value past the end"), (-4, "1 value before the start")])
def test_a_write_beside_a_tensor_is_wrong(offset, place):
    def spills(x, y):
        assert y.data_ptr() % 64 == 0 and y.storage_offset() == 0
        ctypes.memset(y.data_ptr() + offset, 1, 4)
        y.copy_(x)

    assert f"wrote {place} of y" in whole_check(spills, XY, {"expect": {"y": "x"}}).wrong


def test_the_code_does_not_choose_its_precision():
    assert "judged as float32" in whole_check(lambda x: x.bfloat16().exp(), X, {"reference": "torch.exp"}).wrong
    half = {"x": {"shape": [100], "dtype": "float16"}}
    assert not whole_check(lambda x: x.double().exp().half(), half, {"reference": "torch.exp"}).failed


def test_a_mask_does_not_hide_errors_in_the_rest():
    check = {"expect": {"result": "x.masked_fill(x > 1, -1e9)"}}
    assert not whole_check(lambda x: x.masked_fill(x > 1, -1e9), X, check).failed
    assert "differ" in whole_check(lambda x: (x + 1).masked_fill(x > 1, -1e9), X, check).wrong


def test_an_input_that_only_the_code_changes_is_named():
    checked = whole_check(lambda x: (2 * x, x.neg_())[0], X, TWICE, timed_calls=0)
    assert (checked.failed, codes(checked)) == (False, ["changes_input:x"])


def test_a_check_that_zeros_would_pass_does_not_count():
    checked = whole_check(torch.zeros_like, X, {"expect": {"result": "0 * x"}})
    assert (checked.failed, checked.holds, codes(checked)) == (False, False, ["cannot_fail"])


def test_the_errors_are_those_of_the_timed_values():
    inputs = inputs_of({"x": {"shape": [4], "fill": "ones"}}, {**TWICE, "atol": "numel(x) / 4"})
    checked = check_of(inputs, lambda: torch.tensor([2, 2, 2, 2.5]))
    assert (checked.failed, checked.metrics) == (False, {"error_max": 0.5, "error_rms": 0.25})


REFERENCES = """
    import torch

    SHARED = torch.empty(100)

    def step(x, state):
        state.add_(1)
        return 2 * x

    def forgets_its_state(x, state):
        return 2 * x

    def into_shared(x, state):
        return torch.mul(x, 2, out=SHARED)

    def wrongly_into_shared(x, state):
        return torch.mul(x, 3, out=SHARED)

    def drops(x, state):
        return torch.nn.functional.dropout(x, 0.5)

    def trains(x, state):
        (x * x).sum().backward()

    def trains_wrongly(x, state):
        (x * x.detach()).sum().backward()

    def packs(x, state):
        packed = state.half()
        return lambda: x + packed.float()

    def adds_packed(x, state):
        return x + state.half().float()
"""
PAIRS = """
    kind: python
    tensors: {x: {shape: [100], requires_grad: true}, state: {shape: [100]}}
    args: [x.detach(), state]
    variants:
      right: {call: "r.py:step", check: {reference: "r.py:step"}}
      state: {call: "r.py:forgets_its_state", check: {reference: "r.py:step"}}
      shared: {call: "r.py:wrongly_into_shared", check: {reference: "r.py:into_shared"}}
      random: {call: "r.py:drops", check: {reference: "r.py:drops"}}
      gradient: {call: "r.py:trains_wrongly", args: [x, state], check: {reference: "r.py:trains"}}
      packed: {setup: "r.py:packs", check: {reference: "r.py:adds_packed"}}
"""


def test_all_that_a_reference_does_is_compared_from_the_same_start(measure, kernrig):
    kernrig.write("r.py", REFERENCES)
    found = {result.axes["variant"]: result for result in measure(kernrig.write("p.yaml", PAIRS), code=1).results}
    assert [name for name, result in found.items() if result.status == "ok"] == ["right", "random", "packed"]
    assert all(result.checked for result in found.values())
    assert found["packed"].method["held"] == ["state"]
    for name, differing in {"state": "state", "shared": "result", "gradient": "x.grad"}.items():
        assert f"values of {differing} differ" in found[name].reason


def test_a_state_that_begins_as_zeros_is_tried_as_a_call_leaves_it():
    tensors = {"m": {"shape": [100], "fill": "zeros"}, **X}
    check = {"expect": {"m": "0.9 * m + x"}}
    assert codes(whole_check(lambda m, x: m.mul_(0.9).add_(x), tensors, check)) == []
    assert codes(whole_check(lambda m, x: m.copy_(x), tensors, check)) == ["relies_on_reset"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mean_loss_in_16_bits_must_use_its_labels(dtype):
    tensors = {"x": {"shape": [4096, 100], "dtype": dtype}, "labels": {"shape": [4096], "dtype": "int64"}}
    check, loss = {"reference": "torch.nn.functional.cross_entropy"}, torch.nn.functional.cross_entropy
    assert not whole_check(lambda x, labels: loss(x.float(), labels).to(x.dtype), tensors, check, 0).failed
    assert whole_check(lambda x, labels: x.float().logsumexp(1).mean().to(x.dtype), tensors, check, 0).failed


def overwrites(c, x):
    c[:100] = x


@pytest.mark.parametrize("fill", ["zeros", "ones"])
def test_a_reference_that_writes_the_same_values_again_still_gives_an_answer(fill):
    tensors, check = {"c": {"shape": [200], "fill": fill}, **X}, {"reference": f"{__name__}.overwrites"}
    checked = whole_check(overwrites, tensors, check)
    assert (checked.failed, checked.holds, codes(checked)) == (False, True, [])


def test_adding_to_zeros_is_told_from_overwriting_them():
    tensors, check = {"c": {"shape": [200], "fill": "zeros"}, **X}, {"reference": f"{__name__}.overwrites"}
    assert codes(whole_check(lambda c, x: (c[:100].add_(x), None)[1], tensors, check)) == ["relies_on_reset"]


@pytest.mark.parametrize("check", [{"reference": "torch.argmax"}, {"expect": {"result": "x.argmax()"}}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_index_that_comes_as_a_float_must_be_exact(check, dtype):
    tensors = {"x": {"shape": [200_000], "dtype": dtype}}
    assert not whole_check(lambda x: x.argmax().float(), tensors, check, 0).failed
    assert "differ" in whole_check(lambda x: x.argmax().float() + 1, tensors, check, 0).wrong


def test_a_whole_number_in_expect_keeps_the_tolerance_of_floats():
    assert not whole_check(lambda x: x.softmax(0).sum() + 1e-6, X, {"expect": {"result": 1}}, 0).failed


def test_an_input_that_is_overwritten_with_the_result_is_named_unless_that_is_expected():
    assert codes(whole_check(torch.relu_, X, {"reference": "torch.relu"}, 0)) == ["changes_input:x"]
    assert codes(whole_check(torch.relu_, X, {"expect": {"result": "x.relu()"}}, 0)) == []


def test_a_view_is_no_stand_in_for_a_copy():
    assert codes(whole_check(lambda x: x[:], X, {"reference": "torch.clone"}, 0)) == ["returns_view"]
    assert codes(whole_check(lambda x: x[:], X, {"reference": "torch.flatten"}, 0)) == []
    assert codes(whole_check(lambda x: x[:], X, {"reference": "numpy.asarray"}, 0)) == []

"""A module that rewrites its weights in its first call."""

import json

import pytest

CODE = """
    import torch

    class Plain(torch.nn.Module):
        def __init__(self, variant):
            super().__init__()
            self.words = variant.split("_")
            self.w = torch.nn.Parameter(torch.randn(32, 32 if "square" in self.words else 16))
            self.register_buffer("scratch", torch.zeros(8, 32))
            self.calls, self.is_packed, self.answer, self.total = 0, False, None, torch.zeros(2)

        def product(self, x):
            return x @ self.w / 2

        def forward(self, x):
            y = self.product(x)
            if "stateful" in self.words:
                self.total = self.total + x[0, :2]
                return y + self.total.sum()
            return y

    class Packing(Plain):
        def product(self, x):
            words = self.words
            is_first = self.calls == 0 if "counted" in words else not self.is_packed
            if is_first:
                self.is_packed = "forgets" not in words
                if "transposed" in words:
                    self.w.data = self.w.data.T.contiguous()
                else:
                    self.w.data.mul_(0.6 if "misscaled" in words else 0.5)
            self.calls += 1
            if f"again{self.calls}" in words:
                self.w.data.mul_(0.5)
            if "stale" in words:  # right for as long as the input stays the same
                x = self.scratch.copy_(torch.where(self.scratch == 0, x, torch.maximum(self.scratch, x)))
            if "scratch" in words:
                x = self.scratch.add_(x) if "uncleared" in words else self.scratch.copy_(x)
            if "detached" in words:
                return x @ self.w.detach()
            with torch.autocast("cpu", enabled="autocast" in words):
                y = x @ self.w.T / 2 if "transposed" in words else x @ self.w
            if "caches" in words:
                self.answer = y = y if is_first else self.answer.clone()
            return y + 1 if ("late" in words and not is_first) or ("early" in words and is_first) else y

    class Growing(Plain):
        # It replaces a buffer for a longer input, as rotary embeddings do.
        def product(self, x):
            if len(x) > self.calls:
                self.calls = len(x)
                self.register_buffer("scratch", torch.ones(8, 32))
            return (x * self.scratch) @ self.w / 2
"""


@pytest.fixture
def run(measure, kernrig):
    kernrig.write("m.py", CODE)

    def run(*variants, code=0, **keys):
        keys = {
            "kind": "python",
            "module": "m.py:Packing",
            "init": ["variant"],
            "tensors": {"x": {"shape": [8, 32]}},
            "args": ["x"],
            "check": {"reference": "m.py:Plain"},
            "variants": {variant: {} for variant in variants},
            "threads": 1,
            **keys,
        }
        return measure(kernrig.write("b.yaml", json.dumps(keys)), code=code).results

    return run


def test_a_module_that_repacks_once_is_checked_and_timed_as_it_is(run):
    for result in run("scaled", "transposed", "transposed_square", "transposed_counted", "autocast"):
        assert result.checked and result.status == "ok", (result.case, result.reason, result.warnings)
        assert "module.w" not in result.method.get("restored", [])


def test_a_module_that_repacks_is_still_caught(run):
    results = run("misscaled", "caches", "early", "late", "forgets", "transposed_square_forgets", code=1)
    assert {result.status for result in results} == {"wrong"}
    assert all("the first call rewrites module.w" in result.reason for result in results[3:])


def test_scratch_space_beside_a_repacked_weight_is_still_told_of(run):
    (result,) = run("scratch")
    assert result.status == "ok" and not result.checked
    assert [code for code in result.warning_codes if code.startswith("changes_input")] == [
        "changes_input:module.scratch"
    ]
    assert run("scratch", check={"reference": "m.py:Plain", "ignore": ["module.scratch"]})[0].checked
    (misspelt,) = run("scratch", check={"reference": "m.py:Plain", "ignore": ["module.scrach"]}, code=1)
    assert misspelt.status == "error" and "Did you mean 'module.scratch'" in misspelt.reason


def test_a_buffer_is_not_taken_for_repacked_where_no_input_can_change_it(run):
    (result,) = run("scratch", tensors={"x": {"shape": [8, 32], "fill": "ones"}})
    assert result.status == "ok" and "changes_input:module.scratch" in result.warning_codes


def test_the_gradient_of_a_repacked_weight_is_not_compared(run):
    (result,) = run("scaled", autograd="full")
    assert (result.status, result.checked) == ("ok", False) and "unchecked_gradient" in result.warning_codes


@pytest.mark.parametrize("module", ["Plain", "Packing"])
def test_a_reference_may_repack_too(run, module):
    check = {"reference": "m.py:Packing", "ignore": ["module.w"]}
    assert all(result.checked for result in run("scaled", "transposed", module=f"m.py:{module}", check=check))


def test_a_module_that_repacks_may_be_its_own_reference(run):
    assert all(result.checked for result in run("scaled", "transposed", check={"reference": "m.py:Packing"}))


def test_repacking_in_code_that_keeps_a_state_is_refused_by_its_cause(run):
    right, wrong = run("stateful", "stateful_late", code=1)
    assert right.status == "error" and "the first call rewrites module.w" in right.reason
    assert wrong.status == "wrong"


def test_a_repacked_weight_must_still_get_a_gradient(run):
    (result,) = run("detached", autograd="full", tensors={"x": {"shape": [8, 32], "requires_grad": True}}, code=1)
    assert result.status == "wrong" and "module.w.grad is None" in result.reason


def test_weights_that_any_later_call_rewrites_leave_the_case_unchecked(run):
    unjudged, judged, timed = run("again2", "again3", "again150", measure={"batch": 64}, code=1)
    assert judged.status == "wrong"
    for result in unjudged, timed:
        assert not result.checked and "changes_input:module.w" in result.warning_codes, result.case


@pytest.mark.parametrize("variant", ["scratch_uncleared", "stale"])
def test_scratch_space_that_is_ignored_must_not_need_clearing(run, variant):
    (result,) = run(variant, check={"reference": "m.py:Plain", "ignore": ["module.scratch"]})
    assert not result.checked and "relies_on_reset" in result.warning_codes
    assert result.method["restored"] == ["module.scratch"]


def test_a_reference_that_replaces_a_buffer_begins_anew_with_its_weights(run):
    (result,) = run("plain", module="m.py:Plain", check={"reference": "m.py:Growing"})
    assert result.checked and result.status == "ok", result.reason

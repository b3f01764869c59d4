"""The reference's answers are worked out once for each case, in a process that has no candidate."""

import shutil

import pytest

from tests.candidates.conftest import BENCHMARK, REFERENCE, module, outcomes

# Each call leaves a line, which says whether a candidate has been imported.
COUNTS = "print('CANDIDATE' in __import__('os').environ, file=open('calls', 'a'))"
COUNTED = REFERENCE.replace("    return torch.relu(x)", f"    {COUNTS}\n    return torch.relu(x)")
MARKS = "__import__('os').environ['CANDIDATE'] = '1'"
LAYER = f"""
import torch

def get_inputs(n):
    return [torch.randn(n, 16)]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(16, 4), torch.nn.LayerNorm(4)

    def forward(self, x):
        {COUNTS}
        return self.norm(self.linear(x))
"""
WRITES = """
kind: python
tensors: {x: {shape: [64, 4096]}, y: {shape: [64], fill: output}}
args: [x, y]
check: {reference: ref.py:rows}
measure: {leaders: 0}
variants:
  tries: {call: "c/*.py:rows"}
"""


def calls_in(kernrig):
    calls = (kernrig.folder / "calls").read_text().split()
    (kernrig.folder / "calls").unlink()
    return calls


@pytest.mark.parametrize("many", [pytest.param(30, marks=pytest.mark.slow), 5])
def test_more_candidates_make_no_more_calls(run, kernrig, many):
    beside_candidates, answers = [], []
    counted = COUNTED.replace("'CANDIDATE' in __import__('os').environ", "__import__('os').getpid()")
    for count in (3, many):
        candidates = {f"c{number}": module() for number in range(count)}
        results = run(candidates, "variant=tries", "n=[8,16]", "bench.b.check.repeat=false", reference=counted)
        assert all(result["checks"]["first_call"] == "passed" for result in results.values())
        calls = calls_in(kernrig)
        beside_candidates.append(len(set(calls)) - 2)
        answers.append(len(calls))
        shutil.rmtree(kernrig.folder / "c")
    assert beside_candidates == [0, 0]
    assert answers[1] < 1.5 * answers[0]  # the probe for a cache makes more calls on a busy machine


@pytest.mark.parametrize("check", ["{variant: ref}", "{reference: 'ref.py:relu'}", "{reference: 'ref.py:Model'}"])
def test_a_right_candidate_never_calls_the_reference(run, kernrig, check):
    benchmark = BENCHMARK.replace("{variant: ref}", check)
    renamed = module("values.clamp(min=0)", MARKS).replace("self, x", "self, values")
    results = run({"a": module(at_import=MARKS), "b": renamed}, "variant=tries", reference=COUNTED, benchmark=benchmark)
    assert outcomes(results) == {"a": "ok", "b": "ok"}
    assert set(calls_in(kernrig)) == {"False"}


@pytest.mark.parametrize("autograd", ["none", "full"])
def test_weights_and_gradients_are_shared_and_still_judged(run, kernrig, autograd):
    right = f"{MARKS}\n" + LAYER.replace("Model", "ModelNew").replace(COUNTS, "")
    benchmark = f"{BENCHMARK}autograd: {autograd}\n"
    assert outcomes(run({"right": right}, reference=LAYER, benchmark=benchmark)) == {"right": "ok"}
    assert set(calls_in(kernrig)) == {"False"}
    steeper = right.replace("self.linear(x)", "self.linear(2 * x - x.detach())")
    results = run({"steeper": steeper}, reference=LAYER, benchmark=benchmark, code=int(autograd == "full"))
    assert results["steeper"]["status"] == ("wrong" if autograd == "full" else "ok")


@pytest.mark.parametrize("line", ["y.copy_(x.sum(1))", "return x.sum(1)"])
def test_outputs_that_are_written_may_differ_in_rounding(run, kernrig, line):
    reference, head = f"def rows(x, y):\n    {COUNTS}\n    {line}\n", f"{MARKS}\ndef rows(x, y):\n    "
    results = run({"a": head + "y.copy_(x.double().sum(1))"}, reference=reference, benchmark=WRITES)
    assert results["a"]["checks"]["last_element"] == "passed"
    assert set(calls_in(kernrig)) == {"False"}
    results = run({"b": head + "y.copy_(x[:, :-1].sum(1))"}, reference=reference, benchmark=WRITES, code=1)
    assert outcomes(results) == {"a": "ok", "b": "wrong"}


def test_a_reference_that_reads_the_variants_name_answers_each(run):
    benchmark = WRITES.replace("args: [x, y]", "args: [x, y, \"2 if variant == 'a' else 3\"]")
    code = "def rows(x, y, factor):\n    y.copy_(factor * x.sum(1))\n"
    assert outcomes(run({"a": code, "b": code}, reference=code, benchmark=benchmark)) == {"a": "ok", "b": "ok"}

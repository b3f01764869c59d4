"""The reference's answers are worked out once for each case, in a process that has no candidate."""

import pytest

from tests.candidates.conftest import BENCHMARK, REFERENCE, module, outcomes

# Each call leaves a line, which says whether a candidate has been imported.
COUNTS = "print('CANDIDATE' in __import__('os').environ, file=open('calls', 'a'))"
IN_CANDIDATE = "'CANDIDATE' in __import__('os').environ and open('calls', 'a')"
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
    # Only a call for an answer has its weights swapped in. The stand-in's others depend on the machine's speed.
    is_asked = "any(frame.name == 'functional_call' for frame in __import__('traceback').extract_stack())"
    reference = LAYER.replace(COUNTS, f"print(__import__('os').getpid(), {is_asked}, sep='-', file=open('calls', 'a'))")
    right, counts = LAYER.replace("Model", "ModelNew").replace(COUNTS, ""), []
    for count in (3, many):
        results = run({f"c{n}": right for n in range(count)}, "variant=tries", "n=[8,16]", reference=reference)
        assert [result["checks"]["after_timing"] for result in results.values()] == ["passed"] * count
        calls = calls_in(kernrig)
        counts.append((len({call.partition("-")[0] for call in calls}), sum("True" in call for call in calls)))
    assert counts[0] == counts[1]
    assert counts[0][0] == 2  # processes, one for each case


@pytest.mark.parametrize("check", ["{variant: ref}", "{reference: 'ref.py:relu'}", "{reference: 'ref.py:Model'}"])
def test_a_right_candidate_never_calls_the_reference(run, kernrig, check):
    benchmark = BENCHMARK.replace("{variant: ref}", check)
    renamed = module("values.clamp(min=0)", MARKS).replace("self, x", "self, values")
    results = run({"a": module(at_import=MARKS), "b": renamed}, "variant=tries", reference=COUNTED, benchmark=benchmark)
    assert outcomes(results) == {"a": "ok", "b": "ok"}
    assert set(calls_in(kernrig)) == {"False"}


def test_the_leaders_fresh_rounds_use_the_same_answers(run, kernrig):
    run({"a": module(at_import=MARKS)}, "measure.leaders=1", reference=COUNTED.replace(COUNTS, IN_CANDIDATE))
    assert "measuring the leaders again" in kernrig.last.stderr
    assert not (kernrig.folder / "calls").exists()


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


@pytest.mark.slow
@pytest.mark.cold
def test_the_references_packages_are_imported_once_for_all(run, kernrig):
    notes = module(at_import="from runner.worker.loaded_code import PRELOADED; assert 'sympy' in PRELOADED")
    results = run({"a": notes, "b": notes}, "variant=tries", reference=f"import sympy{REFERENCE}")
    assert outcomes(results) == {"a": "ok", "b": "ok"}

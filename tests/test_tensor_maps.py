"""Which tensor maps are refused without a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import BadValue, ConfigError
from runner.expressions import Scope
from runner.kinds.triton.kind import check_descriptor
from tests.planning import jobs, plan

TRITON = "{kind: triton, call: a.b, launch: {grid: 1}, tensors: {x: {shape: [64, 32]}}, %s}"


def passes(make):
    try:
        make()
    except (BadValue, AssertionError, ValueError):
        return False
    return True


@given(
    st.sampled_from([torch.uint8, torch.float16, torch.float32]),
    st.sampled_from([16, 20, 24, 64]),
    st.sampled_from(["x", "x.T", "x[1:]", "x[:, 2:]", "x[:, 4:]", "x[:, ::2]", "x[:0]"]),
    st.tuples(st.sampled_from([1, 3, 512]), st.sampled_from([16, 24, 32])),
)
def test_what_is_passed_for_triton_is_what_triton_takes(dtype, columns, view, box):
    descriptors = pytest.importorskip("triton.tools.tensor_descriptor")
    scope = Scope({"x": torch.empty(16, columns, dtype=dtype)})
    theirs = passes(lambda: descriptors.TensorDescriptor.from_tensor(scope.evaluate(view), list(box)))
    assert passes(lambda: check_descriptor(scope.evaluate(f"tensor_map({view}, {box})"))) == theirs


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("args: ['tensor_map(x, [32, 24])']", "power of two"),
        ("kwargs: {a: 'tensor_map(x.T, [32, 32])'}", "must be contiguous"),
        ("args: ['tensor_map(x, [32])']", "for each dimension of"),
        ("args: ['tensor_map(x, [32, 0])']", "a whole number from 1"),
        ("args: ['tensor_map(3, [32])']", "takes a tensor first"),
        ("args: ['tensor_map(x, [32, 32], swizle=128)']", "Did you mean 'swizzle'"),
        ("args: ['tensor_map(x, [32, 32], swizzle=true)']", "one of 0, 32, 64, 128"),
        ("args: ['max(x, dim=1)']", "max has no keyword 'dim'"),
    ],
)
def test_plan_refuses_a_descriptor_that_cannot_be_made(kernrig, keys, words):
    with pytest.raises(ConfigError, match=words):
        plan(kernrig.write("b.yaml", TRITON % keys))


def test_a_box_that_does_not_fit_can_be_skipped_in_a_grid(kernrig):
    keys = "axes: {b: [2, 32]}, on_invalid: skip, args: ['tensor_map(x, [32, b])']"
    narrow, wide = plan(kernrig.write("b.yaml", TRITON % keys), "env.TRITON_INTERPRET=1")
    assert "multiple of 16 bytes" in narrow.skip and wide.skip is None


def test_what_triton_chooses_itself_is_told_of(kernrig):
    (job,) = jobs(kernrig.write("b.yaml", TRITON % "args: ['tensor_map(x, [32, 32], swizzle=128)']"))
    assert "Triton chooses" in job.notices[0]


def test_a_python_function_takes_no_tensor_map(kernrig):
    text = "{kind: python, call: torch.neg, tensors: {x: {shape: [64]}}, args: ['tensor_map(x, [32])']}"
    with pytest.raises(ConfigError, match="for the kinds cuda and triton"):
        plan(kernrig.write("b.yaml", text))

"""The planner's views against torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.benchmark import Tensor
from runner.dtypes import DTYPES
from runner.errors import BadValue
from runner.expressions import NeedsData, Scope
from runner.plan.shapes import TensorInfo, describe_tensor
from runner.worker.inputs.bits import native

small = st.integers(-3, 4)
bound = st.one_of(st.just(""), small.map(str))
index = st.one_of(small.map(str), st.just("..."), st.builds("{}:{}:{}".format, bound, bound, st.sampled_from(["", 2])))
sizes = st.lists(st.sampled_from(["-1", "1", "2", "4", "8"]), min_size=1, max_size=3).map(", ".join)
step = st.one_of(
    st.lists(index, min_size=1, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
    st.sampled_from([".T", ".mT", ".t()", ".flatten()", ".contiguous()", ".permute(1, 0)", ".permute([2, 0, 1])"]),
    st.sampled_from(["uint8", "float16", "int32", "float64"]).map(".view({})".format),
    st.builds(".transpose({}, {})".format, small, small),
    st.builds(".narrow({}, {}, {})".format, small, small, small),
    st.builds(".{}({})".format, st.sampled_from(["view", "reshape"]), sizes),
)


def layout(view):
    strides = [stride for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    return tuple(view.shape), strides, view.storage_offset(), native(view.dtype)


@pytest.mark.filterwarnings("ignore:.*reverse their shape", "ignore:.*0-D tensors")
@settings(max_examples=1500)
@given(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=3), st.lists(step, min_size=1, max_size=3))
def test_a_view_is_torchs_or_is_left_to_torch(shape, steps):
    expression = "x" + "".join(steps)
    try:
        real = layout(Scope({"x": torch.empty(shape)}, native).evaluate(expression))
    except BadValue:
        real = None
    try:
        planned = layout(Scope({"x": TensorInfo(tuple(shape), DTYPES["float32"], "zeros")}).evaluate(expression))
    except BadValue:
        planned = None
    except NeedsData:
        return
    assert planned == real


def test_the_usual_views_are_known():
    scope = Scope({"x": TensorInfo((4, 8), DTYPES["float32"], "zeros")})
    assert layout(scope.evaluate("x.view(4, 2, 4).transpose(0, 1)[1, 1:].view(uint8)")) == (
        (3, 16),
        [32, 1],
        48,
        torch.uint8,
    )


@pytest.mark.parametrize(
    "text", ["x[0] == 1", "x[0] != 1", "1 if x[0] else 2", "[5, 6][x[0]]", "3 in x", "next_pow2(x[0])"]
)
def test_a_view_has_no_values(text):
    with pytest.raises(NeedsData):
        Scope({"x": TensorInfo((4,), DTYPES["int32"], "zeros")}).evaluate(text)


@pytest.mark.parametrize(
    "keys",
    [
        {"shape": ["2**63"]},
        {"shape": ["2**32", "2**32"]},
        {"shape": [0, "2**70"]},
        {"shape": [4, 2], "layout": ["2**62", 1]},
        {"shape": [1], "layout": ["2**64"]},
    ],
)
def test_a_shape_beyond_int64_is_refused(keys):
    assert describe_tensor(Tensor(shape=["2**63 - 1"]), Scope({})).numel() == 2**63 - 1
    with pytest.raises(BadValue, match="beyond int64"):
        describe_tensor(Tensor(**keys), Scope({}))

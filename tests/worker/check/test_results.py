"""A result is compared part by part, however it nests, and must have the form of the right answer."""

import dataclasses
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checking import check_of, inputs_of

X = {"x": {"shape": [8, 8]}}
HALF = {"x": {"shape": [8, 8], "dtype": "bfloat16"}}
REFERENCES = []


def reference(*tensors):
    return REFERENCES[-1](*tensors)


def against(right, code, tensors=X, **check):
    """Check `code` against a function, or against an `expect`."""
    REFERENCES.append(right)
    source = {"reference": f"{__name__}.reference"} if callable(right) else {"expect": right}
    inputs = inputs_of(tensors, {**source, "repeat": False, **check})
    return check_of(inputs, partial(code, *inputs.tensors.values()))


def codes(checked):
    return [warning.code for warning in checked.warnings]


class Plain:
    def __init__(self, parts):
        vars(self).update(parts)


class Slotted:
    __slots__ = ("a", "b", "c")

    def __init__(self, parts):
        for name, part in parts.items():
            setattr(self, name, part)


HOLDERS = [
    lambda parts: list(parts.values()),
    lambda parts: tuple(parts.values()),
    dict,
    Plain,
    Slotted,
    lambda parts: SimpleNamespace(**parts),
    lambda parts: dataclasses.make_dataclass("Fields", list(parts))(**parts),
]
TREES = st.recursive(
    st.sampled_from([lambda y: y, torch.Tensor.numpy, lambda y: y.max().item()]),
    lambda trees: st.tuples(st.sampled_from(HOLDERS), st.lists(trees, min_size=1, max_size=3)),
    max_leaves=6,
)


def grow(tree, x, spoiled=None, name="result", names=None):
    """Build the result that a tree describes, with a fault in one leaf, and list the leaves' names."""
    if callable(tree):
        if names is not None:
            names.append(name)
        return tree(x.exp() * (2 if name == spoiled else 1))
    holder, branches = tree
    keys = range(3) if holder in HOLDERS[:2] else "abc"
    pairs = zip(keys, branches, strict=False)
    return holder({key: grow(branch, x, spoiled, f"{name} {key}", names) for key, branch in pairs})


@settings(max_examples=40, deadline=None, derandomize=True)
@given(TREES, st.data())
def test_a_fault_in_any_leaf_is_found_by_its_path(tree, data):
    names = []
    grow(tree, torch.ones(1), names=names)
    spoiled = data.draw(st.sampled_from(names))
    right, faulty = (lambda x: grow(tree, x)), (lambda x: grow(tree, x, spoiled))
    assert against(right, right).holds
    assert f"values of {spoiled} differ" in against(right, faulty).wrong
    assert not against(right, faulty, ignore=[spoiled]).failed


def test_a_part_that_one_side_lacks_is_wrong_unless_it_is_ignored():
    def both(x):
        return {"logits": x.exp(), "cache": Plain({"keys": [x.sin()]})}

    def one(x):
        return {"logits": x.exp()}

    assert "result cache is missing" in against(both, one).wrong
    assert "result cache is not in the right answer" in against(one, both).wrong
    assert against(both, one, ignore=["result cache"]).holds and against(one, both, ignore=["result cache"]).holds


def test_a_setting_in_a_result_is_compared_too():
    def with_layout(layout):
        return lambda x: Plain({"values": x.exp(), "layout": layout, "dtype": x.dtype})

    assert against(with_layout("rows"), with_layout("rows")).holds
    assert "result layout is not 'rows'" in against(with_layout("rows"), with_layout("columns")).wrong


@pytest.mark.parametrize("make", [threading.Lock, torch.Generator, lambda: Plain({}), lambda: lambda: 1])
def test_a_part_that_cannot_be_compared_does_not_pass_in_silence(make):
    def code(x):
        return x.exp(), make()

    checked = against(code, code)
    assert (checked.failed, checked.holds, codes(checked)) == (False, False, ["opaque_result:result 1"])
    assert against(code, code, ignore=["result 1"]).holds


@pytest.mark.parametrize(
    ("right", "code", "words"),
    [
        (torch.exp, lambda x: x.float().exp(), "result is float32, not bfloat16"),
        (lambda x: [x > 0], lambda x: [(x > 0).int()], "result 0 is int32, not bool"),
        (lambda x: x.float().numpy(), lambda x: x.double().numpy(), "result is float64, not float32"),
        ({"result": "x.exp().to(bfloat16)"}, lambda x: x.float().exp(), "result is float32, not bfloat16"),
        (torch.amax, lambda x: x.amax().reshape(1), "shape [1], not []"),
        (lambda x: x.amax().reshape(1, 1), torch.amax, "shape [], not [1, 1]"),
        ({"result": "x.amax()"}, lambda x: x.amax().reshape(1), "shape [1], not []"),
    ],
)
def test_a_wider_dtype_or_another_shape_is_not_the_answer(right, code, words):
    assert words in against(right, code, HALF).wrong


@pytest.mark.parametrize(
    ("right", "code"),
    [
        (lambda x: x.double().exp(), torch.exp),
        ({"result": "x.exp()"}, lambda x: x.float().exp()),
        (torch.amax, lambda x: x.amax().item()),
        (lambda x: x.amax().item(), lambda x: np.float32(x.amax().item())),
        ({"result": 1}, lambda x: x.float().softmax(1).sum(1)),
    ],
)
def test_a_more_exact_reference_or_a_plain_number_names_no_dtype(right, code):
    assert not against(right, code, HALF).failed


@pytest.mark.parametrize("right", [lambda x, out: x.amax(), {"out": "x.amax()"}])
def test_a_declared_tensor_has_the_form_that_the_config_gives_it(right):
    tensors = {**HALF, "out": {"shape": [1], "dtype": "float32", "fill": "output"}}
    assert against(right, lambda x, out: (out.copy_(x.amax()), None)[1], tensors).holds


@pytest.mark.parametrize(
    ("right", "code", "expected"),
    [
        ({"result": "x.T.contiguous()"}, torch.t, ["returns_view"]),
        ({"result": "x.T"}, torch.t, []),
        ({"result": ["x.T.contiguous()"]}, torch.t, ["returns_view"]),
        ({"result": ["x", "x.T.contiguous()"]}, lambda x: (x, x.T), ["returns_view"]),
        ({"result": ["x", "x.T.contiguous()"]}, lambda x: (x, x.T.contiguous()), []),
        (lambda x: (x, x.T.contiguous()), lambda x: (x, x.T), ["returns_view"]),
        (lambda x: (x, x.T.contiguous()), lambda x: (x, x.T.contiguous()), []),
    ],
)
def test_each_part_may_be_a_view_only_where_the_right_one_is(right, code, expected):
    assert codes(against(right, code)) == expected


def test_an_output_that_nothing_is_compared_with_is_named_whether_or_not_it_is_written():
    tensors = {**X, **{name: {"shape": [8, 8], "fill": "output"} for name in "yz"}}
    for code in (lambda x, y, z: y.copy_(x), lambda x, y, z: (z.zero_(), y.copy_(x))):
        checked = against({"y": "x"}, code, tensors)
        assert (checked.holds, codes(checked)) == (False, ["unchecked_output:z"])
        assert against({"y": "x"}, code, tensors, ignore=["z"]).holds
    checked = against({"y": "x", "z": "x"}, lambda x, y, z: (y.copy_(x), z.copy_(x), x.exp()), tensors)
    assert codes(checked) == ["unchecked_output:result"]


def test_an_output_that_the_code_is_not_given_is_no_concern():
    inputs = inputs_of({**X, "y": {"shape": [8, 8], "fill": "output"}}, {"expect": {"result": "x.exp()"}})
    assert check_of(inputs, inputs.tensors["x"].exp).holds

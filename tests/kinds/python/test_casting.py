"""What a `dtype` axis does to a module and to made inputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.worker.inputs.casting import cast, cast_module, range_warnings

F16, BF16, F32, F64, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn
WIDE = st.sampled_from([F16, BF16, F32, F64])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=4), WIDE, WIDE)
def test_a_cast_loses_only_precision(numbers, source, target):
    values = torch.tensor(numbers, dtype=F64).to(source)
    result, plain = cast(values, target), values.to(target)
    assert result.dtype == target and torch.equal(result.isinf(), values.isinf()) and result.any() == values.any()
    assert (result.sign() * values.sign() >= 0).all()
    if torch.equal(plain.isinf(), values.isinf()) and plain.any() == values.any():
        assert torch.equal(result, plain)


def test_only_values_that_are_no_masks_are_warned_of():
    def warns(*numbers):
        return bool(range_warnings("x", torch.tensor(numbers), F16))

    assert not any([warns(0, -1e9), warns(0, torch.finfo(F32).min), warns(0, -torch.inf), warns(1e-12, 1)])
    assert all([warns(1e5), warns(-1e5, -1e6), warns(1e-12)])


def layers(matrix, norm):
    return nn.Sequential(nn.Linear(4, 4, dtype=matrix), nn.LayerNorm(4, dtype=norm))


@pytest.mark.parametrize(
    ("built", "axis", "timed"),
    [
        ((F32, F32), BF16, (BF16, BF16)),
        ((BF16, F32), BF16, (BF16, F32)),
        ((BF16, F32), F16, (F16, F32)),
        ((BF16, F32), F32, (F32, F32)),
        ((BF16, F32), F64, (F64, F64)),
        ((F32, BF16), BF16, (BF16, BF16)),
        ((F32, F64), F32, (F32, F64)),
        ((F64, F64), F32, (F32, F32)),
    ],
)
def test_a_mix_that_the_author_chose_is_kept(built, axis, timed):
    module = layers(*built)
    cast_module(module, axis)
    assert (module[0].weight.dtype, module[1].weight.dtype) == timed


def test_tables_packed_weights_and_ties_survive():
    module = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
    a, b = module.values()
    b.weight, b.bias = nn.Parameter(a.weight.data.T), a.bias
    kept = {"turns": torch.randn(4, dtype=torch.complex64), "packed": torch.randn(4).to(FP8), "at": torch.arange(4)}
    for name, tensor in kept.items():
        a.register_buffer(name, tensor)
    for owner in (a, b):
        owner.register_buffer("mask", getattr(a, "mask", torch.full([4], torch.finfo(F32).min)))
    a.row, a.table = a.weight.data[1], torch.ones(4)

    (remark,) = cast_module(module, F16)
    assert remark.code == "not_cast" and "a.table" in remark.text and a.table.dtype == F32
    assert all(getattr(a, name) is tensor for name, tensor in kept.items())
    assert a.mask.tolist() == [-65504] * 4 and a.mask.data_ptr() == b.mask.data_ptr() and a.bias is b.bias
    a.weight.data[1, 2] = 7
    assert b.weight[2, 1] == a.row[2] == 7 and b.weight.dtype == F16


def test_a_module_with_no_other_floats_has_its_attributes_cast():
    module = nn.Identity()
    module.weight = torch.ones(2, 2)
    assert cast_module(module, BF16) == [] and module.weight.dtype == BF16


def test_a_modules_own_conversion_is_followed():
    class StaysWide(nn.LayerNorm):
        def _apply(self, convert, recurse=True):
            return self

    module = nn.Sequential(nn.Linear(4, 4), StaysWide(4))
    cast_module(module, BF16)
    assert (module[0].weight.dtype, module[1].weight.dtype) == (BF16, F32)


CODE = """
import types, torch, runner
from torch import nn

def tell(*tensors):
    raise runner.Skip(" ".join(str(tensor.dtype)[6:] for tensor in tensors))

class Master(nn.Linear):
    def __init__(self, dtype):
        super().__init__(4, 4)

    def forward(self, *given):
        tell(self.weight, *given)

def config(dtype):
    return [types.SimpleNamespace(dtype=dtype)]

def mixed():
    return torch.ones(4, dtype=torch.bfloat16), torch.ones(4)

def masked():
    return torch.randn(4), torch.tensor([0, torch.finfo(torch.float32).min])

def is_finite(x, mask):
    assert mask.dtype == x.dtype == torch.float16 and mask.isfinite().all()

def tokens():
    return torch.arange(4)

class Exact(nn.Linear):
    def forward(self):
        assert self.weight.dtype != torch.float32 or self.weight.eq(1.001).all()

SHARED = nn.Sequential(nn.Sequential(Exact(1, 1)))
nn.init.constant_(SHARED[0][0].weight, 1.001)

def shared():
    return SHARED[0][0]
"""


def test_the_axis_leaves_alone_what_was_made_for_it(run, kernrig):
    code = kernrig.write("m.py", CODE)
    variants = {
        "given": {"module": f"{code}:Master", "init": ["dtype"]},
        "unheeded": {"module": f"{code}:Master", "init": f"{code}:config"},
        "mixed": {"call": f"{code}:tell", "inputs": f"{code}:mixed"},
        "masked": {"call": f"{code}:is_finite", "inputs": f"{code}:masked"},
        "tokens": {"call": "torch.neg", "inputs": f"{code}:tokens"},
    }
    results = run(axes={"dtype": "fp16"}, variants=variants).values()
    assert [result.reason for result in results] == ["float32", "float16", "float16 float32", None, None]
    assert ["unused_dtype" in result.warning_codes for result in results] == [False] * 4 + [True]


def test_a_cast_does_not_reach_the_next_case(run, kernrig):
    results = run(module=f"{kernrig.write('m.py', CODE)}:shared", axes={"dtype": ["bf16", "fp32"]})
    assert [result.status for result in results.values()] == ["ok", "ok"]

"""Fills, values, files and layouts."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from runner.errors import BadValue, ConfigError
from runner.worker.inputs.bits import unpacked
from tests.planning import plan
from tests.support.checking import check_of, inputs_of


def made(**spec):
    return inputs_of({"x": spec}).tensors["x"]


def test_bounds_and_moments():
    assert made(shape=[1000], dtype="int8", low=-3, high=2).unique().tolist() == [-3, -2, -1, 0, 1]
    assert torch.stack(made(shape=[10000], low=-2, high=-1).aminmax()).tolist() == pytest.approx([-2, -1], abs=0.01)
    assert torch.stack(torch.std_mean(made(shape=[10000], mean=5, std=0.1))).tolist() == pytest.approx(
        [0.1, 5], abs=0.01
    )


def test_each_row_of_randperm_is_another_permutation():
    x = made(shape=[2, 50], dtype="int64", fill="randperm")
    assert x.sort().values.tolist() == [list(range(50))] * 2 and not torch.equal(*x)


@pytest.mark.parametrize(("layout", "strides"), [("channels_last", (60, 1, 15, 3)), ([96, 32, 8, 1], (96, 32, 8, 1))])
def test_a_layout_changes_the_strides_and_not_the_values(layout, strides):
    shape = [2, 3, 4, 5]
    inputs = inputs_of({"x": {"shape": shape, "layout": layout}}, {"reference": "torch.Tensor.stride"})
    x = inputs.tensors["x"]
    assert x.stride() == strides and torch.equal(x, made(shape=shape))
    assert check_of(inputs, x.stride).wrong is None


def test_a_value_follows_the_tensors_that_it_is_made_from():
    tensors = {"x": {"shape": [4, 4]}, "p": {"value": "x.softmax(1)"}, "y": {"shape": "p.shape", "value": 2}}
    inputs = inputs_of(tensors, {"expect": {"result": "x.softmax(1) * y"}})
    _, p, y = inputs.tensors.values()
    first = p.clone()
    assert check_of(inputs, lambda: p * y).wrong is None and y.tolist() == [[2] * 4] * 4
    assert "does not follow x" in check_of(inputs, lambda: first * 2).wrong


def test_the_short_formats():
    assert unpacked(made(shape=[4], dtype="fp4", fill="arange")).tolist() == [0, 1, 2, 3, 4, 4, 6, 6]
    tensors = {"x": {"shape": [8, 16], "dtype": "fp4"}, "scale": {"shape": [8, 1], "dtype": "e8m0"}}
    inputs = inputs_of(tensors, {"expect": {"result": "x * scale"}})
    x, scale = inputs.tensors.values()
    assert x.dtype == torch.float4_e2m1fn_x2 and len(unpacked(x).unique()) > 8
    assert check_of(inputs, lambda: unpacked(x) * scale.float()).wrong is None
    assert check_of(inputs, lambda: unpacked(x).flip(1) * scale.float()).wrong


class Runs:
    def __reduce__(self):
        return pytest.fail, ("code in a file was run",)


@pytest.fixture
def files(tmp_path):
    values = torch.arange(6.0).view(2, 3)
    np.save(tmp_path / "w.npy", np.asfortranarray(values.numpy().astype(">f4")))
    np.savez(tmp_path / "w.npz", w=values.numpy(), other=np.ones(1))
    torch.save(values, tmp_path / "w.pt")
    torch.save({"model": {"fc.weight": values}, "step": 3}, tmp_path / "state.pt")
    torch.save({"fc.weight": values}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    torch.save(
        {"state_dict": {"fc.weight": values}, "best": np.float64(0.5), "args": Namespace(lr=1)}, tmp_path / "last.ckpt"
    )
    for suffix in ("pt", "bin", "ckpt"):
        torch.save(Runs(), tmp_path / f"code.{suffix}")
    values.numpy().tofile(tmp_path / "raw.bin")
    save_file({"fc.weight": values, "other": torch.ones(1)}, tmp_path / "w.safetensors")
    (tmp_path / "torn.npy").write_bytes((tmp_path / "w.npy").read_bytes()[:-4])
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "w.npy",
        "w.npz:w",
        "w.pt",
        "state.pt:model.fc.weight",
        "w.safetensors:fc.weight",
        "pytorch_model.bin",
        "last.ckpt:state_dict.fc.weight",
    ],
)
def test_a_file_gives_its_values_and_a_cached_answer_is_still_caught(files, name):
    inputs = inputs_of({"w": {"file": f"{files}/{name}"}}, {"expect": {"result": "2 * w"}})
    w = inputs.tensors["w"]
    assert w.tolist() == [[0, 1, 2], [3, 4, 5]] and w.is_contiguous()
    assert check_of(inputs, lambda: 2 * w).wrong is None
    assert check_of(inputs, (2 * w).clone).wrong


@pytest.mark.parametrize("name", ["code.pt", "code.bin", "code.ckpt", "raw.bin"])
def test_no_code_in_a_file_is_run(files, name):
    with pytest.raises(BadValue, match="is not torch.save's" if "raw" in name else r"holds more than tensors \(\w"):
        made(file=f"{files}/{name}")


@pytest.mark.parametrize(("width", "depth", "message"), [(1, 30, "24 levels"), (10, 9, "1,000,000 values")])
def test_a_pickle_that_expands_without_bounds_is_refused(tmp_path, width, depth, message):
    content = 1
    for _ in range(depth):
        content = [content] * width
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(BadValue, match=message):
        made(file=f"{tmp_path}/w.pt")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{file: v.npy}", "there is no file"),
        ("{file: torn.npy}", "cannot read"),
        ("{file: 'w.safetensors:fc.wieght'}", "Did you mean 'fc.weight'"),
        ("{file: w.safetensors}", "holds 2 tensors"),
        ("{file: w.npy, shape: [3, 2]}", "the file has the shape [2, 3], not [3, 2]"),
        ("{file: w.npy, fill: ones}", "not both"),
        ("{shape: [4], fill: ones, std: 2}", "`std` is for fill: normal"),
        ("{shape: [4], low: 3, high: 1}", "must be a number above 3"),
        ("{shape: [4], dtype: uint8, low: -1}", "low=-1 does not fit uint8"),
        ("{shape: [300], dtype: bf16, fill: randperm}", "do not all fit bfloat16"),
        ("{shape: [4, 4], layout: channels_last}", "4 or 5 dimensions"),
        ("{shape: [4, 4], layout: [2, 1]}", "overlap"),
        ("{value: y}", "unknown name 'y'"),
    ],
)
def test_plan_refuses(files, spec, message):
    (files / "b.yaml").write_text(f"kind: python\ncall: torch.neg\ntensors:\n  x: {spec}\n")
    with pytest.raises(ConfigError) as refusal:
        plan(files / "b.yaml")
    assert "b.yaml:4" in str(refusal.value) and message in str(refusal.value)

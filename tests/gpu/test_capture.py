"""A capture on a GPU and on the mock."""

import pytest
from ruamel.yaml import YAML

from tests.conftest import QUICK

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

CODE = """
import cupy
import torch
from torch import nn

triple = cupy.RawKernel('extern "C" __global__ void triple(float* x) { x[threadIdx.x] *= 3; }', "triple")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gate = nn.Embedding(50, 32), nn.PReLU(32)

    def forward(self, tokens):
        x = self.embedding(tokens)
        scratch = torch.ones(32, device=x.device)
        for _ in range(20):
            triple((1,), (32,), (cupy.from_dlpack(scratch),))
        return self.gate(x @ x.T @ x * torch.tensor(0.5))


def tokens():
    return [torch.randint(50, (16,))]
"""


@pytest.mark.parametrize("autograd", ["none", "backward"])
def test_the_captured_ops_and_modules_run_on_the_device(kernrig, autograd):
    kernrig.write("model.py", CODE)
    kernrig.write(
        "model.yaml", f"{{kind: python, module: 'model.py:Model', inputs: 'model.py:tokens', autograd: {autograd}}}"
    )
    done = kernrig("capture", "model.yaml", "-o", "ops.yaml", "--share=100", "--modules=PReLU", *QUICK)
    assert ("% in the kernel triple" in done.stdout) == (autograd == "none"), done.stdout
    config = YAML(typ="safe").load(kernrig.folder / "ops.yaml")
    assert config["device"] == "cuda" and config["bench"]["mul"]["tensors"]["other"]["device"] == "cpu"
    assert config["bench"]["PReLU"].get("autograd", "none") == autograd
    results = kernrig.quick("ops.yaml")
    assert {(one["bench"], one["status"], one["device"]) for one in results} == {
        (name, "ok", "cuda:0") for name in config["bench"]
    }

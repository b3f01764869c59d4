"""On the GPU: a result with only CUDA's array interface, a module that repacks a weight, and a large state."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

CODE = """
    import torch

    class Foreign:
        def __init__(self, tensor):
            self.owner, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__

    class Plain(torch.nn.Module):
        def __init__(self, variant):
            super().__init__()
            self.w, self.variant, self.is_packed = torch.nn.Parameter(torch.randn(64)), variant, False

        def forward(self, x):
            return x * self.w / 2

    class Packing(Plain):
        def forward(self, x):
            if not self.is_packed:
                self.w.mul_(0.5 if self.variant == "right" else 0.6)
                self.is_packed = True
            return Foreign(x * self.w)
"""
CONFIG = """
    kind: python
    module: m.py:Packing
    init: [variant]
    tensors: {x: {shape: [64]}}
    args: [x]
    check: {reference: "m.py:Plain"}
    measure: {timer: host}
    variants: {right: {}, wrong: {}}
"""


def test_they_are_compared_as_what_they_hold(kernrig):
    kernrig.write("m.py", CODE)
    right, wrong = kernrig.quick(kernrig.write("m.yaml", CONFIG), code=1)
    assert right["device"] != "cpu" and (right["status"], right["checked"]) == ("ok", True), right["reason"]
    assert wrong["status"] == "wrong" and "1.2 times" in wrong["reason"]


STATE = """
    import torch

    def step(x, variant):
        w = torch.zeros_like(x)

        def call():
            w.sub_(0.01 * x)
            if variant == "wrong":
                w[100, 101] += 5  # which is not among the sampled values

        return call
"""


def test_every_value_of_a_large_state_counts(kernrig):
    kernrig.write("s.py", STATE)
    config = "{kind: python, setup: 's.py:step', tensors: {x: {shape: [512, 512]}}, check: {variant: plain},"
    config += " measure: {timer: host}, variants: {plain: {}, right: {}, wrong: {}}}"
    right, wrong = kernrig.quick(kernrig.write("s.yaml", config), "variant=[right,wrong]", code=1)
    assert right["device"] != "cpu" and right["checked"], (right["reason"], right["warnings"])
    assert wrong["status"] == "wrong" and "in a few of its values" in wrong["reason"]

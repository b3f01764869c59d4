"""A problem with a folder of candidates."""

import textwrap

import pytest

REFERENCE = """
import torch

WIDTH, draws = 16, 0

def get_inputs(n):
    global draws
    draws += 1
    return [torch.randn(n, WIDTH)]

def relu(x):
    return torch.relu(x)

class Model(torch.nn.Module):
    def forward(self, x):
        return relu(x)
"""
BENCHMARK = """
kind: python
axes: {n: [16]}
inputs: ref.py:get_inputs
check: {variant: ref}
threads: 1
measure: {leaders: 0}
variants:
  ref: {module: "ref.py:Model"}
  tries: {module: "c/*.py:ModelNew"}
"""


def module(answer="x.clamp(min=0)", at_import="", in_constructor="pass", in_call="pass"):
    """The text of a candidate."""
    return (
        f"import time, torch\n{textwrap.dedent(at_import)}\nclass ModelNew(torch.nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n        self.calls = 0\n        {in_constructor}\n"
        f"    def forward(self, x):\n        {in_call}\n        return {answer}\n"
    )


@pytest.fixture
def run(kernrig):
    """Run some candidates, and give the results of each variant's last case."""

    def run(candidates, *arguments, reference=REFERENCE, benchmark=BENCHMARK, suffix=".py", **options):
        kernrig.write("ref.py", reference)
        kernrig.write("b.yaml", benchmark)
        for name, text in candidates.items():
            kernrig.write(f"c/{name}{suffix}", text)
        return {result["axes"]["variant"]: result for result in kernrig.quick("b.yaml", *arguments, **options)}

    return run


def outcomes(results):
    return {name: result.get("error_type") or result["status"] for name, result in results.items() if name != "ref"}

"""A single number is state if the reference's answer follows it."""

import pytest

CODE = """
import torch

def setup(x, variant, form):
    position, n_calls = (16 if form == "int" else torch.tensor(16)), 0

    def step():
        nonlocal position, n_calls
        n_calls += 1
        answer = x * position
        if variant != "stuck":
            position += 1
        return answer

    return step
"""


@pytest.mark.parametrize("form", ["int", "tensor"])
def test_a_position_that_moves_on_is_followed(measure, kernrig, form):
    kernrig.write("k.py", CODE)
    kernrig.write(
        "b.yaml",
        f"{{kind: python, setup: 'k.py:setup', axes: {{form: {form}}}, tensors: {{x: {{shape: [8]}}}}, "
        "check: {variant: base}, variants: {base: {}, same: {}, stuck: {}}}",
    )
    _, same, stuck = measure("b.yaml", code=1).results
    assert (same.status, same.checked, stuck.status) == ("ok", True, "wrong")

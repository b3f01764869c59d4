import numpy as np
import pytest
import torch

from runner.errors import BadValue
from runner.worker.inputs.views import hand_over, to_tensor


def test_arrays_share_the_tensors_memory_wherever_they_are_nested():
    tensor = torch.zeros(2, 3, requires_grad=True)
    (array, number), keywords = hand_over([(tensor.T, 5), {"dtype": torch.float16}], "numpy")
    array[2, 1] = 7
    assert tensor[1, 2] == 7 and number == 5
    assert keywords == {"dtype": np.float16}
    assert hand_over(tensor, "torch") is tensor


@pytest.mark.parametrize(
    ("tensor", "arrays", "words"),
    [(torch.zeros(1), "cupy", "needs a GPU"), (torch.zeros(1, dtype=torch.bfloat16), "numpy", "no torch.bfloat16")],
)
def test_a_tensor_that_cannot_be_shared_is_refused_and_not_copied(tensor, arrays, words):
    with pytest.raises(BadValue, match=words):
        hand_over(tensor, arrays)


@pytest.mark.parametrize(
    ("value", "dtype", "items"),
    [
        (0.1, torch.float64, 0.1),
        (np.float16(2), torch.float16, 2),
        (True, torch.bool, True),
        (np.arange(3)[::-1], torch.int64, [2, 1, 0]),
        (np.broadcast_to(np.float32(1), (2,)), torch.float32, [1, 1]),
    ],
)
def test_what_a_function_returns_keeps_its_type_and_values(value, dtype, items):
    assert (to_tensor(value).dtype, to_tensor(value).tolist()) == (dtype, items)


def test_anything_else_is_named():
    with pytest.raises(BadValue, match="returned None"):
        to_tensor(None)

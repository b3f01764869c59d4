"""Tensors as CuPy or NumPy arrays over the same memory, and back."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from runner.errors import BadValue, shorten


def _view(tensor: torch.Tensor, arrays: str) -> Any:
    # A copy would hide the function's writes from the check, and time it on another device.
    if tensor.is_cuda != (arrays == "cupy"):
        cure = "set device: cpu" if arrays == "numpy" else "it needs a GPU"
        raise BadValue(f"arrays: {arrays} cannot share a tensor on {tensor.device}; {cure}")
    try:
        if arrays == "numpy":
            return tensor.detach().numpy()
        import cupy

        return cupy.from_dlpack(tensor.detach())
    except (TypeError, NotImplementedError) as error:
        raise BadValue(f"{arrays} has no {tensor.dtype} ({error}). Use another dtype, or arrays: torch") from None


def hand_over(value: Any, arrays: str) -> Any:
    """`value` with each tensor and dtype in it as the library named by `arrays` takes them."""
    if arrays == "torch":
        return value
    if isinstance(value, torch.Tensor):
        return _view(value, arrays)
    if value is torch.bfloat16 and arrays == "cupy":  # CuPy has it from ml_dtypes, and NumPy alone does not
        return _view(torch.empty(1, dtype=value, device="cuda"), arrays).dtype
    if isinstance(value, torch.dtype):
        return _view(torch.empty(0, dtype=value, device="cpu"), "numpy").dtype
    if type(value) in (list, tuple):
        return type(value)(hand_over(item, arrays) for item in value)
    if isinstance(value, dict):
        return {key: hand_over(item, arrays) for key, item in value.items()}
    return value


def to_tensor(value: Any) -> torch.Tensor:
    """What a function returned, for checking. A Python float keeps its 64 bits."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        return torch.from_numpy(np.array(value, order="C"))  # a copy: torch takes no negative strides
    if hasattr(value, "__dlpack__"):
        backwards = any(stride < 0 for stride in getattr(value, "strides", ()))
        return from_dlpack(value.copy() if backwards else value)
    raise BadValue(f"the function returned {shorten(value)}, which is no tensor, array or number")

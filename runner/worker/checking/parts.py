"""The tensors, arrays and numbers that a result is made of."""

import contextlib
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from runner.worker.workloads.derived import is_dense, opened

_MOST_PARTS = 1000  # of a result that is a long list of numbers


def is_numeric(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float | complex)


def parts_of(name: str, value: Any) -> dict[str, Any]:
    """By the names that a ruling has for them."""
    if isinstance(value := opened(value), dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value[:_MOST_PARTS])
        return {each: part for key, item in items for each, part in parts_of(f"{name} {key}", item).items()}
    return {name: value} if is_numeric(value) else {}


def arrays_in(result: Any) -> list[torch.Tensor]:
    """As tensors over the same memory."""
    arrays = []
    for part in parts_of("", result).values():
        with contextlib.suppress(BufferError, RuntimeError, TypeError, AttributeError):
            if isinstance(part, torch.Tensor):
                arrays.append(part.data)
            elif hasattr(part, "__dlpack__") and all(stride >= 0 for stride in getattr(part, "strides", ())):
                arrays.append(from_dlpack(part))
    return [array for array in arrays if is_dense(array) and array.numel()]

"""Whether two answers in float64 really differ. This uses nothing of kernrig's, so that it can judge the check."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

SAME = 1e-6  # a difference up to this is taken for rounding, since some stock code has steps in float32
_LEAST_NORM = 1e-6  # a gradient that is zero but for rounding has no size to compare with


def tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """Yield the tensors and numbers in containers and plain objects."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, int | float | complex):
        yield torch.tensor(value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64)
    elif depth and not callable(value):
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple) else fields.values():
            yield from tensors_in(item, depth - 1)


def _as_reals(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return (torch.stack([tensor.real, tensor.imag]) if tensor.is_complex() else tensor).double()


def difference(answer: list[torch.Tensor], original: list[torch.Tensor]) -> float:
    """Return the largest norm of a tensor's error, over the norm of the original tensor.

    The difference is infinite for other shapes, or for NaN or infinity in other places.
    """
    actuals, expecteds = ([_as_reals(tensor) for tensor in tensors] for tensors in (answer, original))
    if [tensor.shape for tensor in actuals] != [tensor.shape for tensor in expecteds]:
        return math.inf
    largest = 0.0
    for actual, expected in zip(actuals, expecteds, strict=True):
        finite = actual.isfinite() & expected.isfinite()
        if not (finite | (actual == expected) | (actual.isnan() & expected.isnan())).all():
            return math.inf
        error = float((actual - expected)[finite].norm()) / max(float(expected[finite].norm()), _LEAST_NORM)
        largest = max(largest, math.inf if math.isnan(error) else error)
    return largest


def really_differs(size: float, dtype: torch.dtype) -> bool:
    """Whether a difference is more than rounding in float64, and more than one step of the dtype that is measured."""
    return size > max(SAME, torch.finfo(dtype).eps)

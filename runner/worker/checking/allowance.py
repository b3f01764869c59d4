"""How far a value may be off. The config and the reference decide that, and never the code under test."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from runner.worker.workloads.bits import PACKED_FP4

# A few units in the last place for the short formats; room for long accumulations in the others.
_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def is_inexact(dtype: torch.dtype) -> bool:
    """fp4 is compared as the values that it unpacks to."""
    return (dtype.is_floating_point and dtype != PACKED_FP4) or dtype.is_complex


def default_rtol(dtype: torch.dtype) -> float:
    return _RTOL.get(dtype.to_real(), torch.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if is_inexact(dtype) else 0.0


def spacing(dtype: torch.dtype) -> float:
    """Between the values that are nearest to zero."""
    return torch.finfo(dtype).tiny * epsilon(dtype) if is_inexact(dtype) else 0.0


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    return max(filter(is_inexact, dtypes), key=default_rtol, default=None)


class Allowance(NamedTuple):
    precision: torch.dtype  # that the value is judged at
    rtol: float
    atol: float | None = None  # None follows the size of the expected values
    is_default: bool = True  # the user has set neither, so errors that are small but systematic count too
    rounding: torch.dtype | None = None  # a format to which the right value may have been rounded once
    slack: float = 1.0
    truncation: float = 0.0  # the share of a value that an accumulator may cut off. No slack widens it


def precision_for(actual: torch.dtype, expected: torch.dtype, inputs: torch.dtype | None) -> torch.dtype:
    """For a result, whose dtype the code chooses. `inputs` is the coarsest floating dtype among them."""
    if inputs is None:
        inputs = actual if is_inexact(expected) else expected
    return max(min(actual, inputs, key=default_rtol), expected, key=default_rtol)

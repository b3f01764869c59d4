"""How large the expected values are. One near zero is a difference of terms of about that size, and has their error.

How far a value may be off. The config and the reference decide that, and never the code under test.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from runner.worker.check.slices import Slices, as_floats, chunks
from runner.worker.inputs.bits import PACKED_FP4, strided_sample

_SAMPLED = 4096
_GAP = 8.0  # values that stand this far above all the smaller ones are of another sort, such as a mask
_FEWEST_BELOW = (4, 0.005)  # as a count and as a share. Among fewer, such a gap comes about by chance.
_MOST = 0.9


class Sizes(NamedTuple):
    mean: float  # of the finite magnitudes
    usual: float  # likewise, but without those that are huge beside the rest
    largest: float
    all_nan: bool


def _usual(sample: np.ndarray, mean: float) -> float:
    sizes = np.sort(sample[sample > 0])
    fewest = max(_FEWEST_BELOW[0], math.ceil(_FEWEST_BELOW[1] * len(sizes)))
    if len(sizes) < len(sample) and len(sizes) and sizes[0] == sizes[-1]:
        return min(mean, 1.0)  # nothing but a mask's value and zeros
    if len(sizes) <= fewest:
        return mean
    if len(gaps := np.flatnonzero(sizes[fewest:] / _GAP > sizes[fewest - 1 : -1])):
        sizes = sizes[: fewest + gaps[0]]
        mean = min(mean, float(sizes.mean()))
    return min(mean, float(sizes[int(_MOST * len(sizes))]))


def survey(expected: Slices) -> Sizes:
    total = count = largest = 0.0
    all_nan, sample, numel = True, [], math.prod(expected.shape)
    for chunk in chunks(expected, widened=expected.dtype != torch.float32):
        values, finite = chunk.values[0], chunk.values[0].numel()
        sizes = (values if values.dtype == torch.float32 else as_floats(values)).abs()
        if not math.isfinite(float(sizes.max())):
            all_nan = all_nan and bool(sizes.isnan().all())
            finite = int(sizes.isfinite().sum())
            sizes = torch.where(sizes.isfinite(), sizes, 0)
        else:
            all_nan = False
        total, count, largest = (
            total + float(sizes.sum(dtype=torch.float64)),
            count + finite,
            max(largest, float(sizes.max())),
        )
        sample.append(strided_sample(sizes, max(1, _SAMPLED * sizes.numel() // numel)).cpu().numpy().astype(np.float64))
    mean = min(total / max(count, 1), largest)
    return Sizes(mean, _usual(np.concatenate(sample), mean), largest, all_nan)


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


class Tolerance(NamedTuple):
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

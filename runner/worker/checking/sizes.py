"""How large the expected values are. One near zero is a difference of terms of about that size, and has their error."""

import math
from typing import NamedTuple

import numpy as np
import torch

from runner.worker.checking.slices import Slices, as_floats, chunks
from runner.worker.workloads.bits import spread_over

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
        sample.append(spread_over(sizes, max(1, _SAMPLED * sizes.numel() // numel)).cpu().numpy().astype(np.float64))
    mean = min(total / max(count, 1), largest)
    return Sizes(mean, _usual(np.concatenate(sample), mean), largest, all_nan)

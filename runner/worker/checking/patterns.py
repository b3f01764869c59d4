"""Errors that each pass for rounding, but not all together: a steady bias, and an update that was never made."""

import math
from collections.abc import Mapping

import torch

from runner.worker.checking.allowance import SIXTEEN_BITS, Allowance, default_rtol, epsilon, spacing
from runner.worker.checking.slices import Slices, as_floats, chunks, widen

# Right code reaches 0.1 eps, and 0.5 where it truncates or rounds a constant. A few rows can share a rounded sum.
_BIAS_EPS, _BIAS_EPS_OF_FEW_ROWS, _FEW_ROWS = 1.1, 2.5, 8
_BLOCKS = 16
_FEWEST_VALUES, _MANY_VALUES = 16, 256
_STANDARD_ERRORS = 3.0
_VISIBLE_ULPS = 4.0  # an update of this size survives any sensible order of rounding
_NEAR = 25.0  # in units of rtol: an update beyond that cannot hide
_OFF_BY = 0.4
_FEWEST_UPDATES = 4


def bias(name: str, actual: torch.Tensor, expected: Slices, allowance: Allowance, usual: float) -> str | None:
    """Only for 16 bits. Right code in float32 has a bias of tens of units, near its tolerance."""
    if allowance.precision not in SIXTEEN_BITS or actual.numel() < _FEWEST_VALUES:
        return None
    smallest, sums = torch.finfo(allowance.precision).tiny, []
    for wanted, got in ((as_floats(side).real for side in chunk.values) for chunk in chunks(expected, actual)):
        counts = wanted.isfinite() & got.isfinite() & (wanted.abs() >= smallest)
        weight = 1 / (wanted.abs() + usual)  # so that no huge value decides
        error = (got - wanted) * weight
        terms = torch.where(counts, torch.stack([error * wanted.sign(), error, wanted.abs() * weight]), 0)
        sums += [block.sum(1) for block in terms.tensor_split(_BLOCKS, dim=1)]
    outwards, upwards, weights = torch.stack(sums).cpu().T
    are_many = actual.numel() >= max(_MANY_VALUES, _FEW_ROWS * actual.shape[-1])
    limit = allowance.slack * epsilon(allowance.precision) * (_BIAS_EPS if are_many else _BIAS_EPS_OF_FEW_ROWS)
    limit += allowance.truncation
    if (weight_in_all := float(weights.sum())) < min(actual.numel(), _MANY_VALUES) / 8:
        return None
    for errors, words in ((outwards, ("large", "small")), (upwards, ("high", "low"))):
        share = float(errors.sum()) / weight_in_all
        uncertainty = float((errors - share * weights).norm()) / weight_in_all
        if abs(share) > limit + _STANDARD_ERRORS * uncertainty:
            way = words[share < 0]
            return f"the values of {name} are {abs(share):.2%} too {way} on average, which no rounding explains"
    return None


def _nearest(expected: Slices, starts: Mapping[str, torch.Tensor], within: float) -> str | None:
    """The tensor that the expected values are a small step away from, going by their first ones."""
    _, values = next(expected.each())
    corner = tuple(slice(0, size) for size in values.shape)
    count = min(values.numel(), 4096)
    wanted = widen(values.reshape(-1)[:count]).cpu()
    steps = {
        name: float((widen(start[corner].reshape(-1)[:count]).cpu() - wanted).abs().nan_to_num(math.inf).median())
        for name, start in starts.items()
    }
    return min((name for name in steps if steps[name] < within), key=steps.__getitem__, default=None)


def lost_update(
    name: str,
    actual: torch.Tensor,
    expected: Slices,
    allowance: Allowance,
    usual: float,
    starts: Mapping[str, torch.Tensor],
) -> str | None:
    """`starts` has tensors of the same shape, as they were before the call. Values near zero can show any step."""
    if not starts or not (start := _nearest(expected, starts, _NEAR * default_rtol(allowance.precision) * usual)):
        return None
    unit = max(epsilon(actual.dtype), epsilon(allowance.precision), epsilon(expected.dtype))
    floor = _VISIBLE_ULPS * max(spacing(actual.dtype), spacing(allowance.precision))
    floor = max(floor, min(unit, epsilon(torch.float32)) * usual * 2)  # below this lies a reference's own noise
    due = off = untouched = 0
    for wanted, got, before in (chunk.values for chunk in chunks(expected, actual, starts[start])):
        step = (wanted - before).abs().nan_to_num(0, 0, 0)
        shows = (step > _VISIBLE_ULPS * unit * torch.maximum(before.abs(), wanted.abs())) & (step > floor)
        due += int(shows.sum())
        off += int((shows & ((got - wanted).abs() > _OFF_BY * step)).sum())
        # A step far below the others may be the difference of terms that cancel exactly in a short format.
        untouched += int((shows & (step > step.mean() / 2) & (got == before)).sum())
    if untouched or (due >= _FEWEST_UPDATES and 2 * off > due):
        how = "is missing" if 2 * untouched > off / 2 else "is of the wrong size"
        where = f"{off:,} of the {due:,} values where {actual.dtype} can show it".replace("torch.", "")
        return f"{name} should be a small step away from {start} as it was, but that step {how} in {where}"
    return None

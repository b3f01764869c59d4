"""Whether a tensor holds the expected values.

Errors that each pass for rounding, but not all together: a steady bias, and an update that was never made.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from runner.worker.check.slices import Chunk, Slices, as_floats, chunks, widen
from runner.worker.check.tolerances import SIXTEEN_BITS, Tolerance, default_rtol, epsilon, is_inexact, spacing, survey
from runner.worker.inputs.bits import same_bits

# Right code reaches 0.1 eps, and 0.5 where it truncates or rounds a constant. A few rows can share a rounded sum.
_BIAS_EPS, _BIAS_EPS_OF_FEW_ROWS, _FEW_ROWS = 1.1, 2.5, 8
_BLOCKS = 16
_FEWEST_VALUES, _MANY_VALUES = 16, 256
_STANDARD_ERRORS = 3.0
_VISIBLE_ULPS = 4.0  # an update of this size survives any sensible order of rounding
_NEAR = 25.0  # in units of rtol: an update beyond that cannot hide
_OFF_BY = 0.4
_FEWEST_UPDATES = 4


def bias(name: str, actual: torch.Tensor, expected: Slices, allowance: Tolerance, usual: float) -> str | None:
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
    allowance: Tolerance,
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


FEW = 64  # so few values say little about the size of the terms that were summed into them
_OUTLIERS, _OUTLIERS_SLACK = 1e-3, 2.0  # the share of 16-bit values that may be further off, and by what factor

# The expected values again and again, each time for inputs that are off at random by up to a share.
Disturbed = Callable[[float], Iterator[Slices]]


@dataclass(frozen=True)
class Closeness:
    problem: str | None = None
    rtol: float = 0.0
    atol: float = 0.0
    error_max: float = 0.0
    squares: float = 0.0
    count: int = 0
    blank: bool = True  # zeros would have passed
    all_nan: bool = False
    share_used: float = 0.0  # the largest error, in units of what was allowed
    largest: float = 0.0  # of the expected values, in size
    dtype: torch.dtype = torch.float64  # of the actual ones


class _Errors(NamedTuple):
    differing: int
    example: str
    largest: float
    squares: float
    share_used: float


def errors_of(wanted: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """0 where both are the same NaN or infinity, and infinite where only one is."""
    if not (is_inexact(wanted.dtype) or is_inexact(got.dtype)):  # float64 cannot tell large integers apart
        return (as_floats(got) - as_floats(wanted)).abs_().clamp_(min=1) * (got != wanted)
    wanted, got = as_floats(wanted), as_floats(got)
    errors = (got - wanted).abs()
    if math.isfinite(float(errors.max())):
        return errors
    alike = (got == wanted) | (got.isnan() & wanted.isnan())
    return torch.where(alike, 0, torch.where(errors.isnan(), math.inf, errors))


def _allowed(wanted: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    return as_floats(wanted).abs().nan_to_num_(0, 0, 0).mul_(rtol).add_(atol)


def _example(chunk: Chunk, index: int, dim: int, dtype: torch.dtype) -> str:
    place = [int(each) for each in np.unravel_index(chunk.first + index, chunk.shape)]
    if place:
        place[dim] += chunk.start
    wanted, got = (side[index].item() for side in chunk.values[:2])
    text = f"{place or ''} is {got:.8g}, not {wanted:.8g}"
    is_whole = not is_inexact(dtype) and dtype != torch.bool and isinstance(wanted, int)
    if is_whole and not torch.iinfo(dtype).min <= wanted <= torch.iinfo(dtype).max:
        name = str(dtype).removeprefix("torch.")
        text += f". {wanted} does not fit an {name}; if it is meant to wrap round, expect (...).to({name})"
    return text


def _errors(actual: torch.Tensor, expected: Slices, rtol: float, atol: float) -> _Errors:
    differing, example, largest, squares, share_used = 0, "", 0.0, 0.0, 0.0
    for narrow in chunks(expected, actual, widened=False):
        if same_bits(*narrow.values):  # which is far quicker to see
            continue
        chunk = narrow._replace(values=[widen(side) for side in narrow.values])
        errors = errors_of(*chunk.values)
        if not (worst := float(errors.max())):
            continue
        largest, squares = max(largest, worst), squares + float(errors.dot(errors))
        shares = (errors / _allowed(chunk.values[0], rtol, atol)).nan_to_num_(0)
        share_used = max(share_used, most := float(shares.max()))
        if most > 1:
            example = example or _example(chunk, int((shares > 1).byte().argmax()), expected.dim, actual.dtype)
            differing += int((shares > 1).sum())
    return _Errors(differing, example, largest, squares, share_used)


def _mean_move(expected: Slices, moved: Slices) -> float:
    moves = (errors_of(*chunk.values).nan_to_num(0, 0, 0).sum() for chunk in chunks(expected, moved))
    return float(sum(moves)) / math.prod(expected.shape)


def _is_explained(actual: torch.Tensor, expected: Slices, moved: Slices, rtol: float, atol: float) -> bool:
    """Whether most of the values that are too far off move as far when the inputs are disturbed."""
    balance = 0
    for wanted, got, other in (chunk.values for chunk in chunks(expected, actual, moved)):
        errors = errors_of(wanted, got)
        beyond = errors > _allowed(wanted, rtol, atol)
        balance += 2 * int((beyond & (errors_of(wanted, other) >= errors)).sum()) - int(beyond.sum())
    return balance >= 0


def _are_outliers(errors: _Errors, count: int, allowance: Tolerance) -> bool:
    """Where large terms cancel, the rounding of each step in 16 bits takes a rare value just past the tolerance."""
    if not allowance.is_default or allowance.precision not in SIXTEEN_BITS:
        return False
    return errors.differing <= _OUTLIERS * count and errors.share_used * allowance.slack <= _OUTLIERS_SLACK


def compare(
    name: str,
    actual: torch.Tensor,
    expected: Slices,
    allowance: Tolerance,
    disturbed: Disturbed = lambda share: iter(()),
    starts: Mapping[str, torch.Tensor] | None = None,
) -> Closeness:
    """`starts` has the tensors of which `actual` might be an update."""
    if actual.shape != expected.shape:
        return Closeness(f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if not actual.numel():
        return Closeness()
    sizes, share = survey(expected), allowance.rtol * allowance.slack
    rtol = max(share, allowance.truncation) + (epsilon(allowance.rounding) / 2 if allowance.rounding else 0.0)
    least = spacing(allowance.rounding or allowance.precision) if rtol else 0.0
    if allowance.atol is not None:
        atol = widest = allowance.atol
    else:
        atol = widest = share * sizes.mean + least
        if allowance.is_default:  # a huge value may excuse errors in the others only if it is seen to reach them
            atol = min(widest, max(share * sizes.usual, epsilon(allowance.precision) * min(sizes.mean, 1)) + least)
    errors = _errors(actual, expected, rtol, atol)
    if errors.differing and allowance.atol is None and share and actual.numel() <= FEW:
        move = max((_mean_move(expected, moved) for moved in disturbed(share)), default=0.0)
        atol, widest = atol + move, widest + move
        errors = _errors(actual, expected, rtol, atol)
    if errors.differing and atol < widest and not (wide := _errors(actual, expected, rtol, widest)).differing:
        explained = [_is_explained(actual, expected, moved, rtol, atol) for moved in disturbed(share)]
        if any(explained) or not explained:
            errors, atol = wide, widest
    blank = sizes.largest <= (allowance.atol or 0.0)
    found = Closeness(None, rtol, atol, errors.largest, errors.squares, actual.numel(), blank, sizes.all_nan)
    found = replace(found, share_used=errors.share_used, largest=sizes.largest, dtype=actual.dtype)
    if errors.differing and not _are_outliers(errors, actual.numel(), allowance):
        counted = f"{errors.differing:,} of {actual.numel():,} values of {name} differ"
        place, _, advice = errors.example.partition(". ")
        text = f"{counted}: {name}{place} (rtol {rtol:.2g}, atol {atol:.2g})"
        return replace(found, problem=f"{text}. {advice}" if advice else text)
    if allowance.is_default and errors.largest and actual.is_floating_point() and expected.dtype.is_floating_point:
        problem = lost_update(name, actual, expected, allowance, sizes.usual, starts or {})
        return replace(found, problem=problem or bias(name, actual, expected, allowance, sizes.usual))
    return found

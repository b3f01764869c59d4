"""Whether a tensor holds the expected values."""

from collections.abc import Callable

import torch

from runner.errors import BadValue

# A few units in the last place for the short formats; room for long accumulations in the others.
_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_FEW = 64  # so few values say little about the size of the terms that were summed into them
_CHUNK = 2**24  # compared a piece at a time, because float64 copies of a large tensor may not fit


def widen(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.detach() if tensor.dtype == torch.bool else tensor.detach().to(wide)


def default_rtol(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _RTOL.get(dtype.to_real(), torch.finfo(dtype).eps)


def _scale(expected: torch.Tensor) -> float:
    """The mean magnitude. A value near zero is a difference of terms of about this size, and carries their error."""
    total = count = 0.0
    for piece in expected.reshape(-1).split(_CHUNK):
        wide = widen(piece)
        finite = wide.isfinite()
        total += float(torch.where(finite, wide, 0).abs().sum(dtype=torch.float64))
        count += float(finite.sum())
    if not count and bool(wide.isnan().all()):
        raise BadValue("every expected value is NaN, so the check could not fail. Does it read an `output` tensor?")
    return total / max(count, 1)


def _mismatches(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> tuple[int, int]:
    """How many elements differ, and the first."""
    count, first = 0, 0
    pieces = zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True)
    for index, pair in enumerate(pieces):
        got, wanted = map(widen, pair)
        common = torch.promote_types(got.dtype, wanted.dtype)
        if not rtol and not atol and common in (torch.int64, torch.bool):
            bad = got != wanted
        else:
            common = torch.promote_types(common, torch.float64)
            bad = ~torch.isclose(got.to(common), wanted.to(common), rtol=rtol, atol=atol, equal_nan=True)
        if (found := int(bad.sum())) and not count:
            first = index * _CHUNK + int(bad.to(torch.uint8).argmax())
        count += found
    return count, first


def difference(
    name: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float,
    atol: float | None,
    sensitivity: Callable[[float], float] | None = None,
) -> str | None:
    """How `actual` differs, or None. `sensitivity(r)` is how far the expected values move if the inputs do by r."""
    expected = expected.to(actual.device)
    if expected.numel() == 1 and actual.numel() and (expected.dim() == 0 or actual.numel() == 1):
        expected = expected.reshape(()).expand(actual.shape)
    if actual.shape != expected.shape:
        return f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if not actual.numel():
        return None
    scale = _scale(expected)
    spacing = torch.finfo(actual.dtype).tiny * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0.0
    allowed = atol if atol is not None else rtol * scale + (spacing if rtol else 0.0)
    count, first = _mismatches(actual, expected, rtol, allowed)
    if count and atol is None and rtol and sensitivity and actual.numel() <= _FEW:
        allowed += sensitivity(rtol)
        count, first = _mismatches(actual, expected, rtol, allowed)
    if not count:
        return None
    place = [int(index) for index in torch.unravel_index(torch.tensor(first), actual.shape)] if actual.dim() else ""
    got, wanted = (widen(tensor.reshape(-1)[first]).item() for tensor in (actual, expected))
    return (
        f"{count:,} of {actual.numel():,} values of {name} differ: {name}{place} is {got:.8g}, not {wanted:.8g} "
        f"(rtol {rtol:.2g}, atol {allowed:.2g})"
    )

"""The rule that a tensor's wrong values all follow: never written, one constant, or off by one factor or offset."""

import math
from typing import NamedTuple

import torch

from runner.worker.check.outputs import as_floats, is_inexact
from runner.worker.check.tolerances import Bounds, default_rtol, epsilon
from runner.worker.inputs.bits import POISON_BYTE

# Fewer values than these may agree by chance. Short formats and small integers have few values to take.
_FEWEST_FLOATS = 4
_FEWEST_COARSE = 20
_CHANCE = 1e-6
_MOST_UNEXPLAINED = 0.05  # of the errors' norm. In bfloat16, the tolerance alone would take 0.4 and 0.7 for one offset
_CLEARLY = 2.0  # noise that just exceeds the tolerance is all of one size, as an offset would be


class Batch(NamedTuple):
    """Some of a tensor's wrong values, widened."""

    indices: torch.Tensor  # flat
    wanted: torch.Tensor
    got: torch.Tensor
    as_before: torch.Tensor  # for each, whether it is known to have the bits that it had before the call

    def errors(self) -> torch.Tensor:
        """Subtract before converting, since float64 cannot tell large integers apart."""
        got, wanted = (side.long() if side.dtype == torch.bool else side for side in (self.got, self.wanted))
        return as_floats(got - wanted)


def _squares(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values).square())


def _number(value: complex, digits: int) -> str:
    size = abs(value) * 10.0**-digits
    real, imag = (part if abs(part) > size else 0.0 for part in (value.real, value.imag))
    return f"{complex(real, imag) if imag else real:.{digits}g}"


class _Fit:
    """The least-squares fit of the errors as a multiple of the expected values, or of 1."""

    def __init__(self, is_factor: bool) -> None:
        self.is_factor = is_factor
        self.holds = True  # for each value so far
        self.unexplained = 0.0  # the sum of the squared residuals
        self._products = 0j
        self._squares = 0.0

    @property
    def slope(self) -> complex:
        return self._products / self._squares if self._squares else math.nan

    def _basis(self, batch: Batch) -> torch.Tensor:
        return as_floats(batch.wanted) if self.is_factor else torch.ones_like(batch.wanted, dtype=torch.float64)

    def add(self, batch: Batch, errors: torch.Tensor) -> None:
        basis = self._basis(batch)
        self._products += complex((basis.conj() * errors).sum())
        self._squares += _squares(basis)

    def verify(self, batch: Batch, errors: torch.Tensor, allowed: torch.Tensor, rounding: torch.Tensor) -> None:
        slope = self.slope
        residuals = (errors - self._basis(batch) * (slope if errors.is_complex() else slope.real)).abs()
        self.holds = bool((residuals <= allowed * (abs(1 + slope) if self.is_factor else 1) + rounding).all())
        self.unexplained += _squares(residuals)


class ValueRules:
    """The rules that hold for the wrong values so far. All go through `fit`, and then again through `verify`."""

    def __init__(self, dtype: torch.dtype, bounds: Bounds) -> None:
        self.count = 0
        self._dtype, self._bounds = dtype, bounds
        self._fits = [_Fit(is_factor=True), _Fit(is_factor=False)]
        self._is_as_before = self._is_constant = self._is_nan = self._is_not_finite = True
        self._n_poisoned = 0
        self._first: complex = 0
        self._error_squares = self._allowed_squares = 0.0

    def fit(self, batch: Batch) -> None:
        got, errors = batch.got, batch.errors()
        if not self.count:
            self._first = got[0].item()
        self.count += len(got)
        self._is_as_before = self._is_as_before and bool(batch.as_before.all())
        self._n_poisoned += int((batch.as_before & got.isnan()).sum())
        self._is_constant = self._is_constant and bool((got == self._first).all())
        self._is_nan = self._is_nan and bool(got.isnan().all())
        self._is_not_finite = self._is_not_finite and not got.isfinite().any()
        self._error_squares += _squares(errors)
        for fit in self._fits:
            fit.add(batch, errors)

    def verify(self, batch: Batch) -> None:
        if not (fits := [fit for fit in self._fits if fit.holds]):
            return
        errors, allowed = batch.errors(), self._bounds.allowed_errors(batch.wanted)
        self._allowed_squares += _squares(allowed)
        rounding = epsilon(self._dtype) * as_floats(batch.got).abs() + default_rtol(torch.float64) * errors.abs()
        for fit in fits:
            fit.verify(batch, errors, allowed, rounding)

    def describe(self) -> str | None:
        """Name the rule, if there is one that so many values would not follow by chance."""
        if self._dtype == torch.bool or not self.count:  # a wrong bool has only one value to take
            return None
        is_fine = is_inexact(self._dtype) and self._dtype.itemsize > 1
        are_many = self.count >= (_FEWEST_FLOATS if is_fine else _FEWEST_COARSE)
        is_telling = self._dtype.itemsize > 1 and (is_fine or abs(self._first) > 2**14)  # as the poison is
        unwritten = "the bits that it had before the call, as if it was never written"
        if self._n_poisoned and is_fine:  # as where a store goes to another's place
            subject = "wrong value" if self._n_poisoned == self.count else f"of {self._n_poisoned:,} wrong values"
            return f"Each {subject} has {unwritten}, or was computed from that NaN."
        if self._is_as_before and (are_many or is_telling):
            return f"Each wrong value has {unwritten}."
        new_memory = torch.full([self._dtype.itemsize], POISON_BYTE, dtype=torch.uint8, device="cpu").view(self._dtype)
        if self._is_constant and is_telling and self._first == new_memory.item():
            return "Each wrong value has the bits that kernrig put in new memory, as if it was never written."
        if not are_many:
            return None
        if self._is_constant or self._is_nan:
            return f"Each wrong value is {self._first:.8g}."
        if self._is_not_finite:
            return "Each wrong value is NaN or infinite."
        return self._describe_fit()

    def _describe_fit(self) -> str | None:
        fits = sorted((fit for fit in self._fits if fit.holds), key=lambda fit: fit.unexplained)
        if not fits or not _CLEARLY**2 * self._allowed_squares < self._error_squares < math.inf:
            return None
        best, share = fits[0], math.sqrt(fits[0].unexplained / self._error_squares)
        if share > _MOST_UNEXPLAINED or share ** (self.count - 1) > _CHANCE:
            return None
        if fits[1:] and fits[1].unexplained <= _CLEARLY**2 * best.unexplained:  # the expected values are too alike
            return None
        if not best.is_factor:
            # The digits reach down to how well the values agree on it, and to the tolerance.
            spread = math.sqrt(max(best.unexplained, self._allowed_squares) / self.count)
            digits = 1 + math.floor(math.log10(abs(best.slope) / spread)) if spread else 12
            offset = _number(best.slope, min(12, max(3, digits)))
            return f"Each wrong value is off by {offset if offset.startswith('-') else f'+{offset}'}."
        digits = 3 + max(0, -math.floor(math.log10(abs(best.slope))) - 1)
        return f"Each wrong value is {_number(1 + best.slope, digits)} times the expected one."

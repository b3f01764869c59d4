"""How far a value may be off: the default tolerances, and the user's.

A value passes if its error is at most atol + rtol * |expected|. The config and the expected values decide both.
`TolerancePolicy` gives each output its `Tolerance`, and `bounds_for` turns that into the two numbers. sensitivity.py
has the rule by which values beyond them may pass. docs/checks.md gives users the outline.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch

from runner.config.check import covers
from runner.plan.shapes import evaluate_tolerances
from runner.worker.check.outputs import RESULT, Pair, Slices, as_floats, chunks, is_inexact
from runner.worker.inputs.bits import Tensors, strided_sample
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs

# A few units in the last place for the short formats; room for long accumulations in the others.
# Any other floating dtype gets one unit in the last place, and integers are exact.
_DEFAULT_RTOL = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
SIXTEEN_BITS = (torch.float16, torch.bfloat16)

# Code that only just passes must not fail by chance in one of many calls. What later calls look for is gross.
LATER_CALL_SLACK = 2.0

FEW_VALUES = 64  # so few say little about the size of the terms that were summed into them

TF32_RTOL = 5e-3  # tf32.py decides when it is allowed

# An FP8 accumulator keeps 13 bits. fp8.py decides when that is allowed for, and then asks for a proof.
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8_LEAST_RTOL = 2**-7
_FP8_RTOL_PER_TERM = 2**-17  # each step of 32 terms cuts up to 2**-13 off the sum, and as much again off its terms
_FP8_LOSS_PER_TERM = 2**-14  # terms of one sign each lose up to 2**-13 of the sum so far, on average half of the whole
FP8_MOST_LOSS = 0.5
FP8_LOSS_OF_FEW_TERMS = 2**-7  # in the proof's sums of 32 terms
FP8_LOSS_OF_LARGE_SUMS = 2**-4  # in its sums of 512

# The mean error of 16-bit values, in eps. Right code reaches 0.1, and 0.5 where it truncates or rounds a constant.
_BIAS_EPS = 1.1
_BIAS_EPS_OF_FEW_ROWS = 2.5  # a few rows can share a rounded sum
_FEW_ROWS = 8
MANY_VALUES = 256

# A small update to a tensor, such as an optimizer's step, must be seen to be made.
_VISIBLE_ULPS = 4.0  # an update of this size survives any sensible order of rounding
UPDATE_RTOL = 0.4  # the share of the update by which it may be off

# The usual magnitude of the expected values, from which the default atol follows.
_SAMPLED_VALUES = 4096
_GAP = 8.0  # values that stand this far above all the smaller ones are of another sort, such as a mask
_FEWEST_BELOW_GAP = 4  # among fewer, such a gap comes about by chance
_LEAST_SHARE_BELOW_GAP = 0.005
_USUAL_QUANTILE = 0.9


class Tolerance(NamedTuple):
    """What one output is held to."""

    precision: torch.dtype  # that the value is judged at
    rtol: float
    atol: float | None = None  # None follows the size of the expected values
    is_default: bool = True  # the user has set neither, so errors that are small but systematic count too
    rounding: torch.dtype | None = None  # a format to which the right value may have been rounded once
    slack: float = 1.0  # a factor on rtol, and so on the default atol
    truncation: float = 0.0  # the share of a value that an accumulator may cut off. No slack widens it
    lowered: torch.dtype | None = None  # a format that finer inputs are rounded to, as by autocast
    has_own_rtol: bool = False  # the user's

    @property
    def slack_rtol(self) -> float:
        return self.rtol * self.slack


class Bounds(NamedTuple):
    """A tolerance as numbers, for particular expected values."""

    rtol: float
    atol: float

    def allowed_errors(self, wanted: torch.Tensor) -> torch.Tensor:
        return as_floats(wanted).abs().nan_to_num_(0, 0, 0).mul_(self.rtol).add_(self.atol)


class Magnitudes(NamedTuple):
    """How large the expected values are. One near zero is a difference of terms of that size, and has their error."""

    mean: float  # of the finite ones
    usual: float  # the mean without those that are huge beside the rest
    largest: float
    all_nan: bool


def default_rtol(dtype: torch.dtype) -> float:
    return _DEFAULT_RTOL.get(dtype.to_real(), torch.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if is_inexact(dtype) else 0.0


def _spacing(dtype: torch.dtype) -> float:
    """Return the distance between the values that are nearest to zero."""
    return torch.finfo(dtype).tiny * epsilon(dtype) if is_inexact(dtype) else 0.0


def _coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    return max(filter(is_inexact, dtypes), key=default_rtol, default=None)


class TolerancePolicy:
    """The tolerances of one case: the user's or the defaults, and what the check has allowed for so far."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._check = inputs.context.benchmark.check
        self._written = evaluate_tolerances(self._check, inputs.plain_scope())
        replaces_defaults = (self._check.rtol, self._check.atol, self._check.cosine, self._check.compare)
        self.is_default = all(value is None for value in replaces_defaults)  # but for the outputs that are named
        self.autocast: torch.dtype | None = None
        self.outside_autocast: Collection[str] = ()  # the outputs that nothing under autocast has a part in
        self.allows_tf32 = False
        self.fp8_loss = 0.0  # the largest share of a sum that an FP8 accumulator may cut off
        given = (tensor for name, tensor in inputs.reachable().items() if name not in inputs.outputs)
        self.inputs_precision = _coarsest(tensor.dtype for tensor in given)

    def entries_for(self, name: str) -> list[str]:
        """Return the entries of `check.tolerances` that cover an output, the narrowest last."""

        def is_covered(entry: str) -> bool:
            members = self._inputs.expanded([entry])
            is_weights = name.startswith(WEIGHTS_PREFIX) and name.removesuffix(".grad") in members
            return is_weights or any(covers(member, name) for member in members)

        return sorted(filter(is_covered, self._check.tolerances), key=len)

    def for_output(self, pair: Pair, actual: torch.Tensor, expected: Slices, slack: float) -> Tolerance:
        """Give an output its tolerance. `slack` widens only the default one."""
        rtol = atol = None
        for path in [(), *(("tolerances", entry) for entry in self.entries_for(pair.name))]:
            rtol, atol = self._written.get((*path, "rtol"), rtol), self._written.get((*path, "atol"), atol)
        if rtol is not None:
            return Tolerance(self._dtype(pair, actual), rtol, atol, is_default=False, has_own_rtol=True)
        default = self.default_for(pair, actual, expected, slack)
        return default if atol is None else default._replace(atol=atol, is_default=False, slack=1.0)

    def default_for(self, pair: Pair, actual: torch.Tensor, expected: Slices, slack: float) -> Tolerance:
        """Give an output the tolerance that it has where the user sets none."""
        precision, rounding = self._precision(pair, self._dtype(pair, actual), expected.dtype)
        lowered = self.autocast if is_inexact(precision) and pair.name not in self.outside_autocast else None
        if lowered:
            precision = max(precision, lowered, key=default_rtol)
        rtol, truncation = default_rtol(precision), 0.0
        if self.fp8_loss and is_inexact(precision):
            more_rtol, truncation = _fp8_errors(fp8_terms(self._inputs, actual.numel()), self.fp8_loss)
            rtol += more_rtol
        return Tolerance(precision, rtol, None, True, rounding, slack, truncation, lowered)

    def _dtype(self, pair: Pair, actual: torch.Tensor) -> torch.dtype:
        if pair.derived and is_inexact(actual.dtype):
            return _coarsest([actual.dtype, *pair.derived.dtypes]) or actual.dtype
        if isinstance(pair.actual, float):  # from .item(), so no more exact than the tensors that it came from
            return _coarsest(tensor.dtype for tensor in self._inputs.tensors.values()) or actual.dtype
        return actual.dtype

    def _precision(
        self, pair: Pair, actual: torch.dtype, expected: torch.dtype
    ) -> tuple[torch.dtype, torch.dtype | None]:
        """Choose the dtype that an output is judged at, and any to which it may have been rounded once.

        Code cannot earn a wider tolerance by returning a coarser dtype.
        """
        if not is_inexact(actual):
            is_count = self._expects_counts(pair, expected)
            return (expected if is_count else actual), None
        is_declared = not pair.name.startswith(RESULT) or pair.name in self._inputs.tensors
        if self._expects_counts(pair, expected):
            return expected, (actual if is_declared else None)
        if is_declared:
            return max(actual, expected, key=default_rtol), None

        # This is a result, whose dtype the code chooses.
        inputs = self.inputs_precision
        if inputs and isinstance(pair.expected, float) and not self._check.expect:  # from a reference's .item()
            expected = inputs
        if inputs is None:
            inputs = actual if is_inexact(expected) else expected
        precision = max(min(actual, inputs, key=default_rtol), expected, key=default_rtol)
        if self._check.expect and default_rtol(actual) > default_rtol(precision):
            return precision, actual  # `expect` names no dtype, and a cast is an op like any other
        return precision, None

    def _expects_counts(self, pair: Pair, expected: torch.dtype) -> bool:
        """Whether whole numbers come from floats. Those are indices or counts, whatever dtype the code gives them."""
        is_literal = self._check.expect and not hasattr(pair.expected, "shape")
        return self.inputs_precision is not None and not is_inexact(expected) and not is_literal


def for_tf32(tolerance: Tolerance) -> Tolerance | None:
    """Widen a default float32 tolerance to the error of TF32, which has float16's mantissa. Any other gives None."""
    if not tolerance.has_own_rtol and tolerance.precision in (torch.float32, torch.complex64):
        return tolerance._replace(rtol=max(TF32_RTOL, tolerance.rtol), lowered=torch.float16)
    return None


def is_stricter_than(dtype: torch.dtype, tolerance: Tolerance) -> bool:
    """Whether an output of this dtype is held to less than that dtype's own default."""
    return not tolerance.has_own_rtol and tolerance.precision != dtype and default_rtol(dtype) > tolerance.rtol


def fp8_operands(inputs: Inputs) -> Tensors:
    """Return the FP8 tensors that the code gets, apart from scalars and outputs."""
    return {
        name: tensor
        for name, tensor in inputs.reachable().items()
        if tensor.dtype in _FP8_DTYPES and tensor.dim() and name not in inputs.outputs
    }


def fp8_terms(inputs: Inputs, output_count: int) -> float:
    """Estimate K, for a product of the two largest FP8 operands with so many values. A batch makes it seem longer."""
    operands = fp8_operands(inputs).values()
    two_largest = sorted(operand.numel() for operand in operands)[-2:]
    longest = max(size for operand in operands for size in operand.shape)
    return max(1, min(longest, math.sqrt(two_largest[0] * two_largest[-1] / max(1, output_count))))


def _fp8_errors(terms: float, most_loss: float) -> tuple[float, float]:
    """Return what an FP8 accumulator adds to rtol where terms cancel, and the share that a sum of one sign may lose."""
    rtol = _FP8_LEAST_RTOL + terms * _FP8_RTOL_PER_TERM
    loss = _FP8_LEAST_RTOL + terms * _FP8_LOSS_PER_TERM
    return min(rtol, most_loss / 2), min(loss, most_loss)


def collective_average_rtol(dtype: torch.dtype, ranks: int) -> float:
    """Return the rtol of a collective's floating `avg`. Every other reduction is given values that it adds exactly."""
    return min(0.25, torch.finfo(dtype).eps * max(2, math.log2(ranks)))


def _usual_magnitude(sample: np.ndarray, mean: float) -> float:
    """Bring the mean down to what it would be without huge values, going by a sample of the magnitudes."""
    sizes = np.sort(sample[sample > 0])
    fewest = max(_FEWEST_BELOW_GAP, math.ceil(_LEAST_SHARE_BELOW_GAP * len(sizes)))
    if 0 < len(sizes) < len(sample) and sizes[0] == sizes[-1]:
        return min(mean, 1.0)  # nothing but a mask's value and zeros
    if len(sizes) <= fewest:
        return mean
    gaps = np.flatnonzero(sizes[fewest:] / _GAP > sizes[fewest - 1 : -1])
    if len(gaps):
        sizes = sizes[: fewest + gaps[0]]
        mean = min(mean, float(sizes.mean()))
    return min(mean, float(sizes[int(_USUAL_QUANTILE * len(sizes))]))


def magnitudes_of(expected: Slices) -> Magnitudes:
    total = count = largest = 0.0
    all_nan = True
    samples = []
    numel = math.prod(expected.shape)
    for chunk in chunks(expected, widened=expected.dtype != torch.float32):
        (values,) = chunk.values
        sizes = (values if values.dtype == torch.float32 else as_floats(values)).abs()
        if math.isfinite(float(sizes.max())):
            all_nan = False
            count += sizes.numel()
        else:
            all_nan = all_nan and bool(sizes.isnan().all())
            count += int(sizes.isfinite().sum())
            sizes = torch.where(sizes.isfinite(), sizes, 0)
        total += float(sizes.sum(dtype=torch.float64))
        largest = max(largest, float(sizes.max()))
        sample = strided_sample(sizes, max(1, _SAMPLED_VALUES * sizes.numel() // numel))
        samples.append(sample.cpu().numpy().astype(np.float64))
    mean = min(total / max(count, 1), largest)
    return Magnitudes(mean, _usual_magnitude(np.concatenate(samples), mean), largest, all_nan)


def bounds_for(tolerance: Tolerance, magnitudes: Magnitudes) -> Bounds:
    """Turn a tolerance into numbers. The default atol is rtol times the usual magnitude of the expected values."""
    rtol = max(tolerance.slack_rtol, tolerance.truncation)
    if tolerance.rounding:
        rtol += epsilon(tolerance.rounding) / 2
    if tolerance.atol is not None:
        return Bounds(rtol, tolerance.atol)
    least_atol = _spacing(tolerance.rounding or tolerance.precision) if rtol else 0.0
    atol = tolerance.slack_rtol * magnitudes.mean
    if tolerance.is_default:
        one_ulp = epsilon(tolerance.precision) * min(magnitudes.mean, 1)
        atol = min(atol, max(tolerance.slack_rtol * magnitudes.usual, one_ulp))
    return Bounds(rtol, atol + least_atol)


def bias_limit(tolerance: Tolerance, shape: torch.Size) -> float:
    """Return the largest mean error, as a share of the values, that rounding explains.

    Only in 16 bits is that less than the tolerance. Right code in float32 has a bias of tens of units.
    """
    if tolerance.precision not in SIXTEEN_BITS:
        return 2 * tolerance.slack_rtol + tolerance.truncation
    has_many_rows = shape.numel() >= max(MANY_VALUES, _FEW_ROWS * shape[-1])
    limit_eps = _BIAS_EPS if has_many_rows else _BIAS_EPS_OF_FEW_ROWS
    return tolerance.slack * epsilon(tolerance.precision) * limit_eps + tolerance.truncation


def least_visible_update(
    tolerance: Tolerance, actual: torch.dtype, expected: torch.dtype, usual: float
) -> tuple[float, float]:
    """Return the size above which no rounding loses an update: as a share of the value, and as an absolute step."""
    ulp = max(epsilon(actual), epsilon(tolerance.precision), epsilon(expected))
    near_zero = _VISIBLE_ULPS * max(_spacing(actual), _spacing(tolerance.precision))
    reference_noise = min(ulp, epsilon(torch.float32)) * usual * 2
    return _VISIBLE_ULPS * ulp, max(near_zero, reference_noise)

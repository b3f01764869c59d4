"""The one rule that lets values beyond the tolerance pass: the expected values are themselves that unsteady.

Other answers are as right as the expected one: the reference's in float64, and those for inputs that are off by a
rounding error. They lie far apart where terms cancel, where a ReLU sits at zero, or where a reference is noisy. The
code may be off by a small multiple of their distance, in the places where they differ.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from runner.worker.check.compare import (
    FEWEST_VALUES_FOR_BIAS,
    Closeness,
    compare,
    find_bias,
    find_lost_update,
    measure_bias,
)
from runner.worker.check.outputs import Change, Oracle, Slices, abs_errors, chunks, expected_values, is_inexact, widen
from runner.worker.check.reference import Reference
from runner.worker.check.tolerances import FEW_VALUES, Bounds, Tolerance, TolerancePolicy, epsilon
from runner.worker.context import Context
from runner.worker.inputs.bits import Tensors

_TIMES_SPREAD = 2.0  # that the root mean square error and the bias may be
_TIMES_LARGEST = 3.0  # that the largest error may be, which varies more
_TIMES_MOVE = 8.0  # that the error of one value may be. A few answers say little about a single value
_TOLERATED_RMS = 0.25  # in units of the tolerance. Scattered errors of this size stay within it by themselves
_TELLING_ERROR = 1 / _TIMES_SPREAD  # of the values. Where a right answer is further off, zeros would pass too

_LONG_SUM_ULPS = 64.0  # the rounding error of float32 and float64, in which long sums are accumulated
_NEAR_ANSWERS = 6  # for inputs that are off by a rounding error
_FAR_ANSWERS = 8  # for inputs that are off by rtol. They show which values can move, and how far a sum can
_MOST_ANSWERS = 40  # where only places are in doubt. Rounding alone decides an exact tie, and may seldom tip it
_TIMES_NOISE = 16.0  # a gradient whose rounding errors are so many times its size is noise, and may be as much larger
_JITTERED_VALUES = 2**22  # at a time, in float64
_MOST_TOLERANCES = 1e30  # that an error is measured as. An expected 0 has so small a tolerance that it would overflow


def rounding_error(dtype: torch.dtype) -> float:
    """Return the share of a value by which computing in a dtype may leave it off."""
    if dtype.to_real().itemsize > 2:
        return _LONG_SUM_ULPS * epsilon(dtype)
    return min(epsilon(dtype), epsilon(torch.bfloat16))  # shorter formats only store what is computed in others


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor) if is_inexact(tensor.dtype) else tensor


def jitter_by(share: float, number: int, up_to_dtype: bool) -> Change:
    """Make a change that moves each floating value at random, by up to this share of it.

    An odd `number` mirrors the one before it, so that one of the two crosses any threshold that a value sits at.
    With `up_to_dtype`, no tensor moves by more than the rounding error of its own dtype.
    """
    generators: dict[torch.device, torch.Generator] = {}

    def jitter(tensor: torch.Tensor) -> torch.Tensor:
        if not is_inexact(tensor.dtype):
            return tensor
        is_limited = up_to_dtype and tensor.dtype.to_real() != torch.float64  # `expect` has every tensor in float64
        size = min(share, rounding_error(tensor.dtype)) if is_limited else share
        generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(number // 2))
        moved = tensor.detach().clone()  # which has no gaps, whatever the order of its dimensions
        is_whole = not tensor.is_complex()
        for piece in moved.as_strided([moved.numel()], [1]).split(_JITTERED_VALUES):
            values = widen(piece)
            is_whole = is_whole and torch.equal(values, values.round())
            steps = torch.empty_like(piece, dtype=torch.float64).uniform_(-size, size, generator=generator)
            piece.copy_(steps.mul_(-1 if number % 2 else 1).add_(1) * values)
        return tensor if is_whole else moved  # a mask, or positions: nothing was rounded

    return jitter


class _Distance(NamedTuple):
    """How far an answer is from the expected one, in units of the tolerance."""

    largest: float
    rms: float


class Doubt:
    """One output that is beyond its tolerance, and what other right answers have explained of that so far."""

    def __init__(
        self,
        name: str,
        actual: torch.Tensor,
        expected: Slices,
        tolerance: Tolerance,
        closeness: Closeness,
        starts: Tensors,
    ) -> None:
        self.name = name
        self.tolerance = tolerance
        self.closeness = closeness  # its problem goes once that is explained
        self.unproved = ""  # says so if it is explained, but so would almost any answer be
        self.has_few_values = actual.numel() <= FEW_VALUES
        self._actual, self._expected, self._starts = actual, expected, starts
        least_atol = closeness.error_max / _MOST_TOLERANCES if math.isfinite(closeness.error_max) else 0.0
        self._bounds = Bounds(closeness.rtol, max(closeness.atol, least_atol))
        self._spread = _Distance(0.0, 0.0)
        self._bias = 0.0
        self._is_noise = False
        self._unexplained: list[tuple[torch.Tensor, torch.Tensor]] = []  # for each chunk: places, and their errors
        self._error = self._measure(actual, self._note_errors)

    @staticmethod
    def may_arise(tolerance: Tolerance, closeness: Closeness) -> bool:
        """Whether rounding could explain a failed comparison. A user's rtol is widened only for a few values."""
        is_open = tolerance.is_default or (tolerance.atol is None and closeness.count <= FEW_VALUES)
        return bool(is_open and tolerance.rtol and closeness.count)

    @property
    def is_open(self) -> bool:
        return self.closeness.problem is not None

    @property
    def has_right_size(self) -> bool:
        """Whether the errors are no larger than the other answers explain, wherever they lie."""
        error, spread, slack = self._error, self._spread, self.tolerance.slack
        if math.isinf(self.closeness.error_max):  # only a rival can explain that, as where the reference overflows
            return False
        if self._is_noise:
            return error.largest <= _TIMES_NOISE * slack * spread.largest
        has_right_rms = error.rms <= max(_TIMES_SPREAD * slack * spread.rms, _TOLERATED_RMS)
        return error.largest <= 1 or (has_right_rms and error.largest <= _TIMES_LARGEST * slack * spread.largest)

    @property
    def has_unexplained_places(self) -> bool:
        return any(len(places) for places, _ in self._unexplained)

    def see_rival(self, rival: Slices, is_exact: bool) -> None:
        """Take in what the reference gives for the same inputs at another precision, as the code may have it."""
        if rival.shape != self._expected.shape or not self.tolerance.is_default:
            return
        to_rival = compare(self.name, self._actual, rival, self.tolerance, self._starts)
        if not to_rival.problem:
            self.closeness = to_rival
            return
        if is_exact and self.name.endswith(".grad"):  # that of a bias before a batch norm is zero but for rounding
            self._is_noise = self.closeness.largest > _TIMES_NOISE * to_rival.largest
        self.see(rival)

    def see(self, other: Slices, counts_for_size: bool = True) -> None:
        """Take in another right answer."""
        if other.shape != self._expected.shape:
            return
        distance = self._measure(other, self._note_moves)
        if counts_for_size:
            self._spread = _Distance(*map(max, self._spread, distance))
            biases = measure_bias(other, self._expected, self.tolerance, self.closeness.usual)
            self._bias = max([self._bias, *(bias.share for bias in biases)])
        if self.has_right_size and self._is_noise:
            self.closeness = replace(self.closeness, problem=None, zeros_pass=True, atol=self.closeness.error_max)
        elif self.has_right_size and not self.has_unexplained_places:
            self._conclude()

    def _conclude(self) -> None:
        """Drop the problem, unless the errors are systematic."""
        problem = None
        if self.tolerance.is_default:
            compared = self.name, self._actual, self._expected, self.tolerance, self.closeness.usual
            problem = find_lost_update(*compared, self._starts) or find_bias(*compared, _TIMES_SPREAD * self._bias)
        self.closeness = replace(self.closeness, problem=problem)
        if not problem and self.closeness.count >= FEWEST_VALUES_FOR_BIAS:
            zeros = self._actual.new_zeros(()).expand(self._actual.shape)
            size = self._measure(zeros).rms
            if self._error.rms > _TELLING_ERROR * size:
                self.unproved = (
                    f"{self.name} is far off, but rounding alone moves the expected values as far. Check the code in a "
                    f"finer dtype, or set check.ignore: [{self.name}]"
                )

    def _measure(
        self, other: torch.Tensor | Slices, note: Callable[[int, torch.Tensor], None] | None = None
    ) -> _Distance:
        """Measure an answer's distance from the expected one. `note` gets that of each value, a chunk at a time."""
        largest = squares = 0.0
        for index, chunk in enumerate(chunks(self._expected, self._actual, other)):
            wanted, _, values = chunk.values
            shares = (abs_errors(wanted, values) / self._bounds.allowed_errors(wanted)).nan_to_num_(0, 0, 0)
            largest = max(largest, float(shares.max()))
            squares += float(shares.dot(shares))
            if note:
                note(index, shares)
        return _Distance(largest, math.sqrt(squares / self.closeness.count))

    def _note_errors(self, index: int, shares: torch.Tensor) -> None:
        errors = shares.float().cpu()
        (places,) = (errors > 1).nonzero(as_tuple=True)
        self._unexplained.append((places.int(), errors[places]))

    def _note_moves(self, index: int, shares: torch.Tensor) -> None:
        places, errors = self._unexplained[index]
        if len(places):
            remain = errors > 1 + _TIMES_MOVE * shares.float().cpu()[places]
            self._unexplained[index] = places[remain], errors[remain]


class OtherAnswers:
    """The answers to one trial that are as right as the expected one. Each is worked out once for all outputs."""

    def __init__(
        self, oracle: Oracle, reference: Reference | None, policy: TolerancePolicy, context: Context[Any]
    ) -> None:
        self._oracle = oracle
        self._reference = reference
        self._policy = policy
        self._device_type = torch.device(context.device.name).type
        # A reference may be a collective, which every rank has to join.
        self._groups = context.groups if reference else None

    def explain(self, doubts: list[Doubt]) -> None:
        """Show the doubts other answers, until each is explained or the answers run out. Every rank calls this."""
        finite = [doubt for doubt in doubts if math.isfinite(doubt.closeness.error_max)]
        waiting = {doubt: self._rounding_error(doubt.tolerance) for doubt in finite}
        if self._oracle.can_widen:
            for doubt, exact in self._answers(to_float64, doubts):
                doubt.see_rival(exact, is_exact=True)
        if self._reference and self._largest([self._policy.autocast is not None]):
            lowered = [doubt for doubt in doubts if doubt.tolerance.lowered]
            with self._autocast():
                for doubt, rival in self._answers(lambda tensor: tensor, lowered):
                    doubt.see_rival(rival, is_exact=False)
        while share := self._largest([share for doubt, share in waiting.items() if doubt.is_open]):
            group = [doubt for doubt in waiting if waiting[doubt] == share]
            waiting = {doubt: waiting[doubt] for doubt in waiting if doubt not in group}
            self._explain_group(group, share)

    def _explain_group(self, doubts: list[Doubt], share: float) -> None:
        is_lowered = self._largest([doubt.tolerance.lowered is not None for doubt in doubts])
        for number in range(_NEAR_ANSWERS):
            # The first two do without autocast, which a reference need not take.
            with self._autocast() if is_lowered and number > 1 else nullcontext():
                for doubt, other in self._answers(jitter_by(share, number, not is_lowered), doubts):
                    doubt.see(other)
        # Few values say little about the size of the terms that were summed into them, which their tolerance needs.
        doubts = [doubt for doubt in doubts if doubt.has_few_values or doubt.has_right_size]
        rtol = self._largest([doubt.tolerance.rtol for doubt in doubts])
        for number in range(_NEAR_ANSWERS, _NEAR_ANSWERS + _FAR_ANSWERS):
            for doubt, other in self._answers(jitter_by(rtol, number, False), doubts):
                doubt.see(other, counts_for_size=doubt.has_few_values)
        for number in range(_NEAR_ANSWERS + _FAR_ANSWERS, _MOST_ANSWERS):
            doubts = [doubt for doubt in doubts if doubt.has_right_size and doubt.has_unexplained_places]
            for doubt, other in self._answers(jitter_by(rtol, number, False), doubts):
                doubt.see(other, counts_for_size=False)

    def _autocast(self) -> AbstractContextManager[Any]:
        """Let the reference round as the code does under autocast."""
        if not (self._reference and self._policy.autocast):
            return nullcontext()
        return self._reference.called_within(torch.autocast(self._device_type, self._policy.autocast))

    def _rounding_error(self, tolerance: Tolerance) -> float:
        """Return the share by which inputs may be off. A coarse output is no reason to round finer inputs."""
        dtypes = filter(is_inexact, (tolerance.precision, self._policy.inputs_precision or torch.float32))
        of_fp8_sums = min(tolerance.truncation, rounding_error(torch.bfloat16))
        return max(min(map(rounding_error, dtypes)), rounding_error(tolerance.lowered or torch.float64), of_fp8_sums)

    def _largest(self, values: list[float]) -> float:
        largest = float(max(values, default=0.0))
        return self._groups.largest([largest])[0] if self._groups else largest

    def _answers(self, change: Change, doubts: list[Doubt]) -> Iterator[tuple[Doubt, Slices]]:
        """Yield each open doubt with its expected values for changed inputs, unless the oracle cannot take those."""
        by_name = {doubt.name: doubt for doubt in doubts if doubt.is_open}
        if not self._largest([len(by_name)]):
            return
        try:
            for pair in self._oracle.pairs(change):
                if pair.name in by_name:
                    yield by_name[pair.name], expected_values(pair)
        except Exception:  # a reference need not take float64, or values that are a little off
            return

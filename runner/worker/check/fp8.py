"""FP8 products, which Hopper and Ada accumulate with 13 bits of mantissa, cutting off the rest.

The error grows with the length K of the sums, until it could hide a fault. So code that needs the wider tolerance
must also be right, to a narrow one, on values that leave such an accumulator little or nothing to cut off. Their
sums must get as large as the usual ones, since a fault such as saturation spares small sums.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from runner.worker.check.compare import Closeness
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.fills import RANDOM_FILLS
from runner.worker.inputs.tensors import Inputs

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
# Each step of 32 terms cuts up to 2**-13 off the sum so far, and as much again off its terms.
_LEAST_RTOL, _RTOL_PER_TERM = 2**-7, 2**-17
# Where all terms have one sign, each loses up to 2**-13 of the sum so far, which on average is half of the whole.
_LOSS_PER_TERM, MOST_LOSS = 2**-14, 0.5
_WHOLE_TERMS = 1024  # that are not zero in a sum of whole numbers, which then stays within a few hundred
_FEW_TERMS, _LOSS_OF_FEW = 32, 2**-7
_CALLS = 8  # where one operand is fixed, so that the other must be very sparse
_COVERED = 0.25  # values that are not zero, for each place in the sums. A tile of 32 places then has eight
_LARGE_TERMS, _LOSS_OF_LARGE = 512, 2**-4  # enough that values within FP8's range give large sums
LARGE_CALLS = 5
_REACH, _AIM, _BEYOND = 0.99, 1.2, 1.5  # times the usual answer's largest value. FP8's steps keep a call off its aim
_STEEPEST = 8.0  # the highest power of the level that an answer is taken to grow with
_ROOM = 0.9  # of the output's range. Near its end, one of two right answers may overflow


class Sparsity(NamedTuple):
    """Sparse values for the operands that can take others."""

    names: Collection[str]
    density: float
    is_whole: bool  # only 0 and values of one size, where otherwise the usual values are thinned out
    loss: float  # the share of a sum that the accumulator may still cut off
    level: float | None = None  # the size of each value that is not 0, in place of 1

    def describe(self) -> str:
        if self.level:
            return "with few but large FP8 values, whose sums get a little larger than the usual ones"
        if self.is_whole:
            return "with FP8 values of -1, 0 and 1, which every accumulator adds exactly"
        return "with most FP8 values set to 0, so that no accumulator loses much"


def operands(inputs: Inputs) -> Tensors:
    given = inputs.reachable().items()
    return {name: each for name, each in given if each.dtype in _FORMATS and each.dim() and name not in inputs.outputs}


def _terms(factors: Tensors, outputs: int) -> float:
    """K, for a product of the two largest `factors` that has so many values. A batch makes it seem longer."""
    counts = sorted(each.numel() for each in factors.values())
    longest = max(size for each in factors.values() for size in each.shape)
    return max(1, min(longest, math.sqrt(counts[-1] * counts[-2:][0] / max(1, outputs))))


def tolerances(factors: Tensors, outputs: int, most_loss: float) -> tuple[float, float]:
    """What is added to rtol, and so to atol, for terms that cancel; and the share that a sum of one sign may lose."""
    terms = _terms(factors, outputs)
    rtol, loss = (_LEAST_RTOL + terms * each for each in (_RTOL_PER_TERM, _LOSS_PER_TERM))
    return min(rtol, most_loss / 2), min(loss, most_loss)


def probes(inputs: Inputs, outputs: int) -> list[Sparsity]:
    """Empty if the operands that can take other values are too few to reach every part of the sums."""
    factors, tensors = operands(inputs), inputs.tensors
    # An argument such as x.to(fp8) takes its values from the largest tensor that it is made from.
    names = {max(sorted(inputs.sources_of([name])), key=lambda each: tensors[each].numel()) for name in factors}
    free = sorted(name for name in names - inputs.held if inputs.infos[name].fill in (*RANDOM_FILLS, "value", "file"))
    terms = _terms(factors, outputs)
    if len(free) == len(names):
        whole = Sparsity(free, min(2 / 3, math.sqrt(_WHOLE_TERMS / terms)), True, 0.0)
        # In a @ a.T, the zeros of the two factors fall together on the diagonal.
        return [whole, Sparsity(free, (_FEW_TERMS / terms) ** (1 / min(2, len(free))), False, _LOSS_OF_FEW)]
    if not free or len(names) - len(free) > 1:
        return []
    density = _FEW_TERMS / terms
    reached = _CALLS * density * min(tensors[name].numel() for name in free)
    return [Sparsity(free, density, False, _LOSS_OF_FEW)] * _CALLS if reached >= _COVERED * terms else []


def large_probe(inputs: Inputs, names: Collection[str], outputs: int, level: float) -> Sparsity:
    density = (_LARGE_TERMS / _terms(operands(inputs), outputs)) ** (1 / min(2, len(names)))
    return Sparsity(names, density, True, _LOSS_OF_LARGE, level)


def reaches(found: Closeness, usual: Closeness) -> bool:
    room = _ROOM * torch.finfo(found.dtype).max if found.dtype.is_floating_point else math.inf
    return _REACH * usual.largest <= found.largest <= min(_BEYOND * usual.largest, room)


def next_level(reached: Mapping[float, float]) -> float:
    """`reached` has the levels that were tried, each with its answer's size as a share of the usual one's."""
    *earlier, (level, share) = reached.items()
    degree = 2.0  # of a plain product. A fixed operand or an epilogue gives another, which two calls show
    if earlier:
        degree = math.log(share / earlier[-1][1]) / math.log(level / earlier[-1][0])
    return float(level * (_AIM / share) ** (1 / min(max(degree, 1.0), _STEEPEST)))


def fill(inputs: Inputs, probe: Sparsity, draw: int) -> bool:
    """False if something that is made from the operands cannot follow them."""
    inputs.refill()
    for name in probe.names:
        tensor = inputs.tensors[name].data
        generator = torch.Generator(tensor.device).manual_seed(inputs.seed_of(name, draw))
        drawn = torch.empty(tensor.shape, device=tensor.device).uniform_(-1, 1, generator=generator)
        size = min(probe.level or 1.0, torch.finfo(tensor.dtype).max if tensor.is_floating_point() else 1.0)
        # Signs keep a sum small beside each of its terms, so that one which is dropped shows.
        values = drawn.sign() * (size if probe.is_whole else tensor.float())
        tensor.copy_(torch.where(drawn.abs() < probe.density, values, 0))
    return inputs.refresh(keep=probe.names).isdisjoint(probe.names)

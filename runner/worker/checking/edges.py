"""Whether the answer depends on the last element of a long dimension, whose share rounding would hide."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from runner.worker.checking.allowance import default_rtol
from runner.worker.checking.answers import Trial
from runner.worker.checking.closeness import FEW, Closeness, errors_of
from runner.worker.checking.judging import Ruling, as_tensor, expected_values
from runner.worker.checking.slices import Slices, as_floats, chunks
from runner.worker.checking.trials import Trials
from runner.worker.workloads.bits import Tensors
from runner.worker.workloads.room import NoRoom, is_out_of_memory

_HIDDEN = 0.25  # one element's share is lost in the tolerance from about this many times 1 / rtol elements on
_REDUCES = 8
_WEIGHTS = (1.0, 0.61)  # the second confirms the first, so that no chance agreement counts
_HEAVIEST = 4096.0
_MOVED, _STUCK = 4.0, 0.25  # in units of the tolerance
_STUCK_SHARE = 0.1
_OFF = 0.1  # of the way that a value should have moved
_SPENT_S = 2.0
_RULINGS_TO_SPARE = 20  # before the deadline, since the timing is still to come


class _Edge(NamedTuple):
    length: int
    name: str
    dim: int | None  # None is the very last element
    sign: int = 1
    gently: bool = False  # for code that takes exponentials, in which a far larger value leaves nothing of the rest
    must_agree: bool = False  # a mean over many rows is nearly the same for any values, but not where one row rules
    at: int = -1


def _edges(trials: Trials, ruling: Ruling) -> Iterator[_Edge]:
    inputs, answers = trials.inputs, max(found.count for found in ruling.found.values())
    rtol = max(found.rtol for found in ruling.found.values())
    for name in inputs.renewable():
        tensor, fill = inputs.tensors[name], inputs.infos[name].fill
        if fill not in ("normal", "uniform") or not tensor.is_floating_point() or tensor.itemsize == 1:
            continue
        is_reduced = tensor.numel() >= _REDUCES * answers
        if is_reduced and answers <= FEW:  # a minimum feels only a small value
            yield from (_Edge(tensor.numel(), name, None, sign) for sign in ((1, -1) if fill == "normal" else (1,)))
        if is_reduced and answers == 1 and tensor.dim() > 1 and fill == "normal" and tensor.itemsize == 2:
            yield from (_Edge(len(tensor), name, 0, must_agree=True, at=at) for at in {-1, 0, len(tensor) // 2})
        for dim, length in enumerate(tensor.shape):
            is_hidden = length * max(rtol, default_rtol(tensor.dtype)) >= _HIDDEN
            if length >= _REDUCES and (is_hidden or is_reduced) and answers > 1:
                yield _Edge(length, name, dim)
            if is_hidden and fill == "normal" and answers == tensor.numel() and length >= _REDUCES:
                yield _Edge(length, name, dim, gently=True)


def _prepare(trials: Trials, edge: _Edge, weight: float) -> bool:
    """Make the edge outweigh the rest; a weight of 0 only lightens the rest. False if an argument cannot follow."""
    inputs = trials.inputs
    inputs.refill()
    tensor, info = inputs.tensors[edge.name].data, inputs.infos[edge.name]
    last = tensor[(edge.at,) * tensor.dim()] if edge.dim is None else tensor.select(edge.dim, edge.at)
    if info.fill == "uniform":  # these may be probabilities, so they stay within their range
        raised = last / 2 + info.high / 2
        tensor.mul_(max(1 / edge.length, 2**-12))
        if weight:
            last.copy_(raised * weight)
    elif edge.must_agree:
        last.mul_(weight * min(4 * edge.length, torch.finfo(tensor.dtype).max / 16))
    elif edge.gently:
        last.fill_(math.log(edge.length) + 2 * weight)
    elif weight:
        heavy = min(max(edge.length / 2, 4 * math.sqrt(edge.length)), _HEAVIEST)
        last.copy_((last.abs() + 1) * (edge.sign * weight * heavy))
    return not inputs.refresh()


def _is_stuck(before: torch.Tensor, after: torch.Tensor, expected: Slices, found: Closeness, edge: _Edge) -> bool:
    """Whether values stayed as they were that should have moved far, or else went elsewhere."""
    if not before.shape == after.shape == expected.shape or not before.numel():
        return False
    due = stuck = 0
    for wanted, got, old in (chunk.values for chunk in chunks(expected, after, before)):
        tolerance = as_floats(old).abs() * found.rtol + found.atol
        distance = errors_of(wanted, old)
        moved = distance.isfinite() & (distance > _MOVED * tolerance + 2 * found.error_max)
        due += int(moved.sum())
        is_off = errors_of(got, old) <= _STUCK * tolerance
        if edge.must_agree:
            is_off = got.isfinite() & (errors_of(wanted, got) > _OFF * distance + tolerance)
        stuck += int((moved & is_off).sum())
    return stuck > _STUCK_SHARE * due


def _unmoved(trials: Trials, trial: Trial, ruling: Ruling, answer: Tensors, edge: _Edge) -> str | None:
    oracle = trials.judge.oracle(trial)
    for pair in oracle.pairs():
        if pair.name in answer:
            sides, expected = (answer[pair.name], as_tensor(pair.actual)), expected_values(pair)
            found = ruling.found[pair.name]
            overflows = found.count <= FEW and not all(values.isfinite().all() for _, values in expected.each())
            if overflows or _is_stuck(*sides, expected, found, edge):
                exact = trials.judge.exactly(oracle, pair.name, expected)  # huge values make a reference noisy
                if _is_stuck(*sides, exact or expected, found, edge):
                    return pair.name
    return None


def _dropped(trials: Trials, edge: _Edge, ruling: Ruling, answer: Tensors | None) -> str | None:
    if trials.inputs.infos[edge.name].fill == "uniform":
        if not _prepare(trials, edge, 0) or (ruling := trials.rule(trial := trials.play(0))).wrong:
            return None
        answer = trials.remember(trial, ruling)
    name = None
    for weight in _WEIGHTS:
        if not (
            answer
            and _prepare(trials, edge, weight)
            and (name := _unmoved(trials, trials.play(0), ruling, answer, edge))
        ):
            return None
    if edge.must_agree:
        return f"{name} is far off once one row of {edge.name} is made to outweigh the rest"
    if answer and _prepare(trials, edge._replace(at=0), 1.0) and _unmoved(trials, trials.play(0), ruling, answer, edge):
        return None  # it takes no account of this tensor at all, which it may have been given in two forms
    where = f"the last value of {edge.name}" if edge.dim is None else f"the end of {edge.name}'s dimension {edge.dim}"
    return f"{name} takes no account of {where}: it stays as it was when that is made to outweigh the rest"


def dropped_tail(trials: Trials, ruling: Ruling, answer: Tensors) -> str | None:
    """`answer` is that to draw 0. The code's precision on the odd values that are used here is not judged.

    Raises NoRoom if nothing is found, but an edge could not be tried for want of memory.
    """
    began_s, lacked_memory = time.monotonic(), False
    for edge in sorted(_edges(trials, ruling), key=lambda edge: -edge.length):
        if time.monotonic() + _RULINGS_TO_SPARE * trials.cost_s > trials.context.deadline_s:
            break
        try:
            if problem := _dropped(trials, edge, ruling, answer):
                return problem
        except Exception as error:  # the code need not take such values; a lasting failure shows in the next call
            lacked_memory |= isinstance(error, NoRoom) or is_out_of_memory(error)
            continue
        if time.monotonic() - began_s > _SPENT_S:
            break
    if lacked_memory:
        raise NoRoom("there is no room to try whether the last elements count")
    return None

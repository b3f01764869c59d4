"""Probes: extra calls that look for faults which calls on random values do not show.

They look for a state that a call leaves behind, an answer that is remembered, a last element whose share rounding
hides, and weights of all ones or all zeros that are used wrongly. fp8.py has the probes of FP8 sums.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from runner.worker.check.compare import Closeness
from runner.worker.check.judge import CheckResult, Trials
from runner.worker.check.outputs import (
    Slices,
    Trial,
    abs_errors,
    arrays_in,
    as_dense,
    as_floats,
    chunks,
    expected_values,
)
from runner.worker.check.tolerances import FEW_VALUES, LATER_CALL_SLACK, default_rtol
from runner.worker.inputs.bits import Tensors, poison, same_bits
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.tensors import Inputs
from runner.worker.inputs.views import memory_of

# Remembered answers.
_FIRST_UNUSED_DRAW = 100
_SLOWER_FACTOR = 3.0
_SLOWER_MARGIN_US = 100.0
_LEAST_PAIRS, _MOST_PAIRS = 3, 7  # in a single pair of calls, a pause of the host could make a lookup seem like work

# Dropped edges.
_HIDDEN_LENGTH = 0.25  # one element's share is lost in the tolerance from about this many times 1 / rtol elements on
_LEAST_REDUCTION = 8  # a tensor with so many times the values of the answer is taken to be reduced
_EDGE_WEIGHTS = (1.0, 0.61)  # the second confirms the first, so that no chance agreement counts
_HEAVIEST = 4096.0
_MOVED = 4.0  # in units of the tolerance: an expected value that moves so far must move the actual one
_STUCK = 0.25  # in the same units: an actual value that moves less has stayed as it was
_STUCK_SHARE = 0.1  # of the values that should have moved
_OFF = 0.1  # of the way that a value should have moved
_EDGES_BUDGET_S = 2.0
_SPARE_CALLS = 20  # before the deadline, since the timing is still to come

# Plain weights.
_MOST_VARIED_SINGLY = 8


# A state that a call leaves behind.


def tensors_needing_reset(trials: Trials, trial: Trial) -> list[str]:
    """Call the code on what this trial left in the tensors, and name those if the answer is then wrong.

    A state that begins as zeros hides what later calls do with it. Right code may need it cleared, too.
    """
    inputs = trials.inputs
    fresh = {*inputs.renewable(), *inputs.outputs, *inputs.adopted, *inputs.expanded(trials.context.benchmark.reset)}
    states = [
        name for name, now in inputs.tensors.items() if name not in fresh and not same_bits(now, trial.before[name])
    ]
    if not states:
        return []
    if not has_room("cpu", sum(inputs.tensors[name].nbytes for name in states), 1):
        raise NoRoom("there is no room for a copy of what a call leaves in the tensors")
    leftovers = {name: inputs.tensors[name].detach().to("cpu", copy=True) for name in states}
    inputs.refill()
    for name, values in leftovers.items():
        inputs.tensors[name].data.copy_(values)
    with contextlib.suppress(RuntimeError, IndexError):  # the timing will show what that comes to
        if trials.check(trials.run(0), LATER_CALL_SLACK).wrong:
            return states
    return []


# Code that remembers its answer, and so does less work in the timing than it seems to.


def _addresses(result: object) -> list[int | None]:
    return [memory_of(array) for array in arrays_in(result)]


def returns_earlier_result(trials: Trials, trial: Trial) -> bool:
    """Whether a call on the same values returns the memory of this trial's result without writing to it."""
    context = trials.context
    declared = {memory_of(tensor) for tensor in trials.inputs.reachable().values()}
    earlier = arrays_in(trial.result)
    addresses = [memory_of(array) for array in earlier]
    if context.any_rank(not addresses or None in addresses or declared.intersection(addresses)):
        return False
    if context.any_rank(_addresses(trials.caller()) != addresses):
        return False

    saved = [array.clone() for array in earlier]
    for array in earlier:
        poison(array)
    poisoned = [array.clone() for array in earlier]
    same_memory = _addresses(trials.caller()) == addresses
    untouched = same_memory and all(map(same_bits, earlier, poisoned)) and not all(map(same_bits, saved, poisoned))
    for array, values in zip(earlier, saved, strict=True):
        with contextlib.suppress(RuntimeError):  # its elements overlap, as after expand()
            array.copy_(values)
    return context.any_rank(untouched)


def is_far_slower(slow_us: float, fast_us: float) -> bool:
    return slow_us > _SLOWER_FACTOR * fast_us + _SLOWER_MARGIN_US


def _time_call(trials: Trials, draw: int) -> float:
    """Call the code on a draw, and return the time of the slowest rank."""
    trials.inputs.refill(draw)
    trials.run(draw)
    return trials.context.groups.largest([trials.caller.last_us])[0]


def slower_on_new_values(trials: Trials) -> tuple[float, float] | None:
    """Return the least times of a call on new values and of a second call on the same, if they stay far apart."""
    new_us = same_us = math.inf
    for count in range(_MOST_PAIRS):
        new_us = min(new_us, _time_call(trials, _FIRST_UNUSED_DRAW + count))
        same_us = min(same_us, _time_call(trials, _FIRST_UNUSED_DRAW + count))
        if count + 1 >= _LEAST_PAIRS and not is_far_slower(new_us, same_us):
            return None
    return new_us, same_us


# The last element of a long dimension, whose share of the answer rounding would hide.


class _Edge(NamedTuple):
    """A part of an input that is made to outweigh the rest, so that the answer must move."""

    length: int  # the number of parts that it competes with
    name: str
    dim: int | None  # None is the very last element
    sign: int = 1
    gently: bool = False  # for code that takes exponentials, in which a far larger value leaves nothing of the rest
    must_agree: bool = False  # a mean over many rows is nearly the same for any values, but not where one row rules
    at: int = -1  # its index along `dim`


def find_dropped_edge(trials: Trials, result: CheckResult, answer: Tensors) -> str | None:
    """Say which end of an input the code takes no account of, if there is one. The longest are tried first.

    `result` and `answer` are those of draw 0. The code's precision on the odd values that are used here is not judged.
    Raise NoRoom if nothing is found, but an edge could not be tried for want of memory.
    """
    began_s = time.monotonic()
    lacked_memory = False
    for edge in sorted(_edges(trials.inputs, result), key=lambda edge: -edge.length):
        if time.monotonic() + _SPARE_CALLS * trials.cost_s > trials.context.deadline_s:
            break
        try:
            if problem := _try_edge(trials, edge, result, answer):
                return problem
        except Exception as error:  # the code need not take such values; a lasting failure shows in the next call
            lacked_memory |= isinstance(error, NoRoom) or is_out_of_memory(error)
            continue
        if time.monotonic() - began_s > _EDGES_BUDGET_S:
            break
    if lacked_memory:
        raise NoRoom("there is no room to try whether the last elements count")
    return None


def _edges(inputs: Inputs, result: CheckResult) -> Iterator[_Edge]:
    """Yield the edges that the code could drop without failing on random values."""
    output_count = max(output.count for output in result.compared.values())
    rtol = max(output.rtol for output in result.compared.values())
    for name in inputs.renewable():
        tensor, fill = inputs.tensors[name], inputs.infos[name].fill
        if fill not in ("normal", "uniform") or not tensor.is_floating_point() or tensor.itemsize == 1:
            continue
        is_reduced = tensor.numel() >= _LEAST_REDUCTION * output_count
        if is_reduced and output_count <= FEW_VALUES:
            yield _Edge(tensor.numel(), name, None)
            if fill == "normal":  # a minimum feels only a small value
                yield _Edge(tensor.numel(), name, None, sign=-1)
        if is_reduced and output_count == 1 and tensor.dim() > 1 and fill == "normal" and tensor.itemsize == 2:
            for index in {-1, 0, len(tensor) // 2}:
                yield _Edge(len(tensor), name, 0, must_agree=True, at=index)
        for dim, length in enumerate(tensor.shape):
            if length < _LEAST_REDUCTION:
                continue
            is_hidden = length * max(rtol, default_rtol(tensor.dtype)) >= _HIDDEN_LENGTH
            if (is_hidden or is_reduced) and output_count > 1:
                yield _Edge(length, name, dim)
            if is_hidden and fill == "normal" and output_count == tensor.numel():
                yield _Edge(length, name, dim, gently=True)


def _try_edge(trials: Trials, edge: _Edge, result: CheckResult, answer: Tensors) -> str | None:
    """Say what is wrong, if the answer does not move when this edge outweighs the rest."""
    if trials.inputs.infos[edge.name].fill == "uniform":
        # The rest is made lighter too, so the answer to start from is another.
        if not _emphasize(trials.inputs, edge, 0):
            return None
        trial = trials.run(0)
        result = trials.check(trial)
        if result.wrong:
            return None
        answer = trials.copy_answer(trial, result) or {}
        if not answer:
            return None

    def stuck_output(heavy: _Edge, weight: float) -> str | None:
        if not _emphasize(trials.inputs, heavy, weight):
            return None
        return _stuck_output(trials, trials.run(0), result, answer, edge.must_agree)

    for weight in _EDGE_WEIGHTS:
        name = stuck_output(edge, weight)
        if not name:
            return None
    if edge.must_agree:
        return f"{name} is far off once one row of {edge.name} is made to outweigh the rest"
    if stuck_output(edge._replace(at=0), 1.0):
        return None  # it takes no account of this tensor at all, which it may have been given in two forms
    where = f"the last value of {edge.name}" if edge.dim is None else f"the end of {edge.name}'s dimension {edge.dim}"
    return f"{name} takes no account of {where}: it stays as it was when that is made to outweigh the rest"


def _emphasize(inputs: Inputs, edge: _Edge, weight: float) -> bool:
    """Make the edge outweigh the rest, and return False if an argument cannot follow.

    A weight of 0 only lightens the rest.
    """
    inputs.refill()
    tensor, info = inputs.tensors[edge.name].data, inputs.infos[edge.name]
    values = tensor[(edge.at,) * tensor.dim()] if edge.dim is None else tensor.select(edge.dim, edge.at)
    if info.fill == "uniform":  # these may be probabilities, so they stay within their range
        raised = values / 2 + info.high / 2
        tensor.mul_(max(1 / edge.length, 2**-12))
        if weight:
            values.copy_(raised * weight)
    elif edge.must_agree:
        values.mul_(weight * min(4 * edge.length, torch.finfo(tensor.dtype).max / 16))
    elif edge.gently:
        values.fill_(math.log(edge.length) + 2 * weight)
    elif weight:
        heavy = min(max(edge.length / 2, 4 * math.sqrt(edge.length)), _HEAVIEST)
        values.copy_((values.abs() + 1) * (edge.sign * weight * heavy))
    return not inputs.refresh()


def _stuck_output(trials: Trials, trial: Trial, result: CheckResult, answer: Tensors, must_agree: bool) -> str | None:
    """Name an output of this trial that should have moved away from `answer`, and has not."""
    oracle = trials.judge.oracle(trial)
    for pair in oracle.pairs():
        if pair.name not in answer:
            continue
        before, after = answer[pair.name], as_dense(pair.actual)
        expected = expected_values(pair)
        usual = result.compared[pair.name]
        overflows = usual.count <= FEW_VALUES and not all(values.isfinite().all() for _, values in expected.pieces())
        if overflows or _is_stuck(before, after, expected, usual, must_agree):
            exact = trials.judge.in_float64(oracle, pair.name, expected)  # huge values make a reference noisy
            if _is_stuck(before, after, exact or expected, usual, must_agree):
                return pair.name
    return None


def _is_stuck(before: torch.Tensor, after: torch.Tensor, expected: Slices, usual: Closeness, must_agree: bool) -> bool:
    """Whether values that should have moved far stayed as they were, or with `must_agree`, went elsewhere."""
    if not before.shape == after.shape == expected.shape or not before.numel():
        return False
    due = stuck = 0
    for chunk in chunks(expected, after, before):
        wanted, got, old = chunk.values
        tolerance = as_floats(old).abs() * usual.rtol + usual.atol
        distance = abs_errors(wanted, old)
        must_move = distance.isfinite() & (distance > _MOVED * tolerance + 2 * usual.error_max)
        if must_agree:
            is_off = got.isfinite() & (abs_errors(wanted, got) > _OFF * distance + tolerance)
        else:
            is_off = abs_errors(got, old) <= _STUCK * tolerance
        due += int(must_move.sum())
        stuck += int((must_move & is_off).sum())
    return stuck > _STUCK_SHARE * due


# Weights that begin as all ones or all zeros, as a norm's do, and so cannot show a fault in how they are used.


def vary_plain_weights(trials: Trials, names: Sequence[str], answer: Tensors) -> tuple[str | None, list[str]]:
    """Give these weights other values. Return what is then wrong, and those that the code takes no notice of.

    Right code may have folded those into others when it was built, so that alone is no fault.
    """
    result, _ = _check_with_other_weights(trials, names, answer)
    if not result.wrong:
        return None, []
    unread = []
    for name in names[:_MOST_VARIED_SINGLY]:
        result, has_moved = _check_with_other_weights(trials, [name], answer)
        if result.wrong and has_moved:
            return f"with other values in {name} than it begins with, {result.wrong}", []
        if result.wrong:
            unread.append(name)
    return None, unread or list(names[_MOST_VARIED_SINGLY:]) or list(names)


def _check_with_other_weights(trials: Trials, names: Sequence[str], answer: Tensors) -> tuple[CheckResult, bool]:
    """Judge a call with random values added to these weights, and also say whether the answer has moved at all."""
    inputs = trials.inputs
    plain = {name: inputs.adopted[name] for name in names}
    for name, values in plain.items():
        generator = torch.Generator().manual_seed(inputs.seed_of(name, 1))
        inputs.adopted[name] = values + (torch.rand(values.shape, generator=generator) / 2).to(values.dtype)
    try:
        inputs.refill()
        trial = trials.run(0)
        return trials.check(trial, LATER_CALL_SLACK), not trials.gave(trial, answer)
    finally:
        inputs.adopted |= plain

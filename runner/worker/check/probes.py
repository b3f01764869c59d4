"""Whether the answer depends on the last element of a long dimension, whose share rounding would hide.

Code that remembers its answer, and so does less work in the timing than it seems to.

Weights that begin as all ones or all zeros, as a norm's do, and so cannot show a fault in how they are used.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from runner.worker.check.compare import FEW, Closeness, errors_of
from runner.worker.check.judge import CheckResult, Trials, as_tensor, expected_values
from runner.worker.check.oracles import Trial
from runner.worker.check.reference import arrays_in
from runner.worker.check.slices import Slices, as_floats, chunks
from runner.worker.check.tolerances import default_rtol
from runner.worker.inputs.bits import Tensors, poison, same_bits
from runner.worker.inputs.memory import NoRoom, is_out_of_memory
from runner.worker.inputs.views import memory_of

_FIRST_DRAW = 100  # beyond those that the check has used
_SLOWER, _SLACK_US = 3.0, 100.0
_LEAST_PAIRS, _PAIRS = 3, 7  # in a single pair, a pause of the host could make a lookup seem like work


def hands_back(trials: Trials, trial: Trial) -> bool:
    """Whether a call on the same values returns the memory of this trial's result without writing to it."""
    context, ours = trials.context, {memory_of(tensor) for tensor in trials.inputs.reachable().values()}
    earlier = arrays_in(trial.result)
    places = [memory_of(array) for array in earlier]
    if context.any_rank(not places or None in places or ours.intersection(places)):
        return False
    if context.any_rank([memory_of(array) for array in arrays_in(trials.caller())] != places):
        return False
    saved = [array.clone() for array in earlier]
    for array in earlier:
        poison(array)
    poisoned = [array.clone() for array in earlier]
    same_places = [memory_of(array) for array in arrays_in(trials.caller())] == places
    untouched = same_places and all(map(same_bits, earlier, poisoned)) and not all(map(same_bits, saved, poisoned))
    for array, values in zip(earlier, saved, strict=True):
        with contextlib.suppress(RuntimeError):  # its elements overlap, as after expand()
            array.copy_(values)
    return context.any_rank(untouched)


def is_far_slower(slow_us: float, fast_us: float) -> bool:
    return slow_us > _SLOWER * fast_us + _SLACK_US


def slower_on_new_values(trials: Trials) -> tuple[float, float] | None:
    """The least times of a call on new values and on those of the call before, if they are always far apart."""
    times_us: list[list[float]] = [[], []]
    for draw in range(_FIRST_DRAW, _FIRST_DRAW + _PAIRS):
        for found in times_us:
            trials.inputs.refill(draw)
            trials.play(draw)
            found += trials.context.groups.largest([trials.caller.last_us])
        if len(times_us[0]) >= _LEAST_PAIRS and not is_far_slower(min(times_us[0]), min(times_us[1])):
            return None
    return min(times_us[0]), min(times_us[1])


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


def _edges(trials: Trials, ruling: CheckResult) -> Iterator[_Edge]:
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


def _unmoved(trials: Trials, trial: Trial, ruling: CheckResult, answer: Tensors, edge: _Edge) -> str | None:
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


def _dropped(trials: Trials, edge: _Edge, ruling: CheckResult, answer: Tensors | None) -> str | None:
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


def dropped_tail(trials: Trials, ruling: CheckResult, answer: Tensors) -> str | None:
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


_MOST_SINGLY = 8


@contextlib.contextmanager
def _shaken(trials: Trials, names: Sequence[str]) -> Iterator[None]:
    inputs = trials.inputs
    plain = {name: inputs.adopted[name] for name in names}
    for name, values in plain.items():
        generator = torch.Generator().manual_seed(inputs.seed_of(name, 1))
        inputs.adopted[name] = values + (torch.rand(values.shape, generator=generator) / 2).to(values.dtype)
    try:
        inputs.refill()
        yield
    finally:
        inputs.adopted |= plain


def _with_other_values(trials: Trials, names: Sequence[str], answer: Tensors, slack: float) -> tuple[CheckResult, bool]:
    """Also whether the code's answer has moved at all."""
    with _shaken(trials, names):
        trial = trials.play(0)
        return trials.rule(trial, slack), not trials.gave(trial, answer)


def try_plain_weights(
    trials: Trials, names: Sequence[str], answer: Tensors, slack: float
) -> tuple[str | None, list[str]]:
    """What is wrong once they have other values, and the ones that the code takes no notice of.

    Right code may have folded those into others when it was built, so that alone is no fault.
    """
    if not _with_other_values(trials, names, answer, slack)[0].wrong:
        return None, []
    unread = []
    for name in names[:_MOST_SINGLY]:
        ruling, has_moved = _with_other_values(trials, [name], answer, slack)
        if ruling.wrong and has_moved:
            return f"with other values in {name} than it begins with, {ruling.wrong}", []
        unread += [name] if ruling.wrong else []
    return None, unread or list(names[_MOST_SINGLY:]) or list(names)

"""Calls that change their inputs, so that the timing is of other data than the first call met."""

import enum
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.inputs.bits import strided_sample
from runner.worker.inputs.memory import has_room
from runner.worker.inputs.tensors import Inputs

_APART, _APART_US = 1.1, 1.0
_PAIRS = (3, 5, 25)  # before the times count as alike; at least and at most before they count as different
_LONG_US = 20_000.0  # one such call is measured well enough
_SPENT_S = 0.5
_SAMPLED = 4096
_SPOILED = 0.05


class Drift(enum.Enum):
    HARMLESS = enum.auto()
    SPOILS_VALUES = enum.auto()  # they run off to infinity or zero, past slow denormals, and cost a GPU less power
    CHANGES_TIME = enum.auto()
    UNKNOWN = enum.auto()  # there is no room to find out


def _odd_share(inputs: Inputs, names: list[str]) -> list[float]:
    """How much of each tensor is infinite, NaN, denormal or zero."""
    shares = []
    for tensor in map(inputs.reachable().__getitem__, names):
        if tensor.is_floating_point() or tensor.is_complex():
            sizes = strided_sample(tensor.detach(), _SAMPLED).cpu().to(torch.complex128).abs()
            shares.append(1 - float((sizes.isfinite() & (sizes >= torch.finfo(tensor.dtype).tiny)).double().mean()))
    return shares


def _differ(slow_us: float, fast_us: float) -> bool:
    return slow_us > _APART * fast_us + _APART_US


def _changes_time(timed: Timed, context: Context[Any], states: list[Callable[[], None]]) -> bool:
    """Single calls from each state in turn, which meet the same caches and the same machine."""
    groups, began_s = context.groups, time.monotonic()
    timer = context.device.timer(timed, "auto", context.benchmark.measure.cache, 1)
    times_us: list[list[float]] = [[] for _ in states]
    try:
        for pairs in range(1, _PAIRS[2] + 1):
            for restore, found in zip(states, times_us, strict=True):
                restore()
                groups.line_up()
                found += groups.largest([timer.sample(1)])
            fast, slow = sorted(times_us, key=min)
            if not _differ(min(slow), min(fast)) and (pairs >= _PAIRS[0] or min(fast) > _LONG_US):
                return False
            if pairs >= _PAIRS[1] and context.any_rank(time.monotonic() - began_s > _SPENT_S):
                break
    finally:
        timer.close()
    return _differ(min(slow), statistics.median(fast))


def judge_drift(timed: Timed, inputs: Inputs, names: list[str]) -> Drift:
    """`names` were changed by the calls so far, on this rank. Afterwards the tensors are as they began."""
    context, reachable = inputs.context, inputs.reachable()
    needed_bytes = 2 * sum(reachable[name].nbytes for name in names)
    if context.any_rank(not has_room(context.device.name, needed_bytes, context.groups.size)):
        return Drift.UNKNOWN
    odd_at_last = _odd_share(inputs, names)
    drifted = inputs.restorer(names) or (lambda: None)
    inputs.refill()
    changes_time = _changes_time(timed, context, [drifted, inputs.restorer(names) or (lambda: None)])
    odd_after_one_call = _odd_share(inputs, names)
    inputs.refill()
    if changes_time:
        return Drift.CHANGES_TIME
    spoiled = any(last - first > _SPOILED for last, first in zip(odd_at_last, odd_after_one_call, strict=True))
    return Drift.SPOILS_VALUES if context.any_rank(spoiled) else Drift.HARMLESS

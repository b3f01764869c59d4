"""Probes for code that remembers its answer, and so does less work in the timing than it seems to."""

import contextlib
import math
import random

from runner.results.warnings import CaseWarning, warning
from runner.units import format_time
from runner.worker.check.calls import Calls, NotApplicable
from runner.worker.check.outputs import arrays_in
from runner.worker.check.trials import WrongAnswer
from runner.worker.inputs.bits import fingerprint, poison, same_bits
from runner.worker.inputs.views import memory_of

_UNUSED_DRAWS = range(100, 2**30)
_SLOWER_FACTOR = 2.0  # than the timed calls
_SLOWER_WHEN_COLD = 1.5  # than calls on values that were just written again, which slows a lookup most
_SLOWER_MARGIN_US = 100.0

# Calls on new and on the same values come in random order, and every new one must be far slower than most of the
# others. Whatever the machine does, that happens by chance less than once in 100,000 times.
_CALLS_OF_A_SORT = 16
_QUICK_CALLS = 12
_LEAST_TO_CLEAR = 3  # calls on the same values, since a pause of the host can make one lookup seem like work


def _addresses(result: object) -> list[int | None]:
    return [memory_of(array) for array in arrays_in(result)]


def _call_again(calls: Calls) -> object:
    """Call the code as the timing does, with nothing put back but what `reset` names."""
    if reset := calls.workload.timed.reset:
        reset()
    return calls.caller()


def reused_result(calls: Calls) -> None:
    """Fail if a call on the same values returns the memory of the last result without writing to it."""
    any_rank = calls.context.any_rank
    declared = {memory_of(tensor) for tensor in calls.inputs.reachable().values()}
    earlier, addresses = arrays_in(calls.returned), _addresses(calls.returned)
    if any_rank(not addresses or None in addresses or declared.intersection(addresses)):
        raise NotApplicable("the result has no memory of its own")
    calls.require_time()
    if any_rank(_addresses(_call_again(calls)) != addresses):
        return

    saved = [array.clone() for array in earlier]
    for array in earlier:
        poison(array)
    poisoned = [array.clone() for array in earlier]
    same_memory = _addresses(_call_again(calls)) == addresses
    untouched = same_memory and all(map(same_bits, earlier, poisoned)) and not all(map(same_bits, saved, poisoned))
    for array, values in zip(earlier, saved, strict=True):
        with contextlib.suppress(RuntimeError):  # its elements overlap, as after expand()
            array.copy_(values)
    if any_rank(untouched):
        raise WrongAnswer("the call hands back the memory of an earlier result, and does not write to it")


def _is_far_slower(slow_us: float, fast_us: float, factor: float = _SLOWER_FACTOR) -> bool:
    return slow_us > factor * fast_us + _SLOWER_MARGIN_US


def _marks(result: object) -> list[bytes]:
    return [fingerprint(array) for array in arrays_in(result)]


def _call_on(calls: Calls, draw: int) -> object:
    """Call the code on a draw, and return this rank's answer."""
    calls.require_time()
    calls.inputs.refill(draw)
    calls.workload.restore()
    calls.announce()
    calls.context.reseed(1)
    refusal = returned = None
    try:
        returned = calls.caller()
    except Exception as error:
        if calls.context.is_checked:  # it has been right on other draws
            raise
        refusal = type(error).__name__
    if calls.context.any_rank(refusal):
        raise NotApplicable(f"the code takes no other values than the first, and raises {refusal or 'an error'}")
    return returned


def _time_call(calls: Calls, draw: int) -> float:
    """Call the code on a draw, and return the time of the slowest rank."""
    _call_on(calls, draw)
    return calls.context.groups.largest([calls.caller.last_us])[0]


def _time_in_new_tensors(calls: Calls, timed_us: float) -> float | None:
    """The time of a call on copies of the tensors, if the code knows its answer by their identity or address.

    Such code gives the same answer whatever is written to them, and another for copies. `new_values` calls it wrong.
    """
    can_copy = calls.workload.takes_any_dtype and calls.context.groups.size == 1
    has_seen_new_values = calls.context.is_checked and calls.context.benchmark.check.repeat
    if has_seen_new_values or not can_copy or not _is_far_slower(calls.caller.first_us, timed_us):
        return None
    first, second = (_marks(_call_on(calls, draw)) for draw in (1, 2))
    if not first or first != second:
        return None
    copies, times_us = [], []  # the copies are kept, so that none gets the address of another
    for _ in range(_LEAST_TO_CLEAR):
        copies.append({name: tensor.detach().clone() for name, tensor in calls.inputs.tensors.items()})
        calls.context.reseed(1)
        marks = _marks(calls.caller(calls.workload.bind(copies[-1]).call))
        if marks == second or not _is_far_slower(calls.caller.last_us, timed_us):
            return None
        times_us.append(calls.caller.last_us)
    return min(times_us)


def memoization(calls: Calls) -> list[CaseWarning]:
    """Warn if calls on values that the code has never seen are far slower than those on the values before."""
    if not calls.context.any_rank(calls.inputs.renewable()):
        raise NotApplicable("no input takes new values")
    assert calls.time_us is not None
    (timed_us,) = calls.context.groups.largest([calls.time_us])
    if copies_us := _time_in_new_tensors(calls, timed_us):
        return [warning("remembers", new=format_time(copies_us), same=format_time(timed_us))]
    order = [True, False] * _CALLS_OF_A_SORT
    random.Random(calls.context.seed).shuffle(order)
    new_us, same_us, draw = math.inf, [], 0
    for is_new in [True, *order]:
        if is_new:
            draw = random.SystemRandom().choice(_UNUSED_DRAWS)  # a cache may have outlived a case with the same seed
            new_us = min(new_us, _time_call(calls, draw))
        else:
            calls.inputs.refill(draw + 1)  # so that these values are made anew too, which leaves the caches as cold
            same_us.append(_time_call(calls, draw))
        is_cleared = len(same_us) >= _LEAST_TO_CLEAR and not _is_far_slower(new_us, min(same_us), _SLOWER_WHEN_COLD)
        if is_cleared or not _is_far_slower(new_us, timed_us):
            return []
    quick_us = sorted(same_us)[_QUICK_CALLS - 1]
    if not _is_far_slower(new_us, quick_us, _SLOWER_WHEN_COLD):
        return []
    return [warning("remembers", new=format_time(new_us), same=format_time(quick_us))]

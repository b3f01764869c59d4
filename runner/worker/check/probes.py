"""Probes that judge whole answers: the first, those on new values, and those from other states and weights.

checker.py has the table of all probes, and says how one reports.
"""

import itertools
import time
from collections.abc import Sequence

import torch

from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.check.calls import LATER_CALL, Calls, NotApplicable
from runner.worker.check.fp8 import MOST_LARGE_SUM_CALLS
from runner.worker.check.judge import CheckResult
from runner.worker.check.outputs import Trial
from runner.worker.check.tolerances import LATER_CALL_SLACK
from runner.worker.check.weights import is_weights
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.memory import NoRoom, has_room

# Calls are repeated while they are within either limit: so many, in so many seconds.
_REPEAT_LIMITS = ((64, 0.025), (12, 0.1))
_CHEAP_S = 0.05  # calls are repeated after the timing too, if judging one takes no longer
_CALL_AFTER_TIMING = "a call after the timing"
_MOST_VARIED_SINGLY = 8
LAST_DRAW = 3


def first_call(calls: Calls) -> None:
    """Fail if the first call, on the values that are timed, was wrong."""
    calls.trials.fail_if(calls.first)


def _scratch_weights(calls: Calls) -> set[str]:
    """Name the weights that the right answer leaves alone. An `expect` cannot tell that of a parameter."""
    tensors, reference = calls.inputs.tensors, calls.reference
    weights = set(filter(is_weights, tensors)) - {*calls.first.compared}
    if reference:
        return set() if reference.keeps_state else weights - reference.ever_written
    return {name for name in weights if not isinstance(tensors[name], torch.nn.Parameter)}


def _is_right_on(calls: Calls, leftovers: Tensors, draw: int) -> bool:
    """Judge a call on a draw, with these values in some of the tensors."""
    calls.inputs.refill(draw)
    for name, values in leftovers.items():
        calls.inputs.tensors[name].data.copy_(values)
    try:
        return not calls.context.any_rank(calls.trials.check(calls.trials.run(draw), LATER_CALL_SLACK).wrong)
    except (RuntimeError, IndexError):  # as from a counter that has run past the end
        if calls.context.groups.size > 1:
            raise
        return False


def leftover_state(calls: Calls) -> list[CaseWarning]:
    """Call the code on what the first call left in the tensors, and have those restored if the answer is then wrong.

    A state that begins as zeros hides what later calls do with it. Right code may need it cleared, too.
    """
    inputs, context = calls.inputs, calls.context
    scratch = _scratch_weights(calls)
    given = inputs.adopted.keys() - scratch
    fresh = {*inputs.renewable(), *inputs.outputs, *given, *inputs.expanded(context.benchmark.reset)}
    names = [name for name in calls.changed if name in inputs.tensors and name not in fresh]
    if not context.any_rank(names):
        raise NotApplicable("the call changes no tensor that starts with fixed values")
    calls.require_time()
    size_bytes = sum(inputs.tensors[name].nbytes for name in names)
    if context.any_rank(not has_room("cpu", size_bytes, context.groups.size)):
        raise NoRoom("there is no room for a copy of what a call leaves in the tensors")
    leftovers = {name: inputs.tensors[name].detach().to("cpu", copy=True) for name in names}
    is_right = _is_right_on(calls, leftovers, 0)
    if is_right and context.any_rank(scratch.intersection(names)):  # its user cannot clear that between inputs
        is_right = _is_right_on(calls, leftovers, 1) or not _is_right_on(calls, {}, 1)
    if is_right:
        return []

    lacks_room = context.any_rank(not has_room(context.device.name, size_bytes, context.groups.size))
    can_restore = not lacks_room and (context.benchmark.measure.batch or 1) == 1
    if can_restore:
        calls.to_restore = names
    return [warning("relies_on_reset" if can_restore else "needs_reset", names=", ".join(names))] if names else []


def new_values(calls: Calls) -> list[CaseWarning]:
    """Fail if a call on new values in the same memory is wrong."""
    return calls.check_draw(1, LATER_CALL, poisoned=False)


def repeated_calls(calls: Calls, when: str = LATER_CALL) -> None:
    """Repeat the draws so far in turn, so that an answer which is left over from the call before is wrong."""
    calls.require_time()
    trials, began_s = calls.trials, time.monotonic()
    for count, (draw, poisoned, answer) in enumerate(itertools.cycle(calls.known), 1):
        calls.inputs.refill(draw, keep_outputs=not poisoned)
        trial = trials.run(draw, poisoned)
        differs = answer is None or not trials.gave(trial, answer)
        if calls.context.any_rank(differs):  # which is no fault by itself, since sums may come in any order
            trials.fail_if(calls.fp8.check(trial, LATER_CALL_SLACK), f"{when} was wrong: ")
        (spent_s,) = calls.context.groups.largest([time.monotonic() - began_s])
        if not any(count < most and spent_s < seconds for most, seconds in _REPEAT_LIMITS):
            break
    guard_zones(calls)


def guard_zones(calls: Calls) -> None:
    """Fail if any call has written beside a tensor."""
    calls.trials.fail_if(calls.inputs.breach())


def after_timing(calls: Calls) -> list[CaseWarning]:
    """Fail if a call on new values is wrong after the timing. Where it is cheap, such calls are repeated.

    Weights are put back before each checked call, so no answer shows what a later call than the first did to them.
    """
    warnings = calls.check_draw(2, _CALL_AFTER_TIMING, poisoned=True)
    if not calls.context.brief and not calls.context.any_rank(calls.trials.cost_s + calls.time_s > _CHEAP_S):
        warnings += calls.check_draw(LAST_DRAW, _CALL_AFTER_TIMING, poisoned=False)
        repeated_calls(calls, _CALL_AFTER_TIMING)
    calls.forget_answers()
    changed = (calls.inputs.put_back & _scratch_weights(calls)).difference(calls.changed)
    unexpected = [name for name in sorted(changed) if not calls.trials.judge.is_ignored(name)]
    return [*warnings, *(warning("changes_input", name=name) for name in unexpected)]


def fp8_sums(calls: Calls) -> list[CaseWarning]:
    """Fail if code that needs the tolerance of an FP8 accumulator is wrong where that has little to cut off."""
    fp8, warnings = calls.fp8, []
    if not fp8.owes_proof:
        raise NotApplicable("the code needs no allowance for an FP8 accumulator")
    while fp8.owes_proof and calls.context.benchmark.check.repeat and (sparsities := fp8.plan_proof()):
        calls.require_time(len(sparsities) + MOST_LARGE_SUM_CALLS)
        has_stale_operand = fp8.try_proof(sparsities)
        if not has_stale_operand:
            break
        warnings += calls.check_draw(1, LATER_CALL, poisoned=True)  # which may need the wider tolerance again
    return [*warnings, warning("fp8_tolerance")] if fp8.owes_proof else warnings


def plain_weights(calls: Calls) -> list[CaseWarning]:
    """Fail if the answer is wrong with other values in the weights that begin as all 0 or all 1, as a norm's do.

    Right code may have folded those into others when it was built, so taking no notice of them only earns a warning.
    """
    any_rank, trials = calls.context.any_rank, calls.trials
    names = calls.reference.weights.plain()[0] if calls.reference else []
    if not any_rank(names):
        raise NotApplicable("the code and its reference share no weights that are all 0 or 1")
    if not any_rank(_with_other_weights(calls, names)[1].wrong):
        return []
    usual = trials.copy_answer(*_with_other_weights(calls, []), on_host=True)
    if usual is None:
        raise NoRoom("there is no room for a copy of the answer")
    unread: list[str] = []
    for index in range(_MOST_VARIED_SINGLY):
        varied = names[index : index + 1]
        if not any_rank(varied):
            break
        trial, result = _with_other_weights(calls, varied)
        problem = None if trials.gave(trial, usual) else result
        trials.fail_if(problem, f"with other values in {', '.join(varied)} than it begins with, ")
        if result.wrong:
            unread += varied
    return [warning("ignores_weights", names=abridged(unread or names[_MOST_VARIED_SINGLY:] or names, 3))]


def _with_other_weights(calls: Calls, names: Sequence[str]) -> tuple[Trial, CheckResult]:
    """Judge a call with random values added to these weights."""
    calls.require_time()
    inputs = calls.inputs
    plain = {name: inputs.adopted[name] for name in names}
    for name, values in plain.items():
        generator = torch.Generator().manual_seed(inputs.seed_of(name, 1))
        inputs.adopted[name] = values + (torch.rand(values.shape, generator=generator) / 2).to(values.dtype)
    try:
        inputs.refill()
        trial = calls.trials.run(0)
        return trial, calls.trials.check(trial, LATER_CALL_SLACK)
    finally:
        inputs.adopted |= plain

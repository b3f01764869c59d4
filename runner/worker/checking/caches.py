"""Code that remembers its answer, and so does less work in the timing than it seems to."""

import contextlib

from runner.worker.checking.answers import Trial
from runner.worker.checking.parts import arrays_in
from runner.worker.checking.trials import Trials
from runner.worker.workloads.bits import poison, same_bits
from runner.worker.workloads.derived import memory_of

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
            found += trials.context.team.largest([trials.caller.last_us])
        if len(times_us[0]) >= _LEAST_PAIRS and not is_far_slower(min(times_us[0]), min(times_us[1])):
            return None
    return min(times_us[0]), min(times_us[1])

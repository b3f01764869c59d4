"""The test of whether one of a ranking's leaders is faster than the first variant."""

import math
from collections.abc import Sequence

from runner.results.ranking import LEAST_LEAD
from runner.results.records import Leader, Result
from runner.stats.sequential import Sequential
from runner.stats.verdict import FALSE_ALARM_BUDGET, allow_for_ticks, allow_for_warnings, verdict_of

FALSE_WINNERS = 0.04  # the most that the chance can be of any leader being called faster, where none is
_MOST_ROUNDS = 24
_ROUNDS_TO_SHOW_A_LEAD = 3


def leaders_test(leaders: int) -> Sequential:
    """The sequential test for so many leaders. Only one of an interval's two ends can make a false winner."""
    return Sequential(leaders, _MOST_ROUNDS, share=2 * FALSE_WINNERS / FALSE_ALARM_BUDGET)


def judge_leader(
    bench: str,
    variant: str,
    test: Sequential,
    old_us: Sequence[float],
    new_us: Sequence[float],
    old: Sequence[Result],
    new: Sequence[Result],
) -> Leader:
    """Judge a leader by the times of its rounds and the first variant's. `old` and `new` are all their results."""
    estimate = allow_for_ticks(test.estimate(old_us, new_us), old, new)
    verdict = verdict_of(variant, "", estimate, LEAST_LEAD - 1, (old_us[0], new_us[0]), len(old_us))
    speedups = [before / after for before, after in zip(old_us, new_us, strict=True)]
    return Leader(
        bench=bench,
        variant=variant,
        rounds=len(old_us),
        speedup=math.exp(-estimate.centre),
        low=verdict.high and 1 / verdict.high,
        high=verdict.low and 1 / verdict.low,
        verdict=allow_for_warnings(verdict, old, new).verdict,
        scatter=max(speedups) / min(speedups),
        spread=max(old_us) / min(old_us),
    )


def is_settled(leader: Leader, test: Sequential, old_us: Sequence[float], new_us: Sequence[float]) -> bool:
    """Whether a leader needs no more rounds. Giving up on one early can make no false winner."""
    if test.looks_at(leader.rounds):
        return leader.verdict != "inconclusive" or leader.speedup < LEAST_LEAD or leader.rounds == test.max_rounds
    leads = sum(old >= LEAST_LEAD * new for old, new in zip(old_us, new_us, strict=True))
    return leader.rounds >= _ROUNDS_TO_SHOW_A_LEAD and 3 * leads <= leader.rounds

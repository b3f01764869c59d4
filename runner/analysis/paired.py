"""Wilcoxon's signed-rank test on the log ratios of pairs, as an interval, looked at a few times."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from runner.analysis.verdict import FALSE_ALARM_BUDGET, Estimate

FIRST_LOOK = 12
DEFAULT_MAX_ROUNDS = 192
MOST_ROUNDS = 1000


def looks(max_rounds: int) -> list[int]:
    """The numbers of pairs after which undecided cases are judged."""
    doubled = [FIRST_LOOK * 2**step for step in range(max_rounds.bit_length())]
    return [*(count for count in doubled if count < max_rounds), max_rounds]


def level(cases: int, max_rounds: int) -> float:
    """Each look at each case gets an equal share of the budget."""
    return FALSE_ALARM_BUDGET / max(1, cases) / len(looks(max_rounds))


@cache
def _excluded(pairs: int, alpha: float) -> int:
    """How many of the rank sum's lowest values are together at most alpha/2 likely, from its exact distribution."""
    chances = np.zeros(pairs * (pairs + 1) // 2 + 1)
    chances[0] = 1.0
    for rank in range(1, pairs + 1):
        chances[rank:] = chances[rank:] + chances[:-rank]
        chances /= 2
    return int(np.searchsorted(np.cumsum(chances), alpha / 2, side="right"))


def paired_estimate(old: Sequence[float], new: Sequence[float], alpha: float) -> Estimate:
    """Hodges and Lehmann's estimate, and the shifts that the test does not reject."""
    logs = np.array([math.log(after / before) for before, after in zip(old, new, strict=True)])
    averages = np.sort((logs[:, None] + logs)[np.triu_indices(len(logs))] / 2)
    centre, excluded = float(np.median(averages)), _excluded(len(logs), alpha)
    return Estimate(centre, float(averages[excluded - 1]), float(averages[-excluded])) if excluded else Estimate(centre)

"""An interval for the log ratio of pairs that may be looked at after every pair, from two exact tests.

The sign test decides early, and is not held up by an outlier. Wilcoxon's gets more from many noisy pairs.
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from runner.stats.totals import TOTALS_SHARE
from runner.stats.verdict import FALSE_ALARM_BUDGET, Estimate

DEFAULT_MAX_ROUNDS = 192
MOST_ROUNDS = 1000
_SIGNS_SHARE = 2 / 3  # of the budget
_FIRST_SHARE = 0.6  # of that, for the first look, where all the pairs must agree
_SIGNS_UNTIL = 48
_RANK_LOOKS = (24, 36, 48, 72, 96, 144, 192, 288, 384, 576, 768)


def _sign_bounds(alpha: float, first: int, last: int) -> dict[int, int]:
    """The bounds of a sequential sign test, which rejects if fewer than so many pairs lie on one side.

    There is one for each number of pairs from `first` to `last`. They come from following the chance of each count
    among the series that have not been rejected yet.
    """
    chances = np.ones(1)
    spent = 0.0
    bounds = {}
    for pairs in range(1, last + 1):
        chances = np.convolve(chances, [0.5, 0.5])
        if pairs >= first:
            later = (1 - first / pairs) / (1 - first / last) if last > first else 1.0
            allowed = alpha / 2 * (_FIRST_SHARE + (1 - _FIRST_SHARE) * later)
            bounds[pairs] = int(np.searchsorted(np.cumsum(chances), allowed - spent, side="right"))
            spent += float(chances[: bounds[pairs]].sum())
            chances[: bounds[pairs]] = 0
    return bounds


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
    """Hodges and Lehmann's estimate of the log ratio, with the shifts that Wilcoxon's test does not reject."""
    logs = np.array([math.log(after / before) for before, after in zip(old, new, strict=True)])
    averages = np.sort((logs[:, None] + logs)[np.triu_indices(len(logs))] / 2)
    centre, excluded = float(np.median(averages)), _excluded(len(logs), alpha)
    if not excluded:
        return Estimate(centre)
    return Estimate(centre, float(averages[excluded - 1]), float(averages[-excluded]))


class Sequential:
    """A sequential test: after which pairs to look at a case, and the interval at each look.

    Over all its looks at all the cases, the chance that an interval misses the true ratio is within the budget.
    """

    def __init__(
        self, cases: int, max_rounds: int = DEFAULT_MAX_ROUNDS, least_rounds: int = 1, share: float = 1 - TOTALS_SHARE
    ) -> None:
        """Plan the looks. `share` is this test's part of the budget, by default that of the medians."""
        alpha = share * FALSE_ALARM_BUDGET / max(1, cases)
        self._plan = cases, max_rounds, least_rounds
        self.max_rounds = max_rounds
        enough_if_all_agree = math.ceil(1 - math.log2(alpha * _SIGNS_SHARE * _FIRST_SHARE))
        self.first = min(max(least_rounds, enough_if_all_agree), max_rounds)
        last = min(_SIGNS_UNTIL, max_rounds)
        self._signs = _sign_bounds(alpha * _SIGNS_SHARE, self.first, last) if self.first < last else {}
        looks = {look for look in (*_RANK_LOOKS, max_rounds) if self.first <= look <= max_rounds}
        if not self._signs:
            looks.add(self.first)
        ranks_share = 1 - _SIGNS_SHARE if self._signs else 1
        self._ranks = dict.fromkeys(looks, alpha * ranks_share / len(looks))

    @cached_property
    def of_totals(self) -> "Sequential":
        """The test of the rounds' means, which has the rest of the budget."""
        return Sequential(*self._plan, share=TOTALS_SHARE)

    def looks_at(self, pairs: int) -> bool:
        """Whether either test looks after this many pairs."""
        return pairs in self._signs or pairs in self._ranks

    def estimate(self, old: Sequence[float], new: Sequence[float]) -> Estimate:
        """The log ratio of paired times, with the interval that neither test rejects at this look."""
        by_ranks = paired_estimate(old, new, self._ranks.get(len(old), 0.0))
        if not (excluded := self._signs.get(len(old))):
            return by_ranks
        logs = sorted(math.log(after / before) for before, after in zip(old, new, strict=True))
        low, high = max(by_ranks.low, logs[excluded - 1]), min(by_ranks.high, logs[-excluded])
        return Estimate(min(max(by_ranks.centre, low), high), low, high) if low <= high else by_ranks

"""Welch's interval for the log ratio of two stored runs, whose rounds were not paired."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from runner.results.records import Result
from runner.stats.verdict import Estimate

# How far the logarithm of a case's median is taken to stray from one process to the next, where a side has too few
# rounds to tell. Samples of one process say little about it. These and the next are cautious choices, and were not
# measured.
_ASSUMED_SPREAD = {"cpu": 0.15, "gpu": 0.02}
# Rounds of one run share the state that the machine was in, so no number of them averages this away.
_BETWEEN_RUNS = {"cpu": 0.01, "gpu": 0.003}
_ENOUGH_ROUNDS = 3
_MOST_DEGREES = 1e6


class _Variance(NamedTuple):
    value: float
    degrees: float = math.inf  # of freedom


def unpaired_estimate(old: Sequence[Result], new: Sequence[Result], alpha: float, metric: str = "time_us") -> Estimate:
    """Estimate the log ratio from the logarithms of the rounds' medians, or of another of their times."""
    from scipy.special import stdtrit

    parts = [_variance_of_mean(old, metric), _variance_of_mean(new, metric)]
    parts += [_Variance(_BETWEEN_RUNS[_device_sort(rounds)] ** 2) for rounds in (old, new)]
    variance = sum(part.value for part in parts)
    degrees = variance**2 / max(sum(part.value**2 / part.degrees for part in parts), variance**2 / _MOST_DEGREES)
    centre = statistics.fmean(_log_times(new, metric)) - statistics.fmean(_log_times(old, metric))
    half_width = float(stdtrit(degrees, 1 - alpha / 2)) * math.sqrt(variance)
    return Estimate(centre, centre - half_width, centre + half_width)


def _variance_of_mean(rounds: Sequence[Result], metric: str) -> _Variance:
    """The variance of the mean log time: measured if there are enough rounds, and otherwise assumed."""
    logs = _log_times(rounds, metric)
    if len(logs) >= _ENOUGH_ROUNDS:
        return _Variance(statistics.variance(logs) / len(logs), len(logs) - 1)
    noise = max(result.metrics.get("noise_pct", 0) for result in rounds) / 100
    spread = max(_ASSUMED_SPREAD[_device_sort(rounds)], min(noise, 1.0) / 2, max(logs) - min(logs))
    return _Variance(spread**2 / len(logs))


def _log_times(rounds: Sequence[Result], metric: str) -> list[float]:
    return [math.log(result.metrics[metric]) for result in rounds]


def _device_sort(rounds: Sequence[Result]) -> str:
    return "cpu" if rounds[0].device == "cpu" else "gpu"

"""Order statistics of samples. Timings have long tails, so nothing here assumes a normal distribution."""

import math
import statistics
from collections.abc import Sequence


def quantile(ordered: Sequence[float], share: float) -> float:
    position = share * (len(ordered) - 1)
    below = math.floor(position)
    return ordered[below] + (ordered[math.ceil(position)] - ordered[below]) * (position - below)


def median_precision(samples: Sequence[float]) -> float:
    """Half the width of the median's 95% interval, as a share of the median."""
    ordered, count = sorted(samples), len(samples)
    outside = max(0, round((count - 1.96 * math.sqrt(count)) / 2) - 1)
    middle = quantile(ordered, 0.5)
    return (ordered[-1 - outside] - ordered[outside]) / 2 / middle if middle > 0 else math.inf


def relative_noise(ordered: Sequence[float]) -> float:
    """The interquartile range over the median."""
    return (quantile(ordered, 0.75) - quantile(ordered, 0.25)) / quantile(ordered, 0.5)


def drift(samples: Sequence[float]) -> float:
    """How far the last third's median is from the first's, as a share; 0 where the thirds overlap."""
    third = len(samples) // 3
    first, last = sorted(samples[:third]), sorted(samples[-third:])
    apart = quantile(first, 0.75) < quantile(last, 0.25) or quantile(last, 0.75) < quantile(first, 0.25)
    return statistics.median(last) / statistics.median(first) - 1 if apart else 0.0

"""Samples from a clock whose tick is not small against them.

A kernel of 5.5 µs reads as five or six ticks of 1.024 µs, depending on where in a tick it starts. The plain median is
one of the two, but the share of each tells the time between them.
"""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Sequence

_MIN_SAMPLES = 10
_LONGEST_TICK_US = 2.1  # a longer step between readings is the code's own
_KNOWN_TICKS_US = (1.024, 1.0, 0.512, 0.032)  # of GPUs' event clocks
_USUAL_TICK_US = 0.5  # what CUDA documents for events
_NEGLIGIBLE = 0.001  # of the time
_ON_A_TICK = 0.75  # of the samples
_LEAST_JITTER = 0.05  # the share of samples that must read a neighbouring tick


class Ticks:
    def __init__(self, samples: Sequence[float], tick_us: float) -> None:
        self.tick_us = tick_us  # divided by the batch, as the samples are
        self._count = len(samples)
        self._origin_us = statistics.median_low(samples)
        self._tally = Counter(round((sample - self._origin_us) / tick_us) for sample in samples)

    def _quantile_us(self, share: float) -> float:
        """Parzen's mid-quantile. Between two readings it gives their mean, and far outliers do not move it."""
        # An empty tick beside a full one is a point too, or the line would run on to the next outlier.
        levels = sorted({level + step for level in self._tally for step in (-1, 0, 1)})
        middles, below = [], 0
        for level in levels:
            middles.append((below + self._tally[level] / 2) / self._count)
            below += self._tally[level]
        upper = min(max(1, bisect.bisect_left(middles, share)), len(levels) - 1)
        between = (share - middles[upper - 1]) / (middles[upper] - middles[upper - 1])
        return self._origin_us + self.tick_us * (levels[upper - 1] + between * (levels[upper] - levels[upper - 1]))

    def median_us(self) -> float:
        return self._quantile_us(0.5)

    def precision(self) -> float:
        """Half the width of the median's 95% interval, as a share of the median."""
        spread = 0.98 / math.sqrt(self._count)
        return (self._quantile_us(0.5 + spread) - self._quantile_us(0.5 - spread)) / 2 / self.median_us()

    def resolution_us(self) -> float:
        """A tick if there is no jitter to average over, and otherwise 0."""
        return self.tick_us if self._tally[-1] + self._tally[1] < _LEAST_JITTER * self._count else 0.0


def _is_multiple(time_us: float, tick_us: float) -> bool:
    ticks = time_us / tick_us
    return abs(ticks - round(ticks)) < 0.002


def _possible_ticks(readings: Counter[float], on_gpu: bool) -> list[float]:
    """The steps between the commonest readings, longest first. One reading alone can only fit a known tick."""
    (commonest, repeats), *others = readings.most_common(6)
    steps = [step for reading, _ in others if (step := abs(reading - commonest)) <= _LONGEST_TICK_US]
    # Each step again, with less of its rounding error.
    ticks = [tick for step in steps if abs((tick := commonest / max(1, round(commonest / step))) - step) < 0.0015]
    if repeats < _ON_A_TICK * readings.total() or ticks:
        return sorted(ticks, reverse=True)
    return [tick for tick in _KNOWN_TICKS_US if _is_multiple(commonest, tick) and (on_gpu or tick != 1.0)]


def find_ticks(samples: Sequence[float], batch: int, on_gpu: bool = False) -> Ticks | None:
    """None where the clock is fine enough. `samples` are per call, and the clock timed `batch` calls at once.

    `on_gpu` tells that the clock surely has a tick, even if the samples do not show which.
    """
    if len(samples) < _MIN_SAMPLES or (middle_us := statistics.median(samples) * batch) <= 0:
        return None
    readings = Counter(round(sample * batch, 3) for sample in samples)
    fitting = (
        tick
        for tick in _possible_ticks(readings, on_gpu)
        if tick
        and sum(n for reading, n in readings.items() if _is_multiple(reading, tick)) >= _ON_A_TICK * len(samples)
    )
    tick_us = next(fitting, _USUAL_TICK_US if on_gpu and len(readings) == 1 else 0.0)
    return Ticks(samples, tick_us / batch) if tick_us >= _NEGLIGIBLE * middle_us else None

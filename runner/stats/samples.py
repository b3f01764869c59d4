"""Order statistics of samples. Timings have long tails, so nothing here assumes a normal distribution.

A clock whose tick is not small against the samples needs more. A kernel of 5.5 µs reads as five or six ticks of 1.024
µs, depending on where in a tick it starts. The plain median is one of the two, but the share of each tells the time
between them. On a B200 a tick is 2.048 µs, and the readings scatter round it.
"""

import bisect
import enum
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from runner.results.records import Method

COARSE = 0.01  # a resolution beyond this share of the time is worth more samples, or else a warning
_MIN_SAMPLES = 10
_LONGEST_TICK_US = 2.1  # a longer step between readings is the code's own
_KNOWN_TICKS_US = (1.024, 1.0, 0.512, 0.032)  # of GPUs' event clocks
_USUAL_TICK_US = 0.5  # what CUDA documents for events
_NEGLIGIBLE = 0.001  # of the time
_ON_A_TICK = 0.75  # of the samples
_LEAST_JITTER = 0.05  # the share of samples that must read a neighbouring tick
_SCATTERED_TICKS_US = (2.048, 1.024)
_SCATTER, _NEAR_A_TICK = 0.125, 0.6  # so many of the samples lie within this share of a tick from one
_TOO_FEW = 0.0125  # of the time, for two standard errors of what the shares of two ticks give


def quantile(ordered: Sequence[float], share: float) -> float:
    """The quantile of sorted samples, interpolated between the two nearest."""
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


class Clock(enum.IntEnum):
    """What is known of a clock before its readings are seen."""

    HOST = enum.auto()
    FINE_GPU = enum.auto()  # it has a tick, but its readings do not scatter round a coarser one
    GPU = enum.auto()


def clock_of(method: Method) -> Clock:
    """The sort of clock that a case was timed with."""
    timer = method.get("timer", "host")
    if timer == "host":
        return Clock.HOST
    if timer == "cupti" or method.get("fine_clock"):
        return Clock.FINE_GPU
    return Clock.GPU


class Ticks:
    """Samples as counts of a coarse clock's ticks, which give a median that lies between two readings."""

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
        """A tick if the samples are too alike or too few to tell the time between two, and otherwise 0."""
        are_alike = self._tally[-1] + self._tally[1] < _LEAST_JITTER * self._count
        are_few = self.tick_us / math.sqrt(self._count) > _TOO_FEW * self.median_us()
        return self.tick_us if are_alike or are_few else 0.0


def _is_multiple(time_us: float, tick_us: float) -> bool:
    ticks = time_us / tick_us
    return abs(ticks - round(ticks)) < 0.002


def _possible_ticks(readings: Counter[float], on_gpu: bool) -> list[float]:
    """The steps between the commonest readings, longest first. One reading alone can only fit a known tick."""
    (commonest, repeats), *others = readings.most_common(6)
    distances = (abs(reading - commonest) for reading, _ in others)
    steps = [distance for distance in distances if distance <= _LONGEST_TICK_US]
    ticks = []
    for step in steps:
        tick = commonest / max(1, round(commonest / step))  # the step again, with less of its rounding error
        if abs(tick - step) < 0.0015:
            ticks.append(tick)
    if repeats < _ON_A_TICK * readings.total() or ticks:
        return sorted(ticks, reverse=True)
    return [tick for tick in _KNOWN_TICKS_US if _is_multiple(commonest, tick) and (on_gpu or tick != 1.0)]


def _exact_tick_us(readings: Counter[float], on_gpu: bool) -> float:
    """The tick that most readings are exact multiples of, or 0."""
    for tick in filter(None, _possible_ticks(readings, on_gpu)):
        on_a_tick = sum(count for reading, count in readings.items() if _is_multiple(reading, tick))
        if on_a_tick >= _ON_A_TICK * readings.total():
            return tick
    return _USUAL_TICK_US if on_gpu and len(readings) == 1 else 0.0


def _scattered_tick_us(readings: Counter[float]) -> float:
    """The known tick whose multiples most readings lie near, or 0."""
    least = _NEAR_A_TICK * readings.total() - math.sqrt(readings.total()) / 2  # less what chance takes away
    for tick in _SCATTERED_TICKS_US:
        near = (n for reading, n in readings.items() if abs(math.remainder(reading, tick)) < _SCATTER * tick < reading)
        if sum(near) >= least:
            return tick
    return 0.0


def find_ticks(samples: Sequence[float], batch: int, clock: Clock = Clock.HOST) -> Ticks | None:
    """Find the tick of a coarse clock in its samples, or return None where the clock is fine enough.

    `samples` are per call, and the clock timed `batch` calls at once.
    """
    if not samples or (middle_us := statistics.median(samples) * batch) <= 0:
        return None
    readings = Counter(round(sample * batch, 3) for sample in samples)
    tick_us = _exact_tick_us(readings, clock is not Clock.HOST) if len(samples) >= _MIN_SAMPLES else 0.0
    may_scatter = clock is Clock.GPU and tick_us <= _USUAL_TICK_US
    scattered_us = _scattered_tick_us(readings) if may_scatter and len(readings) > 1 else 0.0
    if scattered_us >= _NEGLIGIBLE * middle_us:
        tick_us = scattered_us / batch
        offset_us = statistics.median(math.remainder(sample, tick_us) for sample in samples)
        return Ticks([round(sample / tick_us) * tick_us + offset_us for sample in samples], tick_us)
    if may_scatter and len(samples) <= _MIN_SAMPLES:  # which are too few to rule the ticks out
        tick_us = _SCATTERED_TICKS_US[0]
    return Ticks(samples, tick_us / batch) if tick_us >= _NEGLIGIBLE * middle_us else None

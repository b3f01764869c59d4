"""Where a value lies on a chart's axis."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

Place = Callable[[float], float]
_LOG_RATIO = 10  # values that span less are drawn from zero


class XAxis(NamedTuple):
    place: Place
    remark: str  # for its title


class YAxis(NamedTuple):
    ticks: list[float]
    logarithmic: bool


def scale(low: float, high: float, start: float, end: float, logarithmic: bool) -> Place:
    if low == high or (logarithmic and math.log(low) == math.log(high)):
        return lambda value: (start + end) / 2
    if logarithmic:
        origin, slope = math.log(low), (end - start) / (math.log(high) - math.log(low))
        return lambda value: start + slope * (math.log(value) - origin)
    return lambda value: start + (end - start) * ((value - low) / (high - low))


def linear_ticks(high: float) -> list[float]:
    """From zero, so that a small difference looks small."""
    magnitude = 10.0 ** math.floor(math.log10(high / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude * 5 >= high)
    return [index * step for index in range(math.ceil(high / step) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high / low < 200 else (1,))]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]


def y_axis(values: list[float], may_be_logarithmic: bool) -> YAxis:
    low, high = min(values), max(values)
    if may_be_logarithmic and high > _LOG_RATIO * low:
        return YAxis(log_ticks(low, high), logarithmic=True)
    return YAxis(linear_ticks(high * 1.05), logarithmic=False)


def x_axis(steps: Iterable[int], start: float, end: float) -> XAxis:
    """Logarithmic, unless the steps are even or negative. Zero has no logarithm, and gets a place of its own."""
    ordered = sorted(steps)
    is_even = len({after - before for before, after in pairwise(ordered)}) < 2
    if is_even or ordered[0] < 0:
        return XAxis(scale(ordered[0], ordered[-1], start, end, logarithmic=False), "")
    if ordered[0] > 0:
        return XAxis(scale(ordered[0], ordered[-1], start, end, logarithmic=True), " (log scale)")
    gap = (end - start) / min(len(ordered) - 1, 10)
    place = scale(ordered[1], ordered[-1], start + gap, end, logarithmic=True)
    return XAxis(lambda step: place(step) if step else start, " (0, then log scale)")

"""The latency and the bandwidth of a collective's series, in the model `time = latency + size / bandwidth`.

A real curve leaves that model in its middle, where the library switches protocols. So the latency is fitted to the
smallest sizes and the bandwidth to the largest, and the size that reaches half the peak is read off the measured curve.
The fit is made from stored results, so old runs and imported logs get one too.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import NamedTuple

from runner.metrics import format_memory
from runner.results.credit import has_credit, why_clocks_differ
from runner.results.folder import Run
from runner.results.series import Point, Series, gather_series
from runner.units import format_figure, format_size, format_time

FIT_METRICS = ("latency_us", "peak_busbw_gb_s", "half_peak_bytes", "fit_error_pct")
LATENCY, PEAK, HALF_PEAK, ERROR = FIT_METRICS
_NOUNS = {LATENCY: "latency", PEAK: "peak", HALF_PEAK: "half-peak size"}
_WORDS: dict[str, Callable[[float], str]] = {
    LATENCY: lambda time_us: f"latency {format_time(time_us)}",
    PEAK: lambda gb_s: f"peak busbw {format_figure(gb_s)} GB/s",
    HALF_PEAK: lambda size_bytes: f"half of it at {format_memory(size_bytes)}",
}

_LEAST_SIZES = 4
_STEP = 4  # the factor between sizes that is the least to fit over, and the most to interpolate over
_ROUNDING = 1.1  # by which the sizes of a split buffer may miss that factor
_END_SIZES = 15  # the most that one line is fitted to
_SLOPED_TOLERANCE = 0.05  # a slope is followed beyond the sizes, so it must fit better than a level
_BURST_TOLERANCE = 0.02  # a burst gives a negative slope, but so do slow outer sizes, so that must fit closely
_LEVEL_TOLERANCE = 0.12
_LATENCY_MARGIN = 1.3  # the latency is within this factor of the shortest time
_PEAK_MARGIN = 1.1  # the peak is at most this factor above the best of its sizes
_OVERSHOOT = 1.15  # a size that beats the peak by more is no noise
_FLOOR_BYTES = 16 << 10  # NCCL has level stretches above its floor too, at larger sizes
_BURST_BYTES = 1 << 20  # that a token bucket or a socket's buffer may let through ahead of the link's rate


class Measured(NamedTuple):
    """One size of a curve."""

    size_bytes: float
    time_us: float
    busbw_gb_s: float
    label: str  # the size as it was written


class _Estimate(NamedTuple):
    value: float
    errors: dict[Measured, float]  # as shares of the measured times


class _Refused(Exception):
    """The curve does not support a figure. The message says why."""


@dataclass(eq=False)
class Fit:
    """The figures that a curve supports, and the reason for each that it does not."""

    figures: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    errors: dict[Measured, float] = field(default_factory=dict)  # at the sizes that the figures describe

    def time_us(self, point: Measured) -> float | None:
        """The model's time at a size, if it has both its figures."""
        if LATENCY not in self.figures or PEAK not in self.figures:
            return None
        return self.figures[LATENCY] + point.time_us * point.busbw_gb_s / self.figures[PEAK]

    @property
    def metrics(self) -> dict[str, float]:
        """The figures, and the largest error."""
        return self.figures | {ERROR: 100 * max(self.errors.values())} if self.errors else {}

    def lines(self) -> list[str]:
        """The figures, how well they fit, and the refusals, in words."""
        lines = []
        if self.figures:
            worst = max(self.errors, key=self.errors.__getitem__)
            lines = [
                ", ".join(_WORDS[name](value) for name, value in self.figures.items()) + ".",
                f"From {min(self.errors).label} to {max(self.errors).label} the fit is typically "
                f"{statistics.median(self.errors.values()):.0%} off, and {self.errors[worst]:.0%} at {worst.label}.",
            ]
        for reason in dict.fromkeys(self.refusals.values()):
            nouns = " or ".join(_NOUNS[name] for name, why in self.refusals.items() if why == reason)
            lines.append(f"No {nouns}: {reason}.")
        return lines


def _end(curve: Sequence[Measured], span: int) -> list[Measured]:
    """The sizes that a curve begins with: at least three, and enough to span this factor."""
    first = curve[0].size_bytes
    spans = [max(point.size_bytes / first, first / point.size_bytes) for point in curve]
    if spans[-1] < _STEP / _ROUNDING:
        raise _Refused("the sizes lie too close together")
    count = max(3, min(len(curve), 1 + sum(other < span / _ROUNDING for other in spans)))
    kept = min(count, _END_SIZES)
    return [curve[number * (count - 1) // (kept - 1)] for number in range(kept)]


def _fit_end(curve: Sequence[Measured], place: Callable[[Measured], tuple[float, float]]) -> _Estimate | None:
    """Fit a line to the end that a curve begins with, and give its cost at x = 0. `place` gives a size's x and cost.

    The line is Theil and Sen's, or else level. Interference only adds cost, so one size in five may lie far above it,
    and a level is drawn below the median.
    """
    wide, narrow = _end(curve, _STEP**2), _end(curve, _STEP)
    for is_sloped, end in product((True, False), (wide, narrow)):
        points = {point: place(point) for point in end}
        slope, tolerance = 0.0, _LEVEL_TOLERANCE
        if is_sloped:
            pairs = combinations(points.values(), 2)
            slope = statistics.median((y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in pairs if x1 != x2)
            if slope < 0 and end != wide:
                continue
            tolerance = _SLOPED_TOLERANCE if slope >= 0 else _BURST_TOLERANCE
        intercept = sorted(cost - slope * x for x, cost in points.values())[len(points) // (2 if is_sloped else 3)]
        errors = {point: (intercept + slope * x) / cost - 1 for point, (x, cost) in points.items()}
        outliers = sum(error < -tolerance for error in errors.values())
        if max(errors.values()) <= tolerance and outliers <= len(points) // 5:
            return _Estimate(intercept, {point: abs(error) for point, error in errors.items()})
    return None


def _latency(curve: Sequence[Measured]) -> _Estimate:
    """The time that small sizes settle at."""
    if curve[0].size_bytes > _FLOOR_BYTES:
        raise _Refused(f"the sizes begin above {format_size(_FLOOR_BYTES)}")
    line = _fit_end(curve, lambda point: (point.size_bytes, point.time_us))
    if line is None:
        raise _Refused("the time does not settle at the smallest sizes")
    fastest = min(curve, key=lambda point: point.time_us)
    if line.value * _LATENCY_MARGIN < fastest.time_us:
        raise _Refused(f"the time still depends on the size at {curve[0].label}")
    if line.value > _LATENCY_MARGIN * fastest.time_us:
        raise _Refused(f"{fastest.label} takes less time than the smallest sizes")
    return line


def _peak(curve: Sequence[Measured]) -> _Estimate:
    """The bus bandwidth that large sizes settle at."""
    line = _fit_end(curve[::-1], lambda point: (1 / point.size_bytes, 1 / point.busbw_gb_s))
    by_rate = sorted(curve, key=lambda point: -point.busbw_gb_s)
    if line is None or line.value * _PEAK_MARGIN * max(point.busbw_gb_s for point in curve[-3:]) < 1:
        if by_rate[:3] == list(curve[:-4:-1]):
            raise _Refused(f"busbw still rises at {curve[-1].label}")
        raise _Refused("busbw does not settle at the largest sizes")
    peak = 1 / line.value
    left_out = set(_end(curve[::-1], _STEP**2)) - set(line.errors)
    for point in by_rate:
        ahead_bytes = (point.busbw_gb_s - peak) * point.time_us * 1e3
        if point.busbw_gb_s > _OVERSHOOT * peak and (ahead_bytes > _BURST_BYTES or point in left_out):
            raise _Refused(f"busbw falls from {format_figure(point.busbw_gb_s)} GB/s at {point.label}")
    return line._replace(value=peak)


def _half_peak(curve: Sequence[Measured], peak: float) -> int:
    """The size at which the measured curve reaches half the peak, with the time taken as linear between two sizes."""
    best = max(curve, key=lambda point: point.busbw_gb_s)
    if best.busbw_gb_s > _OVERSHOOT * peak:
        raise _Refused(f"{best.label} beats the peak, with {format_figure(best.busbw_gb_s)} GB/s")
    first = next(index for index, point in enumerate(curve) if point.busbw_gb_s >= peak / 2)
    if first == 0:
        raise _Refused(f"{curve[0].label} has half the peak already")
    dips = [index for index in range(first, len(curve)) if curve[index].busbw_gb_s < peak / 2]
    if len(dips) > 1 or (dips and not first + 1 < dips[0] < len(curve) - 1):  # a lone one further on is an outlier
        raise _Refused(f"busbw is below half the peak again at {curve[dips[0]].label}")
    below, above = curve[first - 1 : first + 1]
    if above.size_bytes > _STEP * _ROUNDING * below.size_bytes:
        raise _Refused(f"it lies between {below.label} and {above.label}, which are far apart")
    short, over = ((point.busbw_gb_s - peak / 2) * point.time_us for point in (below, above))
    return round(below.size_bytes + (above.size_bytes - below.size_bytes) * short / (short - over))


def fit_curve(curve: Sequence[Measured]) -> Fit:
    """Fit a curve, whose sizes rise."""
    if len(curve) < _LEAST_SIZES:
        return Fit(refusals=dict.fromkeys((LATENCY, PEAK), f"fewer than {_LEAST_SIZES} sizes have a time that counts"))
    fit = Fit()
    for name, estimate in ((LATENCY, _latency), (PEAK, _peak)):
        try:
            fit.figures[name], fit.errors = estimate(curve)
        except _Refused as refusal:
            fit.refusals[name] = str(refusal)
    if PEAK in fit.figures:
        try:
            fit.figures[HALF_PEAK] = _half_peak(curve, fit.figures[PEAK])
        except _Refused as refusal:
            fit.refusals[HALF_PEAK] = str(refusal)
    for point in curve:
        if time_us := fit.time_us(point):
            fit.errors[point] = abs(time_us / point.time_us - 1)
    return fit


def measured(point: Point) -> Measured | None:
    """A case as a size of a curve. It is none without a bus, or where its time includes a kernel's beside it."""
    size_bytes, time_us, busbw = (point.metrics.get(name, 0) for name in ("size_bytes", "time_us", "busbw_gb_s"))
    result = point.result
    if result.x != "size" or "size" not in result.axes or "compute_us" in point.metrics:
        return None
    if not all(1e-30 < value < 1e30 for value in (size_bytes, time_us, busbw)):
        return None
    return Measured(size_bytes, time_us, busbw, result.label("size"))


def fit_series(series: Series) -> Fit | None:
    """Fit a series, or return None if it is no collective's over enough sizes to call for a remark."""
    sized = [(point, size) for point in series.points if (size := measured(point))]
    if len(sized) < _LEAST_SIZES:
        return None
    sized = [(point, size) for point, size in sized if has_credit(point.rounds)]
    if why_clocks_differ(result for point, _ in sized for result in point.rounds):
        return Fit(refusals=dict.fromkeys((LATENCY, PEAK), "the times are from different clocks"))
    return fit_curve(sorted({size.size_bytes: size for _, size in sized}.values()))


def fits_of(run: Run) -> dict[tuple[str, str, str], Fit]:
    """The fit of each case's series. What `--best` has left of a series is no curve."""
    if run.winners:
        return {}
    benches = {result.bench for result in run.results if "busbw_gb_s" in result.metrics}
    all_series = gather_series(result for result in run.results if result.bench in benches)
    fits = [(series, fit) for series in all_series if (fit := fit_series(series))]
    return {point.result.case_key: fit for series, fit in fits for point in series.points}

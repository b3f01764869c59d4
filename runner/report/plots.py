"""Which charts a benchmark or a series gets, and the spread around each value."""

from collections import defaultdict
from collections.abc import Iterator

from runner.report.rows import Benchmark, Key, x_key
from runner.report.svg import COLOURS, Chart, Curve, Mark, Quantity, bar_chart, line_chart, side_by_side
from runner.results.records import Metrics
from runner.results.series import Point, Series
from runner.units import format_figure, format_time

_QUANTITIES = {
    "time_us": Quantity("time per call", format_time, logarithmic=True),
    "profiled_time_us": Quantity("time under a profiler: no measurement", format_time, logarithmic=True),
    "busbw_gb_s": Quantity("bus bandwidth, GB/s", format_figure),
    "bandwidth_gb_s": Quantity("bandwidth, GB/s", format_figure),
    "tflops": Quantity("TFLOP/s", format_figure),
    "items_per_s": Quantity("items/s", format_figure),
}
_SMALLEST, _LARGEST = 1e-30, 1e30  # what a scale can place

Course = tuple[str, list[tuple[Point, Metrics]]]  # a curve's name, and its cases


def _mark(point: Point, metrics: Metrics, name: str) -> Mark:
    """The band runs from the fastest sample to the 95th percentile, over all rounds."""
    result = point.rounds[0]
    label = result.label(result.x) if result.x is not None and result.x in result.axes else ""
    value, time = metrics.get(name, 0), metrics.get("time_us")
    if not _SMALLEST < value < _LARGEST:
        return Mark(point.step, label, None)
    if not time or not _SMALLEST < time < _LARGEST:
        return Mark(point.step, label, value, value, value)
    ends = [one.metrics.get(end, time) for one in point.rounds for end in ("time_min_us", "time_us", "time_p95_us")]
    times = [time, *(end for end in ends if _SMALLEST < end < _LARGEST)]
    values = times if name == "time_us" else [value * time / end for end in times]
    return Mark(point.step, label, value, min(values), max(values))


def _charts(x: str | None, courses: list[Course]) -> Iterator[Chart]:
    present = {name for _, cases in courses for _, metrics in cases for name in metrics}
    for name, quantity in _QUANTITIES.items():
        if name not in present:
            continue
        curves = [Curve(title, [_mark(*case, name) for case in cases]) for title, cases in courses]
        if all(mark.value is None for curve in curves for mark in curve.marks):
            continue
        if x is None or len({mark.x for curve in curves for mark in curve.marks}) == 1:
            yield bar_chart(quantity, curves)
        else:
            yield line_chart(quantity, x, curves)


def benchmark_charts(benchmark: Benchmark, max_curves: int) -> tuple[list[Chart], int]:
    """The charts, with as many curves in each as there are colours, and the number of curves left out."""
    by_x: dict[Key | None, dict[tuple[object, ...], Course]] = defaultdict(dict)
    for row in benchmark.rows:
        x = x_key(row.result)
        identity = tuple(row.labels.get(key) for key in benchmark.varied if key != x)
        if identity not in by_x[x]:
            by_x[x][identity] = (benchmark.describe(row, without=x), [])
        by_x[x][identity][1].append((row.point, row.metrics))
    charts: list[Chart] = []
    left_out = 0
    for x, found in by_x.items():
        courses = [course for course in found.values() if any(metrics for _, metrics in course[1])]
        for _, cases in courses:
            cases.sort(key=lambda case: case[0].step)
        left_out += len(courses[max_curves:])
        courses = courses[:max_curves]
        for start in range(0, len(courses), len(COLOURS)):
            charts.extend(_charts(x.name if x else None, courses[start : start + len(COLOURS)]))
    return charts, left_out


def series_plot(series: Series) -> str | None:
    """One SVG image, or None where nothing was measured."""
    cases = [(point, point.metrics) for point in series.points]
    charts = list(_charts(series.points[0].result.x, [(f"{series.name} on {series.device}", cases)]))
    return side_by_side(charts) if charts else None

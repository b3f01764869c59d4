"""Which charts a benchmark or a series gets, and the spread around each value."""

from collections import defaultdict
from collections.abc import Iterator

from runner.metrics import METRICS
from runner.report.canvas import STYLES, Chart, side_by_side
from runner.report.panels import Panel, split_into_panels
from runner.report.rivals import Role
from runner.report.rows import Key, Row, Section, x_key
from runner.report.scales import y_axis
from runner.report.svg import Curve, Mark, Quantity, bar_chart, interval_chart, line_chart, values_of
from runner.report.verdicts import format_ratio, names_of
from runner.results.records import Metrics
from runner.results.series import Point, Series
from runner.results.verdicts import Verdict
from runner.units import format_figure, format_time

_QUANTITIES = {
    name: Quantity(metric.chart, format_time, logarithmic=True)
    if metric.unit == "µs"
    else Quantity(metric.chart, format_figure)
    for name, metric in METRICS.items()
    if metric.chart
}
_SMALLEST, _LARGEST = 1e-30, 1e30  # what a scale can place
_MAX_CURVES = 64
_BARS_IN_A_CHART = 20
_RATIOS_IN_A_CHART = 16


def _mark(point: Point, metrics: Metrics, name: str) -> Mark:
    """The band runs from the fastest sample to the 95th percentile, over all rounds."""
    result = point.rounds[0]
    label = result.label(result.x) if result.x is not None and result.x in result.axes else ""
    failure = point.result.status if point.result.failed else ""
    value, time = metrics.get(name, 0), metrics.get("time_us")
    if not _SMALLEST < value < _LARGEST:
        return Mark(point.step, label, None, failure=failure)
    if not time or not _SMALLEST < time < _LARGEST:
        return Mark(point.step, label, value, value, value, failure)
    ends = [one.metrics.get(end, time) for one in point.rounds for end in ("time_min_us", "time_us", "time_p95_us")]
    times = [time, *(end for end in ends if _SMALLEST < end < _LARGEST)]
    values = times if name == "time_us" else [value * time / end for end in times]
    return Mark(point.step, label, value, min(values), max(values), failure)


def _quantities(cases: list[Metrics]) -> list[tuple[str, Quantity]]:
    present = {name for metrics in cases for name in metrics}
    return [(name, quantity) for name, quantity in _QUANTITIES.items() if name in present]


def _curves(panel: Panel, metric: str) -> list[Curve]:
    return [
        Curve(name, sorted((_mark(row.point, row.metrics, metric) for row in rows), key=lambda mark: mark.x), style)
        for name, rows, style in panel.courses
    ]


def _charts(x: Key | None, panels: list[Panel]) -> Iterator[Chart]:
    """Bars without `x`. The line charts of a quantity share their y axis, so that one can be held against another."""
    quantities = _quantities([row.metrics for panel in panels for course in panel.courses for row in course.rows])
    drawn = {name: [_curves(panel, name) for panel in panels] for name, _ in quantities}
    values = {name: [value for curves in drawn[name] for value in values_of(curves)] for name in drawn}
    for index, panel in enumerate(panels):
        for name, quantity in quantities:
            curves = drawn[name][index]
            if values_of(curves) and x:
                yield line_chart(quantity, panel.subject, x.name, curves, y_axis(values[name], quantity.logarithmic))
            elif values_of(curves):
                yield bar_chart(quantity, panel.subject, curves)


def benchmark_charts(section: Section, roles: dict[Key, Role]) -> tuple[list[Chart], int]:
    """The charts, and the number of curves left out."""
    by_x: dict[Key | None, list[Row]] = defaultdict(list)
    for row in section.rows:
        by_x[x_key(row.result)].append(row)
    for unvaried in [x for x, rows in by_x.items() if x and len({row.point.step for row in rows}) == 1]:
        by_x[None] += by_x.pop(unvaried)
    won = winners.over if (winners := section.rows[0].run.winners) else ()
    charts: list[Chart] = []
    left_out = 0
    for x, rows in by_x.items():
        keys = [key for key in section.varied if key != x and not (x and key.name in won)]
        panels: list[Panel] = []
        along = f", along {x.name}" if x and len(by_x) > 1 else ""
        room = _MAX_CURVES
        for panel in split_into_panels(section, rows, keys, roles, len(STYLES) if x else _BARS_IN_A_CHART):
            if room > 0:
                panels.append(panel._replace(subject=panel.subject + along))
            else:
                left_out += len(panel.courses)
            room -= len(panel.courses)
        charts += _charts(x, panels)
    return charts, left_out


def series_plot(series: Series) -> str | None:
    """One SVG image, or None where nothing was measured."""
    cases = [point.metrics for point in series.points]
    subject, x = f"{series.name} on {series.device}", series.points[0].result.x
    charts = []
    for name, quantity in _quantities(cases):
        curves = [Curve("", [_mark(point, metrics, name) for point, metrics in zip(series.points, cases, strict=True)])]
        if values_of(curves) and x and len(cases) > 1:
            charts.append(line_chart(quantity, subject, x, curves))
        elif values_of(curves):
            charts.append(bar_chart(quantity, subject, curves))
    return side_by_side(charts) if charts else None


def ratio_charts(verdicts: list[Verdict]) -> list[Chart]:
    """Of the first verdicts that have a ratio, on one scale. The ratios set it, and a wide interval is cut."""
    colours = {"slower": STYLES[1].colour, "faster": STYLES[2].colour, "same": STYLES[0].colour}
    rows: list[tuple[Mark, str]] = []
    for found, name in zip(verdicts, names_of(verdicts), strict=True):
        if (ratio := found.ratio) and _SMALLEST < ratio < _LARGEST and len(rows) < _MAX_CURVES:
            mark = Mark(
                0, f"{name}: {format_ratio(ratio)}, {found.verdict}", ratio, found.low or ratio, found.high or ratio
            )
            rows.append((mark, colours.get(found.verdict, "#777")))
    reach = max([1.1, *(max(mark.value, 1 / mark.value) for mark, _ in rows if mark.value)]) ** 1.5
    quantity = Quantity("new time over old, with its interval", format_ratio)
    parts = [rows[start : start + _RATIOS_IN_A_CHART] for start in range(0, len(rows), _RATIOS_IN_A_CHART)]
    return [
        interval_chart(quantity, f"part {number} of {len(parts)}" if len(parts) > 1 else "", part, reach)
        for number, part in enumerate(parts, 1)
    ]

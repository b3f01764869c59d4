"""Which charts a benchmark or a series gets, and the spread around each value.

Which curves of a benchmark share a chart.

Each case's rate against its arithmetic intensity, under the limits of its device.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runner.metrics import METRICS
from runner.report.rows import Key, Row, Section, x_key
from runner.report.svg import (
    INK,
    LEFT,
    RIGHT,
    STYLES,
    Canvas,
    Chart,
    Curve,
    Mark,
    Quantity,
    Style,
    YAxis,
    bar_chart,
    draw_axes,
    interval_chart,
    line_chart,
    log_ticks,
    scale,
    side_by_side,
    values_of,
    width_of,
    y_axis,
)
from runner.report.verdicts import format_ratio, names_of
from runner.report.winners import Role, group_by
from runner.results.records import Metrics
from runner.results.series import Point, Series
from runner.results.verdicts import Verdict
from runner.units import format_figure, format_time

_ORDER = (Role.PROBLEM, Role.UNKNOWN, Role.SETTING, Role.CHOICE)  # charts are split by the first, so rivals stay


class Course(NamedTuple):
    """The cases of one curve."""

    name: str
    rows: list[Row]
    style: Style


class Panel(NamedTuple):
    subject: str  # what its curves share, which tells it from the other charts
    courses: list[Course]


def _splitting_keys(rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int) -> list[Key]:
    """As few as bring each chart down to `limit` curves. One key is always left to tell the curves apart."""
    counts = {key: len({row.labels.get(key) for row in rows}) for key in keys}
    ordered = sorted((key for key in keys if counts[key] > 1), key=lambda key: (_ORDER.index(roles[key]), counts[key]))
    firsts = [found[0] for found in group_by(rows, keys).values()]
    chosen = [key for key in keys if counts[key] == 1]
    for key in ordered[:-1]:
        if max(map(len, group_by(firsts, chosen).values())) <= limit:
            break
        groups = group_by(firsts, [*chosen, key])
        if 2 * len(groups) <= len(firsts):  # axes that vary together would leave a curve to a chart
            chosen.append(key)
    return [key for key in keys if key in chosen]


def split_into_panels(
    section: Section, rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int = len(STYLES)
) -> Iterator[Panel]:
    """`keys` tell the curves apart. A name keeps its style from chart to chart, as far as the styles go."""
    outer = _splitting_keys(rows, keys, roles, limit)
    inner = [key for key in keys if key not in outer]
    numbers = {name: number for number, name in enumerate(group_by(rows, inner))}
    for shared, group in group_by(rows, outer).items():
        curves = list(group_by(group, inner).items())
        parts = math.ceil(len(curves) / limit)
        size = math.ceil(len(curves) / parts)
        for part in range(parts):
            courses = [
                Course(name, found, STYLES[(numbers[name] if len(numbers) <= len(STYLES) else index) % len(STYLES)])
                for index, (name, found) in enumerate(curves[part * size : (part + 1) * size])
            ]
            span = " to ".join(dict.fromkeys([courses[0].name, courses[-1].name]))
            yield Panel(section.subject(shared) + (f", {span}" if parts > 1 else ""), courses)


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


_NEEDED = ("tflops", "flops_pct", "bandwidth_gb_s", "bandwidth_pct", "roofline_pct")
_MAX_CHARTS = 8


class Roof(NamedTuple):
    tflops: float
    gb_s: float

    @property
    def ridge(self) -> float:
        """The intensity from which the arithmetic is the limit, in FLOP per byte."""
        return 1e3 * self.tflops / self.gb_s


def _roof(row: Row) -> Roof | None:
    """The peaks that its shares were worked out from. A case that failed is left out."""
    metrics = row.result.metrics
    if row.result.status != "ok" or not all(1e-30 < metrics.get(name, 0) < 1e30 for name in _NEEDED):
        return None
    peaks = metrics["tflops"] / metrics["flops_pct"], metrics["bandwidth_gb_s"] / metrics["bandwidth_pct"]
    return Roof(*(float(f"{100 * peak:.6g}") for peak in peaks))


def _intensity(row: Row) -> float:
    return 1e3 * row.result.metrics["tflops"] / row.result.metrics["bandwidth_gb_s"]


def _chart(section: Section, panel: Panel, roof: Roof) -> Chart:
    rows = [row for course in panel.courses for row in course.rows]
    intensities = [roof.ridge, *map(_intensity, rows)]
    x_ticks = log_ticks(min(intensities) / 1.5, max(intensities) * 1.5)
    left_end = x_ticks[0] * roof.gb_s / 1e3
    rates = [left_end, roof.tflops, *(row.metrics["tflops"] for row in rows)]
    y = YAxis(log_ticks(min(rates), max(rates) * 1.05), logarithmic=True)
    place_x = scale(x_ticks[0], x_ticks[-1], LEFT, RIGHT, logarithmic=True)

    canvas = Canvas("roofline, TFLOP/s", panel.subject)
    canvas.text(RIGHT, 18, "log scale", "end", ' fill="#666"')
    labels = [(place_x(tick), f"{tick:g}") for tick in x_ticks]
    place_y = draw_axes(canvas, y, "{:g}".format, labels, "FLOP per byte (log scale)")
    canvas.line(LEFT, place_y(left_end), place_x(roof.ridge), place_y(roof.tflops), INK, 2)
    canvas.line(place_x(roof.ridge), place_y(roof.tflops), RIGHT, place_y(roof.tflops), INK, 2)
    for course in panel.courses:
        for row in course.rows:
            tflops, share = row.metrics["tflops"], row.metrics["roofline_pct"]
            tip = f"{section.name_of(row)}: {format_figure(tflops)} TFLOP/s, {share:.1f}% of the roofline"
            canvas.marker(place_x(_intensity(row)), place_y(tflops), course.style, tip)

    # The point with the highest share is named. Names for all would cover each other.
    highest = max(rows, key=lambda row: row.metrics["roofline_pct"])
    x, text = place_x(_intensity(highest)), f"{highest.metrics['roofline_pct']:.0f}%"
    fits = x + 8 + width_of(text) < RIGHT
    canvas.text(x + (8 if fits else -8), place_y(highest.metrics["tflops"]) + 4, text, "start" if fits else "end")
    canvas.line(8, canvas.y - 4, 44, canvas.y - 4, INK, 2)
    canvas.write(50, f"peaks of {roof.gb_s:,.5g} GB/s and {roof.tflops:,.5g} TFLOP/s")
    for course in panel.courses:
        if course.name:
            canvas.legend(course.name, course.style, with_line=False)
    canvas.write(8, f"Highest share of the roofline, {text}: {section.describe(highest) or section.name}")
    return canvas.finish()


def roofline_charts(section: Section, roles: dict[Key, Role]) -> tuple[list[Chart], int]:
    """Cases with other peaks, as of another dtype or device, get another chart. Also the number of charts left out."""
    under = defaultdict(list)
    for row in section.rows:
        if roof := _roof(row):
            under[roof].append(row)
    panels = []
    for roof, rows in under.items():
        xs = {x_key(row.result) for row in rows}
        keys = [key for key in section.varied if key not in xs]
        panels += [(panel, roof) for panel in split_into_panels(section, rows, keys, roles)]
    return [_chart(section, panel, roof) for panel, roof in panels[:_MAX_CHARTS]], len(panels[_MAX_CHARTS:])

"""Choose the charts of a benchmark, a series or a comparison, and decide which curves share one.

There are line and bar charts of the metrics, interval charts of verdicts, and rooflines.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runner.report.rates import Units, units_for
from runner.report.roles import Role
from runner.report.rows import Key, Row, Section, group_by, x_key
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
from runner.report.tables import Column, describe_change, filled
from runner.report.verdicts import names_of
from runner.results.fit import Fit, fit_series, measured
from runner.results.records import Metrics
from runner.results.series import Point, Series
from runner.results.verdicts import Verdict
from runner.textfiles import printable
from runner.units import format_figure

# Charts are split by the first of these that will do, so that rivals stay together.
_SPLIT_ORDER = (Role.PROBLEM, Role.UNKNOWN, Role.SETTING, Role.CHOICE)
_SMALLEST, _LARGEST = 1e-30, 1e30  # what a scale can place
_MAX_CURVES = 64
_BARS_IN_A_CHART = 20
_RATIOS_IN_A_CHART = 16
_ROOFLINE_METRICS = ("tflops", "flops_pct", "bandwidth_gb_s", "bandwidth_pct", "roofline_pct")
_MAX_ROOFLINES = 8


class Figure(NamedTuple):
    """A chart, with its values as named tables for those who have no mouse."""

    chart: Chart
    values: list[tuple[str, list[Column]]]


class _CurveRows(NamedTuple):
    """The cases of one curve."""

    name: str
    rows: list[Row]
    style: Style


class _Panel(NamedTuple):
    """The curves that share a chart."""

    subject: str  # what its curves share, which tells it from the other charts
    curves: list[_CurveRows]

    @property
    def rows(self) -> list[Row]:
        return [row for curve in self.curves for row in curve.rows]


class _Roof(NamedTuple):
    """The peaks of a device, which bound its roofline."""

    tflops: float
    gb_s: float

    @property
    def ridge(self) -> float:
        """The intensity from which the arithmetic is the limit, in FLOP per byte."""
        return 1e3 * self.tflops / self.gb_s


def _splitting_keys(rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int) -> list[Key]:
    """Choose the keys whose values each get a chart: as few as bring each chart down to `limit` curves.

    One key is always left to tell the curves apart.
    """
    counts = {key: len({row.labels.get(key) for row in rows}) for key in keys}
    ordered = [key for key in keys if counts[key] > 1]
    ordered.sort(key=lambda key: (_SPLIT_ORDER.index(roles[key]), counts[key]))
    firsts = [curve_rows[0] for curve_rows in group_by(rows, keys).values()]
    chosen = [key for key in keys if counts[key] == 1]
    for key in ordered[:-1]:
        if max(map(len, group_by(firsts, chosen).values())) <= limit:
            break
        groups = group_by(firsts, [*chosen, key])
        if 2 * len(groups) <= len(firsts):  # axes that vary together would leave a curve to a chart
            chosen.append(key)
    return [key for key in keys if key in chosen]


def _split_into_panels(
    section: Section, rows: list[Row], keys: list[Key], roles: dict[Key, Role], limit: int = len(STYLES)
) -> Iterator[_Panel]:
    """Share out the curves, which `keys` tell apart, among charts of at most `limit`.

    A curve's name keeps its style from chart to chart, if there are enough styles for all names.
    """
    outer = _splitting_keys(rows, keys, roles, limit)
    inner = [key for key in keys if key not in outer]
    numbers = {name: number for number, name in enumerate(group_by(rows, inner))}
    for shared, group in group_by(rows, outer).items():
        named_rows = list(group_by(group, inner).items())
        parts = math.ceil(len(named_rows) / limit)
        size = math.ceil(len(named_rows) / parts)
        for part in range(parts):
            curves = []
            for index, (name, curve_rows) in enumerate(named_rows[part * size : (part + 1) * size]):
                number = numbers[name] if len(numbers) <= len(STYLES) else index
                curves.append(_CurveRows(name, curve_rows, STYLES[number % len(STYLES)]))
            subject = section.subject(shared)
            if parts > 1:
                subject += ", " + " to ".join(dict.fromkeys([curves[0].name, curves[-1].name]))
            yield _Panel(subject, curves)


def _fitted(point: Point, name: str, fit: Fit | None) -> float | None:
    """The time or the bus bandwidth that a series' fit gives a case."""
    if fit and (size := measured(point)) and (time_us := fit.time_us(size)):
        return {"time_us": time_us, "busbw_gb_s": size.busbw_gb_s * size.time_us / time_us}.get(name)
    return None


def _mark(point: Point, metrics: Metrics, name: str, fit: Fit | None) -> Mark:
    """A case's mark for the metric `name`.

    Its band runs from the fastest sample to the 95th percentile, over all rounds.
    """
    result = point.rounds[0]
    label = result.label(result.x) if result.x is not None and result.x in result.axes else ""
    failure = point.result.status if point.result.failed else ""
    value, time = metrics.get(name, 0), metrics.get("time_us")
    if not _SMALLEST < value < _LARGEST:
        return Mark(point.step, label, None, failure=failure)
    if not time or not _SMALLEST < time < _LARGEST:
        return Mark(point.step, label, value, value, value, failure)
    ends = []
    for one_round in point.rounds:
        ends += [one_round.metrics.get(end, time) for end in ("time_min_us", "time_us", "time_p95_us")]
    times = [time, *(end for end in ends if _SMALLEST < end < _LARGEST)]
    values = times if name == "time_us" else [value * time / end for end in times]
    return Mark(point.step, label, value, min(values), max(values), failure, _fitted(point, name, fit))


def _quantities(cases: list[Metrics], units: Units) -> list[tuple[str, Quantity]]:
    """The metrics that get a chart, among those that these cases have."""
    present = {name for metrics in cases for name in metrics}
    return [
        (name, Quantity(metric.chart, metric.show, logarithmic=metric.unit == "µs"))
        for name, metric in units.items()
        if metric.chart and name in present
    ]


def _curves(panel: _Panel, metric: str) -> list[Curve]:
    curves = []
    for name, rows, style in panel.curves:
        marks = (_mark(row.point, row.metrics, metric, row.fit) for row in rows)
        curves.append(Curve(name, sorted(marks, key=lambda mark: mark.x), style))
    return curves


def _value_columns(heading: str, marks: list[Mark], quantity: Quantity) -> list[Column]:
    """A table of marks, whose labels stand under `heading`."""
    show = quantity.show
    bands = [f"{show(mark.low)} to {show(mark.high)}" if mark.low < mark.high else "" for mark in marks]
    return filled(
        [
            Column(printable(heading), [printable(mark.label) for mark in marks], numeric=False),
            Column("median", [show(mark.value) if mark.value else mark.failure or "not measured" for mark in marks]),
            Column("range", bands),
            Column("fitted", [show(mark.fitted) if mark.fitted else "" for mark in marks]),
            Column("status", [mark.failure if mark.value else "" for mark in marks], numeric=False),
        ]
    )


def _charts(x: Key | None, panels: list[_Panel], units: Units) -> Iterator[Figure]:
    """Draw each panel for each quantity: as lines along `x`, or as bars without it.

    The line charts of a quantity share their y axis, so that one can be held against another.
    """
    quantities = _quantities([row.metrics for panel in panels for row in panel.rows], units)
    drawn = {name: [_curves(panel, name) for panel in panels] for name, _ in quantities}
    values = {name: [value for curves in drawn[name] for value in values_of(curves)] for name in drawn}
    for index, panel in enumerate(panels):
        for name, quantity in quantities:
            curves = drawn[name][index]
            if values_of(curves) and x:
                chart = line_chart(quantity, panel.subject, x.name, curves, y_axis(values[name], quantity.logarithmic))
                yield Figure(chart, [(curve.name, _value_columns(x.name, curve.marks, quantity)) for curve in curves])
            elif values_of(curves):
                bars = [curve.marks[0]._replace(label=curve.name) for curve in curves]
                yield Figure(bar_chart(quantity, panel.subject, curves), [("", _value_columns("case", bars, quantity))])


def benchmark_charts(section: Section, roles: dict[Key, Role]) -> tuple[list[Figure], int]:
    """A benchmark's line and bar charts, and the number of curves left out."""
    by_x: dict[Key | None, list[Row]] = defaultdict(list)
    for row in section.rows:
        by_x[x_key(row.result)].append(row)
    for unvaried in [x for x, rows in by_x.items() if x and len({row.point.step for row in rows}) == 1]:
        by_x[None] += by_x.pop(unvaried)
    best_over = section.rows[0].best_over
    charts: list[Figure] = []
    left_out = 0
    for x, rows in by_x.items():
        keys = [key for key in section.varied if key != x and not (x and key.name in best_over)]
        panels: list[_Panel] = []
        along = f", along {x.name}" if x and len(by_x) > 1 else ""
        room = _MAX_CURVES
        for panel in _split_into_panels(section, rows, keys, roles, len(STYLES) if x else _BARS_IN_A_CHART):
            if room > 0:
                panels.append(panel._replace(subject=panel.subject + along))
            else:
                left_out += len(panel.curves)
            room -= len(panel.curves)
        charts += _charts(x, panels, rows[0].units)
    return charts, left_out


def series_plot(series: Series) -> str | None:
    """Draw a series' charts as one SVG image, or return None where nothing was measured."""
    cases = [point.metrics for point in series.points]
    subject, x = f"{series.name} on {series.device}", series.points[0].result.x
    fit = fit_series(series)
    charts = []
    for name, quantity in _quantities(cases, units_for(series.results)):
        curves = [Curve("", [_mark(point, point.metrics, name, fit) for point in series.points])]
        if values_of(curves) and x and len(cases) > 1:
            charts.append(line_chart(quantity, subject, x, curves))
        elif values_of(curves):
            charts.append(bar_chart(quantity, subject, curves))
    return side_by_side(charts) if charts else None


def _ratio_figure(subject: str, rows: list[tuple[Mark, str]], reach: float) -> Figure:
    quantity = Quantity("change of the time, with its interval", describe_change)
    marks = [mark for mark, _ in rows]
    columns = [
        Column("case", [mark.label for mark in marks], numeric=False),
        Column("at best", [describe_change(mark.low) if mark.low < mark.high else "" for mark in marks]),
        Column("at worst", [describe_change(mark.high) if mark.low < mark.high else "" for mark in marks]),
    ]
    return Figure(interval_chart(quantity, subject, rows, reach), [("", columns)] if filled(columns[1:]) else [])


def ratio_charts(verdicts: list[Verdict]) -> list[Figure]:
    """Draw the first verdicts that have a ratio on one scale. The ratios set it, and a wide interval is cut."""
    colours = {"slower": STYLES[1].colour, "faster": STYLES[2].colour, "same": STYLES[0].colour}
    rows: list[tuple[Mark, str]] = []
    for verdict, name in zip(verdicts, names_of(verdicts), strict=True):
        ratio = verdict.ratio
        if ratio and _SMALLEST < ratio < _LARGEST and len(rows) < _MAX_CURVES:
            change = describe_change(ratio)
            label = f"{name}: {change}" if change.endswith(verdict.verdict) else f"{name}: {verdict.verdict} ({change})"
            mark = Mark(0, label, ratio, verdict.low or ratio, verdict.high or ratio)
            rows.append((mark, colours.get(verdict.verdict, "#777")))
    reach = max([1.1, *(max(mark.value, 1 / mark.value) for mark, _ in rows if mark.value)]) ** 1.5
    parts = [rows[start : start + _RATIOS_IN_A_CHART] for start in range(0, len(rows), _RATIOS_IN_A_CHART)]
    return [
        _ratio_figure(f"part {number} of {len(parts)}" if len(parts) > 1 else "", part, reach)
        for number, part in enumerate(parts, 1)
    ]


def _roof(row: Row) -> _Roof | None:
    """The peaks that a case's shares were worked out from, or None if it has none or did not pass."""
    metrics = row.result.metrics
    if row.result.status != "ok" or not all(_SMALLEST < metrics.get(name, 0) < _LARGEST for name in _ROOFLINE_METRICS):
        return None
    peaks = metrics["tflops"] / metrics["flops_pct"], metrics["bandwidth_gb_s"] / metrics["bandwidth_pct"]
    return _Roof(*(float(f"{100 * peak:.6g}") for peak in peaks))


def _intensity(row: Row) -> float:
    """A case's arithmetic intensity, in FLOP per byte."""
    return 1e3 * row.result.metrics["tflops"] / row.result.metrics["bandwidth_gb_s"]


def _roofline(section: Section, panel: _Panel, roof: _Roof) -> Figure:
    """Draw each case's rate against its arithmetic intensity, under the limits of its device."""
    rows = panel.rows
    intensities = [roof.ridge, *map(_intensity, rows)]
    x_ticks = log_ticks(min(intensities) / 1.5, max(intensities) * 1.5)
    left_end = x_ticks[0] * roof.gb_s / 1e3
    rates = [left_end, roof.tflops, *(row.metrics["tflops"] for row in rows)]
    y = YAxis(log_ticks(min(rates), max(rates) * 1.05), logarithmic=True)
    place_x = scale(x_ticks[0], x_ticks[-1], LEFT, RIGHT, logarithmic=True)

    flops = rows[0].units["tflops"]
    canvas = Canvas(f"roofline, {flops.unit}", panel.subject)
    labels = [(place_x(tick), f"{tick:g}") for tick in x_ticks]
    place_y = draw_axes(canvas, y, flops.show, labels, "FLOP per byte (log scale)")
    canvas.line(LEFT, place_y(left_end), place_x(roof.ridge), place_y(roof.tflops), INK, 2)
    canvas.line(place_x(roof.ridge), place_y(roof.tflops), RIGHT, place_y(roof.tflops), INK, 2)
    for curve in panel.curves:
        for row in curve.rows:
            tflops, share = row.metrics["tflops"], row.metrics["roofline_pct"]
            tip = f"{section.name_of(row)}: {flops.show(tflops)} {flops.unit}, {share:.1f}% of the roofline"
            canvas.marker(place_x(_intensity(row)), place_y(tflops), curve.style, tip)

    # The point with the highest share is named. Names for all would cover each other.
    highest = max(rows, key=lambda row: row.metrics["roofline_pct"])
    x, text = place_x(_intensity(highest)), f"{highest.metrics['roofline_pct']:.0f}%"
    fits = x + 8 + width_of(text) < RIGHT
    canvas.text(x + (8 if fits else -8), place_y(highest.metrics["tflops"]) + 4, text, "start" if fits else "end")
    canvas.line(8, canvas.y - 4, 44, canvas.y - 4, INK, 2)
    canvas.write(50, f"peaks of {roof.gb_s:,.5g} GB/s and {flops.show(roof.tflops)} {flops.unit}")
    for curve in panel.curves:
        if curve.name:
            canvas.legend(curve.name, curve.style, with_line=False)
    canvas.write(8, f"Highest share of the roofline, {text}: {section.describe(highest) or section.name}")
    columns = [
        Column("case", [printable(section.describe(row)) for row in rows], numeric=False),
        Column("FLOP per byte", [format_figure(_intensity(row)) for row in rows]),
        Column(flops.unit, [flops.show(row.metrics["tflops"]) for row in rows]),
        Column("of roofline", [f"{row.metrics['roofline_pct']:.1f}%" for row in rows]),
    ]
    return Figure(canvas.finish(), [("", filled(columns))])


def roofline_charts(section: Section, roles: dict[Key, Role]) -> tuple[list[Figure], int]:
    """A benchmark's rooflines, and the number left out.

    Cases with other peaks, as of another dtype or device, get another chart.
    """
    rows_by_roof = defaultdict(list)
    for row in section.rows:
        if roof := _roof(row):
            rows_by_roof[roof].append(row)
    panels = []
    for roof, rows in rows_by_roof.items():
        x_keys = {x_key(row.result) for row in rows}
        keys = [key for key in section.varied if key not in x_keys]
        panels += [(panel, roof) for panel in _split_into_panels(section, rows, keys, roles)]
    return [_roofline(section, panel, roof) for panel, roof in panels[:_MAX_ROOFLINES]], len(panels[_MAX_ROOFLINES:])

"""Each case's rate against its arithmetic intensity, under the limits of its device."""

from collections import defaultdict
from typing import NamedTuple

from runner.report.canvas import INK, Canvas, Chart, width_of
from runner.report.panels import Panel, split_into_panels
from runner.report.rivals import Role
from runner.report.rows import Key, Row, Section, x_key
from runner.report.scales import YAxis, log_ticks, scale
from runner.report.svg import LEFT, RIGHT, draw_axes
from runner.units import format_figure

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

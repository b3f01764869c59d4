"""Line, bar and interval charts, drawn as SVG.

Every run draws some, and importing a plotting library would take longer than that.
"""

import math
import re
from collections.abc import Callable, Iterable
from functools import cache
from html import escape
from itertools import pairwise
from typing import NamedTuple

from rich.cells import cell_len

from runner.textfiles import printable

Scale = Callable[[float], float]  # from a value to its coordinate in a chart

_LOG_RATIO = 10  # values that span less are drawn from zero
WIDTH = 440  # narrow enough to be read on a phone
LINE_HEIGHT = 17
GRID, INK, RED = "#e4e4e4", "#222", "#c22"
GREY = ' fill="#666"'
BOLD = 1.15  # how much wider bold text is
# In pixels, of DejaVu Sans at 12 px, which is the widest of the usual fonts.
_NARROW, _WIDE = dict.fromkeys(" ijlfrtI.,:;'|!/()[]-", 4.8), dict.fromkeys("mwMW%@#&=<>+~^×", 11.9)
_PIECE = re.compile(r"[^ ,/_<]*[ ,/_<]*")  # a line may end after each
_NAMESPACE = 'xmlns="http://www.w3.org/2000/svg"'
LEFT, RIGHT = 66, WIDTH - 14
PLOT_HEIGHT = 200
_MAX_MARKERS = 64
_MAX_Y_LABELS = 10


class XAxis(NamedTuple):
    place: Scale
    remark: str  # for its title


class YAxis(NamedTuple):
    ticks: list[float]
    logarithmic: bool


class Style(NamedTuple):
    colour: str
    marker: str  # a path from its centre
    dashes: str = "none"


# Each differs in its marker too, for lines that coincide and for readers who do not see every colour.
STYLES = (
    Style("#0072b2", "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0"),
    Style("#d55e00", "m-3-3h6v6h-6z", "9 3"),
    Style("#009e73", "m0-4.5l4.2 7.5h-8.4z", "2 3"),
    Style("#cc79a7", "m0-4.5l4.5 4.5l-4.5 4.5l-4.5-4.5z", "9 3 2 3"),
    Style("#e69f00", "m0 4.5l4.2-7.5h-8.4z"),
    Style("#56b4e9", "m-4.5 0l7.5 4.2v-8.4z", "9 3"),
    Style("#6a3d9a", "m4.5 0l-7.5 4.2v-8.4z", "2 3"),
    Style("#333333", "m-1.3-4.5h2.6v3.2h3.2v2.6h-3.2v3.2h-2.6v-3.2h-3.2v-2.6h3.2z", "9 3 2 3"),
)


class Chart(NamedTuple):
    svg: str
    height: int


class Mark(NamedTuple):
    """One value of a curve, with the band around it."""

    x: int
    label: str  # x as it was written
    value: float | None  # None leaves a gap in the curve
    low: float = 0.0
    high: float = 0.0
    failure: str = ""  # the status of a case that failed, which may have a value all the same
    fitted: float | None = None  # the value that the series' fit has here


class Curve(NamedTuple):
    name: str
    marks: list[Mark]
    style: Style = STYLES[0]


class Quantity(NamedTuple):
    """What a chart's value axis shows, and how its values are written."""

    title: str
    show: Callable[[float], str]
    logarithmic: bool = False


def scale(low: float, high: float, start: float, end: float, logarithmic: bool) -> Scale:
    """Map the values from `low` to `high` onto the coordinates from `start` to `end`."""
    if low == high or (logarithmic and math.log(low) == math.log(high)):
        return lambda value: (start + end) / 2
    if logarithmic:
        origin, slope = math.log(low), (end - start) / (math.log(high) - math.log(low))
        return lambda value: start + slope * (math.log(value) - origin)
    return lambda value: start + (end - start) * ((value - low) / (high - low))


def _linear_ticks(high: float) -> list[float]:
    """Round ticks up to at least `high`. They start from zero, so that a small difference looks small."""
    magnitude = 10.0 ** math.floor(math.log10(high / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude * 5 >= high)
    return [index * step for index in range(math.ceil(high / step) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    """Round ticks that enclose `low` and `high` on a logarithmic axis."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    factors = (1, 2, 5) if high / low < 200 else (1,)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first = max(tick for tick in ticks if tick <= low)
    last = min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]


def y_axis(values: list[float], may_be_logarithmic: bool) -> YAxis:
    low, high = min(values), max(values)
    if may_be_logarithmic and high > _LOG_RATIO * low:
        return YAxis(log_ticks(low, high), logarithmic=True)
    return YAxis(_linear_ticks(high * 1.05), logarithmic=False)


def _x_axis(steps: Iterable[int], start: float, end: float) -> XAxis:
    """An axis for these steps: logarithmic, unless they are evenly spaced or negative.

    Zero has no logarithm, and gets a place of its own.
    """
    ordered = sorted(steps)
    is_even = len({after - before for before, after in pairwise(ordered)}) < 2
    if is_even or ordered[0] < 0:
        return XAxis(scale(ordered[0], ordered[-1], start, end, logarithmic=False), "")
    if ordered[0] > 0:
        return XAxis(scale(ordered[0], ordered[-1], start, end, logarithmic=True), " (log scale)")
    gap = (end - start) / min(len(ordered) - 1, 10)
    place = scale(ordered[1], ordered[-1], start + gap, end, logarithmic=True)
    return XAxis(lambda step: place(step) if step else start, " (0, then log scale)")


@cache
def _character_width(character: str) -> float:
    usual = 9.5 if character.isupper() else 7.7
    return _NARROW.get(character) or _WIDE.get(character) or usual * cell_len(character)


def width_of(text: str) -> float:
    """Estimate a text's width in pixels, rather too high than too low."""
    return sum(map(_character_width, text))


def _wrap(text: str, room: float) -> list[str]:
    """Break a text into lines of `room` pixels, between the parts of a name unless a part is longer than a line."""
    lines, used = [""], 0.0
    for piece in _PIECE.findall(text):
        for part in [piece] if width_of(piece) <= room else piece:
            if used + width_of(part.rstrip()) > room:
                lines.append("")
                used = 0
            lines[-1] += part
            used += width_of(part)
    return [line.rstrip() for line in lines if line]


class Canvas:
    """A chart under its title, which says what is shown and of what. `y` is where the next line of text goes."""

    def __init__(self, quantity: str, subject: str) -> None:
        self._title = f"{subject}: {quantity}" if subject else quantity
        self._parts: list[str] = []
        self.y = 18
        self.write(8, quantity, ' font-size="13" font-weight="bold"', BOLD * 13 / 12)
        self.write(8, subject)

    def add(self, element: str) -> None:
        self._parts.append(element)

    def text(self, x: float, y: float, text: str, anchor: str = "start", extra: str = "") -> None:
        self.add(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(printable(text))}</text>')

    def write(self, x: float, text: str, extra: str = "", stretch: float = 1) -> None:
        """Write wrapped text at `y`, and move `y` below it. Its font is `stretch` times as wide as the usual one."""
        for line in _wrap(printable(text), (WIDTH - x - 4) / stretch):
            self.text(x, self.y, line, extra=extra)
            self.y += LINE_HEIGHT

    def line(self, x1: float, y1: float, x2: float, y2: float, colour: str = GRID, width: int = 1) -> None:
        self.add(f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>')

    def polyline(self, corners: str, style: Style) -> None:
        stroke = f'stroke="{style.colour}" stroke-width="2" stroke-dasharray="{style.dashes}"'
        self.add(f'<polyline points="{corners}" fill="none" {stroke}/>')

    def marker(self, x: float, y: float, style: Style, tip: str) -> None:
        shape = f'd="M{x:.1f} {y:.1f}{style.marker}" fill="{style.colour}"'
        self.add(f"<path {shape}><title>{escape(printable(tip))}</title></path>")

    def cross(self, x: float, y: float, tip: str) -> None:
        """Mark a case that failed."""
        shape = f'd="M{x:.1f} {y:.1f}m-5-5l10 10m0-10l-10 10" stroke="{RED}" stroke-width="2.5"'
        self.add(f"<path {shape}><title>{escape(printable(tip))}</title></path>")

    def legend(self, name: str, style: Style, with_line: bool = True) -> None:
        if with_line:
            stroke = f'stroke="{style.colour}" stroke-width="2" stroke-dasharray="{style.dashes}"'
            self.add(f'<path d="M8 {self.y - 4}h36" {stroke}/>')
        self.add(f'<path d="M26 {self.y - 4}{style.marker}" fill="{style.colour}"/>')
        self.write(50, name)

    def finish(self) -> Chart:
        height = self.y - 6
        svg = (
            f'<svg {_NAMESPACE} width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" '
            f'aria-label="{escape(printable(self._title))}" font-family="sans-serif" font-size="12" fill="{INK}">'
            f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>{"".join(self._parts)}</svg>'
        )
        return Chart(svg, height)


def side_by_side(charts: list[Chart]) -> str:
    """Join charts into one SVG image."""
    width, height = len(charts) * WIDTH, max(chart.height for chart in charts)
    groups = "".join(f'<g transform="translate({n * WIDTH})">{chart.svg}</g>' for n, chart in enumerate(charts))
    return f'<svg {_NAMESPACE} width="{width}" height="{height}" viewBox="0 0 {width} {height}">{groups}</svg>\n'


def values_of(curves: list[Curve]) -> list[float]:
    return [mark.value for curve in curves for mark in curve.marks if mark.value is not None]


def draw_axes(
    canvas: Canvas, y: YAxis, show: Callable[[float], str], x_labels: list[tuple[float, str]], x_title: str
) -> Scale:
    """Draw the grid and its labels below what the canvas has, and return the scale of the y axis."""
    if y.logarithmic:
        canvas.text(8, canvas.y, "log scale", extra=GREY)
        canvas.y += LINE_HEIGHT
    top = canvas.y - 2
    bottom = top + PLOT_HEIGHT
    place = scale(y.ticks[0], y.ticks[-1], bottom, top, y.logarithmic)
    for tick in y.ticks[:: math.ceil(len(y.ticks) / _MAX_Y_LABELS)]:
        canvas.line(LEFT, place(tick), RIGHT, place(tick))
        label = show(tick) if tick else "0"
        squeeze = f' textLength="{LEFT - 8}" lengthAdjust="spacingAndGlyphs"' if width_of(label) > LEFT - 6 else ""
        canvas.text(LEFT - 6, place(tick) + 4, label, "end", squeeze)
    free_from = -math.inf
    for x, label in x_labels:
        half = width_of(label) / 2
        middle = min(max(x, half), WIDTH - half)
        if middle - half >= free_from:
            free_from = middle + half + 6
            canvas.line(x, top, x, bottom + 4)
            canvas.text(middle, bottom + 17, label, "middle")
    canvas.y = bottom + 34
    for line in _wrap(printable(x_title), RIGHT - LEFT):
        canvas.text((LEFT + RIGHT) / 2, canvas.y, line, "middle")
        canvas.y += LINE_HEIGHT
    canvas.y += 3
    return place


def _segments(marks: list[Mark]) -> list[list[Mark]]:
    """Split a curve at the marks that have no value."""
    segments: list[list[Mark]] = [[]]
    for mark in marks:
        if mark.value is None:
            segments.append([])
        else:
            segments[-1].append(mark)
    return [segment for segment in segments if segment]


def line_chart(quantity: Quantity, subject: str, x_title: str, curves: list[Curve], y: YAxis | None = None) -> Chart:
    """Draw curves with their bands. The values set the range, and a band is cut at its edge.

    At least one mark must have a value, and all values must be above zero.
    """
    y = y or y_axis(values_of(curves), quantity.logarithmic)
    labels = {mark.x: mark.label for curve in curves for mark in curve.marks}
    x = _x_axis(labels, LEFT + 8, RIGHT - 8)
    xs = {step: x.place(step) for step in sorted(labels)}
    canvas = Canvas(quantity.title, subject)
    place = draw_axes(canvas, y, quantity.show, [(xs[step], labels[step]) for step in xs], x_title + x.remark)
    lowest, highest = y.ticks[0], y.ticks[-1]

    def path(corners: list[tuple[int, float]]) -> str:
        return " ".join(f"{xs[step]:.1f},{place(min(max(value, lowest), highest)):.1f}" for step, value in corners)

    segments = [(curve, segment) for curve in curves for segment in _segments(curve.marks)]
    for curve, segment in segments:  # all bands first, so that none covers a line
        band = [(mark.x, mark.low) for mark in segment] + [(mark.x, mark.high) for mark in reversed(segment)]
        edge = f' stroke="{curve.style.colour}" stroke-width="6"' if len(segment) == 1 else ""
        opacity = 0.15 if len(curves) < 3 else 0.07
        canvas.add(f'<polygon points="{path(band)}" fill="{curve.style.colour}" opacity="{opacity}"{edge}/>')
    fits = [(curve, [(mark.x, mark.fitted) for mark in curve.marks if mark.fitted]) for curve in curves]
    for curve, corners in fits:
        if corners:
            canvas.add(f'<polyline points="{path(corners)}" fill="none" stroke="{curve.style.colour}" opacity="0.7"/>')
    for curve, segment in segments:
        canvas.polyline(path([(mark.x, mark.value or 0) for mark in segment]), curve.style)
        for mark in segment:
            if len(segment) > _MAX_MARKERS and not mark.failure:
                continue
            value = mark.value or 0
            tip = f"{curve.name} {x_title}={mark.label}: {quantity.show(value)} {mark.failure}".strip()
            if mark.failure:
                canvas.cross(xs[mark.x], place(value), tip)
            else:
                canvas.marker(xs[mark.x], place(value), curve.style, tip)
    for curve in curves:
        failed = sum(bool(mark.failure) for mark in curve.marks)
        name = f"{curve.name} ({failed} failed)".strip() if failed else curve.name
        if not values_of([curve]):
            canvas.write(50, name if failed else f"{name} (not measured)", GREY)
        elif name:
            canvas.legend(name, curve.style)
    if any(corners for _, corners in fits):
        canvas.line(8, canvas.y - 4, 44, canvas.y - 4, "#666")
        canvas.write(50, "thin: fitted latency + size / bandwidth", GREY)
    return canvas.finish()


def bar_chart(quantity: Quantity, subject: str, curves: list[Curve]) -> Chart:
    """Draw a bar for each curve of one mark. The values set the range, and a whisker is cut at its edge.

    At least one mark must have a value.
    """
    reach = 1.2 * max(values_of(curves))
    room = max(width_of(quantity.show(value)) for value in values_of(curves))
    place = scale(0, reach, 8, RIGHT - room, logarithmic=False)
    canvas = Canvas(quantity.title, subject)
    canvas.y += 4
    for curve in curves:
        mark = curve.marks[0]
        if mark.failure:
            canvas.write(8, f"{curve.name} ({mark.failure})".strip(), f' fill="{RED}"')
        else:
            canvas.write(8, curve.name if mark.value is not None else f"{curve.name} (not measured)".strip())
        if mark.value is not None:
            y, end = canvas.y - 6, place(min(mark.high, reach))
            canvas.line(8, y, place(mark.value), y, "#bbb" if mark.failure else "#56b4e9", 12)
            canvas.line(place(mark.low), y, end, y, INK)
            canvas.text(end + 6, y + 4, quantity.show(mark.value))
            canvas.y += LINE_HEIGHT
    return canvas.finish()


def interval_chart(quantity: Quantity, subject: str, rows: list[tuple[Mark, str]], reach: float) -> Chart:
    """Draw ratios from 1 / `reach` to `reach`, each with its interval and colour. A mark's label names it."""
    place = scale(1 / reach, reach, 8, RIGHT, logarithmic=True)
    canvas = Canvas(quantity.title, subject)
    canvas.y += 4
    for mark, colour in rows:
        canvas.write(8, mark.label)
        y = canvas.y - 7
        canvas.line(8, y, RIGHT, y)
        canvas.line(place(1), y - 6, place(1), y + 6, INK)
        canvas.line(place(max(mark.low, 1 / reach)), y, place(min(mark.high, reach)), y, colour, 3)
        canvas.marker(place(mark.value or 1), y, STYLES[0]._replace(colour=colour), quantity.show(mark.value or 1))
        canvas.y += LINE_HEIGHT - 2
    canvas.text(8, canvas.y, quantity.show(1 / reach))
    canvas.text(place(1), canvas.y, "same", "middle")
    canvas.text(RIGHT, canvas.y, quantity.show(reach), "end")
    canvas.y += LINE_HEIGHT
    return canvas.finish()

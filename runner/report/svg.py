"""Line, bar and interval charts."""

import math
from collections.abc import Callable
from typing import NamedTuple

from runner.report.canvas import INK, LINE_HEIGHT, RED, STYLES, WIDTH, Canvas, Chart, Style, width_of
from runner.report.scales import Place, YAxis, scale, x_axis, y_axis

LEFT, RIGHT = 66, WIDTH - 14
_PLOT_HEIGHT = 200
_MAX_MARKERS = 64
_MAX_Y_LABELS = 10


class Mark(NamedTuple):
    x: int
    label: str  # x as it was written
    value: float | None  # None leaves a gap in the curve
    low: float = 0.0
    high: float = 0.0
    failure: str = ""  # the status of a case that failed, which may have a value all the same


class Curve(NamedTuple):
    name: str
    marks: list[Mark]
    style: Style = STYLES[0]


class Quantity(NamedTuple):
    title: str
    show: Callable[[float], str]
    logarithmic: bool = False


def values_of(curves: list[Curve]) -> list[float]:
    return [mark.value for curve in curves for mark in curve.marks if mark.value is not None]


def draw_axes(
    canvas: Canvas, y: YAxis, show: Callable[[float], str], x_labels: list[tuple[float, str]], x_title: str
) -> Place:
    """The grid with its labels, below what the canvas has. It gives the place of a value on the y axis."""
    top = canvas.y - 2
    bottom = top + _PLOT_HEIGHT
    place = scale(y.ticks[0], y.ticks[-1], bottom, top, y.logarithmic)
    for tick in y.ticks[:: math.ceil(len(y.ticks) / _MAX_Y_LABELS)]:
        canvas.line(LEFT, place(tick), RIGHT, place(tick))
        canvas.text(LEFT - 6, place(tick) + 4, show(tick) if tick else "0", "end")
    free_from = -math.inf
    for x, label in x_labels:
        half = width_of(label) / 2
        middle = min(x, WIDTH - half)
        if middle - half >= free_from:
            free_from = middle + half + 6
            canvas.line(x, top, x, bottom + 4)
            canvas.text(middle, bottom + 17, label, "middle")
    canvas.text((LEFT + RIGHT) / 2, bottom + 34, x_title, "middle")
    canvas.y = bottom + 54
    return place


def _stretches(marks: list[Mark]) -> list[list[Mark]]:
    stretches: list[list[Mark]] = [[]]
    for mark in marks:
        if mark.value is None:
            stretches.append([])
        else:
            stretches[-1].append(mark)
    return [stretch for stretch in stretches if stretch]


def line_chart(quantity: Quantity, subject: str, x_title: str, curves: list[Curve], y: YAxis | None = None) -> Chart:
    """At least one mark has a value, and all values are above zero. The values set the range, and bands are cut."""
    y = y or y_axis(values_of(curves), quantity.logarithmic)
    labels = {mark.x: mark.label for curve in curves for mark in curve.marks}
    x = x_axis(labels, LEFT + 8, RIGHT - 8)
    xs = {step: x.place(step) for step in sorted(labels)}
    canvas = Canvas(quantity.title, subject)
    if y.logarithmic:
        canvas.text(RIGHT, 18, "log scale", "end", ' fill="#666"')
    place = draw_axes(canvas, y, quantity.show, [(xs[step], labels[step]) for step in xs], x_title + x.remark)
    lowest, highest = y.ticks[0], y.ticks[-1]

    def path(corners: list[tuple[int, float]]) -> str:
        return " ".join(f"{xs[step]:.1f},{place(min(max(value, lowest), highest)):.1f}" for step, value in corners)

    stretches = [(curve, stretch) for curve in curves for stretch in _stretches(curve.marks)]
    for curve, stretch in stretches:  # all bands first, so that none covers a line
        band = [(mark.x, mark.low) for mark in stretch] + [(mark.x, mark.high) for mark in reversed(stretch)]
        edge = f' stroke="{curve.style.colour}" stroke-width="6"' if len(stretch) == 1 else ""
        opacity = 0.15 if len(curves) < 3 else 0.07
        canvas.add(f'<polygon points="{path(band)}" fill="{curve.style.colour}" opacity="{opacity}"{edge}/>')
    for curve, stretch in stretches:
        canvas.polyline(path([(mark.x, mark.value or 0) for mark in stretch]), curve.style)
        for mark in (mark for mark in stretch if mark.failure or len(stretch) <= _MAX_MARKERS):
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
            canvas.write(50, name if failed else f"{name} (not measured)", ' fill="#666"')
        elif name:
            canvas.legend(name, curve.style)
    return canvas.finish()


def bar_chart(quantity: Quantity, subject: str, curves: list[Curve]) -> Chart:
    """For curves of one mark each, at least one of which has a value. The values set the range, and cut whiskers."""
    reach = 1.2 * max(values_of(curves))
    place = scale(0, reach, 8, RIGHT - 56, logarithmic=False)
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
    """Ratios from 1 / `reach` to `reach`, each with its interval and its colour. A mark's label is its name."""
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
    canvas.text(8, canvas.y, f"{quantity.show(1 / reach)}, faster")
    canvas.text(place(1), canvas.y, "1", "middle")
    canvas.text(RIGHT, canvas.y, f"slower, {quantity.show(reach)}", "end")
    canvas.y += LINE_HEIGHT
    return canvas.finish()

"""Line and bar charts as SVG. Every run draws some, and importing a plotting library would take longer than that."""

import math
from collections.abc import Callable, Iterator
from html import escape
from typing import NamedTuple

from rich.cells import cell_len

from runner.report.tables import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 540, 64, 516, 34, 264
_LINE_HEIGHT = 17
_CHARACTER_WIDTH = 6.6
_MAX_MARKERS = 64
_NAMESPACE = 'xmlns="http://www.w3.org/2000/svg"'


class Mark(NamedTuple):
    x: int
    label: str  # x as it was written
    value: float | None  # None leaves a gap in the curve
    low: float = 0.0
    high: float = 0.0


class Curve(NamedTuple):
    name: str
    marks: list[Mark]


class Quantity(NamedTuple):
    title: str
    show: Callable[[float], str]
    logarithmic: bool = False


class Chart(NamedTuple):
    svg: str
    height: int


def _text(x: float, y: float, text: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(printable(text))}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = "#e4e4e4", width: int = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'


def _document(title: str, height: int, parts: list[str]) -> Chart:
    svg = (
        f'<svg {_NAMESPACE} width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(printable(title))}" '
        'font-family="sans-serif" font-size="11" fill="#222">'
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>'
        + _text(8, 18, title, extra=' font-size="13" font-weight="bold"')
        + "".join(parts)
        + "</svg>"
    )
    return Chart(svg, height)


def _scale(low: float, high: float, start: float, end: float, logarithmic: bool) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if logarithmic else float
    span = warp(high) - warp(low)
    return lambda value: start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5)


def _linear_ticks(high: float) -> list[float]:
    """From zero, so that a small difference looks small."""
    magnitude = 10.0 ** math.floor(math.log10(high / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude * 5 >= high)
    return [index * step for index in range(math.ceil(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if high / low < 200 else (1,))]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]


def _x_labels(labels: dict[int, str], place: Callable[[float], float]) -> Iterator[str]:
    free_from = -math.inf
    for x, label in sorted(labels.items()):
        half = cell_len(label) * _CHARACTER_WIDTH / 2
        if place(x) - half >= free_from:
            free_from = place(x) + half + 10
            yield _line(place(x), _TOP, place(x), _BOTTOM + 4)
            yield _text(min(place(x), _WIDTH - half), _BOTTOM + 16, label, "middle")


def _stretches(marks: list[Mark]) -> list[list[Mark]]:
    stretches: list[list[Mark]] = [[]]
    for mark in marks:
        if mark.value is None:
            stretches.append([])
        else:
            stretches[-1].append(mark)
    return [stretch for stretch in stretches if stretch]


def _folded(text: str) -> list[str]:
    length = int((_WIDTH - _LEFT - 30) / _CHARACTER_WIDTH)
    return [text[start : start + length] for start in range(0, len(text), length)]


def line_chart(quantity: Quantity, x_title: str, curves: list[Curve]) -> Chart:
    """At least one mark has a value, and all values are above zero."""
    labels = {mark.x: mark.label for curve in curves for mark in curve.marks}
    drawn = [mark for curve in curves for mark in curve.marks if mark.value is not None]
    low, high = min(mark.low for mark in drawn), max(mark.high for mark in drawn)
    logarithmic = quantity.logarithmic and high > 10 * low
    ticks = _log_ticks(low, high) if logarithmic else _linear_ticks(high)
    place_x = _scale(min(labels), max(labels), _LEFT + 8, _RIGHT - 8, min(labels) > 0)
    place_y = _scale(ticks[0], ticks[-1], _BOTTOM, _TOP, logarithmic)

    parts = list(_x_labels(labels, place_x))
    for tick in ticks:
        parts.append(_line(_LEFT, place_y(tick), _RIGHT, place_y(tick)))
        parts.append(_text(_LEFT - 6, place_y(tick) + 4, quantity.show(tick) if tick else "0", "end"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, x_title + " (log scale)" * (min(labels) > 0), "middle"))

    def path(corners: list[tuple[int, float]]) -> str:
        return " ".join(f"{place_x(x):.1f},{place_y(y):.1f}" for x, y in corners)

    legend_y = _BOTTOM + 52
    for curve, colour in zip(curves, COLOURS, strict=False):
        for stretch in _stretches(curve.marks):
            band = [(mark.x, mark.low) for mark in stretch] + [(mark.x, mark.high) for mark in reversed(stretch)]
            middle = [(mark.x, mark.value or 0) for mark in stretch]
            edge = f' stroke="{colour}" stroke-width="6"' if len(stretch) == 1 else ""
            parts.append(f'<polygon points="{path(band)}" fill="{colour}" opacity="0.15"{edge}/>')
            parts.append(f'<polyline points="{path(middle)}" fill="none" stroke="{colour}" stroke-width="2"/>')
            for mark in stretch if len(stretch) <= _MAX_MARKERS else ():
                tip = escape(printable(f"{curve.name} {x_title}={mark.label}: {quantity.show(mark.value or 0)}"))
                centre = f'cx="{place_x(mark.x):.1f}" cy="{place_y(mark.value or 0):.1f}"'
                parts.append(f'<circle {centre} r="3" fill="{colour}"><title>{tip.strip()}</title></circle>')
        if curve.name:
            parts.append(_line(_LEFT, legend_y - 4, _LEFT + 18, legend_y - 4, colour, 3))
        for line in _folded(curve.name):
            parts.append(_text(_LEFT + 24, legend_y, line))
            legend_y += _LINE_HEIGHT
    return _document(quantity.title, legend_y - 6, parts)


def bar_chart(quantity: Quantity, curves: list[Curve]) -> Chart:
    """For curves of one mark each, at least one of which has a value."""
    place = _scale(0, max(curve.marks[0].high for curve in curves), 8, _RIGHT - 60, logarithmic=False)
    parts = []
    y = _TOP + 6
    for curve, colour in zip(curves, COLOURS, strict=False):
        for line in _folded(curve.name):
            parts.append(_text(8, y, line))
            y += _LINE_HEIGHT
        mark = curve.marks[0]
        if mark.value is None:
            parts.append(_text(8, y, "not measured", extra=' font-style="italic"'))
        else:
            parts.append(_line(8, y - 5, place(mark.value), y - 5, colour, 14))
            parts.append(_line(place(mark.low), y - 5, place(mark.high), y - 5, "#222"))
            parts.append(_text(place(mark.high) + 6, y - 1, quantity.show(mark.value)))
        y += _LINE_HEIGHT + 6
    return _document(quantity.title, y - 10, parts)


def side_by_side(charts: list[Chart]) -> str:
    width, height = len(charts) * _WIDTH, max(chart.height for chart in charts)
    groups = "".join(f'<g transform="translate({n * _WIDTH})">{chart.svg}</g>' for n, chart in enumerate(charts))
    return f'<svg {_NAMESPACE} width="{width}" height="{height}" viewBox="0 0 {width} {height}">{groups}</svg>\n'

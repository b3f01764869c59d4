"""The pieces of an SVG chart. Every run draws some, and importing a plotting library would take longer than that."""

import textwrap
from html import escape
from typing import NamedTuple

from rich.cells import cell_len

from runner.report.tables import printable

WIDTH = 440  # narrow enough to be read on a phone
LINE_HEIGHT = 17
GRID, INK, RED = "#e4e4e4", "#222", "#c22"
_CHARACTER_WIDTH = 7.3
_NAMESPACE = 'xmlns="http://www.w3.org/2000/svg"'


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


def width_of(text: str) -> float:
    return (len(text) if text.isascii() else cell_len(text)) * _CHARACTER_WIDTH


def _folded(text: str, room: float) -> list[str]:
    """Broken after a comma or at a space, where there is one."""
    if width_of(text) <= room:
        return [text] if text else []
    length = int(room / width_of(text) * len(text))
    lines = textwrap.wrap(text.replace(" ", "\0 ").replace(",", ", "), length, break_on_hyphens=False)
    return [line.replace(" ", "").replace("\0", " ") for line in lines]


class Canvas:
    """A chart under its title, which says what is shown and of what. `y` is where the next line of text goes."""

    def __init__(self, quantity: str, subject: str) -> None:
        self._title = f"{subject}: {quantity}" if subject else quantity
        self._parts: list[str] = []
        self.y = 18
        self.text(8, self.y, quantity, extra=' font-size="13" font-weight="bold"')
        self.y += LINE_HEIGHT
        self.write(8, subject)

    def add(self, element: str) -> None:
        self._parts.append(element)

    def text(self, x: float, y: float, text: str, anchor: str = "start", extra: str = "") -> None:
        self.add(f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(printable(text))}</text>')

    def write(self, x: float, text: str, extra: str = "") -> None:
        for line in _folded(printable(text), WIDTH - x - 4):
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
    width, height = len(charts) * WIDTH, max(chart.height for chart in charts)
    groups = "".join(f'<g transform="translate({n * WIDTH})">{chart.svg}</g>' for n, chart in enumerate(charts))
    return f'<svg {_NAMESPACE} width="{width}" height="{height}" viewBox="0 0 {width} {height}">{groups}</svg>\n'

"""A heat map, as the page lays it out."""

from typing import NamedTuple

_LABELLED = 16  # a map of more columns has only colours


class Cell(NamedTuple):
    text: str = ""
    title: str = ""  # shown on hover; none for a cell without a case
    colour: str = ""
    kind: str = ""  # best, tied, failed or skipped


class HeatMap(NamedTuple):
    title: str
    legend: str
    row_names: list[str]
    column_names: list[str]
    rows: list[list[Cell]]
    row_title: str = ""
    column_title: str = ""

    @property
    def is_labelled(self) -> bool:
        return len(self.column_names) <= _LABELLED


def shade(share: float) -> str:
    """For a speed as a share of the best. The scale is fixed, so that a small difference looks small."""
    return f"hsl(24 90% {52 + 44 * min(share, 1):.0f}%)"

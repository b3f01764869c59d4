"""What a report shows of a wrong output beside its reason: the map of its wrong values, and where its tensors are."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from runner.report.rows import Row
from runner.report.svg import LINE_HEIGHT, WIDTH, Canvas, Chart, width_of
from runner.results.records import ErrorMap, WrongValues
from runner.results.wrong_tensors import tensors_file

# By a cell's digit. Even the lightest stands out, since one wrong value among millions must be seen.
_SHADES = (("#e8e8e8", "none"), ("#f08c00", "to 10%"), ("#e03e1a", "to 50%"), ("#a80f2d", "more"), ("#3d0318", "all"))
_MOST_HEIGHT = 256
_LEAST_HEIGHT = 72  # that the labels of the rows need
_MOST_CELL_SIDE = 24
_MOST_TICKS = 4
_FEW_CELLS = 4  # which get a ring each


class SavedTensors(NamedTuple):
    """The file of a wrong output's tensors, if there is one, and what it holds or why there is none."""

    path: Path | None
    remark: str


def saved_tensors(row: Row) -> SavedTensors | None:
    wrong, name = row.result.wrong_values, tensors_file(row.result)
    if wrong is None:
        return None
    if wrong.saved is None:
        return SavedTensors(None, f"not saved: {wrong.not_saved}")
    path = row.run.file(name) if name else None
    is_whole = wrong.saved == [(0, size) for size in wrong.shape]
    part = "" if is_whole else f"only {wrong.output}[{', '.join(f'{low}:{high}' for low, high in wrong.saved)}]"
    return SavedTensors(path, part) if path else None


def _ticks(side: int) -> range:
    """Indices to label, at a power of two apart, as tiles are."""
    return range(0, side, 1 << (math.ceil(side / _MOST_TICKS) - 1).bit_length())


def _subject(wrong: WrongValues, grid: ErrorMap) -> str:
    view = f"in rows of {grid.sides[1]:,}"
    if grid.dims:
        view = f"dimension {grid.dims[0]} down and {grid.dims[-1]} across"
    if math.prod(wrong.shape) > math.prod(grid.sides):
        view += ", with the others laid over each other"
    cell = f". A cell spans {grid.cell[0]:,} × {grid.cell[1]:,}" if grid.cell != (1, 1) else ""
    return f"Shape {wrong.shape}, {view}{cell}"


def draw_error_map(wrong: WrongValues, grid: ErrorMap) -> Chart:
    canvas = Canvas(f"{wrong.count:,} wrong in {wrong.output}", _subject(wrong, grid))
    (height, width), (cell_height, cell_width) = grid.sides, grid.cell
    n_rows, n_columns = math.ceil(height / cell_height), math.ceil(width / cell_width)
    row_labels = {row: f"{row if grid.dims else row * width:,}" for row in _ticks(height)}
    left, top = 16 + round(max(map(width_of, row_labels.values()))), canvas.y + 8
    step_x = min((WIDTH - 14 - left) // n_columns, _MOST_CELL_SIDE)
    step_y = min(_MOST_HEIGHT // n_rows, max(step_x, math.ceil(_LEAST_HEIGHT / n_rows)), _MOST_CELL_SIDE)
    for column in _ticks(width):
        x = left + column / cell_width * step_x
        canvas.line(x, top - 6, x, top, "#999")
        label = f"{column:,}" if grid.dims else f"+{column:,}"
        if x + width_of(label) < WIDTH:
            canvas.text(x, top - 9, label)
    for row, label in row_labels.items():
        y = top + row / cell_height * step_y
        canvas.line(left - 6, y, left, y, "#999")
        canvas.text(left - 8, y + 8, label, "end")

    marked = [(row, run.start()) for row, digits in enumerate(grid.rows) for run in re.finditer("[1-4]", digits)]
    place = f'transform="translate({left} {top}) scale({step_x} {step_y}) translate(0 .5)" shape-rendering="crispEdges"'
    for digit, (colour, _) in enumerate(_SHADES):
        runs = ((row, run) for row, digits in enumerate(grid.rows) for run in re.finditer(f"{digit or '.'}+", digits))
        if path := "".join(f"M{run.start()} {row}h{len(run[0])}" for row, run in runs):
            canvas.add(f'<path {place} stroke="{colour}" d="{path}"/>')
    for row, column in marked if len(marked) <= _FEW_CELLS and min(step_x, step_y) < 10 else ():
        centre = f'cx="{left + (column + 0.5) * step_x}" cy="{top + (row + 0.5) * step_y}"'
        canvas.add(f'<circle {centre} r="10" fill="none" stroke="#222"/>')

    canvas.y = top + n_rows * step_y + LINE_HEIGHT + 4
    canvas.text(8, canvas.y, "Wrong in a cell:")
    x = 14 + width_of("Wrong in a cell:")
    for colour, label in _SHADES:
        canvas.add(f'<path d="M{x:.0f} {canvas.y - 4}h10" stroke="{colour}" stroke-width="10"/>')
        canvas.text(x + 14, canvas.y, label)
        x += 21 + width_of(label)
    canvas.y += LINE_HEIGHT
    return canvas.finish()

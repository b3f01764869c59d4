"""Heat maps: of a benchmark's grid of two axes, and of the pairs of hosts or ranks of a cluster."""

from collections.abc import Iterable
from typing import NamedTuple

from runner.report.roles import Role
from runner.report.rows import DEVICE, HOST, JOB, VARIANT, Key, Row, Section, group_by
from runner.report.svg import BOLD, width_of
from runner.report.tables import CELL_PADDING, LONG_WIDTH, Column, describe_change, filled, what_was_seen
from runner.report.winners import can_win, has_passed, is_within_noise, typical_row
from runner.results.credit import BEARING_ON_FIGURES, can_be_compared, warnings_with
from runner.results.series import Point
from runner.results.suspects import PairTable, pair_tables
from runner.textfiles import printable
from runner.units import format_figure, format_time

_LABELLED = 16  # a map of more columns has only colours
_PHONE_WIDTH = 356  # in pixels, within the page's margins
_DESKTOP_ROOM = 750  # for a map's columns, as wide as a phone's smaller font would make them
_RATES = ("busbw_gb_s", "tflops", "bandwidth_gb_s", "items_per_s")  # the first that all cells have is shown
_NEARLY_BEST = 0.9  # a cell with less of the best speed says how much slower it is
_MAX_GRID_MAPS = 12
_MAX_PAIR_MAPS = 8
_MAX_CELLS = 4096
_FEW_VARIANTS = 8  # which are better seen as curves
_STARS = {"best": "★ ", "tied": "☆ "}
_MAY_DIFFER = " The run does not tell whether these cells do the same work."

_Position = tuple[str, str]  # a cell's row and column


class Cell(NamedTuple):
    text: str = ""
    name: str = ""  # of its case, if it has one
    value: str = ""  # the text with its unit
    remarks: str = ""
    colour: str = ""
    kind: str = ""  # best, tied, failed or skipped

    @property
    def title(self) -> str:
        return f"{self.name}: {'; '.join(filter(None, [self.value, self.remarks]))}"


class HeatMap(NamedTuple):
    """A heat map, as the page lays it out."""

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

    @property
    def classes(self) -> str:
        """The classes for the CSS, by what the map has no room for.

        `turned` stands the columns' names upright, and `dense` leaves only colours in the cells. Each has a twin that
        holds on a phone alone.
        """
        if not self.is_labelled:
            return "turned dense"

        def width(texts: Iterable[str]) -> float:
            return min(BOLD * max(map(width_of, texts), default=0), LONG_WIDTH) + CELL_PADDING + 2

        names = [width([name]) for name in self.column_names]
        columns = zip(*self.rows, strict=True)
        cells = [width(word for cell in column for word in cell.text.split()) for column in columns]
        room = _PHONE_WIDTH - width([self.row_title, *self.row_names])
        needed = sum(map(max, names, cells))
        classes = {"turned": needed > _DESKTOP_ROOM, "phone-turned": needed > room, "phone-dense": sum(cells) > room}
        return " ".join(name for name, holds in classes.items() if holds)

    @staticmethod
    def look_of(name: str) -> str:
        """The class of a row's or a column's name, which wraps if it is long."""
        return "long" if BOLD * width_of(name) > LONG_WIDTH else ""

    @property
    def values(self) -> list[tuple[str, list[Column]]]:
        """A table for each row, with all that its cells' tooltips say."""
        tables = []
        for row_name, row in zip(self.row_names, self.rows, strict=True):
            cells = {name: cell for name, cell in zip(self.column_names, row, strict=True) if cell.name}
            columns = [
                Column(printable(self.column_title or "to"), list(map(printable, cells)), numeric=False),
                Column("value", [_STARS.get(cell.kind, "") + cell.value for cell in cells.values()]),
                Column("remarks", [printable(cell.remarks) for cell in cells.values()], numeric=False),
            ]
            if cells:
                tables.append(
                    (f"{self.row_title}={row_name}" if self.row_title else f"from {row_name}", filled(columns))
                )
        return tables


class _Colouring(NamedTuple):
    metric: str
    shared_axes: list[int] | None  # those in which rival cells agree; None if no cells are rivals
    legend: str


def _shade(share: float) -> str:
    """The colour for a speed as a share of the best. The scale is fixed, so a small difference looks small."""
    return f"hsl(24 90% {52 + 44 * min(share, 1):.0f}%)"


def _labels(rows: list[Row], key: Key) -> list[str]:
    """The labels of an axis, in rising order if all its values are numbers."""
    values = {row.labels[key]: row.result.axes[key.name] for row in rows if key in row.labels}
    numbers = {label: value for label, value in values.items() if isinstance(value, int | float)}
    return sorted(numbers, key=numbers.__getitem__) if len(numbers) == len(values) else list(values)


def _two_axes(section: Section, roles: dict[Key, Role]) -> tuple[Key, Key] | None:
    """Choose the axes for the rows and the columns, if the benchmark makes a grid.

    Choices come first, and the shorter axis runs across, which suits a phone.
    """
    axes = [key for key, role in roles.items() if role is not Role.SETTING]
    lengths = {key: len(_labels(section.rows, key)) for key in axes}
    axes = [key for key in axes if lengths[key] > (_FEW_VARIANTS if key == VARIANT else 1)]
    order = (Role.CHOICE, Role.UNKNOWN, Role.PROBLEM)
    axes.sort(key=lambda key: (order.index(roles[key]), -lengths[key]))
    if len(axes) < 2 or (len(axes) > 2 and roles[axes[0]] is Role.PROBLEM):
        return None
    down, across = sorted(axes[:2], key=lambda key: -lengths[key])
    return down, across


def _colouring(cells: dict[_Position, Row], axes: tuple[Key, Key], roles: dict[Key, Role]) -> _Colouring:
    """Decide what a grid shows, and which of its cells may be compared."""
    if any(row.result.method.get("interpreter") for row in cells.values()):
        legend = "Darker is longer. The times are from Triton's interpreter, so none is the best."
        return _Colouring("time_us", None, legend)
    axis_roles = [roles[key] for key in axes]
    if Role.CHOICE in axis_roles:  # the other axis may well be a size, as it is taken to be for the winners
        axis_roles = [Role.PROBLEM if role is Role.UNKNOWN else role for role in axis_roles]
    problem_axes = [index for index, role in enumerate(axis_roles) if role is Role.PROBLEM]
    caveat = _MAY_DIFFER if Role.UNKNOWN in axis_roles else ""
    if not problem_axes:
        return _Colouring("time_us", [], f"Darker is slower. ★ is the fastest.{caveat}")
    if len(problem_axes) == 1:
        name = axes[problem_axes[0]].name
        return _Colouring("time_us", problem_axes, f"Darker is slower. ★ is the fastest for each {name}.{caveat}")
    for rate in _RATES:
        if all(row.metrics.get(rate, 0) > 0 for row in cells.values() if has_passed(row)):
            return _Colouring(rate, [], "Darker is lower. ★ is the highest rate. The cells are different problems.")
    return _Colouring("time_us", None, "Darker is longer. The cells are different problems, so none is the best.")


def _speed(row: Row, metric: str) -> float:
    return 1 / row.metrics[metric] if metric == "time_us" else row.metrics[metric]


def _warnings(point: Point) -> list[str]:
    return list(map(what_was_seen, warnings_with(point.rounds, BEARING_ON_FIGURES).values()))


def _grid_cell(row: Row, name: str, metric: str, best: Row | None, has_rivals: bool) -> Cell:
    """A case's cell. `best` is the fastest of those that it can be held against."""
    if not has_passed(row):
        status = row.result.status if row.result.status != "ok" else "no time"
        return Cell(status, name, status, kind="failed" if row.result.failed else "skipped")
    shown = row.units[metric]
    text = shown.show(row.metrics[metric])
    value = text if metric == "time_us" else f"{text} {shown.unit}, {format_time(row.metrics['time_us'])}"
    remarks = _warnings(row.point)
    if best is None or not can_be_compared(row.point.rounds, best.point.rounds):
        return Cell(text, name, value, "; ".join(remarks), kind="skipped")
    kind, share = "", _speed(row, metric) / _speed(best, metric)
    if has_rivals and row is best:
        kind = "best"
    elif has_rivals and is_within_noise(row, best, metric):
        kind = "tied"
    elif has_rivals and metric == "time_us" and share < _NEARLY_BEST:
        remarks.insert(0, f"{describe_change(1 / share)} than ★")
    return Cell(text, name, value, "; ".join(remarks), _shade(share), kind)


def _grid_map(subject: str, rows: list[Row], axes: tuple[Key, Key], roles: dict[Key, Role]) -> HeatMap | None:
    """Draw one grid, or return None if it is too small, too sparse or too large, or if nothing passed."""
    down, across = axes
    cases = map(typical_row, group_by(rows, list(axes)).values())
    cells = {(row.labels[down], row.labels[across]): row for row in cases}
    row_names, column_names = _labels(rows, down), _labels(rows, across)
    size = len(row_names) * len(column_names)
    if min(len(row_names), len(column_names)) < 2 or not size / 2 < len(cells) <= _MAX_CELLS:
        return None
    metric, shared_axes, legend = _colouring(cells, axes, roles)

    def rival_group(position: _Position) -> tuple[str, ...]:
        return tuple(position[index] for index in shared_axes or ())

    if not any(map(has_passed, cells.values())):
        return None
    passed = sorted(
        (position for position in reversed(cells) if can_win(cells[position])),  # of equals the first wins
        key=lambda position: _speed(cells[position], metric),
    )
    bests = {rival_group(position): cells[position] for position in passed}  # the last of each is its fastest
    drawn = {
        position: _grid_cell(
            row, row.describe(list(axes)), metric, bests.get(rival_group(position)), shared_axes is not None
        )
        for position, row in cells.items()
    }
    if any(cell.kind == "tied" for cell in drawn.values()):
        legend += " ☆ is within noise of it."
    grid = [[drawn.get((name, column), Cell()) for column in column_names] for name in row_names]
    title = f"{subject}: {rows[0].units[metric].chart}, by {down.name} and {across.name}"
    return HeatMap(title, legend, row_names, column_names, grid, down.name, across.name)


def grid_maps(section: Section, roles: dict[Key, Role]) -> tuple[list[HeatMap], int]:
    """A map of a benchmark's grid for each value of its further axes, and the number of maps left out."""
    if not (axes := _two_axes(section, roles)):
        return [], 0
    rows = [row for row in section.rows if all(key in row.labels for key in axes)]
    groups = group_by(rows, [key for key in section.varied if key not in (*axes, JOB)])
    maps = []
    for name, group in groups.items():
        if grid := _grid_map(section.subject(name), group, axes, roles):
            maps.append(grid)
    if len(maps) > 1:
        maps = [grid._replace(legend=f"{grid.legend} Shades and stars hold within this map only.") for grid in maps]
    return maps[:_MAX_GRID_MAPS], len(maps[_MAX_GRID_MAPS:])


def _pair_map(table: PairTable, title: str) -> HeatMap:
    """Draw the rate from each host or rank to each other one, or the pair's time where there is no rate."""
    names = list(table.partners)
    rates = {}
    for source in names:
        for target in table.partners[source]:
            if rate := table.rate(source, target):
                rates[source, target] = rate
    passed = {pair for pair, point in table.points.items() if not point.result.failed}
    best_rate = max((rate for (a, b), rate in rates.items() if (a, b) in passed or (b, a) in passed), default=0.0)
    best_us = min((table.points[pair].metrics["time_us"] for pair in passed), default=0.0)

    def cell(source: str, target: str) -> Cell:
        point = table.partners[source].get(target)
        if point is None:
            return Cell()
        rate, time_us = rates.get((source, target)), point.metrics.get("time_us")
        text = value = format_time(time_us) if time_us else point.result.status
        if rate:
            text, value = format_figure(rate), f"{format_figure(rate)} GB/s"
        name = f"{source} to {target}"
        if point.result.failed:
            status = point.result.status
            return Cell(status, name, value, "" if value == status else status, kind="failed")
        share = 1.0
        if rate:
            share = rate / best_rate
        elif time_us:
            share = best_us / time_us
        remarks = [f"{describe_change(1 / share)} than the fastest pair"] if share < _NEARLY_BEST else []
        return Cell(text, name, value, "; ".join([*remarks, *_warnings(point)]), _shade(share))

    legend = "GB/s from the row to the column" if rates else "The time of each pair"
    rows = [[cell(source, target) for target in names] for source in names]
    return HeatMap(title, f"{legend}. Darker is slower.", names, names, rows)


def pair_maps(section: Section) -> list[HeatMap]:
    """The maps of a benchmark of pairs. Of too many, the last are kept, which are those of the largest sizes."""
    row_of_run = {row.run.id: row for row in section.rows if "pairs" in row.result.method}
    run_keys = [key for key in section.varied if not key.is_axis and key not in (HOST, DEVICE)]
    titled = []
    for row in row_of_run.values():
        for table in pair_tables(result for result in row.run.results if result.bench == section.name):
            titled.append((table, f"{table.name} {row.describe(run_keys)}".strip()))
    return [_pair_map(table, title) for table, title in titled[-_MAX_PAIR_MAPS:]]

"""A grid of two axes as a heat map.

A heat map, as the page lays it out.
"""

from typing import NamedTuple

from runner.metrics import METRICS
from runner.report.rows import JOB, VARIANT, Key, Row, Section
from runner.report.winners import Role, can_win, group_by, is_within_noise, typical
from runner.units import format_time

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


_RATES = ("busbw_gb_s", "tflops", "bandwidth_gb_s", "items_per_s")  # the first that all cells have is shown
_MAX_MAPS = 12
_MAX_CELLS = 4096
_FEW_VARIANTS = 8  # which are better seen as curves
_DOUBT = " The run does not tell whether these cells do the same work."

Place = tuple[str, str]  # a cell's row and column


def _labels(rows: list[Row], key: Key) -> list[str]:
    values = {row.labels[key]: row.result.axes[key.name] for row in rows if key in row.labels}
    numbers = {label: value for label, value in values.items() if isinstance(value, int | float)}
    return sorted(numbers, key=numbers.__getitem__) if len(numbers) == len(values) else list(values)


def _two_axes(section: Section, roles: dict[Key, Role]) -> tuple[Key, Key] | None:
    """For the rows and the columns. Choices come first, and the shorter axis runs across, which suits a phone."""
    axes = [key for key, role in roles.items() if role is not Role.SETTING]
    lengths = {key: len(_labels(section.rows, key)) for key in axes}
    axes = [key for key in axes if lengths[key] > (_FEW_VARIANTS if key == VARIANT else 1)]
    order = (Role.CHOICE, Role.UNKNOWN, Role.PROBLEM)
    axes.sort(key=lambda key: (order.index(roles[key]), -lengths[key]))
    if len(axes) < 2 or (len(axes) > 2 and roles[axes[0]] is Role.PROBLEM):
        return None
    down, across = sorted(axes[:2], key=lambda key: -lengths[key])
    return down, across


def _rules(cells: dict[Place, Row], axes: tuple[Key, Key], roles: dict[Key, Role]) -> tuple[str, list[int] | None, str]:
    """The metric to show; the axes in which rival cells agree, or None if no cells are rivals; and the legend."""
    if any(row.result.method.get("interpreter") for row in cells.values()):
        return "time_us", None, "Darker is longer. The times are from Triton's interpreter, so none is the best."
    found = [roles[key] for key in axes]
    if Role.CHOICE in found:  # the other axis may well be a size, as it is taken to be for the winners
        found = [Role.PROBLEM if role is Role.UNKNOWN else role for role in found]
    sizes = [index for index, role in enumerate(found) if role is Role.PROBLEM]
    doubt = _DOUBT if Role.UNKNOWN in found else ""
    if not sizes:
        return "time_us", [], f"Darker is slower. ★ is the fastest.{doubt}"
    if len(sizes) == 1:
        return "time_us", sizes, f"Darker is slower. ★ is the fastest for each {axes[sizes[0]].name}.{doubt}"
    for rate in _RATES:
        if all(row.metrics.get(rate, 0) > 0 for row in cells.values() if can_win(row)):
            return rate, [], "Darker is lower. ★ is the highest rate. The cells are different problems."
    return "time_us", None, "Darker is longer. The cells are different problems, so none is the best."


def _speed(row: Row, metric: str) -> float:
    return 1 / row.metrics[metric] if metric == "time_us" else row.metrics[metric]


def _cell(row: Row, name: str, metric: str, best: Row | None, is_contest: bool) -> Cell:
    if best is None or not can_win(row):
        status = row.result.status if row.result.status != "ok" else "no time"
        return Cell(status, f"{name}: {status}", kind="failed" if row.result.failed else "skipped")
    kind = ""
    if is_contest and row is best:
        kind = "best"
    elif is_contest and is_within_noise(row, best, metric):
        kind = "tied"
    time = "" if metric == "time_us" else f" {METRICS[metric].unit}, {format_time(row.metrics['time_us'])}"
    text = METRICS[metric].show(row.metrics[metric])
    return Cell(text, f"{name}: {text}{time}", shade(_speed(row, metric) / _speed(best, metric)), kind)


def _heat_map(subject: str, rows: list[Row], axes: tuple[Key, Key], roles: dict[Key, Role]) -> HeatMap | None:
    down, across = axes
    cases = map(typical, group_by(rows, list(axes)).values())
    cells = {(row.labels[down], row.labels[across]): row for row in cases}
    row_names, column_names = _labels(rows, down), _labels(rows, across)
    size = len(row_names) * len(column_names)
    if min(len(row_names), len(column_names)) < 2 or not size / 2 < len(cells) <= _MAX_CELLS:
        return None
    metric, shared, legend = _rules(cells, axes, roles)

    def contest(place: Place) -> tuple[str, ...]:
        return tuple(place[index] for index in shared or ())

    passed = sorted((place for place in cells if can_win(cells[place])), key=lambda at: _speed(cells[at], metric))
    if not passed:
        return None
    bests = {contest(place): cells[place] for place in passed}  # the last of each is its fastest
    drawn = {
        place: _cell(row, row.describe(list(axes)), metric, bests.get(contest(place)), shared is not None)
        for place, row in cells.items()
    }
    if any(cell.kind == "tied" for cell in drawn.values()):
        legend += " ☆ is within noise of it."
    grid = [[drawn.get((name, column), Cell()) for column in column_names] for name in row_names]
    title = f"{subject}: {METRICS[metric].chart}, by {down.name} and {across.name}"
    return HeatMap(title, legend, row_names, column_names, grid, down.name, across.name)


def grid_maps(section: Section, roles: dict[Key, Role]) -> tuple[list[HeatMap], int]:
    """A map for each value of the further axes, and the number of maps left out."""
    if not (axes := _two_axes(section, roles)):
        return [], 0
    rows = [row for row in section.rows if all(key in row.labels for key in axes)]
    groups = group_by(rows, [key for key in section.varied if key not in (*axes, JOB)])
    found = (_heat_map(section.subject(name), group, axes, roles) for name, group in groups.items())
    maps = [each for each in found if each]
    if len(maps) > 1:
        maps = [each._replace(legend=f"{each.legend} Shades and stars hold within this map only.") for each in maps]
    return maps[:_MAX_MAPS], len(maps[_MAX_MAPS:])

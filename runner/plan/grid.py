"""The grid of a benchmark: its axes, crossed into rows of values."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.axes import ALL_DEVICES, axis_values, follows_world_size, read_value, row_identity
from runner.config.benchmark import Benchmark
from runner.errors import BadValue
from runner.redaction import REDACTED, redact_text, redact_variables
from runner.units import AxisValue

_MAX_STEP = 2**63 - 1  # MLflow's steps are int64

Cell = tuple[AxisValue | None, str]  # a value and its label
GridRow = dict[str, Cell]


@dataclass(frozen=True)
class Grid:
    """All combinations of the values of the axes. Axes that vary together, as in `points`, share a dimension."""

    names: list[str]  # in the order in which a case's name lists them
    x: str | None
    dimensions: list[list[GridRow]]  # outermost first

    def rows(self) -> Iterator[GridRow]:
        for parts in itertools.product(*self.dimensions):
            yield {name: cell for part in parts for name, cell in part.items()}


def _env_cells(name: str, values: tuple[str | None, ...]) -> list[Cell]:
    """Make the cells of an axis under `env`. Cases show them, so a secret stands as its place in the list."""
    cells: list[Cell] = []
    for index, value in enumerate(values):
        if value is None:
            cells.append((None, "unset"))
        else:
            is_secret = redact_variables({name: value})[name] != value
            label = f"{REDACTED}{index}" if is_secret else value
            cells.append((label, label))
    return cells


def without_secrets(row: GridRow, index: int) -> GridRow:
    """Replace each label that holds a secret, since labels go into the names of cases and of their files."""
    return {
        name: (value, label if redact_text(label) == label else f"{REDACTED}{index}")
        for name, (value, label) in row.items()
    }


def env_of(benchmark: Benchmark, row: GridRow) -> dict[str, str | None]:
    """Return the environment variables of a row's case, with their real values."""
    return {
        name: value[_env_cells(name, value).index(row[name])] if isinstance(value, tuple) else value
        for name, value in benchmark.env.items()
    }


def is_step(cell: Cell) -> bool:
    """Whether a value can be a step of a curve."""
    return type(cell[0]) is int and 0 <= cell[0] <= _MAX_STEP


def _resolve_all(name: str, cell: Cell, all_devices: int) -> Cell:
    """Turn `world_size=all` into the number of devices."""
    if name == "world_size" and cell[0] == ALL_DEVICES:
        return all_devices, str(all_devices)
    return cell


def _point_rows(benchmark: Benchmark, all_devices: int) -> list[GridRow]:
    """Make a row of each distinct entry of `points`."""
    keys = benchmark.active_keys
    distinct: dict[object, dict[str, Any]] = {}
    for point in benchmark.points:
        distinct.setdefault(row_identity(point, keys), point)
    return [
        {name: _resolve_all(name, read_value(name, value, keys), all_devices) for name, value in point.items()}
        for point in distinct.values()
    ]


def _cross_with_dependent(
    rows: list[GridRow], dependent: dict[str, Any], benchmark: Benchmark, device_type: str
) -> Iterator[GridRow]:
    """Cross each row with the axes whose ranges depend on its `world_size`."""
    keys = benchmark.active_keys
    for row in rows:
        ranks = int(str(row["world_size"][0]))
        try:
            values = [axis_values(name, spec, device_type, keys, ranks) for name, spec in dependent.items()]
        except BadValue as error:
            raise BadValue(f"{error} (with world_size={ranks})", ("axes", next(iter(dependent)))) from None
        for cells in itertools.product(*values):
            yield {**row, **dict(zip(dependent, cells, strict=True))}


def _dimensions(benchmark: Benchmark, device_type: str, all_devices: int) -> list[list[GridRow]]:
    """List the dimensions in the order of the config: `axes`, then `points`, then `env`."""
    dependent = {name: spec for name, spec in benchmark.axes.items() if follows_world_size(spec)}
    for name in dependent:
        if name == "world_size" or "world_size" not in benchmark.axis_names:
            raise BadValue("a range can use `world_size` only beside an axis of that name", ("axes", name))

    dimensions: list[list[GridRow]] = []
    for name, spec in benchmark.axes.items():
        if name not in dependent:
            cells = axis_values(name, spec, device_type, benchmark.active_keys)
            dimensions.append([{name: _resolve_all(name, cell, all_devices)} for cell in cells])
    if benchmark.points:
        dimensions.append(_point_rows(benchmark, all_devices))
    for index, rows in enumerate(dimensions):
        if dependent and "world_size" in rows[0]:
            dimensions[index] = list(_cross_with_dependent(rows, dependent, benchmark, device_type))
    dimensions = [[without_secrets(row, index) for index, row in enumerate(rows)] for rows in dimensions]
    for name, values in benchmark.env_axes.items():
        dimensions.append([{name: cell} for cell in _env_cells(name, values)])
    return dimensions


def _choose_x(benchmark: Benchmark, names: list[str], dimensions: list[list[GridRow]]) -> str | None:
    """Choose the axis that curves run along."""
    candidates: set[str] = set()
    for rows in dimensions:
        candidates.update(name for name in rows[0] if all(is_step(row[name]) for row in rows))
    if benchmark.x is not None and benchmark.x not in candidates:
        raise BadValue(f"curves run along whole numbers from 0 up, and the axis '{benchmark.x}' has others", ("x",))
    return benchmark.x or next((name for name in (benchmark.default_x, *names) if name in candidates), None)


def build_grid(benchmark: Benchmark, device_type: str, all_devices: int) -> Grid:
    """Cross a benchmark's axes. `all_devices` is what `world_size=all` means."""
    dimensions = _dimensions(benchmark, device_type, all_devices)
    keys, axis_names = benchmark.active_keys, benchmark.axis_names
    names = [name for name in keys if name in axis_names] + [name for name in axis_names if name not in keys]
    x = _choose_x(benchmark, names, dimensions)

    # What needs new processes changes slowest, and x fastest, so that groups last and each series ends early.
    needs_new_processes = {"world_size", "backend", *benchmark.env_axes}
    dimensions.sort(key=lambda rows: (x in rows[0], needs_new_processes.isdisjoint(rows[0])))
    return Grid(names, x, dimensions)

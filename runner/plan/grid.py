"""A benchmark's axes, crossed into rows of values."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.fields import ALL_DEVICES, axis_values, follows_world_size, read_value, row_identity
from runner.errors import BadValue
from runner.redaction import REDACTED, redact_text, redact_variables
from runner.units import AxisValue

Cell = tuple[AxisValue | None, str]  # a value and its label
GridRow = dict[str, Cell]
_MAX_STEP = 2**63 - 1  # MLflow's steps are int64


@dataclass(frozen=True)
class Grid:
    names: list[str]  # in the order in which a case's name lists them
    x: str | None
    dimensions: list[list[GridRow]]  # outermost first

    def rows(self) -> Iterator[GridRow]:
        for parts in itertools.product(*self.dimensions):
            yield {name: cell for part in parts for name, cell in part.items()}


def _env_cells(name: str, values: tuple[str | None, ...]) -> list[Cell]:
    """Cases show these, so a secret stands as its place in the list."""
    cells: list[Cell] = []
    for index, value in enumerate(values):
        shown = redact_variables({name: value})[name]
        label = "unset" if value is None else value if shown == value else f"{REDACTED}{index}"
        cells.append((None if value is None else label, label))
    return cells


def _without_secrets(row: GridRow, index: int) -> GridRow:
    """The same for the label of an axis, which goes into the names of cases and of their files."""
    return {
        name: (value, label if redact_text(label) == label else f"{REDACTED}{index}")
        for name, (value, label) in row.items()
    }


def env_of(benchmark: Benchmark, row: GridRow) -> dict[str, str | None]:
    return {
        name: value[_env_cells(name, value).index(row[name])] if isinstance(value, tuple) else value
        for name, value in benchmark.env.items()
    }


def _is_step(cell: Cell) -> bool:
    return type(cell[0]) is int and 0 <= cell[0] <= _MAX_STEP


def build_grid(benchmark: Benchmark, device_type: str, all_devices: int) -> Grid:
    keys = benchmark.active_keys

    def counted(name: str, cell: Cell) -> Cell:
        return (all_devices, str(all_devices)) if (name, cell[0]) == ("world_size", ALL_DEVICES) else cell

    has_world = "world_size" in benchmark.axis_names
    following = {name: spec for name, spec in benchmark.axes.items() if follows_world_size(spec)}
    for name in following:
        if name == "world_size" or not has_world:
            raise BadValue("a range can use `world_size` only beside an axis of that name", ("axes", name))

    def with_following(row: GridRow) -> Iterator[GridRow]:
        ranks = int(str(row["world_size"][0]))
        try:
            values = [axis_values(name, spec, device_type, keys, ranks) for name, spec in following.items()]
        except BadValue as error:
            raise BadValue(f"{error} (with world_size={ranks})", ("axes", next(iter(following)))) from None
        return ({**row, **dict(zip(following, cells, strict=True))} for cells in itertools.product(*values))

    dimensions: list[list[GridRow]] = [
        [{name: counted(name, value)} for value in axis_values(name, spec, device_type, keys)]
        for name, spec in benchmark.axes.items()
        if name not in following
    ]
    if benchmark.points:
        distinct: dict[object, dict[str, Any]] = {}
        for point in benchmark.points:
            distinct.setdefault(row_identity(point, keys), point)
        dimensions.append(
            [
                {name: counted(name, read_value(name, value, keys)) for name, value in point.items()}
                for point in distinct.values()
            ]
        )
    if following:
        dimensions = [
            [whole for row in rows for whole in with_following(row)] if "world_size" in rows[0] else rows
            for rows in dimensions
        ]
    dimensions = [[_without_secrets(row, index) for index, row in enumerate(rows)] for rows in dimensions]
    environment = benchmark.env_axes
    dimensions += [[{name: cell} for cell in _env_cells(name, values)] for name, values in environment.items()]

    names = benchmark.axis_names
    names = [name for name in keys if name in names] + [name for name in names if name not in keys]
    whole = {name for rows in dimensions for name in rows[0] if all(_is_step(row[name]) for row in rows)}
    if benchmark.x is not None and benchmark.x not in whole:
        raise BadValue(f"curves run along whole numbers from 0 up, and the axis '{benchmark.x}' has others", ("x",))
    x = benchmark.x or next((name for name in (benchmark.default_x, *names) if name in whole), None)

    # What needs new processes changes slowest, and x fastest, so that groups last and each series ends early.
    dimensions.sort(key=lambda rows: (x in rows[0], not rows[0].keys() & {"world_size", "backend", *environment}))
    return Grid(names, x, dimensions)

"""A benchmark's axes, crossed into rows of values."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from runner.config.axes import ALL_DEVICES, COLLECTIVE_AXES, axis_values, read_value
from runner.config.rules import env_axes, point_names
from runner.config.schema import Benchmark
from runner.errors import BadValue
from runner.redaction import REDACTED, redact_variables
from runner.units import Scalar

Cell = tuple[Scalar | None, str]  # a value and its label
Row = dict[str, Cell]
_MAX_STEP = 2**63 - 1  # MLflow's steps are int64


@dataclass(frozen=True)
class Grid:
    names: list[str]  # in the order in which a case's name lists them
    x: str | None
    dimensions: list[list[Row]]  # outermost first

    def rows(self) -> Iterator[Row]:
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


def env_of(benchmark: Benchmark, row: Row) -> dict[str, str | None]:
    return {
        name: value[_env_cells(name, value).index(row[name])] if isinstance(value, tuple) else value
        for name, value in benchmark.env.items()
    }


def _is_step(cell: Cell) -> bool:
    return type(cell[0]) is int and 0 <= cell[0] <= _MAX_STEP


def build_grid(benchmark: Benchmark, device_type: str, all_devices: int) -> Grid:
    collective = benchmark.kind == "collective"

    def counted(name: str, cell: Cell) -> Cell:
        return (all_devices, str(all_devices)) if (name, cell[0]) == ("world_size", ALL_DEVICES) else cell

    dimensions: list[list[Row]] = [
        [{name: counted(name, value)} for value in axis_values(name, spec, device_type, collective)]
        for name, spec in benchmark.axes.items()
    ]
    if benchmark.points:
        dimensions.append(
            [
                {name: counted(name, read_value(name, value, collective)) for name, value in point.items()}
                for point in benchmark.points
            ]
        )
    environment = env_axes(benchmark)
    dimensions += [[{name: cell} for cell in _env_cells(name, values)] for name, values in environment.items()]

    names = [*benchmark.axes, *point_names(benchmark), *environment]
    if collective:
        names = [name for name in COLLECTIVE_AXES if name in names] + [n for n in names if n not in COLLECTIVE_AXES]
    whole = {name for rows in dimensions for name in rows[0] if all(_is_step(row[name]) for row in rows)}
    if benchmark.x is not None and benchmark.x not in whole:
        raise BadValue(f"curves run along whole numbers, and the axis '{benchmark.x}' has other values", ("x",))
    preferred = ["size"] if collective else []
    x = benchmark.x or next((name for name in (*preferred, *names) if name in whole), None)

    # What needs new processes changes slowest, and x fastest, so that groups last and each series ends early.
    dimensions.sort(key=lambda rows: (x in rows[0], not rows[0].keys() & {"world_size", "backend", *environment}))
    return Grid(names, x, dimensions)

"""The one case of the benchmark that runs beside a collective."""

from collections.abc import Mapping
from typing import Any

from runner.config.benchmark import Benchmark
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue
from runner.expressions import Scope
from runner.plan.grid import build_grid
from runner.plan.shapes import derive_names


def companion_names(companion: Benchmark, names: Mapping[str, Any]) -> dict[str, Any]:
    """`names` are the collective's. They choose among the values of an axis that both have."""
    grid, machine = build_grid(companion, names["device_type"], 1), ("device_type", "sm_count")
    cases = []
    for row in grid.rows():
        values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, (value, _) in row.items()}
        own = derive_names(companion, {**values, "variant": None, **{name: names[name] for name in machine}})
        if companion.where is None or Scope({"device_name": "", "hosts": 1, **own}).holds(companion.where):
            cases.append(own)
    varied = [name for name in grid.names if any(case[name] != cases[0][name] for case in cases)]
    cases = [case for case in cases if all(names.get(name, case[name]) == case[name] for name in varied)]
    if len(cases) != 1:
        cure = f" Give it one value of {', '.join(varied)}, or give the collective that axis too" if varied else ""
        raise BadValue(f"the benchmark beside it must have one case, and has {len(cases)}.{cure}", ("beside",))
    return cases[0]

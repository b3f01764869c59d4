"""The jobs that a host has from its own command, and finding in them the cases that the first host names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.errors import BadValue, ClusterError
from runner.execute.host import Startup
from runner.execute.orders import Orders
from runner.execute.runtime import Runtime
from runner.expressions import Scope
from runner.plan.case import Values
from runner.plan.grid import GridRow, build_grid, env_of
from runner.plan.planner import backend_of
from runner.plan.shapes import derive_names
from runner.protocol import CaseName, Join, Pass, Place, Task
from runner.redaction import redact
from runner.trees import Tree

_Dimension = tuple[list[str], dict[str, GridRow | None]]  # its axes, and its rows by their redacted values


def not_named(what: str) -> ClusterError:
    return ClusterError(f"a message asked for {what} that this host's own command does not name. It was not obeyed")


def _identity(axes: Sequence[str], values: Mapping[str, Any]) -> str:
    return json.dumps([redact(values.get(axis)) for axis in axes])


def _dimensions(benchmark: Benchmark, device_type: str, pool_size: int) -> list[_Dimension]:
    dimensions = []
    for rows in build_grid(benchmark, device_type, pool_size).dimensions:
        axes = list(rows[0])
        known: dict[str, GridRow | None] = {}
        for row in rows:
            values = {axis: value for axis, (value, _) in row.items()}
            earlier = known.setdefault(identity := _identity(axes, values), row)
            if earlier and any(earlier[axis][0] != values[axis] for axis in axes):
                known[identity] = None
        dimensions.append((axes, known))
    return dimensions


@dataclass(frozen=True)
class OwnCase:
    """A case, all of whose code, values and variables are this host's own."""

    orders: Orders
    values: Values
    env: dict[str, str | None]
    backend: str | None

    def join(self, place: Place, first_host: str) -> Join:
        devices = self.orders.benchmark.device
        is_allowed = (place.device == "cpu") == (self.values["device_type"] == "cpu") and (
            not isinstance(devices, tuple) or place.shown_device in devices
        )
        if not is_allowed or place.world_size != self.values.get("world_size", 1) or place.rank >= place.world_size:
            raise not_named("a device or a world size")
        return self.orders.join(place, self.backend, first_host)

    def task(self, work: Pass, started_for: "OwnCase") -> Task:
        benchmark = self.orders.benchmark
        if self._process != started_for._process:
            raise not_named("a case in the worker of another")
        asked = {"time": True, "counters": benchmark.counters, "trace": benchmark.trace}
        if not all(asked[name] for name in work.passes) or (
            work.window is not None and not benchmark.measure.duration_s
        ):
            raise not_named("a pass")
        if benchmark.measure.batch and work.batch not in (None, benchmark.measure.batch):
            work = work.model_copy(update={"batch": benchmark.measure.batch})
        return self.orders.task(None, self.values, work)

    @property
    def _process(self) -> tuple[object, ...]:
        benchmark, place = self.orders.benchmark, (self.values["device_type"], self.values.get("world_size", 1))
        return (self.env, self.backend, benchmark.runtime, benchmark.threads, self.orders.config.profile, *place)


class OwnJobs:
    def __init__(self, configs: Sequence[Config]) -> None:
        self._jobs: dict[int, tuple[Config, Tree | None]] = {number: (one, None) for number, one in enumerate(configs)}
        self._grid: tuple[object, list[_Dimension]] = (None, [])  # the last one, since cases come in order
        self._orders: dict[int, Orders] = {}

    def add(self, number: int, config: Config, tree: Tree | None) -> None:
        self._jobs[number] = (config, tree)

    def _orders_of(self, name: CaseName) -> Orders:
        try:
            config, tree = self._jobs[name.job]
            whole = config.bench[name.bench]
            benchmark = whole if name.variant is None else whole.variants[name.variant]
        except KeyError:
            raise not_named("a benchmark") from None
        return self._orders.setdefault(id(benchmark), Orders(config, benchmark, tree))

    def probe(self, name: CaseName) -> Startup:
        """A worker that only describes the machine."""
        runtime = Runtime.of(self._orders_of(name).benchmark)
        return Startup(env=runtime.env, python=runtime.python)

    def _row(self, benchmark: Benchmark, name: CaseName) -> GridRow:
        if self._grid[0] != (key := (id(benchmark), name.device_type, name.pool_size)):
            self._grid = (key, _dimensions(benchmark, name.device_type, name.pool_size))
        row: GridRow = {}
        for axes, known in self._grid[1]:
            if (identity := _identity(axes, name.values or {})) not in known:
                raise not_named(f"a value of {', '.join(axes)}")
            if not (cells := known[identity]):
                raise ClusterError(f"values of {', '.join(axes)} differ only in a secret. Put the secret under `env`")
            row |= cells
        return row

    def case(self, name: CaseName) -> OwnCase:
        orders = self._orders_of(name)
        benchmark, is_gpu = orders.benchmark, name.device_type == "cuda"
        if benchmark.device not in ("auto", "all") and (benchmark.device != "cpu") != is_gpu:
            raise not_named("a device")
        if name.values is None or (name.variant is None and benchmark.variants):
            raise not_named("a benchmark")
        try:
            row = self._row(benchmark, name)
            values: Values = {axis: value for axis, (value, _) in row.items()}
            values.update(variant=name.variant, device_type=name.device_type, sm_count=name.sm_count)
            if benchmark.pairing and name.pair_size:
                values["world_size"] = name.pair_size
            names = derive_names(benchmark, values)
            place = {"device_name": name.device_name, "hosts": name.hosts}
            where = None if benchmark.pairing else benchmark.where  # a pair that is tested again was not held to it
            if where is not None and not Scope(place | names).holds(where):
                raise not_named("a case")
        except BadValue:
            raise not_named("a case") from None
        return OwnCase(orders, values, env_of(benchmark, row), backend_of(benchmark, names))

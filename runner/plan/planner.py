"""From a job to its cases. This alone decides what is skipped."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from runner.config.axes import COLLECTIVE_DEFAULTS, applies, read_value
from runner.config.resolve import Job, variants_of
from runner.config.rules import count_cases
from runner.config.schema import Benchmark
from runner.errors import BadValue, ConfigError
from runner.expressions import NeedsData, Scope, names_in
from runner.plan.case import Case, Seat, Values
from runner.plan.collective import buffer_bytes, describe_collective, why_not
from runner.plan.grid import Grid, Row, build_grid, env_of
from runner.plan.kernels import check_launch, kernel_source
from runner.plan.placement import Pool, pool_for
from runner.plan.shapes import derive_names, describe_tensors, evaluate_work
from runner.protocol import KernelSource, Machine, Signature
from runner.results.records import case_name

DEFAULT_CAPABILITY = 90  # what kernels are compiled for where there is no GPU
_ALWAYS_SHOWN = ("world_size", "size", "dtype")
_REHEARSED_CASES = 50
_MAX_REHEARSED_VALUES = 20_000

# Both are handed in, because a worker has to be asked. The machines can depend on a benchmark's `env`.
Survey = Callable[[Benchmark], Sequence[Machine]]
Inspect = Callable[[KernelSource], Signature | None]


class _Planner:
    """Plans one variant of one benchmark."""

    def __init__(self, job: Job, bench: str, variant: str | None, pool: Pool, inspect: Inspect) -> None:
        variants = variants_of(job.config.bench[bench])
        self.job = job
        self.bench = bench
        self.variant = variant
        self.benchmark = variants[variant]
        self.baseline = next(iter(variants)) if len(variants) > 1 else None
        self.pool = pool
        self.inspect = inspect
        self.collective = self.benchmark.kind == "collective"
        self.defaults: dict[str, object] = dict(COLLECTIVE_DEFAULTS)
        with suppress(BadValue):  # no op of its own, or several
            self.defaults["op"] = read_value("op", self.benchmark.op, True).value
        self._compiled_in = sorted(names_in([self.benchmark.template, self.benchmark.defines]))
        self._signatures: dict[tuple[object, ...], Signature | None] = {}
        self._seatings: dict[int, list[tuple[tuple[Seat, ...], str | None]]] = {}

    def _shown(self, name: str, row: Row) -> bool:
        if not self.collective:
            return True
        differs = name not in self.defaults or row[name][0] != self.defaults[name]
        return applies(name, str(row["op"][0])) and (name in _ALWAYS_SHOWN or name in self.job.swept or differs)

    def cases(self, grid: Grid) -> Iterator[Case]:
        extra: Row = {} if self.variant is None else {"variant": (self.variant, self.variant)}
        for name, value in self.job.swept.items():
            if name not in (*grid.names, "variant", "bench", "suite"):
                extra[name] = (
                    value,
                    "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value),
                )
        for row in grid.rows():
            shown = {name: row[name] for name in grid.names if self._shown(name, row)} | extra
            labels = {name: label for name, (_, label) in shown.items()}
            try:
                yield from self._place(row, shown, labels, grid.x if grid.x in shown else None)
            except BadValue as error:
                raise BadValue(f"{error} (in {case_name(self.bench, labels)})", error.key) from None

    def _place(self, row: Row, shown: Row, labels: dict[str, str], x: str | None) -> Iterator[Case]:
        benchmark, pool = self.benchmark, self.pool
        ranks: Any = row["world_size"][0] if "world_size" in row else 1
        if ranks not in self._seatings:
            self._seatings[ranks] = pool.seatings(ranks)
        if x is None and self.collective:
            x = "world_size"  # a barrier has no size
        for seats, skip in self._seatings[ranks]:
            values: Values = {name: value for name, (value, _) in row.items()}
            values.update(variant=self.variant, device_type=pool.device_type, sm_count=pool.sm_count(seats[0]))
            names = _at(("let",), derive_names, benchmark, values)
            if benchmark.where is not None and not _at(("where",), _holds, benchmark.where, names):
                continue
            backend = self._backend(row)
            problem = self._examine(names, seats, backend)
            yield Case(
                name=case_name(self.bench, labels),
                bench=self.bench,
                benchmark=benchmark,
                axes={name: str(value) if isinstance(value, str) else value for name, (value, _) in shown.items()},
                labels=labels,
                values=values,
                x=x,
                baseline=self.baseline,
                seats=seats,
                backend=backend,
                env=env_of(benchmark, row),
                skip=skip or problem,
            )

    def _backend(self, row: Row) -> str | None:
        if "world_size" not in row:
            return None
        chosen = str(row["backend"][0]) if self.collective else "auto"
        return chosen if chosen != "auto" else "nccl" if self.pool.device_type == "cuda" else "gloo"

    def _examine(self, names: dict[str, Any], seats: tuple[Seat, ...], backend: str | None) -> str | None:
        """Raise for what is wrong anywhere, and give the reason for what only cannot run here."""
        benchmark, gpu = self.benchmark, self.pool.gpus.get(seats[0])
        capability = gpu.capability if gpu else DEFAULT_CAPABILITY
        problem = None
        if self.collective:
            collective = describe_collective(benchmark, names)
            needed, problem = buffer_bytes(collective), why_not(collective, str(backend), bool(gpu), capability)
        else:
            needed = self._examine_kernel(names, capability)
        if backend == "nccl":
            absent = (machine.missing["nccl"] for machine in self.pool.machines if "nccl" in machine.missing)
            problem = (next(absent, None) if gpu else "nccl needs GPUs") or problem
            if self.job.config.profile.mode == "ncu" and names["world_size"] > 1 and gpu:
                raise BadValue(
                    "ncu replays kernels one at a time, so NCCL on several ranks would hang. Use profile=nsys"
                )
        return problem or self._too_large(needed, seats)

    def _examine_kernel(self, names: dict[str, Any], capability: int) -> int:
        benchmark = self.benchmark
        tensors = describe_tensors(benchmark, names)
        scope = Scope({**names, **tensors})
        with suppress(NeedsData):
            evaluate_work(benchmark, scope)
        if benchmark.kind != "python":
            check_launch(benchmark, scope, self._signature(scope, capability) if benchmark.kind == "cuda" else None)
        return sum(tensor.nbytes for tensor in tensors.values())

    def _signature(self, scope: Scope, capability: int) -> Signature | None:
        key = (capability, *(repr(scope.names.get(name)) for name in self._compiled_in))
        if key not in self._signatures:
            self._signatures[key] = self.inspect(kernel_source(self.benchmark, scope.names, capability))
        return self._signatures[key]

    def _too_large(self, needed: int, seats: tuple[Seat, ...]) -> str | None:
        sharing = Counter(seat.host for seat in seats) if len(seats) > 1 else {seats[0].host: 1}
        for seat in dict.fromkeys(seats):
            gpu = self.pool.gpus.get(seat)
            total = needed if gpu else needed * sharing[seat.host]
            available = (gpu or self.pool.machines[seat.machine]).memory_bytes
            if total > available:
                return f"its tensors need {total / 2**30:,.1f} GiB, and {seat.device} has {available / 2**30:,.1f} GiB"
        return None


def _holds(condition: Any, names: Mapping[str, Any]) -> bool:
    found = Scope(names).evaluate(condition)
    return all(found) if isinstance(found, list) else bool(found)


def _at(key: tuple[str, ...], function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BadValue as error:
        raise BadValue(str(error), key) from None


def _plan_variant(
    job: Job, bench: str, variant: str | None, machines: Sequence[Machine], inspect: Inspect, interpreted: bool
) -> Iterator[Case]:
    benchmark = variants_of(job.config.bench[bench])[variant]
    try:
        pool = pool_for(benchmark, machines, interpreted)
        yield from _Planner(job, bench, variant, pool, inspect).cases(
            build_grid(benchmark, pool.device_type, pool.size)
        )
    except BadValue as error:
        raise ConfigError(job.origins.explain_in(bench, variant, error.key, str(error))) from None


def plan_job(job: Job, survey: Survey, inspect: Inspect, environ: Mapping[str, str]) -> list[Case]:
    cases: dict[tuple[str, str, str], Case] = {}
    for bench, whole in job.config.bench.items():
        for variant, benchmark in variants_of(whole).items():
            interpreted = {**environ, **benchmark.env}.get("TRITON_INTERPRET") == "1"
            planned = _plan_variant(job, bench, variant, survey(benchmark), inspect, interpreted)
            # An axis that means nothing to an op would otherwise repeat its cases.
            for case in sorted(planned, key=lambda case: (case.seats[0].machine, len(case.device), case.device)):
                cases.setdefault((case.name, case.host, case.device), case)
    return list(cases.values())


def rehearse(job: Job) -> None:
    """Plan the first cases of each benchmark that needs no fact of the machine, so most mistakes show at once."""
    anywhere = [Machine(host="", cores=1, memory_bytes=0)]
    for bench, whole in job.config.bench.items():
        for variant, benchmark in variants_of(whole).items():
            text = benchmark.model_dump_json(exclude={"variants", "require"})
            needs_machine = any(word in text for word in ("device_type", "sm_count", '"all"', "cuda:"))
            if not needs_machine and count_cases(benchmark) <= _MAX_REHEARSED_VALUES:
                planned = _plan_variant(job, bench, variant, anywhere, lambda _: None, interpreted=False)
                list(itertools.islice(planned, _REHEARSED_CASES))

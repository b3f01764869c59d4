"""From a job to its cases. This alone decides what is skipped.

Which case of the first variant each case's speed-up is over.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from runner.config.benchmark import PLACE_NAMES, Benchmark
from runner.config.merge import Job, variants_of
from runner.config.validate import count_cases
from runner.errors import BadValue, ConfigError
from runner.expressions import Scope
from runner.plan.case import Case, Values
from runner.plan.grid import Grid, GridRow, build_grid, env_of
from runner.plan.kind import Examination, Site, kind_of
from runner.plan.placement import NO_GPU, Pool, Slot, UnitPair, host_numbers, pairs_of, place_names, pool_for
from runner.plan.shapes import derive_names
from runner.protocol import Machine, Signature, Source
from runner.redaction import REDACTED
from runner.results.records import case_name


def _key(case: Case, axes: Sequence[str]) -> tuple[object, ...]:
    return case.host, case.device, *((axis, repr(case.axes.get(axis))) for axis in axes)


def with_baselines(cases: list[Case]) -> list[Case]:
    """`cases` are those of one benchmark. An axis that the first variant lacks, such as a tile size, is left out."""
    firsts = [case for case in cases if case.axes["variant"] == case.baseline]
    keys = firsts[0].benchmark.active_keys if firsts else {}
    apart = (name for name, key in keys.items() if key.tells_variants_apart)
    left_out = {"variant", *(name for name in apart if len({case.axes.get(name) for case in firsts}) == 1)}
    outlines, names = dict[tuple[str, ...], None](), {}
    for case in firsts:
        axes = tuple(axis for axis in case.axes if axis not in left_out)
        outlines[axes], names[_key(case, axes)] = None, case.name
    longest_first = sorted(outlines, key=len, reverse=True)
    return [
        replace(case, baseline_case=next(filter(None, (names.get(_key(case, axes)) for axes in longest_first)), None))
        for case in cases
    ]


DEFAULT_CAPABILITY = 90  # what kernels are compiled for where there is no GPU
_REHEARSED_CASES = 50
_MAX_REHEARSED_VALUES = 20_000

# Both are handed in, because a worker has to be asked. The machines can depend on a benchmark's `env`.
Survey = Callable[[Benchmark], Sequence[Machine]]
Inspect = Callable[[Source], Signature | None]


class _Seating(NamedTuple):
    """Where cases run, and all that follows from that alone. A plan may have a million cases, but few of these."""

    slots: tuple[Slot, ...]
    skip: str | None
    pair: UnitPair | None
    on_gpu: bool
    capability: int
    sm_count: int
    device_name: str
    hosts: tuple[int, ...]
    room_bytes: int  # the most that each rank's tensors may need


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
        self.kind = kind_of(self.benchmark)
        self._unshown = {
            name: value for name, value in self.benchmark.unshown_values().items() if name not in job.swept
        }
        self._is_compiled = self.kind.is_compiled(self.benchmark)
        self._compiled_in = sorted(self.kind.compiled_names(self.benchmark))
        self._signatures: dict[tuple[object, ...], Signature | None] = {}
        self._seatings: dict[int, list[_Seating]] = {}

    def _shown(self, names: list[str], row: GridRow) -> GridRow:
        """The axes that the case's name has."""
        values, unshown = {name: value for name, (value, _) in row.items()}, self._unshown
        return {
            name: row[name]
            for name in names
            if self.benchmark.uses_axis(name, values) and (name not in unshown or values[name] != unshown[name])
        }

    def cases(self, grid: Grid) -> Iterator[Case]:
        extra: GridRow = {} if self.variant is None else {"variant": (self.variant, self.variant)}
        for name, value in self.job.swept.items():
            if name not in (*grid.names, "variant", "bench", "suite"):
                extra[name] = (
                    value,
                    "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value),
                )
        for row in grid.rows():
            shown = self._shown(grid.names, row) | extra
            labels = {name: label for name, (_, label) in shown.items()}
            try:
                yield from self._place(row, shown, labels, grid.x if grid.x in shown else self.benchmark.fallback_x)
            except BadValue as error:
                raise BadValue(f"{error} (in {case_name(self.bench, labels)})", error.key) from None

    def _seating(self, slots: tuple[Slot, ...], skip: str | None, pair: UnitPair | None = None) -> _Seating:
        pool, first = self.pool, slots[0]
        gpu = pool.gpus.get(first)
        return _Seating(
            slots=slots,
            skip=skip,
            pair=pair,
            on_gpu=gpu is not None,
            capability=gpu.capability if gpu else DEFAULT_CAPABILITY,
            sm_count=pool.sm_count(first),
            device_name=pool.name_of(first),
            hosts=host_numbers(slots),
            room_bytes=min(available // ranks for _, available, ranks in pool.memories(slots)),
        )

    def _seatings_of(self, ranks: int) -> Iterator[_Seating]:
        for slots, skip in self.pool.seatings(ranks):
            if skip or not (pairing := self.benchmark.pairing):
                yield self._seating(slots, skip)
            elif pairs := pairs_of(slots, pairing):
                yield from (self._seating(pair.slots, None, pair) for pair in pairs)
            else:
                yield self._seating(slots, f"pairs need two {pairing.units}, and the case has one")

    def _seated(self, row: GridRow) -> Iterator[tuple[_Seating, Values, dict[str, Any]]]:
        """Each way to run a row that `where` leaves, with its values and all its names."""
        benchmark, pool = self.benchmark, self.pool
        ranks: Any = row["world_size"][0] if "world_size" in row else 1
        if ranks not in self._seatings:
            self._seatings[ranks] = list(self._seatings_of(ranks))
        for seating in self._seatings[ranks]:
            slots = seating.slots
            values: Values = {name: value for name, (value, _) in row.items()}
            values.update(variant=self.variant, device_type=pool.device_type, sm_count=seating.sm_count)
            if seating.pair:
                values["world_size"] = len(slots)
            names = _at(("let",), derive_names, benchmark, values)
            if benchmark.where is None or _at(
                ("where",), _holds, benchmark.where, place_names(slots, seating.device_name) | names
            ):
                yield seating, values, names

    def inspect_sources(self, grid: Grid) -> None:
        """Show `inspect` each source that the cases need, without the cost of planning them."""
        same_for_all = not self._compiled_in and self.benchmark.where is None and "world_size" not in grid.names
        for row in itertools.islice(grid.rows(), 1 if same_for_all else None):
            for seating, _, names in self._seated(row):
                self._signature(names, seating.capability)

    def _place(self, row: GridRow, shown: GridRow, labels: dict[str, str], x: str | None) -> Iterator[Case]:
        benchmark = self.benchmark
        for seating, values, names in self._seated(row):
            backend = backend_of(benchmark, names)
            found, misfit = self._examine(names, seating, backend)
            if found.axes:
                shown = shown | {name: (value, str(value)) for name, value in found.axes.items()}
                labels = {name: label for name, (_, label) in shown.items()}
            case = Case(
                name=case_name(self.bench, labels),
                bench=self.bench,
                benchmark=benchmark,
                axes={name: _shown_value(*cell) for name, cell in shown.items()},
                labels=labels,
                values=values,
                x=x,
                baseline=self.baseline,
                slots=seating.slots,
                backend=backend,
                env=env_of(benchmark, row),
                skip=self._skip(seating.skip, found, misfit),
                resources=found.resources,
                notes=found.notes,
                device_name=seating.device_name,
            )
            yield case.between(seating.pair) if seating.pair else case

    def _skip(self, absent: str | None, found: Examination, misfit: str | None) -> str | None:
        """A plan on a machine with no GPU still tells which kernels would not compile or launch."""
        if absent == NO_GPU and found.skip and self._is_compiled:
            return f"{absent}. Besides, {found.skip}"
        return absent or misfit

    def _examine(self, names: dict[str, Any], seating: _Seating, backend: str | None) -> tuple[Examination, str | None]:
        """Raise for what is wrong anywhere. Also gives the reason if the case only cannot run here."""
        on_gpu, capability = seating.on_gpu, seating.capability
        signature = self._signature(names, capability) if self._is_compiled else None
        found = self.kind.examine(self.benchmark, names, Site(on_gpu, capability, backend, signature, seating.hosts))
        skip = found.skip
        if backend == "nccl":
            absent = (machine.missing["nccl"] for machine in self.pool.machines if "nccl" in machine.missing)
            skip = (next(absent, None) if on_gpu else "nccl needs GPUs") or skip
            if self.job.config.profile.mode == "ncu" and names["world_size"] > 1 and on_gpu:
                raise BadValue(
                    "ncu replays kernels one at a time, so NCCL on several ranks would hang. Use profile=nsys"
                )
        if not skip and found.needed_bytes > seating.room_bytes:
            skip = self._too_large(found.needed_bytes, seating.slots)
        return found, skip

    def _signature(self, names: dict[str, Any], capability: int) -> Signature | None:
        key = (capability, *map(repr, map(names.get, self._compiled_in)))
        if key not in self._signatures:
            self._signatures[key] = self.inspect(self.kind.source(self.benchmark, names, capability))
        return self._signatures[key]

    def _too_large(self, needed: int, slots: tuple[Slot, ...]) -> str:
        return next(
            f"its tensors need {needed * ranks / 2**30:,.1f} GiB, and {slot.device} has {available / 2**30:,.1f} GiB"
            for slot, available, ranks in self.pool.memories(slots)
            if needed * ranks > available
        )


def _shown_value(value: Any, label: str) -> Any:
    if label.startswith(REDACTED):
        return label
    return str(value) if isinstance(value, str) else value


def backend_of(benchmark: Benchmark, names: Mapping[str, Any]) -> str | None:
    """None for a case with no process group."""
    if "world_size" not in benchmark.axis_names:
        return None
    chosen = kind_of(benchmark).backend(names)
    return chosen if chosen != "auto" else "nccl" if names["device_type"] == "cuda" else "gloo"


def _holds(condition: Any, names: Mapping[str, Any]) -> bool:
    return Scope(names).holds(condition)


def _at(key: tuple[str, ...], function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BadValue as error:
        raise BadValue(str(error), key) from None


def _plan_variant(
    job: Job, bench: str, variant: str | None, machines: Sequence[Machine], inspect: Inspect, environ: Mapping[str, str]
) -> Iterator[Case]:
    benchmark = variants_of(job.config.bench[bench])[variant]
    try:
        pool = pool_for(benchmark, machines, environ)
        yield from _Planner(job, bench, variant, pool, inspect).cases(
            build_grid(benchmark, pool.device_type, pool.size)
        )
    except BadValue as error:
        raise ConfigError(job.origins.explain_in(bench, variant, error.key, str(error))) from None


def sources_of(job: Job, survey: Survey) -> Iterator[tuple[Benchmark, Source]]:
    """What has to be built before the job can be planned. Planning is what reports a mistake, with its case."""
    for bench, whole in job.config.bench.items():
        for variant, benchmark in variants_of(whole).items():
            found: list[Source] = []
            if kind_of(benchmark).is_compiled(benchmark):
                with suppress(BadValue):
                    pool = pool_for(benchmark, survey(benchmark), {})
                    grid = build_grid(benchmark, pool.device_type, pool.size)
                    _Planner(job, bench, variant, pool, found.append).inspect_sources(grid)
            yield from ((benchmark, source) for source in found)


def plan_job(job: Job, survey: Survey, inspect: Inspect, environ: Mapping[str, str]) -> list[Case]:
    found: list[Case] = []
    for bench, whole in job.config.bench.items():
        cases: dict[tuple[str, str, str], Case] = {}
        for variant, benchmark in variants_of(whole).items():
            planned = _plan_variant(job, bench, variant, survey(benchmark), inspect, environ)
            # An axis that means nothing to an op would otherwise repeat its cases.
            for case in sorted(planned, key=lambda case: (case.slots[0].machine, len(case.device), case.device)):
                cases.setdefault((case.name, case.host, case.device), case)
        found += with_baselines(list(cases.values())) if len(whole.variants) > 1 else cases.values()
    return found


def plan_first_cases(job: Job) -> None:
    """Plan the first cases of each benchmark that needs no fact of the machine, so most mistakes show at once."""
    anywhere = [Machine(host="", cores=1, memory_bytes=0)]
    for bench, whole in job.config.bench.items():
        for variant, benchmark in variants_of(whole).items():
            text = benchmark.model_dump_json(exclude={"variants", "require"})
            needs_machine = any(word in text for word in ("device_type", "sm_count", '"all"', "cuda:", *PLACE_NAMES))
            if not needs_machine and count_cases(benchmark) <= _MAX_REHEARSED_VALUES:
                planned = _plan_variant(job, bench, variant, anywhere, lambda _: None, {})
                list(itertools.islice(planned, _REHEARSED_CASES))

"""The planner, which turns a job into its cases. It alone decides what is skipped."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from runner.config.benchmark import PLACE_NAMES, Benchmark
from runner.config.job import Job, variants_of
from runner.config.validate import count_cases
from runner.errors import BadValue, ConfigError, Unfit
from runner.expressions import CONSTANTS, names_in
from runner.plan.case import Case, OwnFault, Values
from runner.plan.discovered import DiscoveredRow, Discoveries, discovered_rows
from runner.plan.grid import Grid, GridRow, build_grid, env_of
from runner.plan.kind import Examination, Inspect, Site, kind_of
from runner.plan.placement import Pool, Slot, UnitPair, host_numbers, pairs_of, place_names, pool_for
from runner.plan.shapes import derive_names, lacks_constants, may_hold
from runner.protocol import Discovery, Machine, Signature, Source
from runner.redaction import REDACTED
from runner.results.records import case_name

DEFAULT_CAPABILITY = 90  # what kernels are compiled for where there is no GPU
_FIRST_CASES = 50
_MOST_CASES_TO_PLAN_EARLY = 20_000
_START_AND_SAMPLES_S = 10.0  # added to the timeout that discovered code asks for, which is for its own calls

# Like `Inspect` it is handed in, because a worker has to be asked. The machines can depend on a benchmark's `env`.
Survey = Callable[[Benchmark], Sequence[Machine]]


class _Placement(NamedTuple):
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
    """The planner of one variant of one benchmark."""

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
        self._signatures: dict[tuple[object, ...], tuple[Signature | None, Signature | None]] = {}
        self._constant_names = self.benchmark.constant_names()
        self._constants: dict[tuple[object, ...], dict[str, int] | str] = {}
        self._placements: dict[int, list[_Placement]] = {}

    def _shown(self, names: list[str], row: GridRow) -> GridRow:
        """Pick the axes of a row that go into the case's name."""
        values = {name: value for name, (value, _) in row.items()}
        unshown = self._unshown
        return {
            name: row[name]
            for name in names
            if self.benchmark.uses_axis(name, values) and (name not in unshown or values[name] != unshown[name])
        }

    def cases(self, grid: Grid) -> Iterator[Case]:
        extra: GridRow = {} if self.variant is None else {"variant": (self.variant, self.variant)}
        for name, value in self.job.swept.items():
            if name not in (*grid.names, "variant", "bench", "suite"):
                extra[name] = (value, _swept_label(value))
        for row in grid.rows():
            shown = self._shown(grid.names, row) | extra
            labels = {name: label for name, (_, label) in shown.items()}
            try:
                yield from self._cases_of(row, shown, labels, grid.x if grid.x in shown else self.benchmark.fallback_x)
            except BadValue as error:
                raise BadValue(f"{error} (in {case_name(self.bench, labels)})", error.key) from None

    def discovered_cases(self, row: DiscoveredRow) -> Iterator[Case]:
        """Yield the cases of a discovered row, with the deadline that its code asks for unless the user has set one."""
        benchmark, asked_s = self.benchmark, row.case.timeout_s
        if asked_s and not self.job.origins.is_set_in(self.bench, self.variant, ("timeout", "case")):
            timeout = benchmark.timeout.model_copy(update={"case_s": asked_s + _START_AND_SAMPLES_S})
            benchmark = benchmark.model_copy(update={"timeout": timeout})
        planner = self
        if row.case.error:  # nothing may leave it out
            planner = copy.copy(self)
            benchmark = planner.benchmark = benchmark.model_copy(update={"where": None, "let": {}})
        for case in planner.cases(row.grid):
            skip = None if row.case.error else case.skip or row.case.skip
            yield replace(case, benchmark=benchmark, discovered=row.case, own_axes=row.own_axes, skip=skip)

    def _placement(self, slots: tuple[Slot, ...], skip: str | None, pair: UnitPair | None = None) -> _Placement:
        pool, first = self.pool, slots[0]
        gpu = pool.gpus.get(first)
        return _Placement(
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

    def _placements_of(self, ranks: int) -> Iterator[_Placement]:
        for slots, skip in self.pool.placements(ranks):
            if skip or not (pairing := self.benchmark.pairing):
                yield self._placement(slots, skip)
            elif pairs := pairs_of(slots, pairing):
                yield from (self._placement(pair.slots, None, pair) for pair in pairs)
            else:
                yield self._placement(slots, f"pairs need two {pairing.units}, and the case has one")

    def _placed(self, row: GridRow) -> Iterator[tuple[_Placement, Values, dict[str, Any]]]:
        """Yield each placement of a row that `where` allows, with its values and all its names."""
        pool = self.pool
        ranks: Any = row["world_size"][0] if "world_size" in row else 1
        if ranks not in self._placements:
            self._placements[ranks] = list(self._placements_of(ranks))
        for placement in self._placements[ranks]:
            slots = placement.slots
            values: Values = {name: value for name, (value, _) in row.items()}
            values.update(variant=self.variant, device_type=pool.device_type, sm_count=placement.sm_count)
            if placement.pair:
                values["world_size"] = len(slots)
            names = self._names(values)
            if self._constant_names and self._is_wanted(placement, names):  # the code need not build for any other
                constants: object = None
                # Examining a candidate's case raises this again.
                with suppress(Unfit) if self.benchmark.candidate else nullcontext():
                    constants = self._constants_of(names, placement.capability)
                if isinstance(constants, dict):
                    values.update(constants)
                    names = self._names(values)
            if self._is_wanted(placement, names):
                yield placement, values, names

    def _names(self, values: Values) -> dict[str, Any]:
        try:
            return derive_names(self.benchmark, values)
        except BadValue as error:
            raise BadValue(str(error), ("let",)) from None

    def _build_key(self, names: dict[str, Any], capability: int) -> tuple[object, ...]:
        return (capability, *map(repr, map(names.get, self._compiled_in)))

    def _constants_of(self, names: dict[str, Any], capability: int) -> dict[str, int] | str:
        """Give the values that a case takes from its code, or the reason to skip it for want of them."""
        if (key := self._build_key(names, capability)) not in self._constants:
            unknown = f"only a compiler can tell {', '.join(self._constant_names)}"
            try:
                self._constants[key] = self.kind.constants(self.benchmark, names, capability, self.inspect) or unknown
            except Unfit as error:
                if getattr(self.benchmark, "on_invalid", None) != "skip":
                    raise
                self._constants[key] = str(error)
        return self._constants[key]

    def _is_wanted(self, placement: _Placement, names: dict[str, Any]) -> bool:
        """Whether `where` holds. A discovered case is not held to one that needs a parameter which it lacks."""
        if self.benchmark.where is None:
            return True
        names = place_names(placement.slots, placement.device_name) | names
        try:
            return may_hold(self.benchmark, self.benchmark.where, names)
        except BadValue as error:
            if self.benchmark.discovers and names_in(self.benchmark.where) - names.keys() - CONSTANTS.keys():
                return True
            raise BadValue(str(error), ("where",)) from None

    def inspect_sources(self, grid: Grid) -> None:
        """Show `inspect` each source that the cases need, without the cost of planning them."""
        same_for_all = not self._compiled_in and self.benchmark.where is None and "world_size" not in grid.names
        for row in itertools.islice(grid.rows(), 1 if same_for_all else None):
            for placement, _, names in self._placed(row):
                needed = [*self._compiled_in, self.benchmark.where]
                if not (self._constant_names and lacks_constants(self.benchmark, needed, names)):
                    self._signature(names, placement.capability)

    def _cases_of(self, row: GridRow, shown: GridRow, labels: dict[str, str], x: str | None) -> Iterator[Case]:
        """Yield the cases of one row: one for each placement."""
        benchmark = self.benchmark
        for placement, values, names in self._placed(row):
            backend = backend_of(benchmark, names)
            examination, cannot_run, fault = self._examine_blaming_code(names, placement, backend)
            if examination.axes:
                shown = shown | {name: (value, str(value)) for name, value in examination.axes.items()}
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
                slots=placement.slots,
                backend=backend,
                env=env_of(benchmark, row),
                skip=None if fault else self._skip(placement, examination, cannot_run),
                fault=fault,
                kernels=examination.kernels,
                notes=examination.notes,
                device_name=placement.device_name,
            )
            yield case.between(placement.pair) if placement.pair else case

    def _skip(self, placement: _Placement, examination: Examination, cannot_run: str | None) -> str | None:
        """Give the reason to skip a case. With no GPU, it still tells whether a kernel would compile and launch."""
        if self.pool.lacks_gpu and examination.skip and self._is_compiled:
            return f"{placement.skip}. Besides, {examination.skip}"
        return placement.skip or cannot_run

    def _examine_blaming_code(
        self, names: dict[str, Any], placement: _Placement, backend: str | None
    ) -> tuple[Examination, str | None, OwnFault | None]:
        """Examine a case. A candidate's mistake that does not show without its compiled code is its own."""
        try:
            return *self._examine(names, placement, backend), None
        except BadValue as error:
            if not (self.benchmark.candidate and self._is_compiled):
                raise
            if self._lacks_constants(names):
                return Examination(), None, OwnFault("CompileError", str(error))
            self._examine(names, placement, backend, sees_code=False)
            is_built = not any(built and built.error for built in self._signature(names, placement.capability))
            return Examination(), None, OwnFault("WrongSignature" if is_built else "CompileError", str(error))

    def _lacks_constants(self, names: dict[str, Any]) -> bool:
        return bool(self._constant_names) and self._constant_names[0] not in names

    def _examine(
        self, names: dict[str, Any], placement: _Placement, backend: str | None, sees_code: bool = True
    ) -> tuple[Examination, str | None]:
        """Have the kind examine a case, and also give the reason if it cannot run here.

        Raise BadValue for what is wrong on any machine.
        """
        on_gpu, capability = placement.on_gpu, placement.capability
        if self._lacks_constants(names):
            reason = str(self._constants_of(names, capability))
            return Examination(skip=reason), reason
        signature, setup = self._signature(names, capability) if self._is_compiled and sees_code else (None, None)
        site = Site(on_gpu, capability, backend, signature, placement.hosts, setup)
        examination = self.kind.examine(self.benchmark, names, site)
        skip = examination.skip
        if backend == "nccl":
            absent = (machine.missing["nccl"] for machine in self.pool.machines if "nccl" in machine.missing)
            no_nccl = next(absent, None) if on_gpu else "nccl needs GPUs"
            skip = no_nccl or skip
            if self.job.config.profile.mode == "ncu" and names["world_size"] > 1 and on_gpu:
                raise BadValue(
                    "ncu replays kernels one at a time, so NCCL on several ranks would hang. Use profile=nsys"
                )
        if flags := self.job.config.profile.sanitizer:
            if not on_gpu:
                skip = "compute-sanitizer checks only what runs on a GPU, and the case's device is the CPU"
            elif flags.tool == "initcheck" and backend == "nccl" and names["world_size"] > 1:
                skip = "initcheck does not see what another rank's NCCL writes, and would take it for uninitialized"
        if not skip and examination.needed_bytes > placement.room_bytes:
            skip = self._too_large(examination.needed_bytes, placement.slots)
        return examination, skip

    def _signature(self, names: dict[str, Any], capability: int) -> tuple[Signature | None, Signature | None]:
        """Inspect a case's source and that of its setup, once for all cases that share the build."""
        if (key := self._build_key(names, capability)) not in self._signatures:
            signature = self.inspect(self.kind.source(self.benchmark, names, capability))
            setup = self.kind.setup_source(self.benchmark, names, capability)
            self._signatures[key] = signature, self.inspect(setup) if setup else None
        return self._signatures[key]

    def _too_large(self, needed: int, slots: tuple[Slot, ...]) -> str:
        """Say which device has too little memory."""
        return next(
            f"its tensors need {needed * ranks / 2**30:,.1f} GiB, and {slot.device} has {available / 2**30:,.1f} GiB"
            for slot, available, ranks in self.pool.memories(slots)
            if needed * ranks > available
        )


def _swept_label(value: object) -> str:
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _shown_value(value: Any, label: str) -> Any:
    """Return the value of an axis as results store it, without any secret."""
    if label.startswith(REDACTED):
        return label
    return str(value) if isinstance(value, str) else value


def backend_of(benchmark: Benchmark, names: Mapping[str, Any]) -> str | None:
    """Name the backend of a case's process group, or return None if it has none."""
    if "world_size" not in benchmark.axis_names:
        return None
    chosen = kind_of(benchmark).backend(names)
    if chosen != "auto":
        return chosen
    return "nccl" if names["device_type"] == "cuda" else "gloo"


def _baseline_key(case: Case, axes: Sequence[str]) -> tuple[object, ...]:
    return case.host, case.device, *((axis, repr(case.axes.get(axis))) for axis in axes)


def _with_baselines(cases: list[Case]) -> list[Case]:
    """Give each case of one benchmark the case of the first variant that its speed-up is over.

    An axis that the first variant lacks, such as a tile size, is left out of the match.
    """
    baselines = [case for case in cases if case.axes["variant"] == case.baseline]
    keys = baselines[0].benchmark.active_keys if baselines else {}
    left_out = {"variant"}
    for name, key in keys.items():
        if key.tells_variants_apart and len({case.axes.get(name) for case in baselines}) == 1:
            left_out.add(name)

    axis_lists: list[tuple[str, ...]] = []
    baseline_names = {}
    for case in baselines:
        axes = tuple(axis for axis in case.axes if axis not in left_out)
        baseline_names[_baseline_key(case, axes)] = case.name
        if axes not in axis_lists:
            axis_lists.append(axes)
    axis_lists.sort(key=len, reverse=True)

    def baseline_of(case: Case) -> str | None:
        for axes in axis_lists:
            if name := baseline_names.get(_baseline_key(case, axes)):
                return name
        return None

    return [replace(case, baseline_case=baseline_of(case)) for case in cases]


def _plan_variant(
    job: Job,
    bench: str,
    variant: str | None,
    machines: Sequence[Machine],
    inspect: Inspect,
    environ: Mapping[str, str],
    discovery: Discovery | None = None,
) -> Iterator[Case]:
    """Yield a variant's cases, and give any mistake its place in the config."""
    benchmark = variants_of(job.config.bench[bench])[variant]
    try:
        # Other hosts take only cases that their own configs have, so discovered ones stay on the first.
        pool = pool_for(benchmark, machines[:1] if benchmark.discovers else machines, environ)
        planner = _Planner(job, bench, variant, pool, inspect)
        if not benchmark.discovers:
            yield from planner.cases(build_grid(benchmark, pool.device_type, pool.size))
        for row in discovered_rows(job, benchmark, discovery) if discovery else ():
            yield from planner.discovered_cases(row)
    except BadValue as error:
        raise ConfigError(job.origins.explain_in(bench, variant, error.key, str(error))) from None


def sources_of(job: Job, survey: Survey, known: Inspect) -> Iterator[tuple[Benchmark, Source]]:
    """Yield what has to be built before the job can be planned. Once that is `known`, its constants may ask for more.

    Mistakes are passed over, since planning reports them with their case.
    """
    sources: list[Source] = []

    def note(source: Source) -> Signature | None:
        sources.append(source)
        return known(source)

    for bench, declared in job.config.bench.items():
        for variant, benchmark in variants_of(declared).items():
            if kind_of(benchmark).is_compiled(benchmark):
                with suppress(BadValue):
                    pool = pool_for(benchmark, survey(benchmark), {})
                    grid = build_grid(benchmark, pool.device_type, pool.size)
                    _Planner(job, bench, variant, pool, note).inspect_sources(grid)
            yield from ((benchmark, source) for source in sources)
            sources.clear()


def plan_job(
    job: Job, survey: Survey, inspect: Inspect, environ: Mapping[str, str], discoveries: Discoveries | None = None
) -> list[Case]:
    """List all cases of a job in the order of their measurement, the skipped ones too."""
    plan: list[Case] = []
    for bench, declared in job.config.bench.items():
        cases: dict[tuple[str, str, str], Case] = {}
        for variant, benchmark in variants_of(declared).items():
            discovery = discoveries.get((bench, variant)) if discoveries else None
            planned = _plan_variant(job, bench, variant, survey(benchmark), inspect, environ, discovery)
            # An axis that means nothing to an op would otherwise repeat its cases.
            for case in sorted(planned, key=lambda case: (case.slots[0].machine, len(case.device), case.device)):
                cases.setdefault((case.name, case.host, case.device), case)
        if len(declared.variants) > 1:
            plan += _with_baselines(list(cases.values()))
        else:
            plan += cases.values()
    return plan


def plan_first_cases(job: Job) -> None:
    """Plan the first cases of each benchmark that needs no fact of the machine, so most mistakes show at once."""
    anywhere = [Machine(host="", cores=1, memory_bytes=0)]
    for bench, declared in job.config.bench.items():
        for variant, benchmark in variants_of(declared).items():
            text = benchmark.model_dump_json(exclude={"variants", "require"})
            needs_machine = any(word in text for word in ("device_type", "sm_count", '"all"', "cuda:", *PLACE_NAMES))
            if not needs_machine and count_cases(benchmark) <= _MOST_CASES_TO_PLAN_EARLY:
                planned = _plan_variant(job, bench, variant, anywhere, lambda _: None, {})
                list(itertools.islice(planned, _FIRST_CASES))

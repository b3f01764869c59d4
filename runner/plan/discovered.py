"""The rows of a benchmark whose cases are discovered in its code, as the config's axes select and override them."""

import itertools
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from runner.config.axes import axis_values
from runner.config.benchmark import Benchmark
from runner.config.conditions import metric_problems, requirement_problems
from runner.config.fields import as_list
from runner.config.job import Job, variants_of
from runner.config.overrides import ROOT_KEYS
from runner.config.scalars import like
from runner.config.validate import MACHINE_NAMES, expression_problems
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, suggest
from runner.plan.grid import Grid, GridRow, build_grid, is_step, without_secrets
from runner.protocol import DiscoveredCase, Discovery
from runner.results.records import as_text
from runner.units import AxisValue, Value, is_range

TEST = "test"  # the axis that tells a suite's tests apart
_TAKEN = {*ROOT_KEYS, *MACHINE_NAMES, TEST, "runtime", "variant", "world_size", "pair", "side"}

Discoveries = Mapping[tuple[str, str | None], Discovery]  # of one job, by benchmark and variant


class DiscoveredRow(NamedTuple):
    """One discovered case, ready to be planned."""

    case: DiscoveredCase
    grid: Grid  # its one row, crossed with the axes under `env`
    own_axes: frozenset[str]  # whose values the code chose, and not the user


def _axis_of(parameter: str, benchmark: Benchmark) -> str:
    """Name the axis of a parameter. A name that means something else to kernrig gets a prefix."""
    name = re.sub(r"\W+", "_", parameter).strip("_")
    is_taken = name in _TAKEN or name in benchmark.let or name in benchmark.env_axes
    return f"param_{name}" if is_taken or keyword.iskeyword(name) or not name.isidentifier() else name


def _values_of(case: DiscoveredCase, benchmark: Benchmark) -> dict[str, AxisValue]:
    values = {_axis_of(name, benchmark): value for name, value in (case.parameters | case.overrides).items()}
    return {TEST: case.test, **values} if case.test else values


def _asked(job: Job, benchmark: Benchmark) -> dict[str, Any]:
    """The axes that the config has for a benchmark, as they are written."""
    asked = {**job.config.axes, **benchmark.axes}
    return {name: spec for name, spec in asked.items() if name != "variant" and name not in benchmark.env_axes}


def _read(axis: str, spec: Any, present: Sequence[AxisValue]) -> list[Value]:
    if all(isinstance(value, tuple) for value in present):
        spec = like([[]], spec)
    try:
        return axis_values("", spec, "cpu", {})  # by no name, since a suite's `dtype` may be any library's
    except BadValue as error:
        raise BadValue(str(error), ("axes", axis)) from None


def _last_part(test: str) -> str:
    return re.split(r"::|\.", test)[-1]


def _is_meant(axis: str, asked: Value, value: AxisValue) -> bool:
    if axis == TEST:
        return any(fnmatchcase(name, asked.label) for name in (str(value), _last_part(str(value))))
    if is_dtype_axis(axis):
        with suppress(BadValue):
            return parse_dtype(asked.value) == parse_dtype(value)
    is_equal = asked.value == value and isinstance(asked.value, bool) == isinstance(value, bool)
    return is_equal or asked.label == as_text(value)


def _can_vary(cases: Sequence[DiscoveredCase], parameter: str) -> bool:
    """Whether a parameter can take other values: it is plain, and no other parameter goes with it."""
    if not all(parameter in case.plain for case in cases):
        return False
    values = {repr(case.parameters[parameter]) for case in cases}
    return len(values) * len({_others(case, parameter) for case in cases}) == len(cases)


def _others(case: DiscoveredCase, parameter: str) -> str:
    return repr([item for item in (case.parameters | case.overrides).items() if item[0] != parameter])


def _like(asked: Value, present: Sequence[AxisValue]) -> AxisValue | None:
    """Give a new value as the sort that the parameter has, or None if it cannot be one."""
    sorts = set(map(type, present))
    if type(asked.value) in sorts:
        return asked.value
    return float(asked.value) if type(asked.value) is int and float in sorts else None


def _with_values(cases: list[DiscoveredCase], parameter: str, axis: str, spec: Any) -> list[DiscoveredCase]:
    """Give the cases of one test at the values that are asked of a parameter."""
    present = [case.parameters[parameter] for case in cases]
    patterns = {_others(case, parameter): case for case in sorted(cases, key=lambda case: not case.skip)}
    can_vary = _can_vary(cases, parameter)
    chosen = []
    for asked in _read(axis, spec, present):
        meant = [case for case in cases if _is_meant(axis, asked, case.parameters[parameter])]
        if not meant and can_vary and (value := _like(asked, present)) is not None:
            meant = [
                case.model_copy(update={"overrides": case.overrides | {parameter: value}}) for case in patterns.values()
            ]
        chosen += meant
    return chosen


def _selected(job: Job, benchmark: Benchmark, discovery: Discovery) -> Iterator[list[DiscoveredCase]]:
    """Yield the cases of each test that is asked for. One that could not be collected is never left out."""
    asked = _asked(job, benchmark)
    by_test: dict[str, list[DiscoveredCase]] = {}
    for case in discovery.cases:
        by_test.setdefault(case.test, []).append(case)
    for test, cases in by_test.items():
        is_chosen = TEST not in asked or any(_is_meant(TEST, name, test) for name in _read(TEST, asked[TEST], [test]))
        if not is_chosen and not cases[0].error:
            continue
        for parameter in list(cases[0].parameters):
            if (axis := _axis_of(parameter, benchmark)) in asked and cases:
                cases = _with_values(cases, parameter, axis, asked[axis])
        if cases:
            yield cases


def discovered_rows(job: Job, benchmark: Benchmark, discovery: Discovery) -> Iterator[DiscoveredRow]:
    """Yield the row of each case that the config asks for."""
    variables = build_grid(benchmark.model_copy(update={"axes": {}, "x": None}), "cpu", 1)
    named = {axis for axis, spec in _asked(job, benchmark).items() if not re.search(r"[*?]", str(spec))}
    for cases in _selected(job, benchmark, discovery):
        rows: list[GridRow] = []
        for index, case in enumerate(cases):
            row: GridRow = {name: (value, as_text(value)) for name, value in _values_of(case, benchmark).items()}
            rows.append(without_secrets(row, index))
        steps = [name for name in rows[0] if all(name in row and is_step(row[name]) for row in rows)]
        x = benchmark.x if benchmark.x in steps else next(iter(steps), None)
        for case, row in zip(cases, rows, strict=True):
            grid = Grid([*row, *variables.names], x, [*variables.dimensions, [row]])
            yield DiscoveredRow(case, grid, frozenset(row.keys() - named))


def _values_by_axis(benchmark: Benchmark, cases: Sequence[DiscoveredCase]) -> dict[str, list[AxisValue]]:
    values: dict[str, list[AxisValue]] = {}
    for case in cases:
        for name, value in _values_of(case, benchmark).items():
            values.setdefault(name, []).append(value)
    return values


def _idle_values(axis: str, spec: Any, taken: Sequence[AxisValue], offered: Sequence[AxisValue]) -> Iterator[str]:
    """Say which of the values that are asked of an axis no case has. A range only bounds them."""
    for asked in () if any(map(is_range, as_list(spec))) else _read(axis, spec, offered):
        if not any(_is_meant(axis, asked, value) for value in taken):
            labels = [_last_part(str(value)) if axis == TEST else as_text(value) for value in offered]
            yield f"no test has {axis}={asked.label}. {suggest(asked.label, labels, '`kernrig plan` lists the cases.')}"


def discovery_problems(jobs: Sequence[Job], discoveries: Sequence[Discoveries]) -> Iterator[str]:
    """Yield the mistakes that show once the axes are known. One job of a command may lack what another has."""
    suites = [
        (job, bench, variant, variants_of(job.config.bench[bench])[variant], discovery)
        for job, of_job in zip(jobs, discoveries, strict=True)
        for (bench, variant), discovery in of_job.items()
    ]
    if any(case.error for *_, discovery in suites for case in discovery.cases):
        return  # the names are not all known, and the command fails anyway
    offered: dict[str, list[AxisValue]] = {}
    taken: dict[str, list[AxisValue]] = {}
    for job, _, _, benchmark, discovery in suites:
        selected = list(itertools.chain.from_iterable(_selected(job, benchmark, discovery)))
        for values, cases in ((offered, discovery.cases), (taken, selected)):
            for axis, own in _values_by_axis(benchmark, cases).items():
                values.setdefault(axis, []).extend(own)
    benchmarks = [
        variant for job in jobs for bench in job.config.bench.values() for variant in variants_of(bench).values()
    ]
    of_other_kinds = {name for other in benchmarks if not other.discovers for name in other.axis_names}

    for job, bench, variant, benchmark, _ in suites:
        if not any(discovery.cases for _, name, _, _, discovery in suites if name == bench):
            yield job.origins.explain_in(bench, variant, ("source",), "it holds nothing that can be timed")
            continue
        for axis, spec in _asked(job, benchmark).items():
            if axis in of_other_kinds and axis not in benchmark.axes:
                continue
            problems = [f"no test has a parameter '{axis}'. {suggest(axis, offered)}"]
            if axis in offered:
                problems = list(_idle_values(axis, spec, taken.get(axis, []), offered[axis]))
            for problem in problems:
                if axis in benchmark.axes:
                    yield job.origins.explain_in(bench, variant, ("axes", axis), problem)
                else:
                    yield job.origins.explain(("axes", axis), problem)
        whole = benchmark.model_copy(update={"axes": dict.fromkeys(offered, 0)})
        labels = list(job.config.bench[bench].variants)
        rules = (expression_problems(whole), metric_problems(whole, labels), requirement_problems(whole, labels))
        for key, problem in itertools.chain(*rules):
            yield job.origins.explain_in(bench, variant, key, problem)

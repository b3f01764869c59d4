"""A job, and the step that resolves merged data into its Config, in which every benchmark and variant is whole."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from runner.config.axes import AxisKeys, axis_values, read_value
from runner.config.benchmark import Benchmark, Problems, TensorBenchmark, spec_of, specs_for
from runner.config.conditions import metric_problems, needing_no_baseline, requirement_problems
from runner.config.conflicts import cancelled_sweeps, outranked, unreached
from runner.config.fields import as_list, word
from runner.config.hints import EVERY_METRIC, axis_hint, keys_of
from runner.config.kinds import installed_kinds
from runner.config.merge import given_twice, merge_variant, vary, without_nulls
from runner.config.origins import Node, Origins
from runner.config.overrides import Override
from runner.config.parts import part_problems
from runner.config.paths import anchor_paths, path_keys, with_interpreter
from runner.config.patterns import CODE_KEYS, expand
from runner.config.points import with_rows
from runner.config.request import Request
from runner.config.scalars import KeyPath, like, plain
from runner.config.schema import Config
from runner.config.settings import Interpreter
from runner.config.stored import dump_embedded
from runner.config.validate import (
    MAX_CASES,
    ambiguous_axes,
    count_cases,
    find_losses,
    find_problems,
    order_lets,
    problems_in,
    refuse,
    validate,
)
from runner.errors import BadValue, ConfigError, suggest
from runner.metrics import METRICS, is_metric
from runner.redaction import remember
from runner.textfiles import expand_home
from runner.trees import Tree
from runner.units import AxisValue, Scalar, Value, abridged, is_range

Data = dict[str, Any]
_HOW_LONG = ("warmup", "samples", "precision", "budget", "duration")


@dataclass(frozen=True)
class Job:
    """One run's config, frozen."""

    config: Config
    swept: dict[str, Scalar | None] = field(default_factory=dict)
    origins: Origins = field(default_factory=Origins)
    notices: tuple[str, ...] = ()
    home: Path = field(default_factory=Path.cwd)  # whose git commit is recorded
    overrides: tuple[str, ...] = ()  # this job's own, with secrets redacted
    tree: Tree | None = None  # where its code comes from, as a side of a comparison of revisions
    point_files: tuple[Path, ...] = ()  # the config holds their rows, and not their names
    request: Request | None = field(default=None, repr=False)  # that composes this job alone. It may hold secrets.


class Resolved(NamedTuple):
    """What `resolve` gives."""

    config: Config
    origins: Origins  # now also those of each whole variant
    unused_axes: dict[str, str]  # a message for each of the root's axes that no benchmark has
    notices: list[str]  # of what has no effect


def variants_of(benchmark: Benchmark) -> dict[str | None, Benchmark]:
    """A benchmark's variants by their labels. One that has none stands for itself, under None."""
    return dict(benchmark.variants.items()) if benchmark.variants else {None: benchmark}


def with_benchmarks(job: Job, change: Callable[[Benchmark], Benchmark]) -> Job:
    """Apply a change to each benchmark of a job, and to each variant."""

    def changed(benchmark: Benchmark) -> Benchmark:
        variants = {label: change(variant) for label, variant in benchmark.variants.items()}
        return change(benchmark).model_copy(update={"variants": variants})

    benchmarks = {name: changed(benchmark) for name, benchmark in job.config.bench.items()}
    return replace(job, config=job.config.model_copy(update={"bench": benchmarks}))


def resolve(origins: Origins) -> Resolved:
    """Validate the merged and interpolated data in `origins.config`, and make each benchmark and variant whole."""
    for layer in (origins.config, *dict(origins.config.items("bench")).values()):
        if isinstance(variables := layer.value_at("env"), dict):
            remember(variables)
    root = validate(plain(origins.config.value), origins)
    data, left_out = _with_interpreters_and_rows(origins)
    resolver = _Resolver(replace(origins, config=origins.config.holding(data)))
    benches = resolver.benchmarks()
    resolver.check_objective(root.objective)
    resolver.check_parts(benches, origins.config.value["bench"])
    if resolver.problems:
        refuse([*resolver.problems, *resolver.unused_axes().values()])
    _refuse_too_many(benches.values(), root.rounds)

    # From a file, a relative output_dir is relative to that file, like every path in it.
    folder = origins.folder(("output_dir",)) if origins.is_set(("output_dir",)) else Path.cwd()
    output_dir = os.path.normpath(folder / expand_home(root.output_dir))
    runtime = Interpreter.model_validate(data.get("runtime") or {})
    shared = [os.path.normpath(origins.folder(("shared",)) / expand_home(path)) for path in root.shared]
    config = root.model_copy(update={"bench": benches, "output_dir": output_dir, "runtime": runtime, "shared": shared})
    notices = [*left_out, *resolver.losses, *resolver.unselected_rows(), *resolver.outranked_arguments(benches)]
    refuse(cancelled_sweeps(resolver.origins.variants))
    idle = resolver.unreached_arguments()
    refuse(problem for argument, problem in idle if argument and argument.names_cases)
    notices += [notice for _, notice in idle]
    return Resolved(config, resolver.origins, resolver.unused_axes(), notices)


def _with_interpreters_and_rows(origins: Origins) -> tuple[Data, list[str]]:
    """The data with each `runtime.python` found and each file of points read, and what those files left out."""
    written = origins.config.value.get("bench") or {}
    selected = {name: bench for name, bench in written.items() if bench is not None}
    if not selected:
        raise ConfigError("no benchmark is selected. Give a file, bench=NAME or suite=NAME; `kernrig list` shows them")
    data = with_interpreter(origins.config.value, (), origins)
    selected = {name: with_interpreter(bench, ("bench", name), origins) for name, bench in selected.items()}
    left_out: list[str] = []
    selected = {name: with_rows(bench, ("bench", name), origins, left_out) for name, bench in selected.items()}
    return {**data, "bench": selected}, left_out


def _refuse_too_many(benches: Iterable[Benchmark], rounds: int) -> None:
    cases = sum(count_cases(variant) for bench in benches for variant in variants_of(bench).values())
    if cases * rounds > MAX_CASES:
        count = f"{cases * rounds:,}" if cases < 10**18 else "far too many"
        raise ConfigError(f"the axes and rounds make {count} cases; the limit is {MAX_CASES:,}")


def _misplaced_keys(bench: Data, spec: type[Benchmark]) -> Problems:
    if "kind" not in bench:
        *others, last = installed_kinds()
        yield (), f"a benchmark needs `kind`: {', '.join(others)} or {last}"
        return
    for key in sorted(bench.keys() - keys_of(spec).keys()):
        advice = " Put it under `axes`." if key in ("world_size", "size", "dtype") else ""
        yield (key,), f"a {word(bench['kind'])} benchmark has no `{key}`.{advice}"


def _own_names(benches: Iterable[Data]) -> set[str]:
    """The names that benchmarks, as they are written, bring in for themselves."""
    names: set[str] = set()
    for bench in benches:
        variants = (bench.get("variants") or {}).values()
        for layer in filter(None, (bench, *variants)):
            names.update(*(layer.get(key) or () for key in ("axes", "let", "tensors", "env")))
            names.update(*layer.get("points") or ())
    return names


def _meanings(asked: Value) -> set[AxisValue]:
    """The values of the rows that a value selects. A shell takes the quotes off 3.10, so its label may be meant."""
    return {asked.value, asked.label}


class _Resolver:
    """Makes the benchmarks of one job whole, and collects their problems so that all are reported at once."""

    def __init__(self, origins: Origins) -> None:
        self._whole_variants: dict[tuple[str, str | None], Node] = {}
        self.origins = replace(origins, variants=self._whole_variants)
        self.problems: list[str] = []
        self.losses: list[str] = []
        self._config = origins.config
        self._root_axes: Data = plain(self._config.value.get("axes") or {})
        asked = as_list(self._config.value_at("axes", "variant"))
        self._asked_labels = [word(label) if isinstance(label, bool) else str(label) for label in asked]
        self._own_names = _own_names(self._config.value["bench"].values())
        self._offered_axes: set[str] = set()
        self._metric_names = list(METRICS)
        self._all_labels: set[str] = set()  # of the variants of every benchmark
        self._labels: list[str] = []  # of the variants of the benchmark at hand, selected or not
        self._has_row: dict[tuple[str, str], bool] = {}  # for each value that was asked of `points`

    def benchmarks(self) -> dict[str, Benchmark]:
        """The benchmarks that are selected and have no problems."""
        alone = {name: self._benchmark(name, written) for name, written in self._config.items("bench")}
        benches = {name: self._with_companions(name, bench, alone) for name, bench in alone.items() if bench}
        self._check_selected_variants()
        return benches

    def _complain(self, bench: str, variant: str | None, key: KeyPath, problem: str) -> None:
        self.problems.append(self.origins.explain_in(bench, variant, key, problem))

    def _benchmark(self, name: str, written: Node) -> Benchmark | None:
        """One benchmark with its selected variants, or None if it has none that is selected and sound."""
        keys = {key: target for spec in specs_for(written.value) for key, target in path_keys(spec).items()}

        def anchored(layer: Node) -> Node:
            return layer.holding(anchor_paths(layer.value or {}, keys, lambda key: layer.origin_at(key).folder))

        def anchored_variant(layer: Node) -> Node:
            # A folder that is set beats the default of the variant's own file.
            keeps_folder = "folder" in layer or not written.value.get("folder")
            return anchored(layer) if keeps_folder else anchored(layer).without("folder")

        bench = anchored(without_nulls(written)).without("variants")
        expanded = expand(bench, dict(written.items("variants")), keys, anchored_variant)
        variants = expanded.variants
        self._labels = list(variants)
        self.losses += expanded.notices
        refuse(expanded.problems)

        @cache
        def whole(label: str) -> Benchmark | None:
            own = variants[label]
            if own.value.get("variants"):
                self.problems.append(own["variants"].origin.explain("a variant cannot have variants of its own"))
                return None
            return self._whole(name, label, vary(bench, own))

        if not variants:
            return self._with_reference(name, None, self._whole(name, None, bench), whole)
        self._offered_axes.add("variant")
        self._all_labels.update(variants, expanded.labels_of)
        wanted = [label for asked in self._asked_labels for label in expanded.labels_of.get(asked, [asked])]
        selected = {}
        for label in wanted or variants:
            if label in variants and (variant := self._with_reference(name, label, whole(label), whole)):
                selected[label] = variant
        if not selected:
            return None
        self._blame_yaml_for_what_all_lack(name, selected)
        selected = self._keep_baseline(name, selected)
        first = next(iter(selected.values()))
        return first.model_copy(update={"variants": selected, "description": str(bench.value.get("description", ""))})

    def _whole(self, name: str, label: str | None, varied: Node) -> Benchmark | None:
        """Merge and validate one variant. It gives None if there are problems, which are kept."""
        spec = spec_of(varied.value.get("kind"))
        # On the command line, such a key is asked for only where no benchmark has the name as its own.
        axis_keys = spec.keys_among({*varied.value, *self._root_axes.keys() - self._own_names})
        for axis in given_twice(varied, axis_keys):
            self.problems.append(varied[axis].origin.explain(f"`{axis}` is given both as a key and under `axes`"))
        merged = merge_variant(self._config, varied, axis_keys)
        self._whole_variants[name, label] = merged
        data = self._with_selected_rows(plain(merged.value), label, spec.keys_among(()))

        problems = [*_misplaced_keys(data, spec), *ambiguous_axes(merged, axis_keys)]
        try:
            benchmark = spec.model_validate({key: data[key] for key in keys_of(spec) if key in data})
        except ValidationError as error:
            problems += problems_in(spec, error)
        else:
            if benchmark.kind:
                problems += find_problems(benchmark)
            if benchmark.discovers:  # planning checks the names, once it has the axes
                self._offered_axes.update(self._root_axes.keys() - {"variant"})
            elif not problems:
                problems += metric_problems(benchmark, self._labels)
                problems += requirement_problems(benchmark, self._labels)
            self._offered_axes.update(axis for axis in benchmark.axis_names if problems or benchmark.uses_axis(axis))
        for key, problem in problems:
            self._complain(name, label, key, problem)
        if problems:
            return None

        self._metric_names += [*benchmark.metric_names, *benchmark.metrics]
        self.losses += [self.origins.explain_in(name, label, key, loss) for key, loss in find_losses(benchmark)]
        if "seed" in benchmark.point_names and self.origins.is_set(("seed",)):
            self.losses.append(self.origins.explain(("seed",), f"the rows of {name} have seeds of their own"))
        if benchmark.candidate and benchmark.measure.screen is None:
            is_set = any(self.origins.is_set_in(name, label, ("measure", key)) for key in _HOW_LONG)
            screen = not (is_set or benchmark.require) and benchmark.measure.leaders > 0
            benchmark = benchmark.model_copy(
                update={"measure": benchmark.measure.model_copy(update={"screen": screen})}
            )
        return benchmark.model_copy(update={"let": order_lets(benchmark.let)})

    def _with_selected_rows(self, data: Data, label: str | None, axis_keys: AxisKeys) -> Data:
        """A variant with only those rows of `points` that the root's axes ask for."""
        for axis, asked in self._root_axes.items():
            if any(axis in row for row in data.get("points", [])):
                try:
                    data = {**data, "points": self._select_rows(data["points"], axis, asked, axis_keys)}
                except BadValue as error:
                    whose = f" (in the variant {label}; choose others with variant=)" if label else ""
                    self.problems.append(self.origins.explain(("axes", axis), f"{error}{whose}"))
        return data

    def _select_rows(self, rows: list[Data], axis: str, asked: Any, axis_keys: AxisKeys) -> list[Data]:
        values = [read_value(axis, row.get(axis), axis_keys) for row in rows]
        if all(isinstance(value.value, tuple) for value in values):
            asked = like([[]], asked)
        wanted = axis_values(axis, asked, "cpu", axis_keys)
        if not any(map(is_range, as_list(asked))):  # a range only bounds the rows
            present = {value.value for value in values}
            for value in wanted:
                has_row = not present.isdisjoint(_meanings(value))
                self._has_row[axis, value.label] = has_row or self._has_row.get((axis, value.label), False)
        meant = set().union(*map(_meanings, wanted))
        kept = [row for row, value in zip(rows, values, strict=True) if value.value in meant]
        if not kept:
            raise BadValue(f"no row of `points` is left; they have {abridged([value.label for value in values], 20)}")
        return kept

    def _with_reference(
        self, name: str, label: str | None, benchmark: Benchmark | None, whole: Callable[[str], Benchmark | None]
    ) -> Benchmark | None:
        """Put the variant that a check names into that check, since it need not be among those that are selected."""
        check = benchmark and benchmark.check
        if not (benchmark and check and check.variant):
            return benchmark
        if check.variant not in self._labels:
            if not check.against:  # a stored config has it already
                problem = f"there is no variant '{check.variant}'. {suggest(check.variant, self._labels)}"
                self._complain(name, label, ("check", "variant"), problem)
            return benchmark
        if not (other := whole(check.variant)):
            return None
        if not isinstance(other, TensorBenchmark):
            self._complain(name, label, ("check", "variant"), f"a {other.kind} variant gives no answer to compare")
        return benchmark.model_copy(update={"check": check.model_copy(update={"against": dump_embedded(other)})})

    def _blame_yaml_for_what_all_lack(self, name: str, selected: Mapping[str, Benchmark]) -> None:
        """Refuse a name that is left to the candidates' code, such as a macro, if none of several has it."""
        candidates = {label: variant for label, variant in selected.items() if variant.candidate}
        shared: dict[KeyPath, str] = {}
        for index, candidate in enumerate(candidates.values() if len(candidates) > 1 else ()):
            own = dict(find_problems(candidate.model_copy(update={"candidate": False})))
            if not (shared := {key: own[key] for key in own if key not in CODE_KEYS and (key in shared or not index)}):
                return
        for key, problem in shared.items():
            self._complain(name, next(iter(candidates)), key, problem)

    def _keep_baseline(self, name: str, selected: dict[str, Benchmark]) -> dict[str, Benchmark]:
        """Keep requirements meaning what they did. They were written for the file's first variant as the baseline."""
        written, first = self._labels[0], next(iter(selected))
        if list(selected) == [written]:  # the planner cannot tell that it is the baseline
            return {first: selected[first].model_copy(update={"require": needing_no_baseline(selected[first])})}
        if first != written and len(selected) > 1:
            if any(variant.require != needing_no_baseline(variant) for variant in selected.values()):
                problem = f"{name} requires a speed-up over '{written}', but this makes '{first}' the baseline"
                self.problems.append(self.origins.explain(("axes", "variant"), f"{problem}. Name '{written}' first"))
            notice = f"speed-ups in {name} are over '{first}', not over '{written}'"
            self.losses.append(self.origins.explain(("axes", "variant"), notice))
        return selected

    def _with_companions(self, name: str, benchmark: Benchmark, others: Mapping[str, Benchmark | None]) -> Benchmark:
        """Put the keys of the benchmark that runs beside this one into it, since a worker is sent only one."""

        def filled(label: str | None, own: Benchmark) -> Benchmark:
            if (wanted := own.companion_name) is None or (own.companion and wanted not in others):
                return own  # a stored config has them already
            if wanted not in others:
                problem = f"'{wanted}' is not among the selected benchmarks. {suggest(wanted, others.keys() - {name})}"
                self._complain(name, label, ("beside",), problem)
            elif other := others[wanted]:
                if isinstance(other, TensorBenchmark) and not other.variants and "world_size" not in other.axis_names:
                    return own.model_copy(update={"companion_keys": dump_embedded(other)})
                self._complain(name, label, ("beside",), f"'{wanted}' must run on one device, and have no variants")
            return own

        variants = {label: filled(label, variant) for label, variant in benchmark.variants.items()}
        whole = filled(next(iter(variants), None), benchmark)
        return whole.model_copy(update={"variants": variants}) if variants else whole

    def _check_selected_variants(self) -> None:
        if "variant" not in self._offered_axes:
            return
        for value in self._asked_labels:
            if value not in self._all_labels:
                problem = f"there is no variant '{value}'. {suggest(value, self._all_labels)}"
                self.problems.append(self.origins.explain(("axes", "variant"), problem))

    def check_objective(self, objective: str | None) -> None:
        if objective is not None and not is_metric(objective) and objective not in self._metric_names:
            problem = f"there is no metric '{objective}'. {suggest(objective, self._metric_names, EVERY_METRIC)}"
            self.problems.append(self.origins.explain(("objective",), problem))

    def check_parts(self, benches: Mapping[str, Benchmark], written: Data) -> None:
        for name, benchmark in benches.items():
            for label, variant in variants_of(benchmark).items():
                for key, problem in part_problems(name, variant, written):
                    self._complain(name, label, key, problem)

    def unselected_rows(self) -> list[str]:
        """A notice for each value that was asked of `points`, and that no benchmark has a row for."""
        return [
            self.origins.explain(("axes", axis), f"no row of `points` has {axis}={label}")
            for (axis, label), has_row in self._has_row.items()
            if not has_row
        ]

    def outranked_arguments(self, benches: Mapping[str, Benchmark]) -> list[str]:
        notices: list[str] = []
        for name, benchmark in benches.items():
            for label in variants_of(benchmark):
                notices += outranked(name, label, self._whole_variants[name, label])
        return list(dict.fromkeys(notices))

    def unreached_arguments(self) -> list[tuple[Override | None, str]]:
        """Each argument under `bench` that no variant which runs has taken, with a message."""
        notices: dict[tuple[str, KeyPath], tuple[Override | None, str]] = {}
        for name, written in self._config.items("bench"):
            if not written.items("variants"):
                continue
            wholes = [whole for (bench, _), whole in self._whole_variants.items() if bench == name]
            for origin in unreached(written, wholes):
                problem = f"it reaches none of the variants of {name} that run, so it has no effect"
                notices.setdefault((origin.place, origin.inner_key), (origin.argument, origin.explain(problem)))
        return list(notices.values())

    def unused_axes(self) -> dict[str, str]:
        specs = [spec for bench in self._config.value["bench"].values() for spec in specs_for(bench)]
        problems = {}
        for axis in self._root_axes:
            if axis not in self._offered_axes:
                problem = f"no selected benchmark has an axis '{axis}'. {axis_hint(axis, self._offered_axes, specs)}"
                problems[axis] = self.origins.explain(("axes", axis), problem)
        return problems

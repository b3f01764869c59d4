"""From composed data to a Config in which every benchmark and variant is whole."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runner.config.axes import AxisKeys, axis_values, read_value
from runner.config.benchmark import Benchmark, Problems, TensorBenchmark, spec_of, specs_for
from runner.config.conditions import metric_problems, needing_no_baseline, requirement_problems
from runner.config.fields import as_list, word
from runner.config.hints import EVERY_METRIC, axis_hint, keys_of
from runner.config.kinds import installed_kinds
from runner.config.loader import KeyPath, like
from runner.config.origins import Origins
from runner.config.overrides import Override
from runner.config.paths import anchor_paths, path_keys, with_interpreter
from runner.config.points import with_rows
from runner.config.schema import Config
from runner.config.settings import Interpreter, Settings
from runner.config.stored import dump_embedded
from runner.config.validate import (
    MAX_CASES,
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
from runner.trees import Tree
from runner.units import AxisValue, Scalar, Value, abridged, is_range

_MERGED = ("env", "measure", "timeout", "runtime", "axes")

Data = dict[str, Any]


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


def variants_of(benchmark: Benchmark) -> dict[str | None, Benchmark]:
    return dict(benchmark.variants.items()) if benchmark.variants else {None: benchmark}


def _layer(base: Data, over: Data) -> Data:
    merged = {key: {**base[key], **over[key]} for key in _MERGED if key in base and key in over}
    return {**base, **over, **merged}


def _present(data: Any) -> Any:
    return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def _vary(bench: Data, variant: Data) -> Data:
    """Keys that the variant makes meaningless go by themselves: `source` for a python variant, `call` for `setup`."""
    spec = spec_of(variant.get("kind") or bench.get("kind"))
    changes_kind = bool(variant.get("kind")) and word(variant["kind"]) != word(bench.get("kind"))
    dropped = spec.not_inherited(variant, changes_kind)
    if changes_kind:
        dropped |= bench.keys() - keys_of(spec).keys()
    whole: Data = _present({**{key: value for key, value in bench.items() if key not in dropped}, **variant})
    return whole


def _lift_axes(bench: Data, keys: AxisKeys) -> Data:
    """The keys that make an axis, moved under `axes`."""
    bench = dict(bench)
    axes = dict(bench.get("axes", {}))
    axes |= {name: bench.pop(name) for name in keys if name in bench}
    in_points = {name for row in bench.get("points", []) for name in row}
    defaults = {name: key.default for name, key in keys.items() if key.default is not None and name not in in_points}
    defaults |= {
        name: value for name, value in spec_of(bench.get("kind")).axis_defaults(bench).items() if name in defaults
    }
    staying = {name: axes[name] for name, key in keys.items() if key.stays_a_key and isinstance(axes.get(name), str)}
    return {**bench, **staying, "axes": {**defaults, **axes}}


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
    layers = [layer or {} for bench in benches for layer in (bench, *(bench.get("variants") or {}).values())]
    places = [layer.get(key) or {} for layer in layers for key in ("axes", "let", "tensors", "env")]
    return {
        name for place in (*places, *(row for layer in layers for row in layer.get("points") or ())) for name in place
    }


def _meanings(asked: Value) -> set[AxisValue]:
    """The values of rows that it selects. A shell takes the quotes off 3.10, so its label may be meant as text."""
    return {asked.value, asked.label}


class _Resolver:
    def __init__(self, data: Data, origins: Origins, overrides: list[Override], benches: Data) -> None:
        self.data = data
        self.own_names = _own_names(benches.values())
        self.specs = [spec for bench in benches.values() for spec in specs_for(bench)]
        self.origins = origins
        self.keys = [key for override in overrides if not override.is_definition for key in override.leaves]
        self.root_axes: Data = data.get("axes") or {}
        self.problems: list[str] = []
        self.used: set[str] = set()
        self.offered: set[str] = set()
        self.losses: list[str] = []
        self.metric_names = list(METRICS)
        self.variants: list[str] = []  # of the benchmark at hand, selected or not
        self.selected: dict[tuple[str, str], bool] = {}  # whether each value that was asked of `points` has a row

    def _argued(self, data: Data, prefix: KeyPath, names: tuple[str, ...]) -> Data:
        """The part of `data` that the command line set."""
        layer: Data = {}
        for key in self.keys:
            name, *inner = key[len(prefix) :] or ("",)
            if key[: len(prefix)] == prefix and name in names and name in data:
                if inner and isinstance(data[name], dict):
                    layer.setdefault(name, {})[inner[0]] = data[name].get(inner[0])
                else:
                    layer[name] = data[name]
        return layer

    def _select_points(self, bench: Data, name: str, spec: Any) -> list[Data]:
        keys = spec_of(bench.get("kind")).keys_among(())
        rows = [(read_value(name, row.get(name), keys), row) for row in bench["points"]]
        if all(isinstance(value.value, tuple) for value, _ in rows):
            spec = like([[]], spec)
        wanted = axis_values(name, spec, "cpu", keys)
        meant, present = set().union(*map(_meanings, wanted)), {value.value for value, _ in rows}
        kept = [row for value, row in rows if value.value in meant]
        if not any(map(is_range, as_list(spec))):  # a range only bounds the rows
            for each in wanted:
                has_row = not present.isdisjoint(_meanings(each))
                self.selected[name, each.label] = has_row or self.selected.get((name, each.label), False)
        if not kept:
            raise BadValue(f"no row of `points` is left; they have {abridged([value.label for value, _ in rows], 20)}")
        return kept

    def _layered(self, bench_name: str, variant: str | None, bench: Data, axis_keys: AxisKeys) -> Data:
        """With the root's settings under its own, and the command line's over them."""
        settings = tuple(Settings.model_fields)
        own = self._argued(bench, ("bench", bench_name), (*settings, "axes"))
        for name in axis_keys.keys() & bench.keys() & bench.get("axes", {}).keys() - own.get("axes", {}).keys():
            if ("bench", bench_name, name) not in self.keys:
                self.complain(bench_name, variant, (name,), f"`{name}` is given both as a key and under `axes`")
        if axis_keys:
            bench = _lift_axes(bench, axis_keys)
        bench = _layer({key: self.data[key] for key in settings if key in self.data}, bench)
        bench = _layer(bench, self._argued(self.data, (), settings))
        for name, spec in self.root_axes.items():
            if name in bench.get("axes", {}) or name in axis_keys:
                if not any(name in row for row in bench.get("points", [])):
                    bench = _layer(bench, {"axes": {name: like(bench.get("axes", {}).get(name), spec)}})
            elif isinstance(bench["env"].get(name), list):
                bench = _layer(bench, {"env": {name: as_list(spec)}})
            if any(name in row for row in bench.get("points", [])):
                try:
                    bench["points"] = self._select_points(bench, name, spec)
                except BadValue as error:
                    whose = f" (in the variant {variant}; choose others with variant=)" if variant else ""
                    self.complain(bench_name, variant, ("axes", name), f"{error}{whose}")
        bench = _layer(bench, own)
        return bench | {name: bench["axes"][name] for name, key in axis_keys.items() if key.on_request}

    def whole(self, bench_name: str, variant: str | None, bench: Data) -> Benchmark | None:
        """None if it has problems, which are kept."""
        spec = spec_of(bench.get("kind"))
        # On the command line, such a key is asked for only where no benchmark has the name as its own.
        axis_keys = spec.keys_among({*bench, *self.root_axes.keys() - self.own_names})
        bench = self._layered(bench_name, variant, bench, axis_keys)
        found = list(_misplaced_keys(bench, spec))
        try:
            benchmark = spec.model_validate({key: bench[key] for key in keys_of(spec) if key in bench})
        except ValidationError as error:
            found += problems_in(spec, error)
        else:
            if benchmark.kind:
                found += find_problems(benchmark)
            found = found or [
                *metric_problems(benchmark, self.variants),
                *requirement_problems(benchmark, self.variants),
            ]
            self.offered |= {name for name in benchmark.axis_names if found or benchmark.uses_axis(name)}
        for key, problem in found:
            self.complain(bench_name, variant, key, problem)
        if found:
            return None
        self.metric_names += [*benchmark.metric_names, *benchmark.metrics]
        self.losses += [self.origins.explain_in(bench_name, variant, *loss) for loss in find_losses(benchmark)]
        if "seed" in benchmark.point_names and self.origins.is_set(("seed",)):
            self.losses.append(self.origins.explain(("seed",), f"the rows of {bench_name} have seeds of their own"))
        return benchmark.model_copy(update={"let": order_lets(benchmark.let)})

    def complain(self, bench: str, variant: str | None, key: KeyPath, problem: str) -> None:
        self.problems.append(self.origins.explain_in(bench, variant, key, problem))

    def _with_reference(
        self, name: str, variant: str | None, benchmark: Benchmark | None, whole: Callable[[str], Benchmark | None]
    ) -> Benchmark | None:
        """The variant that a check names goes into that check, since it need not be among those that are selected."""
        check = benchmark and benchmark.check
        if not (benchmark and check and check.variant):
            return benchmark
        if check.variant not in self.variants:
            if not check.against:  # a stored config has it already
                problem = f"there is no variant '{check.variant}'. {suggest(check.variant, self.variants)}"
                self.complain(name, variant, ("check", "variant"), problem)
            return benchmark
        if not (other := whole(check.variant)):
            return None
        if not isinstance(other, TensorBenchmark):
            self.complain(name, variant, ("check", "variant"), f"a {other.kind} variant gives no answer to compare")
        return benchmark.model_copy(update={"check": check.model_copy(update={"against": dump_embedded(other)})})

    def _keeping_baseline(self, name: str, selected: dict[str, Benchmark]) -> dict[str, Benchmark]:
        """The first of the selected variants is the baseline, but a requirement was written for the file's first."""
        written, first = self.variants[0], next(iter(selected))
        if list(selected) == [written]:  # the planner cannot tell that it is the baseline
            return {first: selected[first].model_copy(update={"require": needing_no_baseline(selected[first])})}
        if first != written and len(selected) > 1:
            if any(each.require != needing_no_baseline(each) for each in selected.values()):
                problem = f"{name} requires a speed-up over '{written}', but this makes '{first}' the baseline"
                self.problems.append(self.origins.explain(("axes", "variant"), f"{problem}. Name '{written}' first"))
            notice = f"speed-ups in {name} are over '{first}', not over '{written}'"
            self.losses.append(self.origins.explain(("axes", "variant"), notice))
        return selected

    def benchmark(self, name: str, written: Data) -> Benchmark | None:
        keys = {key: target for spec in specs_for(written) for key, target in path_keys(spec).items()}

        def anchored(layer: Data, *place: str) -> Data:
            return anchor_paths(layer, keys, lambda key: self.origins.folder(("bench", name, *place, *key)))

        bench = anchored(_present(written))
        variants = bench.pop("variants", {})
        self.variants = list(variants)

        @cache
        def whole(variant: str) -> Benchmark | None:
            own = anchored(variants[variant] or {}, "variants", variant)
            if written.get("folder") and "folder" not in (variants[variant] or {}):
                own = {**own, "folder": bench["folder"]}  # one that is set beats the default of the variant's own file
            if own.get("variants"):
                self.complain(name, variant, ("variants",), "a variant cannot have variants of its own")
                return None
            return self.whole(name, variant, _vary(bench, own))

        if not variants:
            return self._with_reference(name, None, self.whole(name, None, bench), whole)
        self.offered.add("variant")
        wanted = [str(value) for value in as_list(self.root_axes.get("variant"))] or list(variants)
        self.used |= set(variants)
        resolved = {}
        for variant in filter(variants.__contains__, wanted):
            if found := self._with_reference(name, variant, whole(variant), whole):
                resolved[variant] = found
        if not resolved:
            return None
        resolved = self._keeping_baseline(name, resolved)
        first = next(iter(resolved.values()))
        return first.model_copy(update={"variants": resolved, "description": str(bench.get("description", ""))})

    def with_companions(self, name: str, benchmark: Benchmark, others: Mapping[str, Benchmark | None]) -> Benchmark:
        """The keys of the benchmark that runs beside it go into it, since a worker is sent only one."""

        def filled(variant: str | None, own: Benchmark) -> Benchmark:
            if (wanted := own.companion_name) is None or (own.companion and wanted not in others):
                return own  # a stored config has them already
            if wanted not in others:
                problem = f"'{wanted}' is not among the selected benchmarks. {suggest(wanted, others.keys() - {name})}"
                self.complain(name, variant, ("beside",), problem)
            elif other := others[wanted]:
                if isinstance(other, TensorBenchmark) and not other.variants and "world_size" not in other.axis_names:
                    return own.model_copy(update={"companion_keys": dump_embedded(other)})
                self.complain(name, variant, ("beside",), f"'{wanted}' must run on one device, and have no variants")
            return own

        variants = {label: filled(label, variant) for label, variant in benchmark.variants.items()}
        whole = filled(next(iter(variants), None), benchmark)
        return whole.model_copy(update={"variants": variants}) if variants else whole

    def unknown_variants(self) -> None:
        for value in as_list(self.root_axes.get("variant")) if "variant" in self.offered else ():
            if str(value) not in self.used:
                problem = f"there is no variant '{value}'. {suggest(value, self.used)}"
                self.problems.append(self.origins.explain(("axes", "variant"), problem))

    def unselected_rows(self) -> list[str]:
        return [
            self.origins.explain(("axes", name), f"no row of `points` has {name}={label}")
            for (name, label), has_row in self.selected.items()
            if not has_row
        ]

    def unused_axes(self) -> dict[str, str]:
        problems = {}
        for name in (name for name in self.root_axes if name not in self.offered):
            hint = axis_hint(name, self.offered, self.specs)
            problems[name] = self.origins.explain(("axes", name), f"no selected benchmark has an axis '{name}'. {hint}")
        return problems


def resolve(data: Data, origins: Origins, overrides: list[Override]) -> tuple[Config, dict[str, str], list[str]]:
    """The config, a message for each overridden axis that no benchmark has, and notices of what has no effect."""
    for bench in (data, *(data["bench"].values() if isinstance(data.get("bench"), dict) else ())):
        if isinstance(bench, dict) and isinstance(bench.get("env"), dict):
            remember(bench["env"])
    written = validate(data, origins)
    if not (selected := _present(data.get("bench") or {})):
        raise ConfigError("no benchmark is selected. Give a file, bench=NAME or suite=NAME; `kernrig list` shows them")
    data = with_interpreter(data, (), origins)
    selected = {name: with_interpreter(bench, ("bench", name), origins) for name, bench in selected.items()}
    left_out: list[str] = []
    selected = {name: with_rows(bench, ("bench", name), origins, left_out) for name, bench in selected.items()}
    resolver = _Resolver(data, origins, overrides, selected)
    resolved = {name: resolver.benchmark(name, bench) for name, bench in selected.items()}
    resolved = {name: each and resolver.with_companions(name, each, resolved) for name, each in resolved.items()}
    resolver.unknown_variants()
    objective = written.objective
    if objective is not None and not is_metric(objective) and objective not in resolver.metric_names:
        problem = f"there is no metric '{objective}'. {suggest(objective, resolver.metric_names, EVERY_METRIC)}"
        resolver.problems.append(origins.explain(("objective",), problem))
    if resolver.problems:
        refuse([*resolver.problems, *resolver.unused_axes().values()])
    benches = {name: benchmark for name, benchmark in resolved.items() if benchmark is not None}
    cases = sum(count_cases(variant) for bench in benches.values() for variant in variants_of(bench).values())
    if cases * written.rounds > MAX_CASES:
        count = f"{cases * written.rounds:,}" if cases < 10**18 else "far too many"
        raise ConfigError(f"the axes and rounds make {count} cases; the limit is {MAX_CASES:,}")
    # From a file, a relative output_dir is relative to that file, like every path in it.
    folder = origins.folder(("output_dir",)) if origins.is_set(("output_dir",)) else Path.cwd()
    output_dir = os.path.normpath(folder / os.path.expanduser(written.output_dir))
    runtime = Interpreter.model_validate(data.get("runtime") or {})
    config = written.model_copy(update={"bench": benches, "output_dir": output_dir, "runtime": runtime})
    return config, resolver.unused_axes(), [*left_out, *resolver.losses, *resolver.unselected_rows()]

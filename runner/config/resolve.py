"""From composed data to a Config in which every benchmark and variant is whole."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.axes import COLLECTIVE_AXES, COLLECTIVE_DEFAULTS, applies, axis_values, read_value
from runner.config.fields import as_list, word
from runner.config.origins import Origins
from runner.config.overrides import Override
from runner.config.reader import KeyPath
from runner.config.rules import (
    KIND_KEYS,
    KIND_SPECIFIC,
    MAX_CASES,
    count_cases,
    env_axes,
    find_problems,
    ops_of,
    order_lets,
    point_names,
)
from runner.config.schema import Benchmark, Config, Settings
from runner.config.validation import dotted_root_keys, refuse, validate
from runner.errors import BadValue, ConfigError, suggest
from runner.redaction import remember
from runner.units import Scalar

_MERGED = ("env", "measure", "timeout", "axes")
_ALTERNATIVES = {"call": "setup", "setup": "call", "source": "code", "code": "source"}

Data = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One run's config, frozen."""

    config: Config
    swept: dict[str, Scalar | None] = field(default_factory=dict)
    origins: Origins = field(default_factory=Origins)
    notices: tuple[str, ...] = ()
    home: Path = field(default_factory=Path.cwd)  # whose git commit is recorded


def variants_of(benchmark: Benchmark) -> dict[str | None, Benchmark]:
    return dict(benchmark.variants.items()) if benchmark.variants else {None: benchmark}


def _layer(base: Data, over: Data) -> Data:
    merged = {key: {**base[key], **over[key]} for key in _MERGED if key in base and key in over}
    return {**base, **over, **merged}


def _present(data: Any) -> Any:
    return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def _without_nulls(data: Data) -> Data:
    """For validating what was written: there a null removes a key, and need not have its type."""

    def clean(bench: Any) -> Any:
        bench = _present(bench)
        if isinstance(bench, dict) and isinstance(bench.get("variants"), dict):
            bench["variants"] = {name: _present(variant or {}) for name, variant in bench["variants"].items()}
        return bench

    benches = _present(data.get("bench") or {})
    return {
        **data,
        "bench": {name: clean(bench) for name, bench in benches.items()} if isinstance(benches, dict) else benches,
    }


def _anchor_paths(bench: Data, key: KeyPath, origins: Origins) -> Data:
    """Paths made absolute, each against the file that holds it."""

    def anchored(text: Any, *inner: str) -> str:
        place, colon, name = (text, "", "") if inner[0] in ("source", "folder") else str(text).rpartition(":")
        if inner[0] not in ("source", "folder") and not place.endswith(".py"):
            return str(text)
        return f"{os.path.normpath(origins.folder((*key, *inner)) / os.path.expanduser(str(place)))}{colon}{name}"

    bench = dict(bench)
    for name in ("source", "call", "setup", "folder"):
        if bench.get(name) is not None:
            bench[name] = anchored(bench[name], name)
    if isinstance(bench.get("check"), dict) and bench["check"].get("reference"):
        bench["check"] = {**bench["check"], "reference": anchored(bench["check"]["reference"], "check", "reference")}
    if code := next((name for name in _ALTERNATIVES if bench.get(name)), None):
        bench.setdefault("folder", str(origins.folder((*key, code))))
    return bench


def _vary(bench: Data, variant: Data) -> Data:
    """Keys that the variant makes meaningless go by themselves: `source` for a python variant, `call` for `setup`."""
    dropped = {_ALTERNATIVES[key] for key in variant if key in _ALTERNATIVES and variant[key] is not None}
    if variant.get("kind") and word(variant["kind"]) != word(bench.get("kind")):
        dropped |= KIND_SPECIFIC - KIND_KEYS[word(variant["kind"])]
    whole: Data = _present({**{key: value for key, value in bench.items() if key not in dropped}, **variant})
    return whole


def _lift_collective_axes(bench: Data) -> Data:
    bench = dict(bench)
    axes = dict(bench.get("axes", {}))
    for name in COLLECTIVE_AXES:
        if name in bench:
            axes[name] = bench.pop(name)
    in_points = {name for row in bench.get("points", []) for name in row}
    axes = {**{name: value for name, value in COLLECTIVE_DEFAULTS.items() if name not in in_points}, **axes}
    if isinstance(axes.get("op"), str):
        bench["op"] = axes["op"]  # its own op, which a case's name leaves out
    return {**bench, "axes": axes}


class _Resolver:
    def __init__(self, data: Data, origins: Origins, overrides: list[Override]) -> None:
        self.data = data
        self.origins = origins
        self.keys = [override.key for override in overrides if not override.delete and not override.is_group]
        self.root_axes: Data = data.get("axes") or {}
        self.problems: list[str] = []
        self.used: set[str] = set()
        self.offered: set[str] = set()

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
        collective = word(bench.get("kind")) == "collective"
        rows = [(read_value(name, row.get(name), collective), row) for row in bench["points"]]
        wanted = [value.value for value in axis_values(name, spec, "cpu", collective)]
        kept = [row for value, row in rows if value.value in wanted]
        if not kept:
            raise BadValue(f"no row of `points` is left; they have {', '.join(value.label for value, _ in rows)}")
        return kept

    def whole(self, bench_name: str, variant: str | None, bench: Data) -> Benchmark:
        settings = tuple(Settings.model_fields)
        own = self._argued(bench, ("bench", bench_name), (*settings, "axes"))
        collective = word(bench.get("kind")) == "collective"
        if collective:
            for name in set(COLLECTIVE_AXES) & bench.keys() & bench.get("axes", {}).keys() - own.get("axes", {}).keys():
                if ("bench", bench_name, name) not in self.keys:
                    self.complain(bench_name, variant, (name,), f"`{name}` is given both as a key and under `axes`")
            bench = _lift_collective_axes(bench)
        bench = _layer({key: self.data[key] for key in settings if key in self.data}, bench)
        bench = _layer(bench, self._argued(self.data, (), settings))
        for name, spec in self.root_axes.items():
            if name in bench.get("axes", {}) or (collective and name in COLLECTIVE_AXES):
                if not any(name in row for row in bench.get("points", [])):
                    bench = _layer(bench, {"axes": {name: spec}})
            elif isinstance(bench["env"].get(name), list):
                bench = _layer(bench, {"env": {name: as_list(spec)}})
            if any(name in row for row in bench.get("points", [])):
                try:
                    bench["points"] = self._select_points(bench, name, spec)
                except BadValue as error:
                    self.complain(bench_name, variant, ("axes", name), str(error))
        benchmark = Benchmark.model_validate(_layer(bench, own))
        found = list(find_problems(benchmark))
        for key, problem in found:
            self.complain(bench_name, variant, key, problem)
        if found:
            self.offered |= {*benchmark.axes, *point_names(benchmark)}
            return benchmark
        names = {*benchmark.axes, *point_names(benchmark), *env_axes(benchmark)}
        self.offered |= {name for name in names if not collective or any(applies(name, op) for op in ops_of(benchmark))}
        return benchmark.model_copy(update={"let": order_lets(benchmark.let)})

    def complain(self, bench: str, variant: str | None, key: KeyPath, problem: str) -> None:
        self.problems.append(self.origins.explain_in(bench, variant, key, problem))

    def benchmark(self, name: str, written: Data) -> Benchmark | None:
        bench = _anchor_paths(_present(written), ("bench", name), self.origins)
        variants = bench.pop("variants", {})
        if not variants:
            return self.whole(name, None, bench)
        self.offered.add("variant")
        wanted = [str(value) for value in as_list(self.root_axes.get("variant"))] or list(variants)
        self.used |= set(variants)
        resolved = {}
        for variant in filter(variants.__contains__, wanted):
            own = _anchor_paths(variants[variant] or {}, ("bench", name, "variants", variant), self.origins)
            if own.get("variants"):
                self.complain(name, variant, ("variants",), "a variant cannot have variants of its own")
                continue
            resolved[variant] = self.whole(name, variant, _vary(bench, own))
        if not resolved:
            return None
        first = next(iter(resolved.values()))
        return first.model_copy(update={"variants": resolved, "description": str(bench.get("description", ""))})

    def unknown_variants(self) -> None:
        for value in as_list(self.root_axes.get("variant")) if "variant" in self.offered else ():
            if str(value) not in self.used:
                problem = f"there is no variant '{value}'. {suggest(value, self.used)}"
                self.problems.append(self.origins.explain(("axes", "variant"), problem))

    def unused_axes(self) -> dict[str, str]:
        problems = {}
        for name in self.root_axes.keys() - self.offered:
            keys = dotted_root_keys()
            nested = [key for key in keys if key.endswith(f".{name}")]
            hint = f"Did you mean '{nested[0]}'?" if nested else suggest(name, [*self.offered, *keys, "suite"])
            if not hint.startswith("Did"):
                hint = f"The axes are: {', '.join(sorted(self.offered))}." if self.offered else "They have no axes."
            problems[name] = self.origins.explain(("axes", name), f"no selected benchmark has an axis '{name}'. {hint}")
        return problems


def resolve(data: Data, origins: Origins, overrides: list[Override]) -> tuple[Config, dict[str, str]]:
    """The config, and a message for each overridden axis that no benchmark has."""
    for bench in (data, *(data["bench"].values() if isinstance(data.get("bench"), dict) else ())):
        if isinstance(bench, dict) and isinstance(bench.get("env"), dict):
            remember(bench["env"])
    written = validate(_without_nulls(data), origins)
    if not written.bench:
        raise ConfigError("no benchmark is selected. Give a file, bench=NAME or suite=NAME; `kernrig list` shows them")
    resolver = _Resolver(data, origins, overrides)
    resolved = {name: resolver.benchmark(name, data["bench"][name]) for name in written.bench}
    resolver.unknown_variants()
    if resolver.problems:
        refuse([*resolver.problems, *resolver.unused_axes().values()])
    benches = {name: benchmark for name, benchmark in resolved.items() if benchmark is not None}
    cases = sum(count_cases(variant) for bench in benches.values() for variant in variants_of(bench).values())
    if cases * written.rounds > MAX_CASES:
        count = f"{cases * written.rounds:,}" if cases < 10**18 else "far too many"
        raise ConfigError(f"the axes and rounds make {count} cases; the limit is {MAX_CASES:,}")
    # From a file, a relative output_dir is relative to that file, like every path in it.
    stated = origins.find(("output_dir",))
    folder = stated.folder if stated and written.output_dir != Config().output_dir else Path.cwd()
    output_dir = os.path.normpath(folder / os.path.expanduser(written.output_dir))
    return written.model_copy(update={"bench": benches, "output_dir": output_dir}), resolver.unused_axes()

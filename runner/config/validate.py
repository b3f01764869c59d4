"""Strict validation, with every problem reported at once and in the user's terms.

`validate` checks the types of the keys as they are written. `find_problems` and `find_losses` then check each whole
benchmark, as far as that can be done without a device.
"""

import graphlib
import itertools
import keyword
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from runner.config.axes import DEVICE_TYPES, AxisKeys, count_values, identity, read_point, read_value, row_identity
from runner.config.benchmark import (
    Benchmark,
    Problems,
    TensorBenchmark,
    built_in_specs,
    spec_of,
    specs_for,
)
from runner.config.fields import CODE_SUFFIXES, DATA_SUFFIXES, EXTENSION_SUFFIXES, PathTo, as_list
from runner.config.hints import key_hint, keys_of
from runner.config.kinds import BUILT_IN_KINDS
from runner.config.origins import Node, Origins
from runner.config.overrides import ROOT_KEYS
from runner.config.paths import path_in, texts_of
from runner.config.scalars import KeyPath, ambiguous_word, columns_of
from runner.config.schema import Config
from runner.dtypes import DTYPES
from runner.errors import BadValue, ConfigError, shorten, suggest
from runner.expressions import check_names, names_in
from runner.units import AxisValue, is_range

MAX_CASES = 1_000_000
MACHINE_NAMES = ("device_type", "sm_count")
_MAX_SHOWN = 20
_MAX_REPEATS_TOLD = 10
_NO_PATTERN = "A `*` stands for many files only in the `call`, `module` or `source` of one of `variants`"


def refuse(problems: Iterable[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise ConfigError(distinct[0])
    if distinct:
        lines = distinct if len(distinct) <= _MAX_SHOWN else [*distinct[:_MAX_SHOWN], "..."]
        raise ConfigError(f"{len(distinct)} problems:\n" + "\n".join(f"  {line}" for line in lines))


def _unknown_key(key: KeyPath, models: Iterable[type[BaseModel]]) -> str:
    name = str(key[-1])
    if name.count(")") > name.count("("):
        return "YAML split a call at its comma. Inside {...} put the whole call in quotes"
    return f"unknown key '{name}'. {key_hint(key, models)}"


def _problem(model: type[BaseModel], error: Any) -> str:
    key, value = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden":
            name = str(key[-1])
            is_benchmarks = any(name in keys_of(spec) for spec in built_in_specs())
            if model is Config and len(key) == 1 and (is_benchmarks or (isinstance(value, dict) and "kind" in value)):
                return f"unknown key '{name}' at the top. Put benchmarks under `bench:`, or give a bare one its `kind`"
            if key[:-1] == ("inputs",) and isinstance(value, dict) and "shape" in value:
                return f"unknown key '{name}'. To declare a tensor, use `tensors` in place of `inputs`."
            return _unknown_key(key, [model])
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is required"
        case "model_type" | "dict_type":
            return _no_mapping(value)
    return f"{error['msg']}, not {shorten(value)}"


def _no_mapping(value: object) -> str:
    hint = ". A colon needs a space after it" if re.search(r"\w:\S", str(value)) else ""
    return f"expected keys and values, not {shorten(value)}{hint}"


def problems_in(model: type[BaseModel], error: ValidationError, is_whole: bool = True) -> Problems:
    """pydantic's errors in the user's terms. Data that is not whole yet may lack required keys."""
    for item in error.errors():
        key = tuple(part for part in item["loc"] if part != "[key]")
        if is_whole or item["type"] != "missing":
            yield key, _problem(model, item)


def _written_problems(layer: Any, specs: list[type[Benchmark]]) -> Problems:
    """The problems with the types in a benchmark or a variant, as it is written.

    The first spec that has a key checks it, and a required key may come later.
    """
    if not isinstance(layer, dict):
        yield (), _no_mapping(layer)
        return
    left = {key: value for key, value in layer.items() if value is not None}  # a null removes a key
    if not isinstance(variants := left.pop("variants", {}), dict):
        yield ("variants",), _no_mapping(variants)
        variants = {}
    # A key of another built-in kind is told of once the benchmark is whole, since a variant may drop it.
    for spec in itertools.chain(specs, (spec_of(name) for name in BUILT_IN_KINDS if left)):
        try:
            spec.model_validate({key: left.pop(key) for key in keys_of(spec) if key in left})
        except ValidationError as error:
            yield from problems_in(spec, error, is_whole=False)
    for key in left:
        yield (key,), _unknown_key((key,), specs if set(specs) != {Benchmark} else built_in_specs())
    for name, variant in variants.items():
        own = [spec for spec in specs_for(variant) if spec is not Benchmark]
        for key, problem in _written_problems(variant or {}, [*own, *specs]):
            yield ("variants", name, *key), problem


def validate(data: dict[str, Any], origins: Origins) -> Config:
    """Check the type of every key as it is written. Gives the root's keys, without the benchmarks."""
    benches = data.get("bench") or {}
    problems: list[tuple[KeyPath, str]] = []
    for name, bench in benches.items() if isinstance(benches, dict) else ():
        if bench is not None:
            problems += [(("bench", name, *key), text) for key, text in _written_problems(bench, specs_for(bench))]
    try:
        root = Config.model_validate({**data, "bench": {} if isinstance(benches, dict) else benches})
    except ValidationError as error:
        problems += problems_in(Config, error)
    refuse(origins.explain(key, problem) for key, problem in problems)
    return root


def order_lets(lets: dict[str, Any]) -> dict[str, Any]:
    """Sort `let` so that each name comes after those that it uses."""
    try:
        order = graphlib.TopologicalSorter({name: names_in(lets[name]) & lets.keys() for name in lets}).static_order()
        return {name: lets[name] for name in order}
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise BadValue(f"`let` goes in a cycle: {' -> '.join(reversed(cycle))}", ("let", cycle[0])) from None


def count_cases(benchmark: Benchmark) -> int:
    """The most cases that a benchmark can have, on any device and before `where`."""
    counts = [max(1, len(benchmark.points)), *map(len, benchmark.env_axes.values())]
    for name, spec in benchmark.axes.items():
        try:
            counts.append(max(count_values(name, spec, device, benchmark.active_keys) for device in DEVICE_TYPES))
        except BadValue as error:
            raise BadValue(str(error), ("axes", name)) from None
    return math.prod(counts)


def _file_problems(benchmark: Benchmark) -> Problems:
    for key, target, text in texts_of(benchmark):
        path = path_in(text, target)
        if target is PathTo.FUNCTION:
            place, _, name = text.rpartition(":")
            parts = name.split(".") + (place.split(".") if place and not path else [])
            if text.endswith(CODE_SUFFIXES) or not all(part.isidentifier() for part in parts):
                forms = "file.py:name, package.module:name or a dotted name"
                yield key, f"'{text}' does not name a function. Write {forms}"
                continue
            if place.endswith(EXTENSION_SUFFIXES) and key not in benchmark.extension_keys:
                yield key, "only the `call` of a python benchmark can name a C++ or CUDA file"
                continue
        if path is None or target is PathTo.FOLDER:
            continue
        if target is PathTo.DATA and not path.lower().endswith(DATA_SUFFIXES):
            yield key, f"a tensor's file must end in one of {', '.join(DATA_SUFFIXES)}"
            continue
        if len(Path(path).name) > 250 or not Path(path).is_file():
            beside = [file.name for file in Path(path).parent.glob(f"*{Path(path).suffix[:8]}")]
            hint = _NO_PATTERN if "*" in path else suggest(Path(path).name, beside)
            yield key, f"there is no file {path}. {hint}"


def _name_problems(benchmark: Benchmark) -> Problems:
    declared: dict[str, str] = dict.fromkeys((*MACHINE_NAMES, "variant"), "kernrig itself")
    for key, name in benchmark.declarations():
        if not name.isidentifier() or keyword.iskeyword(name):
            yield key, f"'{name}' cannot be a name. Use letters, digits and underscores"
        elif name in ROOT_KEYS and key[0] in ("axes", "points") and (key[0], name) != ("points", "seed"):
            yield key, f"'{name}' is a root key, so {name}=... could never reach this axis. Rename the axis"
        elif name in declared:
            yield key, f"'{name}' is already a name in {declared[name]}"
        declared[name] = f"`{key[0]}`"
    for index, row in enumerate(benchmark.points):
        if row.keys() != benchmark.points[0].keys() or not row:
            yield ("points", index), f"every row needs the same names: {', '.join(benchmark.points[0])}"
        for name, value in row.items():
            try:
                read_point(name, value, benchmark.active_keys)
            except BadValue as error:
                yield ("points", index, name), str(error)


def expression_problems(benchmark: Benchmark) -> Problems:
    """The names in a benchmark's expressions, and in its `x`, that it does not have."""
    axes = benchmark.axis_names
    scalars = [*axes, *benchmark.let, *MACHINE_NAMES, "variant", *benchmark.names_in_code(benchmark.constant_names())]
    for key, expression, known in benchmark.expressions(scalars):
        try:
            check_names(expression, known)
        except BadValue as error:
            yield key, str(error)
    if benchmark.x is not None and benchmark.x not in axes:
        yield ("x",), f"'{benchmark.x}' is not an axis. {suggest(benchmark.x, axes)}"


def _setting_problems(benchmark: Benchmark) -> Problems:
    if "CUDA_VISIBLE_DEVICES" in benchmark.env_axes:
        yield ("env", "CUDA_VISIBLE_DEVICES"), "this cannot be an axis. Use device=[cuda:0,cuda:1], or sweep it with -m"
    if benchmark.measure.duration_s is not None:
        if not benchmark.measure.duration_s:
            yield ("measure", "duration"), "a soak must last longer than 0 s"
        others = {
            "measure.samples": benchmark.measure.samples,
            "trace": benchmark.trace,
            "counters": benchmark.counters,
            "measure.explain": benchmark.measure.explain,
        }
        for name in filter(others.__getitem__, others):
            yield ("measure", "duration"), f"a soak goes by the clock and only times, so it cannot have `{name}`"
    if benchmark.measure.cache == "cold" and (batch := benchmark.measure.batch or 1) > 1:
        yield ("measure", "batch"), f"a cold cache works between samples, so the batch must be 1, not {batch}"


def ambiguous_axes(whole: Node, axis_keys: AxisKeys) -> Problems:
    """The axes of a merged variant on which an unquoted yes, no, on or off would pass as text, which is always true."""
    words: dict[KeyPath, str | None] = {}
    for name, axis in whole.items("axes"):
        replaced = [value for origin in axis.history for value in as_list(origin.written)]
        words["axes", name] = ambiguous_word(as_list(axis.value), [text for text in replaced if "${" not in str(text)])
    for name, values in columns_of(whole.value.get("points", [])).items():
        words["points", 0, name] = ambiguous_word(values)
    for key, word in words.items():
        if word and not (key[-1] in axis_keys and axis_keys[str(key[-1])].read):
            boolean = "true" if word.lower() in ("yes", "on") else "false"
            cure = f"Write {boolean} for the boolean, or '{word}' in quotes for the text"
            yield key, f"{word} could be {boolean}, or text, since YAML 1.2 has only true and false. {cure}"


def find_problems(benchmark: Benchmark) -> Problems:
    """What is wrong with a whole benchmark beyond the types of its keys."""
    try:
        count_cases(benchmark)
        order_lets(benchmark.let)
        yield from benchmark.problems()
    except BadValue as error:
        yield error.key, str(error)
        return
    for rule in (_file_problems, _name_problems, expression_problems, _setting_problems):
        if not (benchmark.discovers and rule is expression_problems):  # planning checks those, once it has the axes
            yield from rule(benchmark)


def find_losses(benchmark: Benchmark) -> Problems:
    """What a whole benchmark sets to no effect. It still runs, and the user is told."""
    yield from benchmark.losses()
    yield from _repeated_values(benchmark)
    yield from _repeated_rows(benchmark)
    if isinstance(benchmark, TensorBenchmark):
        yield from _idle_bounds(benchmark)


def _repeated_values(benchmark: Benchmark) -> Problems:
    keys = benchmark.active_keys
    for name, spec in benchmark.axes.items():
        labels: dict[tuple[bool, AxisValue], str] = {}
        for written in spec if isinstance(spec, list) else ():
            if not is_range(written):
                value = read_value(name, written, keys)
                first = labels.setdefault(identity(value), value.label)
                if first != value.label:
                    yield ("axes", name), f"{first} and {value.label} are one number, so they are one case"


def _repeated_rows(benchmark: Benchmark) -> Problems:
    keys = benchmark.active_keys
    first_rows: dict[object, int] = {}
    repeats = []
    for number, row in enumerate(benchmark.points, 1):
        first = first_rows.setdefault(row_identity(row, keys), number)
        if first != number:
            repeats.append((number, first))
    for number, first in repeats[:_MAX_REPEATS_TOLD]:
        yield ("points",), f"row {number} has the values of row {first}, so they are one case"
    if len(repeats) > _MAX_REPEATS_TOLD:
        yield ("points",), f"{len(repeats):,} rows in all repeat an earlier one"


def _idle_bounds(benchmark: TensorBenchmark) -> Problems:
    for name, tensor in benchmark.tensors.items():
        if tensor.high is None:
            continue
        if tensor.dtype is None:
            is_float = "dtype" not in benchmark.axis_names
        else:
            is_float = "float" in str(DTYPES.get(str(tensor.dtype)))
        if is_float and tensor.fill is None and tensor.low is None:
            yield ("tensors", name, "high"), "`high` alone gives whole numbers. For fractions, add fill: uniform"
        if tensor.fill not in (None, "randint", "uniform"):
            yield ("tensors", name, "high"), f"`high` does nothing with fill: {tensor.fill}"

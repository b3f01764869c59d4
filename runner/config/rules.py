"""What a whole benchmark must satisfy beyond the types of its keys. All of it is known without a device."""

import graphlib
import keyword
import math
from pathlib import Path
from typing import Any

from runner.config.axes import DEVICE_TYPES, count_values, read_point
from runner.config.benchmark import Benchmark, Problems
from runner.config.fields import CODE_SUFFIXES, DATA_SUFFIXES, EXTENSION_SUFFIXES, PathTo
from runner.config.overrides import ROOT_KEYS
from runner.config.paths import path_in, texts_of
from runner.errors import BadValue, suggest
from runner.expressions import check_names, names_in

MAX_CASES = 1_000_000
MACHINE_NAMES = ("device_type", "sm_count")


def order_lets(lets: dict[str, Any]) -> dict[str, Any]:
    """Each name after those that it uses."""
    try:
        order = graphlib.TopologicalSorter({name: names_in(lets[name]) & lets.keys() for name in lets}).static_order()
        return {name: lets[name] for name in order}
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise BadValue(f"`let` goes in a cycle: {' -> '.join(reversed(cycle))}", ("let", cycle[0])) from None


def count_cases(benchmark: Benchmark) -> int:
    """At most this many, on any device and before `where`."""
    counts = [max(1, len(benchmark.points)), *map(len, benchmark.env_axes.values())]
    for name, spec in benchmark.axes.items():
        try:
            counts.append(max(count_values(name, spec, device, benchmark.active_keys) for device in DEVICE_TYPES))
        except BadValue as error:
            raise BadValue(str(error), ("axes", name)) from None
    return math.prod(counts)


def _files(benchmark: Benchmark) -> Problems:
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
            yield key, f"there is no file {path}. {suggest(Path(path).name, beside)}"


def _declarations(benchmark: Benchmark) -> Problems:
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


def _expressions(benchmark: Benchmark) -> Problems:
    axes = benchmark.axis_names
    for key, expression, known in benchmark.expressions([*axes, *benchmark.let, *MACHINE_NAMES, "variant"]):
        try:
            check_names(expression, known)
        except BadValue as error:
            yield key, str(error)
    if benchmark.x is not None and benchmark.x not in axes:
        yield ("x",), f"'{benchmark.x}' is not an axis. {suggest(benchmark.x, axes)}"


def _settings(benchmark: Benchmark) -> Problems:
    if "CUDA_VISIBLE_DEVICES" in benchmark.env_axes:
        yield ("env", "CUDA_VISIBLE_DEVICES"), "this cannot be an axis. Use device=[cuda:0,cuda:1], or sweep it with -m"
    if benchmark.measure.duration_s is not None:
        if not benchmark.measure.duration_s:
            yield ("measure", "duration"), "a soak must last longer than 0 s"
        others = {
            "measure.samples": benchmark.measure.samples,
            "trace": benchmark.trace,
            "counters": benchmark.counters,
        }
        for name in filter(others.__getitem__, others):
            yield ("measure", "duration"), f"a soak goes by the clock and only times, so it cannot have `{name}`"
    if benchmark.measure.cache == "cold" and (batch := benchmark.measure.batch or 1) > 1:
        yield ("measure", "batch"), f"a cold cache works between samples, so the batch must be 1, not {batch}"


def find_problems(benchmark: Benchmark) -> Problems:
    try:
        count_cases(benchmark)
        order_lets(benchmark.let)
        yield from benchmark.problems()
    except BadValue as error:
        yield error.key, str(error)
        return
    for rule in (_files, _declarations, _expressions, _settings):
        yield from rule(benchmark)

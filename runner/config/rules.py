"""What a whole benchmark must satisfy beyond the types of its keys. All of it is known without a device."""

import graphlib
import keyword
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.collectives import OPS
from runner.config.axes import DEVICE_TYPES, axis_values, count_values, read_value
from runner.config.overrides import ROOT_KEYS
from runner.config.reader import KeyPath
from runner.config.schema import Benchmark
from runner.errors import BadValue, suggest
from runner.expressions import check_names, names_in

MAX_CASES = 1_000_000
MACHINE_NAMES = ("device_type", "sm_count")
_TENSOR_KEYS = {"tensors", "args", "reset", "work"}
KIND_KEYS = {
    "python": {*_TENSOR_KEYS, "kwargs", "call", "setup", "arrays"},
    "cuda": {*_TENSOR_KEYS, "source", "code", "entry", "template", "defines", "options", "launch"},
    "triton": {*_TENSOR_KEYS, "kwargs", "call", "launch"},
    "collective": {"op", "world_size", "size", "dtype", "reduce", "root", "backend", "overlap", "group", "straggler"},
}
KIND_SPECIFIC = set().union(*KIND_KEYS.values())

Problems = Iterator[tuple[KeyPath, str]]


def point_names(benchmark: Benchmark) -> list[str]:
    return list(benchmark.points[0]) if benchmark.points else []


def env_axes(benchmark: Benchmark) -> dict[str, tuple[str | None, ...]]:
    return {name: values for name, values in benchmark.env.items() if isinstance(values, tuple)}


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
    collective = benchmark.kind == "collective"
    counts = [max(1, len(benchmark.points)), *map(len, env_axes(benchmark).values())]
    for name, spec in benchmark.axes.items():
        try:
            counts.append(max(count_values(name, spec, device, collective) for device in DEVICE_TYPES))
        except BadValue as error:
            raise BadValue(str(error), ("axes", name)) from None
    return math.prod(counts)


def _kind(benchmark: Benchmark) -> Problems:
    kind = benchmark.kind or ""
    for key in sorted(benchmark.model_fields_set & KIND_SPECIFIC - KIND_KEYS[kind]):
        advice = " Put it under `axes`." if key in ("world_size", "size", "dtype") else ""
        yield (key,), f"a {kind} benchmark has no `{key}`.{advice}"
    needs: dict[str, list[tuple[str, ...]]] = {
        "python": [("call", "setup")],
        "cuda": [("source", "code"), ("entry",), ("launch",)],
        "triton": [("call",), ("launch",)],
    }
    for keys in needs.get(kind, []):
        if sum(getattr(benchmark, key) is not None for key in keys) != 1:
            yield (), f"a {kind} benchmark needs {'either ' * (len(keys) > 1)}{' or '.join(f'`{key}`' for key in keys)}"
    if benchmark.launch and (benchmark.launch.block is None) == (kind == "cuda"):
        yield ("launch",), "`block` is required" if kind == "cuda" else "Triton has no `block`; use kwargs.num_warps"
    if kind == "collective" and not ops_of(benchmark):
        yield (), f"a collective needs `op`: one of {', '.join(OPS)}"
    elif ops_of(benchmark) - {"barrier"} and "size" not in (*benchmark.axes, *point_names(benchmark)):
        yield (), "a collective needs `size`, such as 1MiB or 1KiB..64MiB"
    if benchmark.setup and (benchmark.args or benchmark.kwargs) and not (benchmark.check and benchmark.check.reference):
        yield ("args",), "`setup` takes what it declares as parameters, so `args` and `kwargs` would be ignored"


def _files(benchmark: Benchmark) -> Problems:
    reference = benchmark.check.reference if benchmark.check else None
    named: dict[KeyPath, str | None] = {("call",): benchmark.call, ("setup",): benchmark.setup}
    paths: dict[KeyPath, str | None] = {("source",): benchmark.source}
    for key, text in {**named, ("check", "reference"): reference}.items():
        if text is None:
            continue
        place, _, name = text.rpartition(":")
        parts = name.split(".") + ([] if place.endswith(".py") or not place else place.split("."))
        if text.endswith(".py") or not all(part.isidentifier() for part in parts):
            yield key, f"'{text}' does not name a function. Write file.py:name, package.module:name or a dotted name"
        elif place.endswith(".py"):
            paths[key] = place
    for key, path in paths.items():
        if path is not None and (len(Path(path).name) > 250 or not Path(path).is_file()):
            beside = [file.name for file in Path(path).parent.glob(f"*{Path(path).suffix[:8]}")]
            yield key, f"there is no file {path}. {suggest(Path(path).name, beside)}"


def _declarations(benchmark: Benchmark) -> Problems:
    declared: dict[str, str] = dict.fromkeys((*MACHINE_NAMES, "variant"), "kernrig itself")
    places: list[tuple[KeyPath, str]] = [
        *((("axes", name), name) for name in benchmark.axes),
        *((("points", 0, name), name) for name in point_names(benchmark)),
        *((("env", name), name) for name in env_axes(benchmark)),
        *((("let", name), name) for name in benchmark.let),
        *((("tensors", name), name) for name in benchmark.tensors),
    ]
    for key, name in places:
        if not name.isidentifier() or keyword.iskeyword(name):
            yield key, f"'{name}' cannot be a name. Use letters, digits and underscores"
        elif name in ROOT_KEYS and key[0] in ("axes", "points"):
            yield key, f"'{name}' is a root key, so {name}=... could never reach this axis. Rename the axis"
        elif name in declared:
            yield key, f"'{name}' is already a name in {declared[name]}"
        declared[name] = f"`{key[0]}`"
    for index, row in enumerate(benchmark.points):
        if row.keys() != benchmark.points[0].keys() or not row:
            yield ("points", index), f"every row needs the same names: {', '.join(benchmark.points[0])}"
        for name, value in row.items():
            try:
                read_value(name, value, benchmark.kind == "collective")
            except BadValue as error:
                yield ("points", index, name), str(error)


def _expressions(benchmark: Benchmark) -> Problems:
    axes = [*benchmark.axes, *point_names(benchmark), *env_axes(benchmark)]
    scalars = [*axes, *benchmark.let, *MACHINE_NAMES, "variant"]
    everything = [*scalars, *benchmark.tensors]
    launch, check, straggler = benchmark.launch, benchmark.check, benchmark.straggler
    uses: list[tuple[KeyPath, Any, list[str]]] = [
        (("where",), benchmark.where, scalars),
        (("template",), benchmark.template, scalars),
        (("defines",), benchmark.defines, scalars),
        (("group",), benchmark.group, scalars),
        (("straggler", "rank"), straggler and straggler.rank, scalars),
        *((("let", name), value, scalars) for name, value in benchmark.let.items()),
        *((("args", index), value, everything) for index, value in enumerate(benchmark.args)),
        *((("kwargs", name), value, everything) for name, value in benchmark.kwargs.items()),
        *((("work", name), value, everything) for name, value in benchmark.work),
        *((("check", "expect", name), value, everything) for name, value in (check.expect if check else {}).items()),
    ]
    for name, value in launch or ():
        # A Triton grid also sees constants that only the autotuner knows.
        uses.append((("launch", name), value, [*everything, *(names_in(value) if benchmark.kind == "triton" else ())]))
    for index, (name, tensor) in enumerate(benchmark.tensors.items()):
        earlier = [*scalars, *list(benchmark.tensors)[:index]]
        uses += [(("tensors", name, key), getattr(tensor, key), earlier) for key in ("shape", "dtype", "high")]
    for key, expression, known in uses:
        try:
            check_names(expression, known)
        except BadValue as error:
            yield key, str(error)
    if benchmark.x is not None and benchmark.x not in axes:
        yield ("x",), f"'{benchmark.x}' is not an axis. {suggest(benchmark.x, axes)}"


def _checking(benchmark: Benchmark) -> Problems:
    for name in benchmark.reset:
        if name not in benchmark.tensors:
            yield ("reset",), f"'{name}' is not a tensor. {suggest(name, benchmark.tensors)}"
    check = benchmark.check
    if check is None or not check.enabled:
        return
    if benchmark.kind == "collective":
        if check.model_fields_set - {"enabled"}:
            yield ("check",), "a collective has an exact check of its own; `check` can only be true or false"
        return
    if bool(check.expect) == (check.reference is not None):
        yield ("check",), "a check needs either `expect` or `reference`"
    targets = [*benchmark.tensors, *(["result"] if benchmark.kind == "python" else [])]
    for name in check.expect:
        if name not in targets:
            yield ("check", "expect", name), f"'{name}' is not a tensor. {suggest(name, targets)}"


def _settings(benchmark: Benchmark) -> Problems:
    if "CUDA_VISIBLE_DEVICES" in env_axes(benchmark):
        yield ("env", "CUDA_VISIBLE_DEVICES"), "this cannot be an axis. Use device=[cuda:0,cuda:1], or sweep it with -m"
    measure = benchmark.measure
    cause = "`reset`" if benchmark.reset else "a cold cache" if measure.cache == "cold" else None
    if cause and (measure.batch or 1) > 1:
        yield ("measure", "batch"), f"{cause} works between samples, so the batch must be 1, not {measure.batch}"


def ops_of(benchmark: Benchmark) -> set[str]:
    """The ops that a collective benchmark runs on some device."""
    if benchmark.kind != "collective":
        return set()
    spec = benchmark.axes.get("op", [row["op"] for row in benchmark.points if "op" in row])
    return {str(op.value) for device in DEVICE_TYPES for op in axis_values("op", spec, device, True)} if spec else set()


def find_problems(benchmark: Benchmark) -> Problems:
    if benchmark.kind is None:
        yield (), "a benchmark needs `kind`: python, cuda, triton or collective"
        return
    try:
        count_cases(benchmark)
        order_lets(benchmark.let)
        ops_of(benchmark)
    except BadValue as error:
        yield error.key, str(error)
        return
    for rule in (_kind, _files, _declarations, _expressions, _checking, _settings):
        yield from rule(benchmark)

"""Validation of `require` and `metrics`: conditions that could never fail, and figures that could never be had."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from runner.config.axes import DEVICE_TYPES, axis_values, read_value
from runner.config.benchmark import (
    PLACE_NAMES,
    Benchmark,
    Requirement,
)
from runner.config.fields import COUNTERS, as_list
from runner.config.hints import EVERY_METRIC
from runner.config.scalars import KeyPath
from runner.config.validate import MACHINE_NAMES
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, shorten, suggest
from runner.expressions import CONSTANTS, names_in, parse
from runner.metrics import FAMILIES, METRICS, RESULT_COLUMNS
from runner.units import Value


def _nodes_of(expressions: Any) -> Iterator[ast.AST]:
    """Every node in the syntax trees of an expression, or of a list of them."""
    for expression in as_list(expressions):
        if isinstance(expression, str):
            yield from ast.walk(parse(expression))


def _is_condition(node: ast.expr, own_names: Collection[str]) -> bool:
    """Whether an expression can be true or false.

    One of the benchmark's own names may be a boolean, which shows only when it is evaluated.
    """
    match node:
        case ast.Compare():
            return True
        case ast.Name(name):
            return name in own_names or name == "false"
        case ast.Constant(False):  # it fails wherever it applies, which may be meant
            return True
        case ast.UnaryOp(ast.Not(), operand):
            return _is_condition(operand, own_names)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            return _is_condition(left, own_names) and _is_condition(right, own_names)
        case ast.BoolOp(_, parts) | ast.List(parts) | ast.Tuple(parts):
            return bool(parts) and all(_is_condition(part, own_names) for part in parts)
        case ast.IfExp(_, body, otherwise):
            branches = [part for part in (body, otherwise) if ast.unparse(part).lower() not in ("true", "false")]
            return all(_is_condition(part, own_names) for part in branches)
    return False


def _compared_texts(expression: Any) -> Iterator[tuple[str, str]]:
    """Each name that is tested for being some text, with that text."""
    for node in _nodes_of(expression):
        if not isinstance(node, ast.Compare):
            continue
        for left, operator, right in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
            if isinstance(operator, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
                pairs = [(left, item) for item in right.elts]
            elif isinstance(operator, ast.Eq | ast.NotEq):
                pairs = [(left, right), (right, left)]
            else:
                continue
            for name, text in pairs:
                if isinstance(name, ast.Name) and isinstance(text, ast.Constant) and isinstance(text.value, str):
                    yield name.id, text.value


def _values_of(benchmark: Benchmark, name: str) -> list[Value]:
    keys = benchmark.active_keys
    if name in benchmark.axes:
        return [value for device in DEVICE_TYPES for value in axis_values(name, benchmark.axes[name], device, keys)]
    return [read_value(name, row[name], keys) for row in benchmark.points if name in row]


def _loosely(text: str) -> str:
    return re.sub(r"[\s_-]", "", text).lower()


def _why_never(benchmark: Benchmark, words: Mapping[str, Collection[str]], name: str, text: str) -> str | None:
    """Why a name can never be this text, or None if it could be in some run. An override may give an axis any value."""
    if name in words:
        return None if text in words[name] else suggest(text, words[name])
    values = _values_of(benchmark, name)
    if not values and name in METRICS and name not in benchmark.let:
        return "It is a number."
    if values and is_dtype_axis(name):
        try:
            parse_dtype(text)
        except BadValue as error:
            return str(error)
    elif not any(value.value == text for value in values):
        for value in (value for value in values if _loosely(value.label) == _loosely(text)):
            return f"Did you mean '{value.label}'?" if isinstance(value.value, str) else "Write it without quotes."
    return None


def _unknown_names(benchmark: Benchmark, expressions: list[Any], own_names: Collection[str]) -> Iterator[str]:
    known = [*METRICS, *benchmark.metric_names, *own_names, *MACHINE_NAMES, "variant"]
    known += benchmark.names_in_code(benchmark.constant_names())
    for name in sorted(names_in(expressions) - {*known, *FAMILIES, *CONSTANTS}):
        yield f"'{name}' is no metric and no name of the case. {suggest(name, known, EVERY_METRIC)}"
    counters = [*COUNTERS, *benchmark.counters]
    for node in _nodes_of(expressions):
        match node:
            case ast.Attribute(ast.Name("counters"), name) if name not in counters and "counters" not in own_names:
                yield f"there is no counter '{name}'. {suggest(name, counters)}"


def metric_problems(benchmark: Benchmark, variants: Collection[str]) -> Iterator[tuple[KeyPath, str]]:
    """The problems with the user's own metrics, each of which may use those above it."""
    known = {name for _, name in benchmark.declarations()}
    for name, expression in benchmark.metrics.items():
        if not name.isidentifier():
            yield ("metrics", name), f"'{name}' cannot be a name. Use letters, digits and underscores"
        elif name in (*METRICS, *FAMILIES, *benchmark.metric_names, *RESULT_COLUMNS, *known):
            yield ("metrics", name), f"'{name}' is a name already. Choose another"
        yield from ((("metrics", name), problem) for problem in _unknown_names(benchmark, [expression], known))
        known.add(name)
    if len(variants) < 2 and "speedup" not in known:
        uses: dict[KeyPath, Any] = {("metrics", name): expression for name, expression in benchmark.metrics.items()}
        uses |= {("require", index): [rule.that, rule.where] for index, rule in enumerate(benchmark.require)}
        for key, expression in uses.items():
            if "speedup" in names_in(expression):
                yield key, "speedup is over the first variant, so the benchmark needs at least two `variants`"


def requirement_problems(benchmark: Benchmark, variants: Collection[str]) -> Iterator[tuple[KeyPath, str]]:
    """The problems with `require`. `variants` has all that the benchmark defines, selected or not."""
    own_names = {*benchmark.axis_names, *benchmark.let, *benchmark.metrics}
    words: dict[str, Collection[str]] = {"device_type": DEVICE_TYPES, **({"variant": variants} if variants else {})}
    words |= {name: key.words for name, key in benchmark.active_keys.items() if key.words}
    for index, requirement in enumerate(benchmark.require):
        conditions = as_list(requirement.that)
        if not conditions or not all(
            isinstance(condition, str | bool) and _is_condition(parse(str(condition)), own_names)
            for condition in conditions
        ):
            problem = "is no condition, so it could never fail. Write a comparison such as time_us < 100"
            yield ("require", index), f"{shorten(requirement.that)} {problem}"
        for node in _nodes_of(requirement.where):
            for operand in node.values if isinstance(node, ast.BoolOp) else ():
                if isinstance(operand, ast.Constant):
                    yield ("require", index), f"{operand.value!r} alone is no condition. Write name in ['a', 'b']"
        expressions = [*as_list(requirement.where), *conditions]
        unknown = _unknown_names(benchmark, expressions, {*own_names, *PLACE_NAMES})
        yield from ((("require", index), problem) for problem in unknown)
        for name, text in _compared_texts(expressions):
            if advice := _why_never(benchmark, words, name, text):
                yield ("require", index), f"{name} is never {shorten(text)}. {advice}"


def needing_no_baseline(benchmark: Benchmark) -> list[Requirement]:
    """A benchmark's requirements, without those that use the speed-up, also by way of the user's own metrics."""
    relative = {"speedup"} - {name for _, name in benchmark.declarations()}
    for name, expression in benchmark.metrics.items():
        if relative & names_in(expression):
            relative.add(name)
    return [
        requirement
        for requirement in benchmark.require
        if not relative & names_in([requirement.that, requirement.where])
    ]

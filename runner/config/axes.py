"""What the values of an axis are."""

import re
from collections.abc import Callable
from typing import Any

from runner.collectives import BACKENDS, OPS, REDUCTIONS
from runner.config.fields import as_list, parse_flag, pick, word
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope, check_names
from runner.units import Scalar, Value, is_range, outline_range, parse_count, parse_range, parse_value

DEVICE_TYPES = ("cpu", "cuda")
ALL_DEVICES = "all"
MAX_RANKS = 65_536
# In the order in which they stand in a case's name.
COLLECTIVE_AXES = ("op", "world_size", "size", "dtype", "reduce", "root", "backend", "overlap")
COLLECTIVE_DEFAULTS: dict[str, Scalar] = {
    "world_size": 2,
    "dtype": "float32",
    "reduce": "sum",
    "root": 0,
    "backend": "auto",
    "overlap": False,
}
_CONDITIONAL = re.compile(r"(.+?) if (.*?\bdevice_type\b.*?) else (.+)")
_OP_SPELLINGS = {op.replace("_", ""): op for op in OPS}


def applies(axis: str, op: str) -> bool:
    """Whether one of a collective's axes means anything for this op."""
    if axis in ("size", "dtype"):
        return op != "barrier"
    return {"reduce": OPS[op].reduces, "root": OPS[op].rooted}.get(axis, True)


def _world_size(value: Scalar) -> Scalar:
    if word(value) == ALL_DEVICES:
        return ALL_DEVICES
    if parse_count(value, 1) > MAX_RANKS:
        raise BadValue(f"{value} is more than the limit of {MAX_RANKS:,} ranks")
    return parse_count(value)


_COLLECTIVE_READERS: dict[str, Callable[[Scalar], Scalar]] = {
    "op": lambda value: _OP_SPELLINGS.get(re.sub("[_-]", "", word(value))) or pick(value, tuple(OPS)),
    "size": parse_count,
    "reduce": lambda value: pick({"product": "prod"}.get(word(value), value), REDUCTIONS),
    "root": lambda value: value if isinstance(value, str) else parse_count(value),  # text is an expression
    "backend": lambda value: pick(value, BACKENDS),
    "overlap": parse_flag,
}


def read_value(axis: str, written: Any, collective: bool) -> Value:
    value = written if isinstance(written, Value) else parse_value(written)
    reader = _COLLECTIVE_READERS.get(axis) if collective else None
    if is_dtype_axis(axis):
        reader = parse_dtype
    elif axis == "world_size":
        reader = _world_size
    if reader is None:
        return value
    read = reader(value.value)
    return Value(read, word(read) if isinstance(read, bool) else str(read) if isinstance(read, str) else value.label)


def _parts(spec: Any, device_type: str) -> list[Any]:
    """The values and ranges of an axis, with `A if device_type == 'cuda' else B` decided."""
    if isinstance(spec, str) and len(spec) < 1000 and (match := _CONDITIONAL.fullmatch(" ".join(spec.split()))):
        check_names(match[2], ["device_type"])
        chosen = match[1] if Scope({"device_type": device_type}).evaluate(match[2]) else match[3]
        listed = chosen.startswith("[") and chosen.endswith("]")
        return _parts([part.strip() for part in chosen[1:-1].split(",")] if listed else chosen, device_type)
    parts = as_list(spec)
    if not parts:
        raise BadValue("the axis has no values")
    for part in parts:
        if isinstance(part, str) and part.count("(") != part.count(")"):
            raise BadValue(f"{shorten(part)} has an unclosed bracket. Quote a value that holds a comma")
        if isinstance(part, str) and re.match(r"(range|choice|glob|interval)\(", part):
            raise BadValue(f"{shorten(part)} is a sweep, which needs -m. Within one run write 1..8:+1 or [a, b]")
    return parts


def count_values(axis: str, spec: Any, device_type: str, collective: bool) -> int:
    """Validate an axis and count its values, without expanding its ranges."""
    total = 0
    for part in _parts(spec, device_type):
        count, firsts = outline_range(part) if is_range(part) else (1, [part])
        for first in firsts:
            read_value(axis, first, collective)
        total += count
    return total


def axis_values(axis: str, spec: Any, device_type: str, collective: bool) -> list[Value]:
    distinct: dict[tuple[bool, Scalar], Value] = {}
    for part in _parts(spec, device_type):
        for written in parse_range(part) if is_range(part) else [part]:
            value = read_value(axis, written, collective)
            distinct.setdefault((isinstance(value.value, bool), value.value), value)
    return list(distinct.values())

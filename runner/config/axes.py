"""The values of an axis: reading, counting and listing them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from runner.config.fields import as_list, word
from runner.dtypes import is_dtype_axis, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope, check_names, whole_number
from runner.units import (
    AxisValue,
    Scalar,
    Value,
    is_range,
    outline_range,
    parse_count,
    parse_range,
    parse_value,
)

DEVICE_TYPES = ("cpu", "cuda")
ALL_DEVICES = "all"
MAX_RANKS = 65_536
_CONDITIONAL = re.compile(r"(.+?) if (.*?\bdevice_type\b.*?) else (.+)")
_WORLD_SIZE = re.compile(r"\bworld_size\b")
_RANGE_PART = re.compile(r"(^|\.\.|:\s*[+x*×])((?:(?!\.\.)[^:])+)")
_SIZE = re.compile(r"\b\d+ ?(?:[KMGT]i?B?|B)\b", re.IGNORECASE)
_SOME_WORLDS = (16, 2, 1024, 1)  # before the devices are known, a range must be right for one of these


class AxisKey(NamedTuple):
    """A key of a kind that makes an axis of its name."""

    read: Callable[[Scalar], Scalar] | None = None  # gives a value's one spelling, or raises BadValue
    default: Scalar | None = None
    words: tuple[str, ...] = ()  # all its values, if they are few
    stays_a_key: bool = False  # where it is one word, which the names of the cases then leave out
    on_request: bool = False  # without the key there is no such axis, and the name is free for the user's own
    tells_variants_apart: bool = False  # a case is compared with the baseline's one value, whichever that is


AxisKeys = Mapping[str, AxisKey]


def _world_size(value: Scalar) -> Scalar:
    if word(value) == ALL_DEVICES:
        return ALL_DEVICES
    if parse_count(value, 1) > MAX_RANKS:
        raise BadValue(f"{value} is more than the limit of {MAX_RANKS:,} ranks")
    return parse_count(value)


def read_value(axis: str, written: Any, keys: AxisKeys) -> Value:
    """Read one value of an axis, in its one spelling if the axis is a dtype, `world_size` or a kind's own."""
    value = written if isinstance(written, Value) else parse_value(written)
    reader = keys[axis].read if axis in keys else None
    if is_dtype_axis(axis):
        reader = parse_dtype
    elif axis == "world_size":
        reader = _world_size
    if reader is None:
        return value
    if isinstance(value.value, tuple):
        raise BadValue(f"a value of {axis} cannot be a list, as {value.label} is")
    read = reader(value.value)
    if isinstance(read, bool):
        return Value(read, word(read))
    return Value(read, str(read) if isinstance(read, str) else value.label)


def read_point(name: str, written: Any, keys: AxisKeys) -> Value:
    """Read a value in a row of `points`, which may also give its case a seed."""
    if name == "seed":
        parse_count(written)
    return read_value(name, written, keys)


def identity(value: Value) -> tuple[bool, AxisValue]:
    """What tells values apart. It is the same for 1K and 1024, but not for 1 and true."""
    return isinstance(value.value, bool), value.value


def row_identity(row: Mapping[str, Any], keys: AxisKeys) -> frozenset[object]:
    return frozenset((name, identity(read_value(name, written, keys))) for name, written in row.items())


def follows_world_size(spec: Any) -> bool:
    """Whether an axis has a range whose ends or step use `world_size`."""
    return any(isinstance(part, str) and ".." in part and _WORLD_SIZE.search(part) for part in as_list(spec))


def _in_world(part: Any, world_size: int | None) -> Any:
    """A range with the ends and the step that use `world_size` worked out."""
    if not follows_world_size(part):
        return part
    if world_size is None:
        for some in _SOME_WORLDS:
            with suppress(BadValue):
                outline_range(text := _in_world(part, some))
                return text
        return _in_world(part, _SOME_WORLDS[0])

    def worked_out(match: re.Match[str]) -> str:
        if not _WORLD_SIZE.search(match[2]):
            return match[0]
        expression = _SIZE.sub(lambda size: str(parse_count(size[0])), match[2].strip())
        check_names(expression, ["world_size"])
        return f"{match[1]}{whole_number(Scope({'world_size': world_size}).evaluate(expression), expression)}"

    return _RANGE_PART.sub(worked_out, part)


def _parts(spec: Any, device_type: str, world_size: int | None = None) -> list[Any]:
    """The values and ranges of an axis, with `A if device_type == 'cuda' else B` decided."""
    if isinstance(spec, str) and len(spec) < 1000 and (match := _CONDITIONAL.fullmatch(" ".join(spec.split()))):
        check_names(match[2], ["device_type"])
        chosen = match[1] if Scope({"device_type": device_type}).evaluate(match[2]) else match[3]
        listed = chosen.startswith("[") and chosen.endswith("]")
        return _parts([part.strip() for part in chosen[1:-1].split(",")] if listed else chosen, device_type, world_size)
    parts = [_in_world(part, world_size) for part in as_list(spec)]
    if not parts:
        raise BadValue("the axis has no values")
    for part in parts:
        if isinstance(part, str) and part.count("(") != part.count(")"):
            raise BadValue(f"{shorten(part)} has an unclosed bracket. Quote a value that holds a comma")
        if isinstance(part, str) and re.match(r"(range|choice|glob|interval)\(", part):
            raise BadValue(f"{shorten(part)} is a sweep, which needs -m. Within one run write 1..8:+1 or [a, b]")
    return parts


def count_values(axis: str, spec: Any, device_type: str, keys: AxisKeys) -> int:
    """Validate an axis and count its values, without expanding its ranges."""
    total = 0
    for part in _parts(spec, device_type):
        count, firsts = outline_range(part) if is_range(part) else (1, [part])
        for first in firsts:
            read_value(axis, first, keys)
        total += count
    return total


def axis_values(axis: str, spec: Any, device_type: str, keys: AxisKeys, world_size: int | None = None) -> list[Value]:
    """The distinct values of an axis, with its ranges expanded."""
    distinct: dict[tuple[bool, AxisValue], Value] = {}
    for part in _parts(spec, device_type, world_size):
        for written in parse_range(part) if is_range(part) else [part]:
            value = read_value(axis, written, keys)
            distinct.setdefault(identity(value), value)
    return list(distinct.values())

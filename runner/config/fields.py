"""The field types of the schema. Each reads what people write, and dumps in a form that reads back the same."""

import enum
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, SkipValidation, WithJsonSchema

from runner import expressions
from runner.errors import BadValue, shorten, suggest
from runner.units import (
    Scalar,
    parse_count,
    parse_duration,
    parse_fraction,
    parse_number,
)
from runner.warning_codes import WARNINGS, base_code

EXTENSION_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx")
PICKLE_SUFFIX = ".pickle"  # of a function that `runner.bench` was given
CODE_SUFFIXES = (".py", PICKLE_SUFFIX, *EXTENSION_SUFFIXES)
DATA_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".bin", ".ckpt", ".safetensors")
COUNTERS = {
    "dram_throughput": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "load_efficiency": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    "store_efficiency": "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.pct",
    "l1_hit_rate": "l1tex__t_sector_hit_rate.pct",
    "l2_hit_rate": "lts__t_sector_hit_rate.pct",
}
FILLS = ("normal", "randint", "uniform", "zeros", "ones", "arange", "randperm", "output")
LAYOUTS = ("contiguous", "channels_last")
DEFAULT_TRACE_CALLS = 10
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class PathTo(enum.Enum):
    """The mark of a type whose values hold a path, which is relative to the file that it stands in."""

    FILE = enum.auto()
    FOLDER = enum.auto()
    FUNCTION = enum.auto()  # file.py:name, or else a dotted name, which holds no path
    DATA = enum.auto()  # a file, or file:NAME


def _json(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


def word(value: object) -> str:
    """A value as lower-case text, for comparing with fixed words."""
    return str(value).strip().lower()


def pick(value: object, options: tuple[str, ...]) -> str:
    """The option that a value names, in any letter case."""
    if word(value) not in options:
        raise BadValue(f"{shorten(value)} is not a valid value. {suggest(value, options)}")
    return word(value)


def choice(*options: str) -> PlainValidator:
    """A validator that takes one of a few words, in any letter case."""
    return PlainValidator(lambda value: pick(value, options), json_schema_input_type=Literal[options])


def parse_flag(value: object) -> bool:
    flag = {**_FLAGS, "1": True, "0": False}.get(word(value))
    if flag is None:
        raise BadValue(f"{shorten(value)} is neither true nor false")
    return flag


def _flag_or_auto(value: object) -> bool | None:
    try:
        return None if word(value) == "auto" else parse_flag(value)
    except BadValue:
        raise BadValue(f"{shorten(value)} is none of auto, true and false") from None


def parse_text(value: object) -> str:
    if value is None or isinstance(value, list | dict):
        raise BadValue(f"expected text, not {shorten(value)}")
    if "\0" in str(value):
        raise BadValue("text cannot hold a NUL character")
    return word(value) if isinstance(value, bool) else str(value)


def as_list(value: object) -> list[Any]:
    """A value as a list. None is the empty list, and anything else that is no list is a list of one."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def shorthand(key: str, written: Any) -> BeforeValidator:
    """A validator that lets a bare value stand for a mapping that holds it under `key`."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str | bool) else value, json_schema_input_type=written
    )


def _or_auto(parse: Callable[[object], int]) -> Callable[[object], int | None]:
    return lambda value: None if word(value) == "auto" else parse(value)


def _timeout(value: object) -> float:
    seconds = parse_duration(value)
    if seconds < 1e-3:
        raise BadValue(f"{shorten(value)} is under 1ms, which torch would round to no time at all")
    return seconds


def _warmup(value: object) -> int | float:
    if re.search(r"[a-zµμ]$", word(value)):
        return parse_duration(value)
    try:
        return parse_count(value)
    except BadValue:
        raise BadValue(f"{shorten(value)} is neither a whole number of calls nor a duration such as 100ms") from None


def _tolerance(value: object) -> float | str:
    """Read a tolerance: a number, or else an expression."""
    try:
        number = parse_fraction(value) if word(value).endswith("%") else parse_number(value)
    except BadValue:
        if not isinstance(value, str) or word(value).endswith("%"):
            raise
        return str(_expression(value))
    if number < 0:
        raise BadValue(f"{shorten(value)} is negative")
    return float(number)


def _expression(value: Any) -> Any:
    expressions.names_in(value)  # parses every part
    return value


def _paths(value: object) -> str | tuple[str, ...]:
    paths = tuple(parse_text(item) for item in as_list(value))
    if not paths:
        raise BadValue("the list names no file")
    return paths[0] if len(paths) == 1 else paths


def _devices(value: object) -> str | tuple[str, ...]:
    names = tuple(word(item) for item in as_list(value))
    if len(names) == 1 and names[0] in ("auto", "all", "cpu", "cuda"):
        return names[0]
    for name in names or ("",):
        if not re.fullmatch(r"cuda:\d{1,4}", name, re.ASCII):
            options = ("auto", "all", "cpu", "cuda", "cuda:0") if len(names) < 2 else ("cuda:0", "cuda:1")
            raise BadValue(f"{shorten(name)} is not a device here. {suggest(name, options)}")
    if len(set(names)) < len(names):
        raise BadValue("a device is named twice")
    return names


def _counters(value: object) -> tuple[str, ...]:
    if word(value) in _FLAGS:
        return tuple(COUNTERS) if _FLAGS[word(value)] else ()
    names = [word(name) if word(name) in COUNTERS else str(name) for name in as_list(value)]
    for name in names:
        if name not in COUNTERS and not re.fullmatch(r"\w+__[\w.]+", name, re.ASCII):
            raise BadValue(f"{shorten(name)} is no short counter name and no CUPTI metric. {suggest(name, COUNTERS)}")
    return tuple(dict.fromkeys(names))


def _warning_codes(value: object) -> tuple[str, ...]:
    codes = [parse_text(code).strip() for code in as_list(value)]
    for code in map(base_code, codes):
        if code not in WARNINGS:
            raise BadValue(f"{shorten(code)} is not the code of a warning. {suggest(code, WARNINGS)}")
    return tuple(dict.fromkeys(codes))


def _trace(value: object) -> int:
    if word(value) in _FLAGS:
        return DEFAULT_TRACE_CALLS if _FLAGS[word(value)] else 0
    return parse_count(value)


def _fill(value: object) -> str | int | float:
    return parse_number(value) if re.match(r"[+-]?\.?\d", word(value)) else pick(value, FILLS)


def _layout(value: object) -> Any:
    return _expression(value) if isinstance(value, list) else pick(value, LAYOUTS)


def _peak(value: object) -> float | None:
    if word(value) == "auto":
        return None
    if (number := parse_number(value)) <= 0:
        raise BadValue(f"{shorten(value)} is not above 0")
    return float(number)


def _points(value: object) -> Any:
    if isinstance(value, str) or (isinstance(value, list) and all(isinstance(row, dict) for row in value)):
        return value
    raise BadValue(f"expected rows such as [{{m: 1, n: 2}}], or the name of a file, not {shorten(value)}")


def _env_value(value: object) -> str | tuple[str | None, ...] | None:
    if not isinstance(value, (list, tuple)):
        return None if value is None else parse_text(value)
    if not value:
        raise BadValue("the list of values is empty")
    return tuple(dict.fromkeys(None if item is None else parse_text(item) for item in value))


def _env_name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(value), re.ASCII):
        raise BadValue(f"{shorten(value)} is not the name of an environment variable")
    return str(value)


Listed = BeforeValidator(as_list, json_schema_input_type=Any)  # one item may stand for a list of one
_AS_IS = PlainSerializer(lambda value: value)
_NUMERIC = _json("number", "string")

Flag = Annotated[bool, PlainValidator(parse_flag), _json("boolean", "string")]
AutoFlag = Annotated[  # None is `auto`
    bool | None,
    PlainValidator(_flag_or_auto),
    PlainSerializer(lambda flag: "auto" if flag is None else flag),
    _json("boolean", "string"),
]
Text = Annotated[str, PlainValidator(parse_text), _json("string", "number", "boolean")]
Count = Annotated[int, PlainValidator(parse_count), _NUMERIC]
PositiveCount = Annotated[int, PlainValidator(lambda value: parse_count(value, 1)), _NUMERIC]
AutoCount = Annotated[  # None is `auto`
    int | None,
    PlainValidator(_or_auto(lambda value: parse_count(value, 1))),
    PlainSerializer(lambda count: "auto" if count is None else count),
    _NUMERIC,
]
Seconds = Annotated[float, PlainValidator(parse_duration), _NUMERIC]
TimeoutSeconds = Annotated[float, PlainValidator(_timeout), _NUMERIC]
Warmup = Annotated[  # an int is calls, a float is seconds
    int | float,
    PlainValidator(_warmup),
    PlainSerializer(lambda value: value if isinstance(value, int) else f"{value}s"),
    _NUMERIC,
]
Share = Annotated[float, PlainValidator(parse_fraction), PlainSerializer(lambda share: f"{share * 100:g}%"), _NUMERIC]
Tolerance = Annotated[float | str, PlainValidator(_tolerance), _AS_IS, _NUMERIC]
Expression = Annotated[Any, PlainValidator(_expression), _AS_IS]
File = Annotated[Text, PathTo.FILE]
Files = Annotated[str | tuple[str, ...], PlainValidator(_paths), _AS_IS, _json("string", "array"), PathTo.FILE]
Folder = Annotated[Text, PathTo.FOLDER]
Function = Annotated[Text, PathTo.FUNCTION]
DataFile = Annotated[Text, PathTo.DATA]
Layout = Annotated[Any, PlainValidator(_layout), _AS_IS, _json("string", "array")]
Peak = Annotated[  # None is `auto`
    float | None, PlainValidator(_peak), PlainSerializer(lambda peak: peak or "auto"), _NUMERIC
]
Points = Annotated[  # a file's rows take the place of its name once the benchmark is resolved
    list[dict[str, Any]], PlainValidator(_points), _AS_IS, _json("array", "string")
]
AxisValues = Annotated[  # read once the key has been moved under `axes`
    Scalar | list[Scalar] | None, SkipValidation, _AS_IS, _json("string", "number", "boolean", "array")
]
Devices = Annotated[str | tuple[str, ...], PlainValidator(_devices), _AS_IS, _json("string", "array")]
Counters = Annotated[tuple[str, ...], PlainValidator(_counters), _AS_IS, _json("boolean", "string", "array")]
WarningCodes = Annotated[tuple[str, ...], PlainValidator(_warning_codes), _AS_IS, _json("string", "array")]
TraceCalls = Annotated[
    int, PlainValidator(_trace), PlainSerializer(lambda calls: calls or False), _json("boolean", "integer", "string")
]
Fill = Annotated[str | int | float, PlainValidator(_fill), _AS_IS, _NUMERIC]
EnvName = Annotated[str, PlainValidator(_env_name, json_schema_input_type=str)]
EnvValue = Annotated[str | tuple[str | None, ...] | None, PlainValidator(_env_value), _AS_IS]

"""Element types by name, without importing torch."""

import sys
from typing import NamedTuple

from runner.errors import BadValue, shorten, suggest


class _DtypeInfo(NamedTuple):
    size_bytes: int
    family: str  # float, int, complex or bool
    ctype: str
    aliases: str = ""


_TABLE = {
    "float64": _DtypeInfo(8, "float", "double", "double fp64 f64"),
    "float32": _DtypeInfo(4, "float", "float", "float fp32 f32 single"),
    "float16": _DtypeInfo(2, "float", "__half", "half fp16 f16"),
    "bfloat16": _DtypeInfo(2, "float", "__nv_bfloat16", "bf16"),
    "float8_e4m3fn": _DtypeInfo(1, "float", "__nv_fp8_e4m3", "float8_e4m3 fp8_e4m3 f8e4m3 e4m3 fp8 float8"),
    "float8_e5m2": _DtypeInfo(1, "float", "__nv_fp8_e5m2", "fp8_e5m2 f8e5m2 e5m2"),
    "float8_e8m0fnu": _DtypeInfo(1, "float", "__nv_fp8_e8m0", "float8_e8m0 fp8_e8m0 e8m0"),
    "float4_e2m1fn_x2": _DtypeInfo(
        1, "float", "__nv_fp4x2_e2m1", "float4_e2m1 fp4_e2m1 e2m1 fp4 float4"
    ),  # two to a byte
    "int64": _DtypeInfo(8, "int", "long long", "long i64"),
    "int32": _DtypeInfo(4, "int", "int", "int i32"),
    "int16": _DtypeInfo(2, "int", "short", "short i16"),
    "int8": _DtypeInfo(1, "int", "signed char", "i8"),
    "uint64": _DtypeInfo(8, "int", "unsigned long long", "u64"),
    "uint32": _DtypeInfo(4, "int", "unsigned int", "u32"),
    "uint16": _DtypeInfo(2, "int", "unsigned short", "u16"),
    "uint8": _DtypeInfo(1, "int", "unsigned char", "u8 byte"),
    "bool": _DtypeInfo(1, "bool", "bool"),
    "complex64": _DtypeInfo(8, "complex", "float2", "cfloat"),
    "complex128": _DtypeInfo(16, "complex", "double2", "cdouble"),
}
_LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
}
_CANONICAL = {alias: name for name, info in _TABLE.items() for alias in (name, *info.aliases.split())}


def _canonical(value: object) -> str | None:
    """The canonical name of an alias, or of a dtype such as torch's. None if it is no dtype."""
    text = str(value)
    return _CANONICAL.get(text) or _CANONICAL.get(text.strip().lower().rpartition(".")[2])


class Dtype(str):
    """A canonical name that also equals its aliases and torch's dtype, so `dtype == 'fp16'` means what it says."""

    __hash__ = str.__hash__

    def __init__(self, name: str) -> None:
        self.size_bytes, self.family, self.ctype, _ = _TABLE[name]
        bits = 1 if self.family == "bool" else 8 * self.size_bytes
        self.min: float
        self.max: float
        if self.family in ("float", "complex"):
            self.max = _LARGEST.get(name, sys.float_info.max)
            self.min = -self.max
        else:
            self.min = -(2 ** (bits - 1)) if name.startswith("int") else 0
            self.max = self.min + 2**bits - 1

    def __eq__(self, other: object) -> bool:
        return self is other or str(self) == _canonical(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


_BY_NAME = {name: Dtype(name) for name in _TABLE}
DTYPES = {alias: _BY_NAME[name] for alias, name in _CANONICAL.items()}


def parse_dtype(value: object) -> Dtype:
    """Read a dtype from its name, an alias, or torch's dtype. Raises BadValue."""
    if type(value) is Dtype:
        return value
    name = _canonical(value)
    if name is None:
        raise BadValue(f"{shorten(value)} is not a dtype. {suggest(value, _TABLE)}")
    return DTYPES[name]


def is_dtype_axis(name: str) -> bool:
    """Whether an axis's name says that its values are dtypes."""
    return name == "dtype" or name.endswith("_dtype") or name.startswith("dtype_")

"""Whether values fit C++ types, and where each number goes in them. A launch itself checks none of this."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from runner.dtypes import DTYPES, parse_dtype
from runner.errors import BadValue, Unfit, shorten, suggest
from runner.expressions import NeedsData, Scope
from runner.kinds.cuda.spec import HANDLE_NAMES, CudaBenchmark
from runner.plan.sources import split_entry
from runner.protocol import CType, Signature
from runner.tensor_maps import MAP_BYTES, MAP_TYPES, TensorMap, offset_bytes

_HANDLE_TYPES = {"CUstream_st*": "stream", "cublasContext*": "cublas_handle", "cublasLtContext*": "cublas_handle"}
_OBJECTS = re.compile(r"\b(Tensor|vector|device_vector|basic_string|function|shared_ptr|unique_ptr)\b")
_HANDLE_WORD = re.compile("|".join(HANDLE_NAMES))
_MAP = CType(spelling=MAP_TYPES[0], size_bytes=MAP_BYTES)


@dataclass(frozen=True)
class Handle:
    """A stand-in for the timed stream, or for a cuBLAS handle on it, until a worker has one."""

    name: str

    def __repr__(self) -> str:
        return self.name


_HANDLES = {name: Handle(name) for name in HANDLE_NAMES}


class Part(NamedTuple):
    """One piece of a C++ value: a number, a pointer, a tensor map, or a tensor whose values fill an array."""

    offset: int
    ctype: CType
    value: Any


class GpuArray(NamedTuple):
    """Pointers or tensor maps that kernrig puts in the GPU's memory, for a pointer to them."""

    size_bytes: int
    parts: list[Part]


def _is_map(ctype: CType) -> bool:
    return ctype.spelling in MAP_TYPES


def _tensor_map(ctype: CType, value: Any) -> TensorMap:
    if not isinstance(value, TensorMap):
        given = "a plain tensor" if hasattr(value, "shape") else shorten(value)
        raise BadValue(f'needs a tensor map, such as "tensor_map(x, [64, 64])", not {given}')
    if ctype.size_bytes != MAP_BYTES or not (_is_map(ctype) or len(ctype.members or ()) == 1):
        raise BadValue("is no CUtensorMap, so it takes no tensor map")
    return value


def _table(target: CType, value: Any) -> GpuArray:
    """Lay out the values for a pointer to pointers or to tensor maps."""
    is_list = type(value) in (list, tuple)
    if not (is_list and value) and not _is_map(target):
        given = "one tensor" if hasattr(value, "shape") else shorten(value)
        raise BadValue(f"points to pointers, so it needs a list of tensors such as [a, b], or null, not {given}")
    items = value if is_list and value else [value]
    parts: list[Part] = []
    for index, item in enumerate(items):
        try:
            parts += _parts_of(target, item, index * target.size_bytes)
        except BadValue as error:
            raise type(error)(f"has the element {index}, which {error}" if is_list else str(error)) from None
    return GpuArray(len(items) * target.size_bytes, parts)


def _pointer(ctype: CType, value: Any) -> Any:
    """Check a value for a pointer, and give what the pointer is to point to."""
    if wanted := _HANDLE_TYPES.get(ctype.spelling):
        if wanted == "stream" and (value is None or (isinstance(value, int) and value == 0)):
            return None
        if not (isinstance(value, Handle) and value.name == wanted):
            raise BadValue(f"needs the word {wanted}, with no axis or tensor of that name, not {shorten(value)}")
    elif value is None:
        pass
    elif ctype.target is not None:
        return _table(ctype.target, value)
    elif isinstance(value, TensorMap) and ctype.spelling.removeprefix("const ") == "void*":
        return _table(_MAP, value)
    elif "*)(" in ctype.spelling:
        raise BadValue("points to a function, so it takes only null. Add a wrapper in a second `source`")
    elif not hasattr(value, "shape"):
        raise BadValue(f"needs a tensor or null, not {shorten(value)}")
    else:
        _check_dtype(ctype.dtype, ctype.spelling.removeprefix("const ").removesuffix("*"), value)
        if ctype.alignment_bytes > 1 and (offset := offset_bytes(value)) % ctype.alignment_bytes:
            where = f"this view starts {offset:,} bytes into its tensor"
            raise Unfit(f"must be aligned to {ctype.alignment_bytes} bytes, but {where}")
    return value


def _check_dtype(wanted: str | None, element: str, tensor: Any) -> None:
    dtype = parse_dtype(tensor.dtype)
    is_pair = dtype.family == "complex" and element == dtype.ctype
    if wanted is not None and str(dtype) != wanted and not is_pair:
        raise BadValue(
            f"needs a {wanted} tensor, not {dtype}. Change the dtype, make the kernel a template, or "
            f"write .view({wanted}) to pass the same bytes"
        )


def _number(dtype_name: str, value: Any) -> bool | int | float:
    """Convert a value to a dtype. Whatever the conversion would change, beyond rounding, is refused."""
    if hasattr(value, "shape"):
        if tuple(value.shape):
            raise BadValue("needs a number, not a tensor")
        value = value.item()
    if not isinstance(value, (int, float)):
        raise BadValue(f"needs a number, not {shorten(value)}")
    dtype = DTYPES[dtype_name]
    if dtype.family == "float":
        if dtype.max < abs(value) < math.inf:
            raise BadValue(f"cannot hold {shorten(value)}")
        return float(value)
    if isinstance(value, float) and not value.is_integer():
        raise BadValue(f"needs a whole number, not {value}. Round it with //, ceil() or floor()")
    if not dtype.min <= value <= dtype.max:
        raise BadValue(f"holds {dtype.min:,} to {dtype.max:,}, so {shorten(value)} would overflow")
    return bool(value) if dtype.family == "bool" else int(value)


def _enumerator(ctype: CType, name: str) -> int:
    """Give the number of an enum's member."""
    known = ctype.enumerators or {}
    owner, _, short = name.rpartition("::")
    # A plain enum's names also belong to the scope round it, so any of those scopes may stand in front.
    if short not in known or (owner and owner.rpartition("::")[2] not in ctype.spelling.split("::")):
        raise BadValue(f"has no {shorten(name)}. {suggest(short, known)}")
    return known[short]


def _by_name(ctype: CType, value: Any) -> Mapping[str, Any]:
    """Map a struct's fields to their values, which may have been written as a list."""
    names = [name for name, _, _ in ctype.members or ()]
    if ctype.spelling == "dim3" and not isinstance(value, Mapping):
        sizes = list(value) if isinstance(value, (list, tuple)) else [value]
        value = sizes + [1] * (3 - len(sizes))
    if isinstance(value, Mapping):
        return value
    if len(names) == 1 and (ctype.members or ())[0][2].element:  # such as std::array
        return {names[0]: value}
    if isinstance(value, (list, tuple)) and len(value) == len(names):
        return dict(zip(names, value, strict=True))
    given = f"{len(value)} values" if isinstance(value, (list, tuple)) else shorten(value)
    raise BadValue(f"needs its {len(names)} fields ({', '.join(names)}) as a mapping or a list, not {given}")


def _struct(ctype: CType, value: Any, offset: int) -> Iterator[Part]:
    """Lay out a struct, or a union, of which only one field may be given."""
    members = {name: (range(start, start + field.size_bytes), field) for name, start, field in ctype.members or ()}
    given = _by_name(ctype, value)
    for name in given.keys() - members.keys():
        raise BadValue(f"has no field {shorten(name)}. {suggest(name, members)}")
    for name, (span, member) in members.items():
        shared = [other for other in given if other != name and _overlap(span, members[other][0])]
        if name in given and shared:
            raise BadValue(f"keeps {name} and {shared[0]} in the same bytes, so it takes one of them")
        if name in given:
            try:
                yield from _parts_of(member, given[name], offset + span.start)
            except BadValue as error:
                raise type(error)(f"has the field {name}, which {error}") from None
        elif not shared and member.members != ():
            raise BadValue(f"also needs its field {name}")


def _overlap(left: range, right: range) -> bool:
    return max(left.start, right.start) < min(left.stop, right.stop)


def _innermost(ctype: CType) -> CType:
    """The type that nested arrays, and structs of one type such as float4, are made of."""
    if ctype.element:
        return _innermost(ctype.element)
    if ctype.members and len({member.spelling for _, _, member in ctype.members}) == 1:
        return _innermost(ctype.members[0][2])
    return ctype


def _array(ctype: CType, element: CType, value: Any, offset: int) -> Iterator[Part]:
    """Lay out a tensor or a list as an array. As in C++, what is left over is zero."""
    scalar = _innermost(element)
    holds_values = not (scalar.pointer or _is_map(scalar))  # a tensor's values are no addresses
    if hasattr(value, "shape") and tuple(value.shape) and holds_values:
        if parse_dtype(value.dtype).ctype != element.spelling:
            _check_dtype(scalar.dtype, "", value)
        size_bytes = math.prod(value.shape) * parse_dtype(value.dtype).size_bytes
        if size_bytes > ctype.size_bytes:
            raise BadValue(f"has room for {ctype.size_bytes:,} bytes, not for a tensor of {size_bytes:,}")
        yield Part(offset, ctype, value)
    elif type(value) in (list, tuple) and len(value) * element.size_bytes <= ctype.size_bytes:
        for index, item in enumerate(value):
            yield from _parts_of(element, item, offset + index * element.size_bytes)
    else:
        length = ctype.size_bytes // max(1, element.size_bytes)
        given = "a tensor" if hasattr(value, "shape") else shorten(value)
        raise BadValue(f"needs {'a tensor or ' if holds_values else ''}a list of up to {length:,} values, not {given}")


def _parts_of(ctype: CType, value: Any, offset: int = 0) -> Iterator[Part]:
    """Lay out a value as a C++ type. A BadValue's text goes on from the name of that type."""
    if ctype.pointer:
        yield Part(offset, ctype, _pointer(ctype, value))
    elif _is_map(ctype) or (isinstance(value, TensorMap) and ctype.element is None):
        yield Part(offset, ctype, _tensor_map(ctype, value))
    elif ctype.dtype is not None:
        is_name = ctype.enumerators is not None and isinstance(value, str)
        yield Part(offset, ctype, _enumerator(ctype, value) if is_name else _number(ctype.dtype, value))
    elif ctype.element is not None:
        yield from _array(ctype, ctype.element, value, offset)
    elif "at::Tensor" in ctype.spelling:
        raise BadValue("is torch's. Use kind: python with call: FILE:FUNCTION, which builds a torch extension")
    elif ctype.members is None or _OBJECTS.search(ctype.spelling):
        raise BadValue("cannot be given in YAML. Add a function that takes numbers and pointers, in a second `source`")
    else:
        yield from _struct(ctype, value, offset)


def every_part(parts: Iterable[Part]) -> Iterator[Part]:
    """Yield the parts, with each table replaced by the parts in it."""
    for part in parts:
        if isinstance(part.value, GpuArray):
            yield from every_part(part.value.parts)
        else:
            yield part


def _evaluate_parts(
    scope: Scope, expression: Any, ctype: CType, key: tuple[str | int, ...], place: Callable[[], str]
) -> list[Part]:
    """Evaluate an expression and lay it out. `place` says where the value goes, for a message.

    What needs a tensor's values gives no parts in a plan, and is checked by the worker.
    """
    try:
        value = scope.evaluate(expression)
    except BadValue as error:
        raise type(error)(str(error), key) from None
    except NeedsData:
        return []
    try:
        return list(_parts_of(ctype, value))
    except BadValue as error:
        raise type(error)(f"{shorten(expression)} {place()}, and {ctype.spelling} {error}", key) from None
    except NeedsData:
        return []


def _declaration(benchmark: CudaBenchmark, signature: Signature) -> str:
    name, _ = split_entry(benchmark.entry or "")
    return f"{name}({', '.join(parameter.spelling for parameter in signature.parameters)})"


def argument_parts(benchmark: CudaBenchmark, scope: Scope, signature: Signature) -> list[list[Part]]:
    """Lay out each of `args` as its parameter's type."""
    given, wanted = len(benchmark.args), len(signature.parameters)
    if given != wanted:
        raise BadValue(f"args has {given}, but {_declaration(benchmark, signature)} takes {wanted}", key=("args",))

    def place(index: int) -> str:
        return f"is parameter {index + 1} of {_declaration(benchmark, signature)}"

    parts = []
    has_handles = _HANDLE_WORD.search(str(benchmark.args))  # few do, and a plan may have a million cases
    if has_handles:
        scope = scope.with_defaults(_HANDLES)
    for index, (expression, parameter) in enumerate(zip(benchmark.args, signature.parameters, strict=True)):
        parts.append(_evaluate_parts(scope, expression, parameter, ("args", index), partial(place, index)))
    can_make_one = benchmark.launch is None and "cublas" in benchmark.libraries
    if has_handles and "cublas_handle" in handles_in(parts) and not can_make_one:
        raise BadValue("cublas_handle is for a host function with libraries: [cublas]", key=("args",))
    return parts


def variable_parts(benchmark: CudaBenchmark, scope: Scope, signature: Signature) -> dict[str, list[Part]]:
    """Lay out each value under `globals` as its variable's type."""
    parts = {}
    for name, expression in benchmark.globals.items():
        _, ctype = signature.variables[name]
        parts[name] = _evaluate_parts(
            scope, expression, ctype, ("globals", name), partial("is to fill {}".format, name)
        )
    return parts


def handles_in(arguments: list[list[Part]]) -> set[str]:
    """Name the handles that the arguments ask for."""
    return {part.value.name for parts in arguments for part in parts if isinstance(part.value, Handle)}

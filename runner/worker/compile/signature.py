"""The C++ signature of an entry.

The names of its types come from a mangled symbol, and their layout from DWARF debug information. Its overloads are
found by reading the source, and the compiler checks the choice among them.
"""

import ctypes
import io
import re
from collections.abc import Iterator
from typing import Any

from runner.dtypes import DTYPES
from runner.plan.definitions import definitions, split_list
from runner.protocol import CType, KernelSource
from runner.tensor_maps import MAP_BYTES, MAP_TYPES
from runner.worker.compile.toolkit import CompileError
from runner.worker.compile.translation_unit import TYPES_KERNEL, own_code

_SCALARS = {
    **{dtype.ctype: str(dtype) for dtype in DTYPES.values() if dtype.family != "complex"},
    "char": "int8",
    "long": "int64",
    "unsigned long": "uint64",
}
_VECTOR_ELEMENTS = {
    "float": "float32", "double": "float64", "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16",
    "int": "int32", "uint": "uint32", "long": "int64", "ulong": "uint64", "longlong": "int64", "ulonglong": "uint64",
    "__half": "float16", "__nv_bfloat16": "bfloat16",
}  # fmt: skip
_ALIAS_TAGS = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_RECORD_TAGS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_POINTER_BYTES = 8
_WIDEST_LOAD_BYTES = 16


def demangle(symbol: str) -> str:
    """The C++ name of a symbol. A name that is not mangled stays as it is."""
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    if not symbol.startswith("_Z") or not (address := function(symbol.encode(), None, None, None)):
        return symbol
    try:
        return ctypes.string_at(address).decode()
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(address))


def _vector(name: str) -> tuple[str | None, int]:
    """The dtype and the alignment of a vector type such as float4, as CUDA's headers declare it."""
    vector = re.fullmatch(r"(\w+)([1-4])(?:_(\d\d)a)?", name)
    if not vector or vector[1] not in _VECTOR_ELEMENTS:
        return None, 1
    element, count, stated_alignment = vector.groups()
    dtype = _VECTOR_ELEMENTS[element]
    if stated_alignment:
        return dtype, int(stated_alignment)
    aligned_elements = 1 if count == "3" else int(count)
    return dtype, min(_WIDEST_LOAD_BYTES, aligned_elements * DTYPES[dtype].size_bytes)


def _from_spelling(spelling: str) -> CType:
    """The type that a C++ spelling names.

    A number, a pointer or a tensor map is described in full. Any other type has only its name, and a size of 0.
    """
    spelling = re.sub(r"( const)?&+$", "", spelling)  # a reference is given the value's address like any other
    plain = re.sub(r"\s*\b(const|volatile|restrict)\b", "", spelling).strip()
    if "*" not in re.sub(r"<.*>", "", plain):
        if dtype := _SCALARS.get(plain):
            return CType(spelling=spelling, dtype=dtype, size_bytes=DTYPES[dtype].size_bytes)
        return CType(spelling=spelling, size_bytes=MAP_BYTES if plain in MAP_TYPES else 0)
    base = plain.removesuffix("*").strip()
    dtype, alignment_bytes = (_SCALARS[base], 1) if base in _SCALARS else _vector(base)
    return CType(
        spelling=f"const {base}*" if spelling == f"{base} const*" else spelling,
        dtype=dtype,
        pointer=True,
        size_bytes=_POINTER_BYTES,
        target=_from_spelling(base) if base.endswith("*") or base in MAP_TYPES else None,
        alignment_bytes=alignment_bytes,
    )


def function_types(signature_symbol: str) -> list[CType]:
    """The entry's return type and then its parameters' types, from the mangled name of the signature kernel."""
    if not (listed := re.search(r"kernrig_pack<(.*)>\s*>\(\)$", demangle(signature_symbol))):
        raise CompileError(f"the entry's parameter types cannot be read from {signature_symbol}")
    alignments, returns, *parameters = split_list(listed[1])
    types = [_from_spelling(returns)]
    for spelling, alignment in zip(parameters, re.findall(r"\d+", alignments), strict=True):
        ctype = _from_spelling(spelling)
        types.append(ctype.model_copy(update={"alignment_bytes": max(ctype.alignment_bytes, int(alignment))}))
    return types


def _attribute(entry: Any, name: str, default: Any = None) -> Any:
    """The value of an attribute of a DWARF entry."""
    attribute = entry.attributes.get(f"DW_AT_{name}")
    if attribute is None:
        return default
    return attribute.value.decode() if isinstance(attribute.value, bytes) else attribute.value


def _type_of(entry: Any) -> Any:
    """A DWARF entry's type, without its aliases and qualifiers. None is void."""
    while "DW_AT_type" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
        if entry.tag not in _ALIAS_TAGS:
            return entry
    return None


def _offset(member: Any) -> int:
    """A member's offset in its struct, in bytes."""
    location = _attribute(member, "data_member_location", 0)
    if isinstance(location, int):
        return location
    return sum(
        (byte & 0x7F) << 7 * index for index, byte in enumerate(location[1:])
    )  # DW_OP_plus_uconst and its LEB128


def _members(record: Any) -> Iterator[tuple[str, int, CType]]:
    """The name, offset and type of each member of a struct, a class or a union."""
    for member in record.iter_children():
        if member.tag not in ("DW_TAG_member", "DW_TAG_inheritance") or _attribute(member, "external"):
            continue
        name, ctype = _attribute(member, "name", ""), _from_dwarf(_type_of(member))
        if _attribute(member, "bit_size"):
            yield name, _offset(member), CType(spelling=f"{ctype.spelling} bit-field")
        elif not name or name.startswith("__b_"):  # a base class, or a struct or union without a name
            for inner_name, offset, inner_type in ctype.members or ():
                yield inner_name, _offset(member) + offset, inner_type
        elif not name.startswith("__nv_no_debug_dummy"):  # which is padding
            yield name, _offset(member), ctype


def _enum(entry: Any, name: str, size_bytes: int) -> CType:
    values = {
        demangle(_attribute(enumerator, "name")).rpartition("::")[2]: _attribute(enumerator, "const_value")
        for enumerator in entry.iter_children()
    }
    unsigned = max(values.values(), default=0) >= 2 ** (8 * size_bytes - 1)
    dtype = f"{'uint' if unsigned else 'int'}{8 * size_bytes}"
    return CType(spelling=name, dtype=dtype, size_bytes=size_bytes, enumerators=values)


def _pointer_spelling(entry: Any) -> str:
    target = _type_of(entry)
    if target is None:
        return "void*"
    if target.tag == "DW_TAG_pointer_type":
        return f"{_pointer_spelling(target)}*"
    return f"{_attribute(target, 'name', 'void')}*"


def _from_dwarf(entry: Any) -> CType:
    """The type that a DWARF entry describes, with its layout."""
    name, size_bytes = _attribute(entry, "name", ""), _attribute(entry, "byte_size", 0)
    if entry.tag == "DW_TAG_pointer_type":
        return _from_spelling(_pointer_spelling(entry))
    if name in _SCALARS or name in MAP_TYPES:
        return _from_spelling(name)
    if entry.tag == "DW_TAG_enumeration_type":
        return _enum(entry, name, size_bytes)
    if entry.tag == "DW_TAG_array_type":
        ctype = _from_dwarf(_type_of(entry))
        for bound in reversed(list(entry.iter_children())):
            count = _attribute(bound, "count", _attribute(bound, "upper_bound", -1) + 1)
            base, bracket, inner = ctype.spelling.partition("[")
            ctype = CType(
                spelling=f"{base}[{count}]{bracket}{inner}", size_bytes=count * ctype.size_bytes, element=ctype
            )
        return ctype
    members = tuple(_members(entry)) if entry.tag in _RECORD_TAGS else None
    return CType(spelling=name, size_bytes=size_bytes, members=members)


def layouts(cubin: bytes) -> list[CType]:
    """The layouts of the entry's parameters and then of the variables, from a cubin that has the types kernel."""
    from elftools.elf.elffile import ELFFile

    units = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs()
    entries = (entry for unit in units for entry in unit.iter_DIEs())
    if not (kernel := next((entry for entry in entries if _attribute(entry, "name") == TYPES_KERNEL), None)):
        raise CompileError("the compiler gave no debug information, so the layout of a struct cannot be read")
    # Its one parameter points to a kernrig_list, which is a head and a tail, or empty.
    node = _type_of(_type_of(next(kernel.iter_children())))
    types: list[CType] = []
    while True:
        members = {_attribute(member, "name"): member for member in node.iter_children()}
        if "kernrig_head" not in members:
            return types
        types.append(_from_dwarf(_type_of(members["kernrig_head"])))
        node = _type_of(members["kernrig_tail"])


def overloads(source: KernelSource) -> list[list[str]]:
    """The parameters of each function that the entry could mean, as the source spells them."""
    name, bracket, _ = source.entry.partition("<")
    return [
        function.parameters
        for function in definitions(own_code(source), name.rpartition("::")[2].strip())
        if function.is_kernel != source.host and function.is_template == bool(bracket)
    ]


def disambiguations(source: KernelSource) -> list[KernelSource]:
    """What an entry that names no single function may mean.

    That is the one overload that takes as many arguments as are given, or a template with only default parameters.
    """
    if source.parameters is not None:
        return []
    fitting = [parameters for parameters in overloads(source) if len(parameters) == source.arity]
    if len(fitting) == 1:
        return [source.model_copy(update={"parameters": ", ".join(fitting[0])})]
    template = source.model_copy(update={"entry": f"{source.entry}<>"})
    if not fitting and "<" not in source.entry and overloads(template):
        return [template]
    return []

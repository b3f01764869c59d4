"""C++ types as the compiler sees them: their names from a mangled symbol, and their layout from debug information.

The functions that a source declares under one name. They are found by reading; the compiler checks the choice.
"""

import ctypes
import io
import re
from collections.abc import Iterator
from typing import Any

from runner.dtypes import DTYPES
from runner.protocol import CType, KernelSource
from runner.tensor_maps import MAP_BYTES, MAP_TYPES
from runner.worker.compile.program import TYPES_KERNEL, own_code
from runner.worker.compile.toolkit import CompileError

_SCALARS = {
    **{dtype.ctype: str(dtype) for dtype in DTYPES.values() if dtype.family != "complex"},
    "char": "int8",
    "long": "int64",
    "unsigned long": "uint64",
}
_LANES = {
    "float": "float32", "double": "float64", "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16",
    "int": "int32", "uint": "uint32", "long": "int64", "ulong": "uint64", "longlong": "int64", "ulonglong": "uint64",
    "__half": "float16", "__nv_bfloat16": "bfloat16",
}  # fmt: skip
_SAME_TYPE = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_RECORDS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_POINTER_BYTES = 8
_WIDEST_LOAD_BYTES = 16


def demangle(symbol: str) -> str:
    """A name that is not mangled stays as it is."""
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
    if not (vector := re.fullmatch(r"(\w+)([1-4])(?:_(\d\d)a)?", name)) or not (dtype := _LANES.get(vector[1])):
        return None, 1
    lanes = 1 if vector[2] == "3" else int(vector[2])
    return dtype, int(vector[3] or min(_WIDEST_LOAD_BYTES, lanes * DTYPES[dtype].size_bytes))


def _spelt(spelling: str) -> CType:
    """A number, a pointer or a tensor map is whole. Any other type has only its name."""
    spelling = re.sub(r"( const)?&+$", "", spelling)  # a reference is given the value's address like any other
    plain = re.sub(r"\s*\b(const|volatile|restrict)\b", "", spelling).strip()
    if "*" not in re.sub(r"<.*>", "", plain):
        dtype = _SCALARS.get(plain)
        size_bytes = DTYPES[dtype].size_bytes if dtype else MAP_BYTES if plain in MAP_TYPES else 0
        return CType(spelling=spelling, dtype=dtype, size_bytes=size_bytes)
    base = plain.removesuffix("*").strip()
    dtype, alignment_bytes = (_SCALARS[base], 1) if base in _SCALARS else _vector(base)
    return CType(
        spelling=f"const {base}*" if spelling == f"{base} const*" else spelling,
        dtype=dtype,
        pointer=True,
        size_bytes=_POINTER_BYTES,
        target=_spelt(base) if base.endswith("*") or base in MAP_TYPES else None,
        alignment_bytes=alignment_bytes,
    )


def split_list(text: str) -> list[str]:
    """At the commas that are in no brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def function_types(signature_symbol: str) -> list[CType]:
    """What the entry returns, and then its parameters."""
    if not (listed := re.search(r"kernrig_pack<(.*)>\s*>\(\)$", demangle(signature_symbol))):
        raise CompileError(f"the entry's parameter types cannot be read from {signature_symbol}")
    numbers, returns, *parameters = split_list(listed[1])
    aligned = zip(map(_spelt, parameters), map(int, re.findall(r"\d+", numbers)), strict=True)
    return [
        _spelt(returns),
        *(each.model_copy(update={"alignment_bytes": max(each.alignment_bytes, least)}) for each, least in aligned),
    ]


def _attribute(entry: Any, name: str, default: Any = None) -> Any:
    found = entry.attributes.get(f"DW_AT_{name}")
    return default if found is None else found.value.decode() if isinstance(found.value, bytes) else found.value


def _type_of(entry: Any) -> Any:
    """Without its aliases and qualifiers. None is void."""
    while "DW_AT_type" in entry.attributes:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
        if entry.tag not in _SAME_TYPE:
            return entry
    return None


def _offset(member: Any) -> int:
    place = _attribute(member, "data_member_location", 0)
    if isinstance(place, int):
        return place
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(place[1:]))  # DW_OP_plus_uconst and its LEB128


def _members(record: Any) -> Iterator[tuple[str, int, CType]]:
    for member in record.iter_children():
        if member.tag not in ("DW_TAG_member", "DW_TAG_inheritance") or _attribute(member, "external"):
            continue
        name, ctype = _attribute(member, "name", ""), _laid_out(_type_of(member))
        if _attribute(member, "bit_size"):
            yield name, _offset(member), CType(spelling=f"{ctype.spelling} bit-field")
        elif not name or name.startswith("__b_"):  # a base class, or a struct or union without a name
            yield from ((inner, _offset(member) + offset, each) for inner, offset, each in ctype.members or ())
        elif not name.startswith("__nv_no_debug_dummy"):  # which is padding
            yield name, _offset(member), ctype


def _enum(entry: Any, name: str, size_bytes: int) -> CType:
    values = {
        demangle(_attribute(each, "name")).rpartition("::")[2]: _attribute(each, "const_value")
        for each in entry.iter_children()
    }
    unsigned = max(values.values(), default=0) >= 2 ** (8 * size_bytes - 1)
    dtype = f"{'uint' if unsigned else 'int'}{8 * size_bytes}"
    return CType(spelling=name, dtype=dtype, size_bytes=size_bytes, enumerators=values)


def _pointer_spelling(entry: Any) -> str:
    target = _type_of(entry)
    if target is not None and target.tag == "DW_TAG_pointer_type":
        return f"{_pointer_spelling(target)}*"
    return f"{'void' if target is None else _attribute(target, 'name', 'void')}*"


def _laid_out(entry: Any) -> CType:
    name, size_bytes = _attribute(entry, "name", ""), _attribute(entry, "byte_size", 0)
    if entry.tag == "DW_TAG_pointer_type":
        return _spelt(_pointer_spelling(entry))
    if name in _SCALARS or name in MAP_TYPES:
        return _spelt(name)
    if entry.tag == "DW_TAG_enumeration_type":
        return _enum(entry, name, size_bytes)
    if entry.tag == "DW_TAG_array_type":
        ctype = _laid_out(_type_of(entry))
        for bound in reversed(list(entry.iter_children())):
            count = _attribute(bound, "count", _attribute(bound, "upper_bound", -1) + 1)
            base, bracket, inner = ctype.spelling.partition("[")
            ctype = CType(
                spelling=f"{base}[{count}]{bracket}{inner}", size_bytes=count * ctype.size_bytes, element=ctype
            )
        return ctype
    members = tuple(_members(entry)) if entry.tag in _RECORDS else None
    return CType(spelling=name, size_bytes=size_bytes, members=members)


def layouts(cubin: bytes) -> list[CType]:
    """The types that the kernel of `types_kernel` lists."""
    from elftools.elf.elffile import ELFFile

    units = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs()
    entries = (entry for unit in units for entry in unit.iter_DIEs())
    if not (kernel := next((entry for entry in entries if _attribute(entry, "name") == TYPES_KERNEL), None)):
        raise CompileError("the compiler gave no debug information, so the layout of a struct cannot be read")
    rest, found = _type_of(_type_of(next(kernel.iter_children()))), []
    while "kernrig_head" in (parts := {_attribute(member, "name"): member for member in rest.iter_children()}):
        found.append(_laid_out(_type_of(parts["kernrig_head"])))
        rest = _type_of(parts["kernrig_tail"])
    return found


_NO_DECLARATION = re.compile(r"^\s*$|\b(return|else|do|if|for|while|case)\b|[=(,.]\s*$|->\s*$")


def overloads(source: KernelSource) -> list[list[str]]:
    """The parameters of each function that the entry could mean, as the source spells them."""
    name, bracket, _ = source.entry.partition("<")
    pattern = rf"\b{re.escape(name.rpartition('::')[2].strip())}\s*\(((?:[^()]|\([^()]*\))*)\)\s*(?:noexcept\s*)?\{{"
    code, found = own_code(source), []
    for match in re.finditer(pattern, code):
        head = re.split(r"[;{}]|#.*\n", code[max(0, match.start() - 1000) : match.start()])[-1]
        is_kernel, is_template = "__global__" in head, bool(re.search(r"\btemplate\b", head))
        if not _NO_DECLARATION.search(head) and is_kernel != source.host and is_template == bool(bracket):
            parameters = [" ".join(each.partition("=")[0].split()) for each in split_list(match[1])]
            found.append([] if parameters == ["void"] else parameters)
    return found


def other_readings(source: KernelSource) -> list[KernelSource]:
    """What an entry that names no single function may mean: the one overload that takes as many arguments as are
    given, or a template whose parameters all have defaults."""
    if source.parameters is not None:
        return []
    fitting = [parameters for parameters in overloads(source) if len(parameters) == source.arity]
    if len(fitting) == 1:
        return [source.model_copy(update={"parameters": ", ".join(fitting[0])})]
    template = source.model_copy(update={"entry": f"{source.entry}<>"})
    return [template] if not fitting and "<" not in source.entry and overloads(template) else []

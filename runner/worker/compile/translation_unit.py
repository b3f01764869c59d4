"""The text that is compiled: the user's files, unchanged, between a few lines that ask the compiler about them."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from runner.plan.sources import include_folders, locate, own_files, scan_text, split_entry
from runner.protocol import KernelSource, Source

# The compiler's messages about these lines carry these names in place of a file's.
ENTRY_LINES = "kernrig-entry"
GLOBALS_LINES = "kernrig-globals"

SIGNATURE_KERNEL = "kernrig_signature"
TYPES_KERNEL = "kernrig_types"
REPLACED = "kernrig finds another value in"  # how a static_assert shows a redefined macro in the compiler's log
LAUNCHER_HEADER = str(Path(__file__).with_name("launcher.h"))

_TYPE_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8": "cuda_fp8.h"}
_CONDITION = re.compile(rb"^[ \t]*#[ \t]*(?:if|elif)\w*((?:[^\n/\\]|\\\r?\n)*)", re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_MACROS_ON = "kernrig_macros_are_on"
_LONGEST_COMPARED = 150  # each character is a level of the compiler's limited recursion
_BOM = b"\xef\xbb\xbf"

# Every name here has a prefix, since any other could be a macro of the user's.
_TEMPLATES = f"""
template <class...> struct kernrig_pack {{}};
template <int...> struct kernrig_numbers {{}};
template <class kernrig_T, class = void> struct kernrig_alignment {{ static const int kernrig_bytes = 1; }};
template <class kernrig_T> struct kernrig_alignment<kernrig_T*, decltype(void(sizeof(kernrig_T)))> {{
  static const int kernrig_bytes = alignof(kernrig_T);
}};
template <class kernrig_R, class... kernrig_P>
__host__ __device__
kernrig_pack<kernrig_numbers<kernrig_alignment<kernrig_P>::kernrig_bytes...>, kernrig_R, kernrig_P...>
kernrig_pack_of(kernrig_R (*)(kernrig_P...));
template <class> __global__ void {SIGNATURE_KERNEL}() {{}}
template <class kernrig_T> struct kernrig_value {{ typedef kernrig_T type; }};
template <class kernrig_T> struct kernrig_value<kernrig_T&> {{ typedef kernrig_T type; }};
template <class kernrig_T> struct kernrig_value<kernrig_T&&> {{ typedef kernrig_T type; }};
template <class...> struct kernrig_list {{}};
template <class kernrig_H, class... kernrig_T> struct kernrig_list<kernrig_H, kernrig_T...> {{
  typename kernrig_value<kernrig_H>::type kernrig_head;
  kernrig_list<kernrig_T...> kernrig_tail;
}};
template <class... kernrig_V, class kernrig_R, class... kernrig_P>
__host__ __device__ kernrig_list<kernrig_P..., kernrig_V...> kernrig_list_of(kernrig_R (*)(kernrig_P...));
constexpr __host__ __device__ bool kernrig_same(const char* kernrig_a, const char* kernrig_b) {{
  return *kernrig_a == *kernrig_b && (!*kernrig_a || kernrig_same(kernrig_a + 1, kernrig_b + 1));
}}
#define kernrig_quote(...) #__VA_ARGS__
#define kernrig_text(...) kernrig_quote(__VA_ARGS__)
"""


def setup_of(source: KernelSource) -> KernelSource | None:
    """The same source with its `setup` as the entry, if it has one."""
    if source.setup is None:
        return None
    entry, parameters = split_entry(source.setup)
    return source.model_copy(update={"entry": entry, "parameters": parameters, "host": True})


def is_library(source: KernelSource) -> bool:
    """Whether host code of a source is called, so that it is built into a shared library and not a cubin."""
    return source.host or source.setup is not None


def entry_address(source: KernelSource, caller: str = "kernrig_caller") -> str:
    """The C++ expression for the entry's address, with a cast where one of several overloads is meant."""
    if source.parameters is None:
        return f"&{source.entry}"
    returns = f"kernrig_returned<{caller}, void({source.parameters})>::type" if source.host else "void"
    return f"static_cast<{returns} (*)({source.parameters})>(&{source.entry})"


def signature_kernel(source: KernelSource) -> str:
    """A kernel whose mangled name spells out the entry's types, also for an extern "C" entry."""
    return f"{SIGNATURE_KERNEL}<decltype(kernrig_pack_of({entry_address(source)}))>"


def types_kernel(source: KernelSource) -> str:
    """A kernel whose debug information lays out the entry's parameters, and then the variables."""
    variables = ", ".join(f"decltype(({name}))" for name in source.variables)
    listed = f"decltype(kernrig_list_of<{variables}>({entry_address(source)}))"
    body = "*(int*)kernrig_all = sizeof *kernrig_all;"  # a type that is never completed is not described
    return f'extern "C" __global__ void {TYPES_KERNEL}({listed}* kernrig_all) {{ {body} }}'


@cache
def _macros_tested_in(folder: str) -> frozenset[str]:
    """Every name in an #if, #ifdef or #elif of the headers under a folder."""
    names: set[bytes] = set()
    for parent, _, files in os.walk(folder):
        for name in files:
            if os.path.isfile(path := os.path.join(parent, name)):
                conditions = _CONDITION.findall(Path(path).read_bytes())
                names.update(re.findall(rb"\w+", b" ".join(conditions)))
    return frozenset(name.decode() for name in names)


def _is_for_headers(name: str, toolkit: Sequence[str]) -> bool:
    """Whether a macro is a setting of the compiler's headers, such as NDEBUG, and not only the user's own."""
    if name.startswith("_") or name == "NDEBUG":
        return True
    outermost = [folder for folder in toolkit if not any(folder.startswith(f"{other}/") for other in toolkit)]
    return any(name in _macros_tested_in(folder) for folder in outermost)


def own_code(source: Source) -> str:
    """The text of all of the user's files, without comments."""
    inline = source.code if isinstance(source, KernelSource) else ""
    files = [Path(path).read_text(errors="replace") for path in own_files(source)]
    return _COMMENT.sub("", "\n".join([inline, *files]))


def own_macros(source: KernelSource, toolkit: Sequence[str]) -> dict[str, str]:
    """The line that defines each macro under `defines` which is not for the compiler's headers."""
    return {
        name.partition("(")[0]: f"#define {name} {' '.join(value.splitlines())}\n"
        for name, value in source.defines
        if not _is_for_headers(name, toolkit)
    }


def _write_header_wrappers(source: KernelSource, macros: dict[str, str], toolkit: Sequence[str], folder: Path) -> None:
    """Write wrappers for the compiler's headers, which include the real ones with the user's macros set aside.

    Those headers use names such as T and BLOCK_THREADS themselves. NVRTC has no push_macro, so each is defined anew.
    """
    code = own_code(source)
    kept = {name: line for name, line in macros.items() if not re.search(rf"#\s*undef\s+{re.escape(name)}\b", code)}
    off = "".join(f"#undef {name}\n" for name in (_MACROS_ON, *kept))
    on = "".join([*kept.values(), f"#define {_MACROS_ON}\n"])
    for name in scan_text(code.encode()).names:
        is_plain = not os.path.isabs(name) and ".." not in name.split("/")
        if is_plain and not locate(name, include_folders(source)) and (real := locate(name, toolkit)):
            include = f'#include "{real}"\n'
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"#ifdef {_MACROS_ON}\n{off}{include}{on}#else\n{include}#endif\n")


def _macro_assertions(source: KernelSource) -> str:
    """Lines that fail to compile if the source has replaced a macro. Compilers only warn of that, at most."""
    lines = []
    for index, (name, value) in enumerate(source.defines):
        if name.isidentifier() and len(value) < _LONGEST_COMPARED:
            same = f"kernrig_same(kernrig_text({name}), kernrig_text(kernrig_given_{index}))"
            lines += [
                f"#define kernrig_given_{index} {' '.join(value.splitlines())}",
                f"#ifdef {name}",
                f'static_assert({same}, "{REPLACED} {name}");',
                "#endif",
            ]
    return "".join(f"{line}\n" for line in lines)


def _include(path: str) -> bytes:
    """The line that includes a file, or the file's own text where it cannot be included."""
    text = Path(path).read_bytes()
    if text.startswith(_BOM):  # NVRTC cannot include such a file
        return b'#line 1 "%s"\n%s\n' % (os.fsencode(path), text.removeprefix(_BOM))
    return b'#include "%s"\n' % os.fsencode(path)


def prepare_options(source: KernelSource, toolkit: Sequence[str], folder: Path) -> list[str]:
    """The user's options, with the include folders and the macros that go with them.

    `toolkit` has the compiler's include folders, and `folder` is for scratch.
    """
    options = [f"-I{path}" for path in include_folders(source) if f"-I{path}" not in source.options]
    options += source.options
    own = own_macros(source, toolkit)
    options += [f"-D{name}={value}" for name, value in source.defines if name.partition("(")[0] not in own]
    if own:
        _write_header_wrappers(source, own, toolkit, folder / "shields")
        options.append(f"-I{folder / 'shields'}")
    return options


def unit_text(source: KernelSource, ending: str, toolkit: Sequence[str]) -> bytes:
    """The text of one translation unit, in which `ending` follows the user's code."""
    from_config = " ".join((source.entry, source.setup or "", *source.options, *(value for _, value in source.defines)))
    lines = [f"#include <{header}>" for ctype, header in _TYPE_HEADERS.items() if ctype in from_config]
    lines.append(_TEMPLATES)
    if is_library(source):
        lines.append(f'#include "{LAUNCHER_HEADER}"')
    lines += [*own_macros(source, toolkit).values(), f"#define {_MACROS_ON}"]
    prologue = "".join(f"{line}\n" for line in lines)
    code = b"".join(map(_include, source.files)) or f'#line 1 "code"\n{source.code}\n'.encode()
    epilogue = f'\n#line 1 "{ENTRY_LINES}"\n{_macro_assertions(source)}{ending}\n'
    return prologue.encode() + code + epilogue.encode()

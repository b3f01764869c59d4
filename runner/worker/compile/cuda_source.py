"""Building a CUDA C++ kernel or host function: running NVRTC or nvcc, and reading the signature from the output."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import suggest
from runner.protocol import CType, KernelSource, Signature
from runner.results.records import CompiledKernel
from runner.worker.compile import nvcc, nvrtc
from runner.worker.compile.constants import constants_signature
from runner.worker.compile.diagnostics import macro_replaced, not_a_kernel, only_the_entry_fails
from runner.worker.compile.ptx import Ptx, plain_name
from runner.worker.compile.ptxas import read_kernels
from runner.worker.compile.signature import disambiguations, function_types, layouts
from runner.worker.compile.toolkit import Build, CompileError, CompilerOutput, Rejected, find_nvcc
from runner.worker.compile.translation_unit import SIGNATURE_KERNEL, is_library, own_code, own_macros, setup_of

_COMPILERS: dict[str, Callable[[KernelSource, Path, bool], CompilerOutput]] = {
    "nvrtc": nvrtc.compile_source,
    "nvcc": nvcc.compile_source,
}
IDENTITIES: dict[str, Callable[[], object]] = {"nvrtc": nvrtc.identity, "nvcc": nvcc.identity}
_FILL_FUNCTIONS = ("cudaMemcpyToSymbol", "cudaGetSymbolAddress")  # with which a host function can set a __constant__


def compilers_for(source: KernelSource) -> list[str]:
    """The compilers that may build a source, in the order in which they are tried."""
    if source.compiler != "auto":
        return [source.compiler]
    return ["nvcc"] if is_library(source) or source.is_relocatable else ["nvrtc", "nvcc"]


def _references(path: Path) -> dict[object, set[object]]:
    """What each symbol and each section of an object file refers to.

    Symbols are known by name, and sections by file and number.
    """
    from elftools.elf.elffile import ELFFile

    references: dict[object, set[object]] = defaultdict(set)
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = [(symbol.name, symbol["st_shndx"]) for symbol in elf.get_section_by_name(".symtab").iter_symbols()]
        for name, section in symbols:
            if name and isinstance(section, int):
                references[name].add((path, section))
                references[path, section].add(name)
        for table in elf.iter_sections("SHT_RELA"):
            for relocation in table.iter_relocations():
                name, section = symbols[relocation["r_info_sym"]]
                references[path, table["sh_info"]].add(name or (path, section))
    return references


class _Reach(NamedTuple):
    """The plain names in a host function's object files: those that it can come to, and the others."""

    reached: set[str]
    unreached: set[str]


def _reach_of(root: str, objects: Sequence[Path]) -> _Reach:
    """Follow the references in the object files of a host function.

    Each function has a section of its own. A kernel is there under its own name, as the stub that launches it.
    """
    tables = list(map(_references, objects))
    reached: set[object] = {root}
    waiting: list[object] = [root]
    while waiting:
        node = waiting.pop()
        for table in tables:
            new = table.get(node, set()) - reached
            reached |= new
            waiting += new
    names = {plain_name(node) for node in reached if isinstance(node, str)}
    return _Reach(names, {plain_name(node) for table in tables for node in table if isinstance(node, str)} - names)


def _fills_variables(reached: set[str]) -> bool:
    return any(name.startswith(_FILL_FUNCTIONS) for name in reached)


def _unfilled_constants(source: KernelSource, output: CompilerOutput, ptx: Ptx, reached: set[str]) -> tuple[str, ...]:
    """The __constant__ variables that the entry would read as zeros, since nothing gives them a value."""
    kernels = [output.symbol] if output.symbol else list(ptx.functions)
    if source.host and ptx.zero_constants(ptx.code_of(kernels)):
        if _fills_variables(reached):
            return ()
        kernels = [name for name in kernels if plain_name(name) in reached]
    return tuple(name for name in ptx.zero_constants(ptx.code_of(kernels)) if name not in source.variables)


def _kernels(source: KernelSource, output: CompilerOutput, ptx: Ptx, unreached: set[str]) -> tuple[CompiledKernel, ...]:
    """The entry if it is a kernel, and otherwise the kernels that it can launch."""
    kernels = read_kernels(output.log, ptx, source.capability)
    if output.symbol:
        return tuple(kernel for symbol, kernel in kernels.items() if symbol == output.symbol)
    own = (symbol for symbol in kernels if SIGNATURE_KERNEL not in symbol)
    return tuple(kernels[symbol] for symbol in own if plain_name(symbol) not in unreached)


def _unused_macros(compiler: str, source: KernelSource) -> tuple[str, ...]:
    """The macros under `defines` that the user's code never mentions."""
    toolkit = nvrtc.toolkit_folders() if compiler == "nvrtc" else find_nvcc().headers
    texts = [
        own_code(source),
        source.entry,
        source.setup or "",
        *source.options,
        *(value for _, value in source.defines),
    ]
    words = set(re.findall(r"\w+", " ".join(texts))) if source.defines else set()
    return tuple(name for name in own_macros(source, toolkit) if name not in words)


def _check_names(source: KernelSource, output: CompilerOutput, ptx: Ptx) -> None:
    """Raise CompileError if the entry, a macro or a variable that the config names is not what it should be."""
    if not source.host and not (output.symbol in ptx.functions and ptx.functions[output.symbol].is_kernel):
        raise CompileError(not_a_kernel(source))
    # The static_assert in the translation unit misses a macro that takes parameters, or that is undefined by the end.
    redefined = {"".join(match) for match in re.findall(r'"(\w+)" redefined|redefinition of macro "(\w+)"', output.log)}
    for name, _ in source.defines:
        if name.partition("(")[0] in redefined:
            raise CompileError(macro_replaced(name))
    for name in source.variables:
        if name not in ptx.variables:
            raise CompileError(
                f"`globals` names {name}, which is no __constant__ or __device__ variable that the code uses. "
                + suggest(name, ptx.variables)
            )


def build_with(compiler: str, source: KernelSource, folder: Path) -> tuple[Build, CompilerOutput]:
    """Build a source with one compiler, in the scratch `folder`.

    Structs and variables take a second compilation, whose debug information has their layout.
    """
    try:
        output = _COMPILERS[compiler](source, folder, False)
    except Rejected as rejected:
        if only_the_entry_fails(str(rejected)):
            for meant in disambiguations(source):
                with suppress(Rejected):
                    return build_with(compiler, meant, folder)
        raise
    if source.constants:
        return Build(b"", None, constants_signature(source, output.ptx)), output
    ptx = Ptx(output.ptx)
    _check_names(source, output, ptx)
    returns, *parameters = function_types(next(name for name in ptx.functions if SIGNATURE_KERNEL in name))
    variables: list[CType] = []
    if source.variables or not all(parameter.size_bytes for parameter in parameters):
        (folder / "types").mkdir()
        laid_out = layouts(_COMPILERS[compiler](source, folder / "types", True).binary)
        variables = laid_out[len(parameters) :]
        parameters = [
            named if named.size_bytes else layout.model_copy(update={"spelling": named.spelling})
            for named, layout in zip(parameters, laid_out, strict=False)
        ]
    objects = sorted(folder.glob("unit*.o")) if is_library(source) else []
    reach = _reach_of("kernrig_call", objects if source.host else [])
    setup_fills = _fills_variables(_reach_of("kernrig_setup", objects).reached) if setup_of(source) else False
    signature = Signature(
        compiler=compiler,
        capability=source.capability,
        parameters=tuple(parameters),
        returns=returns.spelling,
        variables={
            name: (ptx.variables[name].symbol, ctype) for name, ctype in zip(source.variables, variables, strict=True)
        },
        has_state=bool(ptx.variables),
        unfilled=() if setup_fills else _unfilled_constants(source, output, ptx, reach.reached),
        unused_macros=_unused_macros(compiler, source),
        kernels=_kernels(source, output, ptx, reach.unreached),
        limits=ptx.limits(output.symbol) if output.symbol else None,
    )
    return Build(output.binary, output.symbol, signature, output.ptx, output.cubins), output

"""Building CUDA C++: choosing the compiler, and reading the signature from what it gives.

Which functions a host function can come to, from the references in its object files.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.errors import suggest
from runner.protocol import CType, KernelSource, Signature
from runner.worker.compile import nvcc, nvrtc
from runner.worker.compile.diagnostics import cause_of, errors_in, explain, not_a_kernel, only_the_entry_fails, replaced
from runner.worker.compile.program import SIGNATURE_KERNEL, own_code, own_macros
from runner.worker.compile.ptx import Ptx, plain_name, resources
from runner.worker.compile.signature import function_types, layouts, other_readings
from runner.worker.compile.toolkit import Build, CompileError, CompilerOutput, NoCompiler, Rejected, find_nvcc


def _references(path: Path) -> dict[object, set[object]]:
    """What each symbol and each section leads to. Symbols are known by name, and sections by file and number."""
    from elftools.elf.elffile import ELFFile

    leads: dict[object, set[object]] = defaultdict(set)
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = [(each.name, each["st_shndx"]) for each in elf.get_section_by_name(".symtab").iter_symbols()]
        for name, section in symbols:
            if name and isinstance(section, int):
                leads[name].add((path, section))
                leads[path, section].add(name)
        for table in elf.iter_sections("SHT_RELA"):
            for name, section in (symbols[each["r_info_sym"]] for each in table.iter_relocations()):
                leads[path, table["sh_info"]].add(name or (path, section))
    return leads


def reached_from(root: str, objects: Sequence[Path]) -> set[str]:
    """Each function has a section of its own. A kernel is there under its own name, as the stub that launches it."""
    tables = list(map(_references, objects))
    reached: set[object] = set()
    waiting: set[object] = {root}
    while waiting:
        reached |= waiting
        waiting = {target for table in tables for each in waiting for target in table.get(each, ())} - reached
    return {each for each in reached if isinstance(each, str)}


_COMPILERS: dict[str, Callable[[KernelSource, Path, bool], CompilerOutput]] = {
    "nvrtc": nvrtc.compile_source,
    "nvcc": nvcc.compile_source,
}
_FILLING = ("cudaMemcpyToSymbol", "cudaGetSymbolAddress")
IDENTITIES: dict[str, Callable[[], object]] = {"nvrtc": nvrtc.identity, "nvcc": nvcc.identity}


def compilers_for(source: KernelSource) -> list[str]:
    """In the order in which they are tried."""
    if source.compiler != "auto":
        return [source.compiler]
    return ["nvcc"] if source.host or source.is_relocatable else ["nvrtc", "nvcc"]


def _unfilled(source: KernelSource, output: CompilerOutput, ptx: Ptx, folder: Path) -> tuple[str, ...]:
    kernels = [output.symbol] if output.symbol else list(ptx.functions)
    if source.host and ptx.zero_constants(ptx.code_of(kernels)):
        reached = set(map(plain_name, reached_from("kernrig_call", sorted(folder.glob("unit*.o")))))
        if any(name.startswith(_FILLING) for name in reached):
            return ()
        kernels = [name for name in kernels if plain_name(name) in reached]
    return tuple(name for name in ptx.zero_constants(ptx.code_of(kernels)) if name not in source.variables)


def _unused_macros(compiler: str, source: KernelSource) -> tuple[str, ...]:
    toolkit = nvrtc.toolkit_folders() if compiler == "nvrtc" else find_nvcc().headers
    texts = [own_code(source), source.entry, *source.options, *(value for _, value in source.defines)]
    words = set(re.findall(r"\w+", " ".join(texts))) if source.defines else set()
    return tuple(name for name in own_macros(source, toolkit) if name not in words)


def _check_names(source: KernelSource, output: CompilerOutput, ptx: Ptx) -> None:
    if not source.host and not (output.symbol in ptx.functions and ptx.functions[output.symbol].is_kernel):
        raise CompileError(not_a_kernel(source))
    # The program's own test of this misses a macro that takes parameters, or that is undefined by the end.
    redefined = {"".join(match) for match in re.findall(r'"(\w+)" redefined|redefinition of macro "(\w+)"', output.log)}
    for name, _ in source.defines:
        if name.partition("(")[0] in redefined:
            raise CompileError(replaced(name))
    for name in source.variables:
        if name not in ptx.variables:
            raise CompileError(
                f"`globals` names {name}, which is no __constant__ or __device__ variable that the code uses. "
                + suggest(name, ptx.variables)
            )


def build_with(compiler: str, source: KernelSource, folder: Path) -> tuple[Build, CompilerOutput]:
    try:
        output = _COMPILERS[compiler](source, folder, False)
    except Rejected as rejected:
        for meant in other_readings(source) if only_the_entry_fails(str(rejected)) else ():
            with suppress(Rejected):
                return build_with(compiler, meant, folder)
        raise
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
    signature = Signature(
        compiler=compiler,
        capability=source.capability,
        parameters=tuple(parameters),
        returns=returns.spelling,
        variables={
            name: (ptx.variables[name].symbol, ctype) for name, ctype in zip(source.variables, variables, strict=True)
        },
        has_state=bool(ptx.variables),
        unfilled=_unfilled(source, output, ptx, folder),
        unused_macros=_unused_macros(compiler, source),
        resources=resources(output.log, output.symbol, ptx.capability) if output.symbol else {},
        limits=ptx.limits(output.symbol) if output.symbol else None,
    )
    return Build(output.binary, output.symbol, signature), output


def give_up(source: KernelSource, failures: dict[str, Rejected | NoCompiler]) -> Exception:
    """The one error for what each compiler said."""
    logs = {name: str(failure) for name, failure in failures.items() if isinstance(failure, Rejected)}
    if not logs:
        return NoCompiler(str(next(iter(failures.values()))))
    if "nvcc" not in logs:
        hint = "NVRTC takes no host code and no host headers, which nvcc does"
        cure = f"{hint}, but {failures['nvcc']}" if "nvcc" in failures else f"{hint}. Try compiler: auto"
        message = explain(source, logs["nvrtc"])
        return CompileError(
            f"{message}\n{cure}" if "does not compile" in message and "\nptxas" not in message else message
        )
    message = explain(source, logs["nvcc"])
    # Code that was written for NVRTC fails in nvcc for other reasons than its real fault.
    quick = errors_in(logs.get("nvrtc", ""))
    is_host_code = any(word in logs.get("nvrtc", "") for word in ("catastrophic", "launch", "unrecognized option"))
    if quick and not is_host_code and "does not compile" in message and cause_of(quick[0]) not in logs["nvcc"]:
        message += f"\nThat is from nvcc. With NVRTC, {explain(source, logs['nvrtc'])}"
    return CompileError(message)

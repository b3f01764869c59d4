"""Compiling a kernel with NVRTC, which is quick and needs no host compiler.

The code that is launched is compiled here, not by CuPy. So it is what `plan` checked, and denormals are kept as nvcc
keeps them.
"""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

from runner.plan.sources import include_folders, included_files, own_files, scan, scan_text
from runner.protocol import KernelSource
from runner.worker.compile.constants import constant_lines
from runner.worker.compile.flags import has_option, target_of
from runner.worker.compile.toolkit import CompileError, CompilerOutput, NoCompiler, Rejected, headers_for, install_cure
from runner.worker.compile.translation_unit import (
    entry_address,
    prepare_options,
    signature_kernel,
    types_kernel,
    unit_text,
)

# From then on NVRTC caches through the driver. That starts CUDA, and a hit has no report of registers.
_FIRST_WITH_CACHE = (12, 9)


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise NoCompiler(f"NVRTC is not installed. {install_cure()}") from None
    return major, minor


@cache
def toolkit_folders() -> list[str]:
    """NVRTC's include folders: the copies of CUB, Thrust and libcu++ that CuPy carries, and CUDA's headers."""
    folders = []
    if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
        include = Path(cupy.origin).parent / "_core" / "include"
        folders = [include / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
        folders.append(include)
    return [*(str(folder) for folder in folders if folder.is_dir()), *headers_for(nvrtc_version())]


@cache
def identity() -> object:
    """What tells this NVRTC from another, for the key of the cache."""
    version = nvrtc_version()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = load_nvidia_dynamic_lib("nvrtc").abs_path
    status = Path(library).stat() if library else None  # the version does not show a patch
    return ["nvrtc", version, toolkit_folders(), status and (status.st_size, status.st_mtime_ns)]


def _defaults(options: list[str], capability: int) -> list[str]:
    """The flags that kernrig adds where the user's options do not say otherwise."""
    defaults = ["--ptxas-options=-v", *(f"-I{folder}" for folder in toolkit_folders())]
    if not has_option(options, "-arch", "--gpu-architecture"):
        defaults.append(f"-arch=sm_{target_of(capability)}")
    if not has_option(options, "-std", "--std"):
        defaults.append("--std=c++17")
    if not has_option(options, "-default-device", "--device-as-default"):
        defaults.append("--device-as-default-execution-space")
    if nvrtc_version() >= _FIRST_WITH_CACHE and not has_option(options, "-no-cache", "--no-cache"):
        defaults.append("--no-cache")
    return defaults


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    """Read one of a program's outputs, through NVRTC's pair of functions for its size and its bytes."""
    buffer = bytearray(get_size(program)[1])
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _files_read(source: KernelSource, text: bytes, searched: list[str]) -> list[str] | None:
    """The files that went into a build, or None where following the #include lines cannot find them all.

    NVRTC does not tell which files it read.
    """
    computed = scan_text(source.code.encode()).computed or any(scan(path).computed for path in own_files(source))
    if computed or has_option(source.options, "-include", "--pre-include"):
        return None
    return included_files(source.files, text.decode(errors="replace"), searched)


def compile_source(source: KernelSource, folder: Path, for_types: bool = False) -> CompilerOutput:
    """Compile a kernel into a cubin. With `for_types` the cubin is only good for its debug information."""
    toolkit = toolkit_folders()
    from cuda.bindings import nvrtc

    names, ending = [entry_address(source), signature_kernel(source)], types_kernel(source) if for_types else ""
    if source.constants:
        names, ending = [], constant_lines(source)
    text = unit_text(source, ending, toolkit)
    options = prepare_options(source, toolkit, folder)
    flags = [flag.encode() for flag in (*options, *_defaults(options, source.capability))]
    if for_types and not has_option(options, "-G", "--device-debug"):
        flags.append(b"-G")
    status, program = nvrtc.nvrtcCreateProgram(text, b"code", 0, [], [])
    if status:
        raise CompileError(f"NVRTC cannot take the source: {status.name}")
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).replace(b"\0", b"")
        if status:
            raise Rejected(log.decode(errors="replace") or status.name)
        symbol = nvrtc.nvrtcGetLoweredName(program, names[0].encode())[1].decode() if names else None
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if not cubin:
        raise CompileError("the options give no machine code. Name a real architecture such as -arch=sm_90, or none")
    searched = [*include_folders(source), *toolkit]
    read = None if for_types else _files_read(source, text, searched)
    ptx_text = ptx.rstrip(b"\0").decode(errors="replace")
    return CompilerOutput(cubin, ptx_text, log.decode(errors="replace"), symbol, read, searched, [cubin])

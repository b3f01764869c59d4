"""Compiling CUDA C++ with NVRTC, which needs no GPU.

The code that is launched is compiled here too, not by CuPy. So it is what `plan` checked, denormals are kept as
nvcc keeps them, and no disk cache can serve a kernel from before one of its headers was edited.
"""

import ctypes
import hashlib
import importlib.util
import re
import tempfile
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from runner.dtypes import DTYPES
from runner.protocol import KernelSource, Parameter, Signature

# The lowered name of this kernel spells out the type that it is given, also for an extern "C" kernel.
_PROBE = "kernrig_signature"
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8": "cuda_fp8.h"}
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
_MAX_ERROR_LINES = 12
_REPORT = re.compile(r"\s*ptxas\s+(info|\.)")


class CompileError(Exception):
    """The compiler's lines."""


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    signature: Signature


@cache
def include_folders() -> list[str]:
    """CUDA's headers, and the copies of CUB, Thrust and libcu++ that CuPy carries."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = []
    if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
        own = Path(cupy.origin).parent / "_core" / "include"
        folders += [*(own / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")), own]
    if toolkit := find_nvidia_header_directory("cudart"):
        folders += [Path(toolkit), Path(toolkit, "cccl")]
    return [str(folder) for folder in folders if folder.is_dir()]


def _options(source: KernelSource) -> list[str]:
    def given(*prefixes: str) -> bool:
        return any(option.startswith(prefixes) for option in source.options)

    return [
        *([f"-I{source.include_dir}"] if source.include_dir else []),
        *source.options,
        *([] if given("-arch", "--gpu-architecture") else [f"-arch=sm_{source.capability}"]),
        *([] if given("-std", "--std") else ["--std=c++17"]),
        *([] if given("-default-device", "--device-as-default") else ["--device-as-default-execution-space"]),
        "--ptxas-options=-v",
        *(f"-I{folder}" for folder in include_folders()),
    ]


def _text(source: KernelSource) -> str:
    """The user's code with its own line numbers, after the headers for the types that the config brought in."""
    from_config = " ".join((source.entry, *source.options))
    headers = "".join(f"#include <{header}>\n" for ctype, header in _HEADERS.items() if ctype in from_config)
    return f"{headers}#line 1\n{source.code}\n\ntemplate <class> __global__ void {_PROBE}() {{}}\n"


def _demangle(symbol: bytes) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol, None, None, ctypes.byref(ctypes.c_int()))
    if not address:
        raise CompileError(f"the kernel's parameter types cannot be read from {symbol.decode()}")
    try:
        return ctypes.string_at(address).decode()
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(address))


def _parameter(spelling: str) -> Parameter:
    pointer = "*" in spelling
    base = re.sub(r"\b(const|volatile|restrict)\b", "", spelling).strip().removesuffix("*").strip()
    dtype = _SCALARS.get(base)
    if pointer and (vector := re.fullmatch(r"(\w+)[1-4](_\d\da)?", base)):
        dtype = dtype or _LANES.get(vector[1])
    ctype = f"const {base}*" if spelling == f"{base} const*" else spelling
    return Parameter(ctype=ctype, dtype=dtype, pointer=pointer)


def _parameters(probe_symbol: bytes) -> tuple[Parameter, ...]:
    listed = _demangle(probe_symbol).partition("<void (")[2].rpartition(")>")[0]
    spellings, depth = [""], 0
    for character in listed:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and depth == 0:
            spellings.append("")
        else:
            spellings[-1] += character
    return tuple(_parameter(spelling.strip()) for spelling in spellings if spelling)


def _resources(log: str, symbol: str) -> dict[str, Any]:
    used = re.search(rf"entry function '{re.escape(symbol)}'.*?Used (\d+) registers([^\n]*)", log, re.DOTALL)
    if used is None:
        return {}
    shared = re.search(r"(\d+) bytes smem", used[2])
    return {"registers": int(used[1]), "shared_bytes": int(shared[1]) if shared else 0}


def _explain(source: KernelSource, log: str) -> str:
    # Each message is a paragraph. Those about the probe repeat what is wrong with the entry.
    messages = [part.rstrip() for part in re.split(r"\n\s*\n", log) if "error" in part and _PROBE not in part]
    messages = [part for part in messages if not re.match(r"\s*\d+ (catastrophic )?errors? detected", part)]
    own = [part for part in messages if "__nv_name_map" not in part]
    if messages and not own:
        kernels = re.findall(r"__global__\s+(?:void\s+|__launch_bounds__\s*\([^)]*\)\s*)+(\w+)", source.code)
        cause = messages[0].partition("error:")[2].strip().splitlines()[0]
        listed = f" The source defines: {', '.join(dict.fromkeys(kernels))}." if kernels else ""
        return f"entry '{source.entry}' names no single kernel ({cause}). Check entry and template.{listed}"
    lines = [line for line in "\n".join(own or [log]).splitlines() if line.strip() and not _REPORT.match(line)]
    if re.search(r'open source file "(std\w+\.h|c[a-z]+|math\.h|vector|iostream)"', log):
        lines.insert(_MAX_ERROR_LINES - 1, "NVRTC has no host headers: use <cuda/std/cstdint> and the like.")
    return "\n".join(["the kernel does not compile:", *lines[:_MAX_ERROR_LINES]])


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    if buffer:
        get(program, buffer)
    return bytes(buffer)


@lru_cache(maxsize=128)
def compile_kernel(source: KernelSource) -> Binary:
    from cuda.bindings import nvrtc

    status, program = nvrtc.nvrtcCreateProgram(_text(source).encode(), (source.path or "code").encode(), 0, [], [])
    if status:
        raise CompileError(f"NVRTC cannot take the source: {status.name}")
    try:
        names = [source.entry.encode(), f"{_PROBE}<decltype({source.entry})>".encode()]
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name)
        options = [option.encode() for option in _options(source)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
        if status:
            raise CompileError(_explain(source, log.decode(errors="replace") or status.name))
        symbol, probe = (nvrtc.nvrtcGetLoweredName(program, name)[1] for name in names)
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if not cubin:
        raise CompileError("the options give no machine code. Name a real architecture such as -arch=sm_90, or none")
    resources = _resources(log.decode(errors="replace"), symbol.decode())
    return Binary(cubin, symbol.decode(), Signature(parameters=_parameters(probe), **resources))


def compile_signature(source: KernelSource) -> Signature:
    try:
        return compile_kernel(source).signature
    except CompileError as error:
        return Signature(error=str(error))


@lru_cache(maxsize=128)
def load_kernel(source: KernelSource) -> Any:
    """A cupy.RawKernel on the current device, which in a worker is always the same one."""
    import cupy

    binary = compile_kernel(source)
    with tempfile.TemporaryDirectory() as folder:
        # CuPy remembers modules by path, so the name says what is in it.
        path = Path(folder, f"{hashlib.sha256(binary.cubin).hexdigest()}.cubin")
        path.write_bytes(binary.cubin)
        return cupy.RawModule(path=str(path)).get_function(binary.symbol)

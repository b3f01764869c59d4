"""Compiling with nvcc: a kernel into a cubin, and a host function into a shared library."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

from runner.plan.sources import include_folders, scan_text
from runner.protocol import KernelSource
from runner.worker.compile.constants import constant_lines
from runner.worker.compile.flags import (
    LIBRARY_OPTION,
    cuda_library_folders,
    has_option,
    library_names,
    link_flags,
    split_options,
    symlink_runtime,
    target_of,
    with_target,
)
from runner.worker.compile.signature import overloads
from runner.worker.compile.toolkit import (
    CompileError,
    CompilerOutput,
    Nvcc,
    Rejected,
    find_nvcc,
    host_compiler,
    include_path_folders,
    version_of,
)
from runner.worker.compile.translation_unit import (
    GLOBALS_LINES,
    LAUNCHER_HEADER,
    entry_address,
    is_library,
    own_code,
    prepare_options,
    setup_of,
    signature_kernel,
    types_kernel,
    unit_text,
)

_HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl")
_ENTRY_VARIABLE = "kernrig_entry"
_ENTERED_FILE = re.compile(rb'^# 1 "((?:[^"\\]|\\.)*)" 1', re.MULTILINE)
_UNDECLARED = re.compile(r'identifier "(u?int(8|16|32|64|ptr)_t|(FLT|DBL|U?INT\d*)_[A-Z]+)" is undefined')
_USUAL_HEADERS = "--pre-include=stdint.h,float.h,limits.h"
_HOST_FLAGS = "-fPIC,-fvisibility=hidden,-fno-gnu-unique,-ffunction-sections,-fdata-sections"


def identity() -> object:
    """What tells this nvcc and its host compiler from others, for the key of the cache."""
    nvcc = find_nvcc()
    return [nvcc, version_of(nvcc.path), version_of(host_compiler("NVCC_CCBIN", "g++"))]


def _torch_folders(source: KernelSource) -> list[str]:
    """torch's include folders, if the source needs them. A kernel can be taken from a file of a torch extension."""
    names = scan_text(own_code(source).encode()).names
    if not any(name.startswith(("torch/", "ATen/", "c10/", "pybind11/")) for name in names):
        return []
    from torch.utils.cpp_extension import include_paths

    return [*include_paths(), sysconfig.get_path("include")]


def _caller(source: KernelSource, name: str) -> str:
    """A struct that calls a host function by name. So the compiler refuses a kernel, which would run with no launch."""
    passed = "static_cast<kernrig_A&&>(kernrig_a)..."
    call = f"decltype(auto) operator()(kernrig_A&&... kernrig_a) const {{ return {source.entry}({passed}); }}"
    return f"struct {name} {{ template <class... kernrig_A> {call} }};"


def _export(source: KernelSource, name: str, caller: str) -> str:
    """The function by which Python calls a host function."""
    run = f"kernrig_run({entry_address(source, caller)}, {caller}(), kernrig_v, kernrig_r)"
    return f"KERNRIG_EXPORT const char* {name}(void** kernrig_v, long long* kernrig_r) {{ return {run}; }}"


def _ending(source: KernelSource, for_types: bool) -> str:
    """The lines after the user's code, which instantiate the entry and export what Python calls."""
    if source.constants:
        return constant_lines(source)
    lines = [_caller(source, "kernrig_caller")] if source.host else []
    lines.append(f"void* kernrig_keep = (void*)&{signature_kernel(source)};")
    if for_types:
        return "\n".join([*lines, types_kernel(source)])
    if source.host:
        lines.append(_export(source, "kernrig_call", "kernrig_caller"))
    else:  # the PTX shows the kernel's mangled name as this variable's value
        lines.append(f'extern "C" {{ __device__ void* {_ENTRY_VARIABLE} = (void*){entry_address(source)}; }}')
    if setup := setup_of(source):
        lines += [_caller(setup, "kernrig_setup_caller"), _export(setup, "kernrig_setup", "kernrig_setup_caller")]
        if not source.host:
            lines.append(f"KERNRIG_EXPORT const void* kernrig_kernel() {{ return (void*){entry_address(source)}; }}")
    if is_library(source):
        lines.append(f'#line 1 "{GLOBALS_LINES}"')
        lines += [
            f"KERNRIG_EXPORT int kernrig_address_{index}(void** kernrig_p) "
            f"{{ return cudaGetSymbolAddress(kernrig_p, {name}); }}"
            for index, name in enumerate(source.variables)
        ]
    return "\n".join(lines)


def _defaults(options: list[str], nvcc: Nvcc, torch_folders: list[str]) -> list[str]:
    """The flags that kernrig adds where the user's options do not say otherwise."""
    defaults = ["--expt-relaxed-constexpr", "--extended-lambda", "-Xptxas", "-v"]
    if not has_option(options, "-std", "--std"):
        defaults.append("-std=c++20" if torch_folders else "-std=c++17")
    if not has_option(options, "-O", "--optimize"):
        defaults.append("-O3")
    if torch_folders:
        defaults.append("-DTORCH_EXTENSION_NAME=kernrig_unused")
    # After the toolkit's own, so these only fill its gaps.
    return [*defaults, *(f"-Xcompiler=-idirafter{shlex.quote(path)}" for path in (*nvcc.headers, *torch_folders))]


def _shared_library_flags(
    source: KernelSource, options: list[str], nvcc: Nvcc, folder: Path
) -> tuple[list[str], list[str]]:
    """The flags for a host function, and the static libraries that they link.

    What the entry does not reach is dropped, so main() and what only it needs do not have to link. The runtime is the
    shared one, which is torch's too.
    """
    names = library_names(source.libraries, options)
    libraries, archives = link_flags([*names, "cudart"], options, cuda_library_folders(nvcc, names, folder))
    wrapped = re.findall(r"^KERNRIG_WATCH\w*\((\w+)\)", Path(LAUNCHER_HEADER).read_text(), re.MULTILINE)
    linker = ["--gc-sections", "--no-undefined", *(f"--wrap={name}" for name in (*wrapped, "exit")), *libraries]
    runtime = "shared" if source.is_relocatable else "none"  # nvcc links device code only with a runtime named
    flags = ["-shared", f"-Xcompiler={_HOST_FLAGS}", f"-cudart={runtime}"]
    flags += [f"-Xlinker={shlex.quote(flag)}" for flag in linker]
    if source.is_relocatable:
        symlink_runtime(nvcc, folder)
        flags += ["-Xnvlink", "-v", *archives]  # they may hold device code too
    flags += [f"-L{path}" for path in (folder, *nvcc.libraries)]
    if "cublas" in source.libraries:
        flags.append("-DKERNRIG_CUBLAS")
    return flags, archives


def _cubin_flags(source: KernelSource, options: list[str], nvcc: Nvcc) -> tuple[list[str], list[str]]:
    """The flags for a kernel, and the static libraries whose device code they link."""
    if not source.is_relocatable:
        return ["-cubin"], []
    _, archives = link_flags(library_names(source.libraries, options), options, nvcc.libraries)
    return ["-dlink", "-cubin", "-Xnvlink", "-v", *archives, *(f"-L{path}" for path in nvcc.libraries)], archives


def _split_into_units(source: KernelSource) -> list[KernelSource]:
    """Split a source into translation units, with the one that has the entry first.

    Its files are one unit, unless -rdc=true asks for them to be linked. Then a header among the files is included
    before each file after it.
    """
    if not source.is_relocatable:
        return [source]
    headers: list[str] = []
    units: list[list[str]] = []
    for path in source.files:
        if path.endswith(_HEADER_SUFFIXES):
            headers.append(path)
        else:
            units.append([*headers, path])
    if len(units) < 2:
        return [source]
    units[-1] += [path for path in headers if path not in units[-1]]
    name = re.escape(source.entry.partition("<")[0].rpartition("::")[2].strip())

    def has_entry(unit: KernelSource) -> tuple[bool, bool]:
        """Whether it defines the entry, and whether it names it at all, as a declaration or a macro does."""
        return bool(overloads(unit)), bool(re.search(rf"\b{name}\b", own_code(unit)))

    sources = [source.model_copy(update={"files": tuple(files)}) for files in reversed(units)]
    return sorted(sources, key=has_entry, reverse=True)


def _write_units(source: KernelSource, nvcc: Nvcc, folder: Path, for_types: bool) -> list[Path]:
    """Write each translation unit to a .cu file in `folder`."""
    first, *others = _split_into_units(source)
    texts = [unit_text(first, _ending(source, for_types), nvcc.headers)]
    if not (for_types or source.constants):
        for index, unit in enumerate(others):  # each file may have a main() of its own, and none is run
            text = unit_text(unit.model_copy(update={"host": False, "setup": None}), "", nvcc.headers)
            texts.append(f"#define main(...) kernrig_main_{index}(__VA_ARGS__)\n".encode() + text)
    paths = [folder / f"unit{index}.cu" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    return paths


def _files_read(folder: Path, cwd: str) -> list[str]:
    """The files that went into a build, from the mark that the preprocessor leaves as it enters each.

    There is a pass for the GPU, and maybe one for the host.
    """
    marked = {name for path in folder.glob("*.ii") for name in _ENTERED_FILE.findall(path.read_bytes())}
    names = (os.fsdecode(name.decode("unicode_escape").encode("latin-1")) for name in marked)
    paths = (os.path.join(cwd, name) for name in names if not name.startswith("<"))
    return sorted(path for path in paths if not path.startswith(f"{folder}/"))


def compile_source(source: KernelSource, folder: Path, for_types: bool = False) -> CompilerOutput:
    """Compile a source. With `for_types` the result is a cubin that is only good for its debug information."""
    nvcc = find_nvcc()
    torch_folders = _torch_folders(source)
    cwd = source.folder or str(folder)
    options = split_options(prepare_options(source, nvcc.headers, folder))
    options = with_target(options, source.capability, [f"-arch=sm_{target_of(source.capability)}"])
    archives: list[str] = []
    if for_types:
        flags = ["-cubin"] if has_option(options, "-G", "--device-debug") else ["-cubin", "-G"]
    elif source.constants:
        flags = ["-cubin"]
    elif is_library(source):
        flags, archives = _shared_library_flags(source, options, nvcc, folder)
    else:
        flags, archives = _cubin_flags(source, options, nvcc)
    options = [option for option in options if not LIBRARY_OPTION.fullmatch(option)]
    units = _write_units(source, nvcc, folder, for_types)
    result = folder / "result"
    flags += [*options, *_defaults(options, nvcc, torch_folders), "--keep", f"--keep-dir={folder}"]
    done = subprocess.run(
        [nvcc.path, *units, *flags, "-o", result],
        cwd=cwd,
        env={**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    log = done.stdout.decode(errors="replace").replace(f"{folder}/", "")
    if done.returncode:
        # Some versions of CUDA's own headers bring these in, and authors come to rely on that.
        if _UNDECLARED.search(log) and _USUAL_HEADERS not in source.options:
            with_headers = source.model_copy(update={"options": (*source.options, _USUAL_HEADERS)})
            return compile_source(with_headers, folder, for_types)
        raise Rejected(log if log.strip() else f"nvcc printed nothing, and ended with the status {done.returncode}")
    ptx_files = [max(folder.glob(f"{unit.stem}.*ptx"), default=None) for unit in units]
    if None in ptx_files or not result.exists():
        raise CompileError("the options give no machine code. Name a real architecture such as -arch=sm_90, or none")
    ptx = "\n".join(path.read_text(errors="replace") for path in ptx_files if path)
    symbol = re.search(rf"\b{_ENTRY_VARIABLE} = (?:generic\()?([\w$]+)", ptx)
    named = filter(os.path.isfile, (os.path.join(cwd, option) for option in options))  # such as an object file
    read = [*source.files, *_files_read(folder, cwd), *archives, *named]
    searched = [*include_folders(source), *include_path_folders(), *nvcc.headers, *torch_folders]
    binary = result.read_bytes()
    kept = sorted(folder.glob("*dlink*.cubin" if source.is_relocatable else "*.cubin"))
    cubins = [path.read_bytes() for path in kept] if is_library(source) else [binary]
    return CompilerOutput(binary, ptx, log, symbol and symbol[1], list(dict.fromkeys(read)), searched, cubins)

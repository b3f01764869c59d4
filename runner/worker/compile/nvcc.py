"""Compiling with nvcc: a kernel into a cubin, and a host function into a shared library.

The libraries that a host function or an extension links, and the linker's flags for them.

The translation units of a source. Its files are one unit, unless -rdc=true asks for them to be linked.
"""

import os
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from runner.plan.sources import include_folders, locate, scan_text
from runner.protocol import KernelSource
from runner.worker.compile.program import (
    GLOBALS_LINES,
    LAUNCHER_HEADER,
    entry_address,
    has_option,
    own_code,
    prepare_options,
    program_text,
    signature_kernel,
    target_of,
    types_kernel,
    with_target,
)
from runner.worker.compile.signature import overloads
from runner.worker.compile.toolkit import (
    CompileError,
    CompilerOutput,
    Nvcc,
    Rejected,
    find_library,
    find_nvcc,
    host_compiler,
    version_of,
)

LIBRARY_OPTION = re.compile(r"-l(?!ineinfo|to)\w+")
STUBS = "stubs"  # the name of a folder whose libraries are only for linking
_STUB_LIBRARY_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def library_names(libraries: Sequence[str], options: Sequence[str]) -> list[str]:
    return [*libraries, *(option[2:] for option in options if LIBRARY_OPTION.fullmatch(option))]


def link_flags(names: Sequence[str], options: Sequence[str], folders: list[str]) -> tuple[list[str], list[str]]:
    """The linker's flags for these libraries, and the files whose code they copy into the result."""
    folders = [*(option[2:] for option in options if option.startswith("-L")), *folders]
    flags, copied = [], []
    for name in names:
        if not (path := find_library(name, folders)):
            flags.append(f"-l{name}")
            continue
        flags.append(path)
        if path.endswith(".a"):
            copied.append(path)
        elif Path(path).parent.name != STUBS:
            flags.append(f"-rpath={Path(path).parent}")
    return flags, copied


def offer_runtime(nvcc: Nvcc, folder: Path) -> None:
    """Lets -lcudart find the shared runtime in `folder`."""
    if (runtime := find_library("cudart", nvcc.libraries)) and not (folder / "libcudart.so").exists():
        (folder / "libcudart.so").symlink_to(runtime)


def _write_driver_stub(nvcc: Nvcc, folder: Path) -> None:
    """A libcuda with every function that the toolkit's headers declare. The real one is loaded in its place."""
    headers = filter(None, (locate(name, nvcc.headers) for name in ("cuda.h", "cudaProfiler.h")))
    names = {name for path in headers for name in re.findall(r"\bcu[A-Z]\w+", Path(path).read_text(errors="replace"))}
    lines = [f"int kernrig_stub() {{ return {_STUB_LIBRARY_ERROR}; }}"]
    for name in sorted({f"{name}{suffix}" for name in names for suffix in ("", "_ptds", "_ptsz")}):
        lines.append(f'int {name}() __attribute__((alias("kernrig_stub")));')
    folder.mkdir(exist_ok=True)
    compiler = host_compiler("CXX", "c++").split()
    command = [*compiler, "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    done = subprocess.run(command, input="\n".join(lines), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"cannot make a stub of the driver's library to link against: {done.stderr}")


def cuda_folders(nvcc: Nvcc, names: Sequence[str], folder: Path) -> list[str]:
    """Where CUDA's libraries are. Not every toolkit has a stub of the driver's, so that is made in `folder`."""
    if "cuda" not in names:
        return nvcc.libraries
    _write_driver_stub(nvcc, folder / STUBS)
    return [str(folder / STUBS), *nvcc.libraries]


_HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl")


def units_of(source: KernelSource) -> list[KernelSource]:
    """The one that has the entry comes first. A header among the files is included before each file after it."""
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

    def claim(unit: KernelSource) -> tuple[bool, bool]:
        """Whether it defines the entry, and whether it names it at all, as a declaration or a macro does."""
        return bool(overloads(unit)), bool(re.search(rf"\b{name}\b", own_code(unit)))

    return sorted((source.model_copy(update={"files": tuple(files)}) for files in units[::-1]), key=claim, reverse=True)


_ENTRY_VARIABLE = "kernrig_entry"
_ENTERED_FILE = re.compile(rb'^# 1 "((?:[^"\\]|\\.)*)" 1', re.MULTILINE)
_UNDECLARED = re.compile(r'identifier "(u?int(8|16|32|64|ptr)_t|(FLT|DBL|U?INT\d*)_[A-Z]+)" is undefined')
_USUAL_HEADERS = "--pre-include=stdint.h,float.h,limits.h"
_HOST_FLAGS = "-fPIC,-fvisibility=hidden,-fno-gnu-unique,-ffunction-sections,-fdata-sections"


def identity() -> object:
    nvcc = find_nvcc()
    return [nvcc, version_of(nvcc.path), version_of(host_compiler("NVCC_CCBIN", "g++"))]


def split_options(options: Sequence[str]) -> list[str]:
    """One item may be a flag with its value, such as `-Xptxas -O2`. A path or a macro keeps its spaces."""
    try:
        return [word for item in options for word in ([item] if item[:2] in ("-I", "-L", "-D") else shlex.split(item))]
    except ValueError as error:
        raise CompileError(f"`options` cannot be split into words: {error}") from None


def environment_folders() -> list[str]:
    return [folder for name in ("CPATH", "CPLUS_INCLUDE_PATH") for folder in os.getenv(name, "").split(":") if folder]


def _torch_folders(source: KernelSource) -> list[str]:
    """A kernel can be taken from a file that was written as a torch extension."""
    names = scan_text(own_code(source).encode()).names
    if not any(name.startswith(("torch/", "ATen/", "c10/", "pybind11/")) for name in names):
        return []
    from torch.utils.cpp_extension import include_paths

    return [*include_paths(), sysconfig.get_path("include")]


def _ending(source: KernelSource, for_types: bool) -> str:
    lines = []
    if source.host:
        # Called by name, so that the compiler refuses a kernel, which would otherwise run with no launch.
        passed = "static_cast<kernrig_A&&>(kernrig_a)..."
        call = f"decltype(auto) operator()(kernrig_A&&... kernrig_a) const {{ return {source.entry}({passed}); }}"
        lines.append(f"struct kernrig_caller {{ template <class... kernrig_A> {call} }};")
    lines.append(f"void* kernrig_keep = (void*)&{signature_kernel(source)};")
    if for_types:
        lines.append(types_kernel(source))
    elif source.host:
        lines += [
            "KERNRIG_EXPORT const char* kernrig_call(void** kernrig_v, long long* kernrig_r) {",
            f"  return kernrig_run({entry_address(source)}, kernrig_caller(), kernrig_v, kernrig_r); }}",
            f'#line 1 "{GLOBALS_LINES}"',
        ]
        lines += [
            f"KERNRIG_EXPORT int kernrig_address_{index}(void** kernrig_p) "
            f"{{ return cudaGetSymbolAddress(kernrig_p, {name}); }}"
            for index, name in enumerate(source.variables)
        ]
    else:  # the PTX shows the kernel's mangled name as this variable's value
        lines.append(f'extern "C" {{ __device__ void* {_ENTRY_VARIABLE} = (void*){entry_address(source)}; }}')
    return "\n".join(lines)


def _defaults(options: list[str], nvcc: Nvcc, torch_folders: list[str]) -> list[str]:
    defaults = ["--expt-relaxed-constexpr", "--extended-lambda", "-Xptxas", "-v"]
    if not has_option(options, "-std", "--std"):
        defaults.append("-std=c++20" if torch_folders else "-std=c++17")
    if not has_option(options, "-O", "--optimize"):
        defaults.append("-O3")
    if torch_folders:
        defaults.append("-DTORCH_EXTENSION_NAME=kernrig_unused")
    # After the toolkit's own, so these only fill its gaps.
    return [*defaults, *(f"-Xcompiler=-idirafter{shlex.quote(path)}" for path in (*nvcc.headers, *torch_folders))]


def _library_flags(source: KernelSource, options: list[str], nvcc: Nvcc, folder: Path) -> tuple[list[str], list[str]]:
    """What the entry does not reach is dropped, so main() and what only it needs do not have to link.

    The runtime is the shared one, which is torch's too.
    """
    names = library_names(source.libraries, options)
    libraries, copied = link_flags([*names, "cudart"], options, cuda_folders(nvcc, names, folder))
    wrapped = re.findall(r"^KERNRIG_WATCH\w*\((\w+)\)", Path(LAUNCHER_HEADER).read_text(), re.MULTILINE)
    linker = ["--gc-sections", "--no-undefined", *(f"--wrap={name}" for name in (*wrapped, "exit")), *libraries]
    flags = ["-shared", f"-Xcompiler={_HOST_FLAGS}", "-cudart=none", *(f"-Xlinker={shlex.quote(x)}" for x in linker)]
    if source.is_relocatable:  # nvcc links device code only with a runtime named
        offer_runtime(nvcc, folder)
        flags[flags.index("-cudart=none")] = "-cudart=shared"
        flags += copied  # they may hold device code too
    flags += [f"-L{path}" for path in (folder, *nvcc.libraries)]
    return [*flags, *(["-DKERNRIG_CUBLAS"] if "cublas" in source.libraries else [])], copied


def _cubin_flags(source: KernelSource, options: list[str], nvcc: Nvcc) -> tuple[list[str], list[str]]:
    """The flags for a kernel, and the static libraries whose device code they link."""
    if not source.is_relocatable:
        return ["-cubin"], []
    _, copied = link_flags(library_names(source.libraries, options), options, nvcc.libraries)
    return ["-dlink", "-cubin", "-Xnvlink", "-v", *copied, *(f"-L{path}" for path in nvcc.libraries)], copied


def _write_units(source: KernelSource, nvcc: Nvcc, folder: Path, for_types: bool) -> list[Path]:
    first, *others = units_of(source)
    texts = [program_text(first, _ending(source, for_types), nvcc.headers)]
    if not for_types:
        for index, unit in enumerate(others):  # each file may have a main() of its own, and none is run
            text = program_text(unit.model_copy(update={"host": False}), "", nvcc.headers)
            texts.append(f"#define main(...) kernrig_main_{index}(__VA_ARGS__)\n".encode() + text)
    paths = [folder / f"unit{index}.cu" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    return paths


def _files_read(folder: Path, home: str) -> list[str]:
    """The preprocessor marks each file that it enters. There is a pass for the GPU, and maybe one for the host."""
    marked = {name for path in folder.glob("*.ii") for name in _ENTERED_FILE.findall(path.read_bytes())}
    names = (os.fsdecode(name.decode("unicode_escape").encode("latin-1")) for name in marked)
    paths = (os.path.join(home, name) for name in names if not name.startswith("<"))
    return sorted(path for path in paths if not path.startswith(f"{folder}/"))


def compile_source(source: KernelSource, folder: Path, for_types: bool = False) -> CompilerOutput:
    """`for_types` gives a cubin that is only good for its debug information."""
    nvcc, torch_folders, home = find_nvcc(), _torch_folders(source), source.folder or str(folder)
    options = split_options(prepare_options(source, nvcc.headers, folder))
    options = with_target(options, source.capability, [f"-arch=sm_{target_of(source.capability)}"])
    copied: list[str] = []
    if for_types:
        flags = ["-cubin"] if has_option(options, "-G", "--device-debug") else ["-cubin", "-G"]
    elif source.host:
        flags, copied = _library_flags(source, options, nvcc, folder)
    else:
        flags, copied = _cubin_flags(source, options, nvcc)
    options = [option for option in options if not LIBRARY_OPTION.fullmatch(option)]
    units, result = _write_units(source, nvcc, folder, for_types), folder / "result"
    flags += [*options, *_defaults(options, nvcc, torch_folders), "--keep", f"--keep-dir={folder}"]
    done = subprocess.run(
        [nvcc.path, *units, *flags, "-o", result],
        cwd=home,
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
    kept = [max(folder.glob(f"{unit.stem}.*ptx"), default=None) for unit in units]
    if None in kept or not result.exists():
        raise CompileError("the options give no machine code. Name a real architecture such as -arch=sm_90, or none")
    ptx = "\n".join(path.read_text(errors="replace") for path in kept if path)
    symbol = re.search(rf"\b{_ENTRY_VARIABLE} = (?:generic\()?([\w$]+)", ptx)
    named = [path for option in options if os.path.isfile(path := os.path.join(home, option))]
    read = [*source.files, *_files_read(folder, home), *copied, *named]
    searched = [*include_folders(source), *environment_folders(), *nvcc.headers, *torch_folders]
    return CompilerOutput(result.read_bytes(), ptx, log, symbol and symbol[1], list(dict.fromkeys(read)), searched)

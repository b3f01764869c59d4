"""The flags of the compilers and the linker: the user's options, the target architecture and the libraries."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runner.plan.sources import locate
from runner.worker.compile.toolkit import CompileError, Nvcc, find_library, host_compiler

LIBRARY_OPTION = re.compile(r"-l(?!ineinfo|to)\w+")
STUBS = "stubs"  # the name of a folder whose libraries are only for linking

_FIRST_WITH_OWN_FEATURES = 90  # the first compute capability that has an `a` target
_ARCH_FLAGS = ("-arch", "--gpu-architecture")
_GENCODE_FLAGS = ("-gencode", "--generate-code")
_SPECIFIC_ARCH = re.compile(r"(?:-arch|--gpu-architecture)=sm_(\d+[af])")
_GENCODE = re.compile(r"(?:-gencode|--generate-code)=.*?arch=(\w+),\s*code=(.*)")
_STUB_LIBRARY_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def has_option(options: Sequence[str], *prefixes: str) -> bool:
    return any(option.startswith(prefixes) for option in options)


def split_options(options: Sequence[str]) -> list[str]:
    """Split the user's options into words, since one item may be a flag with its value, such as `-Xptxas -O2`.

    A path or a macro keeps its spaces.
    """
    words = []
    for option in options:
        if option.startswith(("-I", "-L", "-D")):
            words.append(option)
            continue
        try:
            words += shlex.split(option)
        except ValueError as error:
            raise CompileError(f"`options` cannot be split into words: {error}") from None
    return words


def target_of(capability: int) -> str:
    """The architecture to compile for, such as 80 or 90a.

    Only the `a` target has wgmma and its like, and code that tests for them falls back on the plain one.
    """
    return f"{capability}a" if capability >= _FIRST_WITH_OWN_FEATURES else str(capability)


def gencode(target: str) -> str:
    return f"-gencode=arch=compute_{target},code=sm_{target}"


class _MachineCode(NamedTuple):
    """One real architecture that a -gencode flag asks for."""

    capability: int
    suffix: str  # a, f or none
    virtual_arch: str

    def runs_on(self, capability: int) -> bool:
        if self.capability == capability:
            return True
        same_major = self.capability // 10 == capability // 10
        return same_major and self.capability < capability and self.suffix != "a"


def _keep_one_gencode(options: list[str], capability: int) -> list[str]:
    """Narrow the -gencode flags to the machine code that this GPU would run, since a kernel is one cubin."""
    codes = []
    for flag in filter(None, map(_GENCODE.fullmatch, options)):
        for number, suffix in re.findall(r"sm_(\d+)([af]?)", flag[2]):
            codes.append(_MachineCode(int(number), suffix, virtual_arch=flag[1]))
    runnable = [code for code in codes if code.runs_on(capability)]
    if not runnable:
        return options
    best = max(runnable, key=lambda code: (code.capability, code.suffix == "a", code.suffix))
    others = [option for option in options if not _GENCODE.fullmatch(option)]
    return [*others, f"-gencode=arch={best.virtual_arch},code=sm_{best.capability}{best.suffix}"]


def _join_arch_values(options: Sequence[str]) -> list[str]:
    """Make one word of `-arch sm_90`, and likewise of -gencode and its value."""
    joined: list[str] = []
    for option in options:
        if joined and joined[-1] in (*_ARCH_FLAGS, *_GENCODE_FLAGS):
            joined[-1] += f"={option}"
        else:
            joined.append(option)
    return joined


def with_target(options: Sequence[str], capability: int, default: Sequence[str]) -> list[str]:
    """nvcc's options with one target architecture, which is that of the flags in `default` if they name none."""
    flags = _keep_one_gencode(_join_arch_values(options), capability)
    # For nvcc these are several targets, or whichever GPUs it finds. Only the one that this GPU would run is built.
    keywords = {"native": capability, "all": capability, "all-major": capability // 10 * 10}
    explicit = {f"{flag}={word}": f"-arch=sm_{target}" for flag in _ARCH_FLAGS for word, target in keywords.items()}
    flags = [explicit.get(flag, flag) for flag in flags]
    if not has_option(flags, *_ARCH_FLAGS, *_GENCODE_FLAGS):
        flags += default
    if has_option(flags, "-code", "--gpu-code", "-dlto", "--dlink-time-opt"):  # nvcc takes these only with -arch
        return flags
    # nvcc's own -arch=sm_90a also assembles the code for plain sm_90, which fails on what only sm_90a has.
    for index, flag in enumerate(flags):
        if specific := _SPECIFIC_ARCH.fullmatch(flag):
            flags[index] = gencode(specific[1])
    return flags


def library_names(libraries: Sequence[str], options: Sequence[str]) -> list[str]:
    """The libraries under `libraries`, and those that the options name with -l."""
    return [*libraries, *(option[2:] for option in options if LIBRARY_OPTION.fullmatch(option))]


def link_flags(names: Sequence[str], options: Sequence[str], folders: list[str]) -> tuple[list[str], list[str]]:
    """The linker's flags for these libraries, and the static libraries, whose code is copied into the result."""
    folders = [*(option[2:] for option in options if option.startswith("-L")), *folders]
    flags, archives = [], []
    for name in names:
        if not (path := find_library(name, folders)):
            flags.append(f"-l{name}")
            continue
        flags.append(path)
        if path.endswith(".a"):
            archives.append(path)
        elif Path(path).parent.name != STUBS:
            flags.append(f"-rpath={Path(path).parent}")
    return flags, archives


def symlink_runtime(nvcc: Nvcc, folder: Path) -> None:
    """Let -lcudart find the shared runtime in `folder`."""
    if (runtime := find_library("cudart", nvcc.libraries)) and not (folder / "libcudart.so").exists():
        (folder / "libcudart.so").symlink_to(runtime)


def _write_driver_stub(nvcc: Nvcc, folder: Path) -> None:
    """Build a libcuda with every function that the toolkit's headers declare. The real one is loaded in its place."""
    functions: set[str] = set()
    for header in ("cuda.h", "cudaProfiler.h"):
        if path := locate(header, nvcc.headers):
            for name in re.findall(r"\bcu[A-Z]\w+", Path(path).read_text(errors="replace")):
                functions.update((name, f"{name}_ptds", f"{name}_ptsz"))
    lines = [f"int kernrig_stub() {{ return {_STUB_LIBRARY_ERROR}; }}"]
    lines += [f'int {name}() __attribute__((alias("kernrig_stub")));' for name in sorted(functions)]
    folder.mkdir(exist_ok=True)
    compiler = host_compiler("CXX", "c++").split()
    command = [*compiler, "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    done = subprocess.run(command, input="\n".join(lines), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"cannot make a stub of the driver's library to link against: {done.stderr}")


def cuda_library_folders(nvcc: Nvcc, names: Sequence[str], folder: Path) -> list[str]:
    """Where CUDA's libraries are. Not every toolkit has a stub of the driver's, so that is made in `folder`."""
    if "cuda" not in names:
        return nvcc.libraries
    _write_driver_stub(nvcc, folder / STUBS)
    return [str(folder / STUBS), *nvcc.libraries]

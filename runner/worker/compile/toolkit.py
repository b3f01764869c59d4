"""The CUDA toolkit: where its compilers, headers and libraries are, and what a run of a compiler gives or raises."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from runner.protocol import Signature


class CompileError(Exception):
    """A source cannot be built. The text is a message for the user."""


class Rejected(Exception):
    """A compiler refused a source. The text is its whole log."""


class NoCompiler(Exception):
    """A compiler is not installed. The text says which, and how to install it."""


class CompilerOutput(NamedTuple):
    """What one run of a compiler gave."""

    binary: bytes  # a cubin, or a shared library
    ptx: str
    log: str
    symbol: str | None  # the kernel's mangled name
    read: list[str] | None  # every file that went into it; None if that is not known
    searched: list[str]  # the folders in which they were looked for
    cubins: Sequence[bytes] = ()  # the machine code in `binary`


class Build(NamedTuple):
    """A compiled source, as it is cached and loaded."""

    binary: bytes
    symbol: str | None  # the kernel's name in the cubin, or an extension's module name
    signature: Signature
    ptx: str = ""
    cubins: Sequence[bytes] = ()


class Nvcc(NamedTuple):
    """An installed nvcc, with the folders of its headers and libraries."""

    path: str
    version: tuple[int, int]
    home: str  # what CUDA_HOME would be
    headers: list[str]
    libraries: list[str]


def _packages(*patterns: str) -> list[Path]:
    """The paths that match these patterns inside NVIDIA's Python packages."""
    paths = []
    for folder in sys.path:
        for pattern in patterns:
            paths += sorted(Path(folder, "nvidia").glob(pattern))
    return paths


def _package_folders(major: int, name: str) -> list[str]:
    """The `include` or `lib` folders of NVIDIA's packages. After CUDA 12 they share one, but for cuDNN's."""
    packages = (f"cu{major}", "cudnn") if major > 12 else ("cu[a-z]*", "nv*")
    folders = _packages(*(f"{package}/{name}" for package in packages))
    return list(dict.fromkeys(map(str, folders)))


def _header_version(folder: Path) -> tuple[int, int] | None:
    """The version of CUDA whose headers are in this folder, if any are."""
    try:
        text = (folder / "cuda_runtime_api.h").read_text(errors="replace")
    except OSError:
        return None
    if not (macro := re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)):
        return None
    number = int(macro[1])
    return number // 1000, number % 1000 // 10


def _folders_named_by(*variables: str) -> list[Path]:
    return [Path(os.environ[name]) for name in variables if os.environ.get(name)]


def headers_for(version: tuple[int, int]) -> list[str]:
    """The include folders for a version of CUDA.

    They are those of the nearest version with the same major number, since a compiler fails on another's.
    """
    major, minor = version
    roots = [*_folders_named_by("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"), *sorted(Path("/usr/local").glob("cuda*"))]
    installed = [path for root in roots for path in (root / "include", *root.glob("targets/*/include"))]
    distances = {}
    for folder in (*_packages("cu*/include"), *installed, Path("/usr/include")):
        header_version = _header_version(folder)
        if header_version and header_version[0] == major:
            distances[folder] = abs(header_version[1] - minor)
    if not distances:
        return []
    nearest = min(distances, key=distances.__getitem__)
    folders = [str(nearest), *map(str, nearest.glob("cccl"))]
    packaged = _package_folders(major, "include")
    if str(nearest) in packaged:
        folders += packaged
    return list(dict.fromkeys(folders))


def include_path_folders() -> list[str]:
    """The include folders that the host compiler takes from the environment."""
    folders: list[str] = []
    for variable in ("CPATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(None, os.getenv(variable, "").split(":"))
    return folders


def _output_of(*command: str) -> str:
    """All that a command prints, or nothing if it cannot be started."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return done.stdout + done.stderr


def _describe_nvcc(path: str) -> Nvcc | None:
    """Ask an nvcc for its version and its folders. None if it does not answer as nvcc does."""
    if not (release := re.search(r"release (\d+)\.(\d+)", _output_of(path, "--version"))):
        return None
    # The file on the PATH may be a link or a script, so nvcc is asked where it lives.
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)", _output_of(path, "--dryrun", "-cubin", "none.cu"), re.MULTILINE))
    listed = " ".join(settings.get(name, "") for name in ("INCLUDES", "SYSTEM_INCLUDES"))
    headers = [os.path.normpath(folder) for folder in re.findall(r'"(?:-I)?(/[^"]+)"', listed)]
    libraries = [os.path.normpath(folder) for folder in re.findall(r'"-L([^"]+)"', settings.get("LIBRARIES", ""))]
    home = os.path.normpath(settings.get("TOP") or Path(path).resolve().parent.parent)
    major = int(release[1])
    return Nvcc(
        path=path,
        version=(major, int(release[2])),
        home=home,
        # A toolkit may come without cuBLAS and the like, which a CUDA build of torch brings.
        headers=list(dict.fromkeys([*headers, *_package_folders(major, "include")])),
        libraries=list(dict.fromkeys([*libraries, f"{home}/lib", *_package_folders(major, "lib")])),
    )


def nvcc_paths() -> list[str]:
    """Every nvcc that is installed, in order of preference."""
    named = [root / "bin/nvcc" for root in _folders_named_by("CUDA_HOME", "CUDA_PATH")]
    paths = [shutil.which("nvcc"), *named, *_packages("cu*/bin/nvcc")]
    return [str(path) for path in paths if path and os.path.isfile(path)]


def nvdisasm_paths() -> list[str]:
    """Every nvdisasm that is installed. Triton's package has one too."""
    triton = importlib.util.find_spec("triton")
    in_triton = [Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"] if triton and triton.origin else []
    named = [root / "bin/nvdisasm" for root in _folders_named_by("CUDA_HOME", "CUDA_PATH")]
    paths = [*_packages("cu*/bin/nvdisasm"), shutil.which("nvdisasm"), *named, *in_triton]
    return [str(path) for path in paths if path and os.path.isfile(path)]


def no_nvcc() -> str:
    """The message for a missing nvcc."""
    if (torch.version.cuda or "").startswith("12."):  # NVIDIA publishes no nvcc for CUDA 12 as a Python package
        return "nvcc is not installed. Install the CUDA 12 toolkit, and put its nvcc on the PATH"
    return "nvcc is not installed. Put it on the PATH, or install it with: pip install 'kernrig[nvcc]'"


@cache
def find_nvcc() -> Nvcc:
    """Choose the nvcc to compile with.

    It is the one on the PATH, unless only another has the major version of torch's CUDA, which the driver surely runs.
    """
    torch_major = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    others = []
    for nvcc in filter(None, map(_describe_nvcc, nvcc_paths())):
        if torch_major in (None, nvcc.version[0]):
            return nvcc
        others.append(nvcc)
    if not others:
        raise NoCompiler(no_nvcc())
    return others[0]


@cache
def version_of(program: str) -> str:
    """A program's path and what its --version prints, for the key of the cache."""
    return f"{shutil.which(program)} {_output_of(program, '--version')}"


def host_compiler(variable: str, default: str) -> str:
    """The C++ compiler, which `variable` may name."""
    program = os.environ.get(variable) or default
    if not (os.path.isdir(program) or shutil.which(program.split()[0])):
        raise NoCompiler(f"the C++ compiler {program} is not installed. On Debian or Ubuntu: apt install g++")
    return program


def find_library(name: str, folders: list[str]) -> str | None:
    """The path of a library. Python packages have only libNAME.so.N, which the linker's -lNAME does not find."""
    for folder in folders:
        for pattern in (f"lib{name}.so", f"lib{name}.so.*", f"lib{name}.a"):
            if paths := sorted(Path(folder).glob(pattern)):
                return str(paths[0])
    return None


def install_cure() -> str:
    """The sentence that says how to install CuPy and NVRTC."""
    extra = "cu12" if (torch.version.cuda or "").startswith("12.") else "cu13"
    return f"Install it with: pip install 'kernrig[{extra}]'"

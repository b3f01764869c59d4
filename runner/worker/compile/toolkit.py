"""Finding nvcc, and the headers and libraries that go with a version of CUDA.

What a compiler gives, and how it fails.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from runner.protocol import Signature


class CompileError(Exception):
    """A message for the user."""


class Rejected(Exception):
    """A compiler's whole log."""


class NoCompiler(Exception):
    """Which compiler is missing, and the cure."""


class CompilerOutput(NamedTuple):
    """Of one run of a compiler."""

    binary: bytes  # a cubin, or a shared library
    ptx: str
    log: str
    symbol: str | None  # the kernel's
    read: list[str] | None  # every file that went into it; None if that is not known
    searched: list[str]  # the folders in which they were looked for


class Build(NamedTuple):
    binary: bytes
    symbol: str | None  # the kernel's name in the cubin, or an extension's module name
    signature: Signature


class Nvcc(NamedTuple):
    path: str
    version: tuple[int, int]
    home: str
    headers: list[str]
    libraries: list[str]


def _packages(*patterns: str) -> list[Path]:
    """Inside NVIDIA's Python packages."""
    return [
        path for folder in sys.path for pattern in patterns for path in sorted(Path(folder, "nvidia").glob(pattern))
    ]


def package_folders(major: int, name: str) -> list[str]:
    """The `include` or `lib` folders of NVIDIA's packages. CUDA 12's have one each, and later ones share one."""
    found = _packages(f"cu{major}/{name}") if major > 12 else _packages(f"cu[a-z]*/{name}", f"nv*/{name}")
    return list(dict.fromkeys(map(str, found)))


def _header_version(folder: Path) -> tuple[int, int] | None:
    try:
        text = (folder / "cuda_runtime_api.h").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)
    return (int(found[1]) // 1000, int(found[1]) % 1000 // 10) if found else None


def _homes() -> list[Path]:
    named = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if (home := os.environ.get(name))]
    return [*named, *sorted(Path("/usr/local").glob("cuda*"))]


def headers_for(version: tuple[int, int]) -> list[str]:
    """The nearest in the same major version, since a compiler fails on another's."""
    installed = [path for home in _homes() for path in (home / "include", *home.glob("targets/*/include"))]
    folders = [*_packages("cu*/include"), *installed, Path("/usr/include")]
    fitting = [(found, folder) for folder in folders if (found := _header_version(folder)) and found[0] == version[0]]
    if not fitting:
        return []
    nearest = min(fitting, key=lambda pair: abs(pair[0][1] - version[1]))[1]
    beside = package_folders(version[0], "include") if str(nearest) in package_folders(version[0], "include") else []
    return list(dict.fromkeys([str(nearest), *map(str, nearest.glob("cccl")), *beside]))


def _printed(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return done.stdout + done.stderr


def _describe(path: str) -> Nvcc | None:
    if not (release := re.search(r"release (\d+)\.(\d+)", _printed(path, "--version"))):
        return None
    # The file on the PATH may be a link or a script, so nvcc is asked where it lives.
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)", _printed(path, "--dryrun", "-cubin", "none.cu"), re.MULTILINE))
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
        headers=list(dict.fromkeys([*headers, *package_folders(major, "include")])),
        libraries=list(dict.fromkeys([*libraries, f"{home}/lib", *package_folders(major, "lib")])),
    )


def nvcc_paths() -> list[str]:
    named = [Path(home, "bin/nvcc") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    paths = [shutil.which("nvcc"), *named, *_packages("cu*/bin/nvcc")]
    return [str(path) for path in paths if path and os.path.isfile(path)]


def no_nvcc() -> str:
    if (torch.version.cuda or "").startswith("12."):  # NVIDIA publishes no nvcc for CUDA 12 as a Python package
        return "nvcc is not installed. Install the CUDA 12 toolkit, and put its nvcc on the PATH"
    return "nvcc is not installed. Put it on the PATH, or install it with: pip install 'kernrig[nvcc]'"


@cache
def find_nvcc() -> Nvcc:
    """The one on the PATH, unless only another has the major version of torch's CUDA, which the driver surely runs."""
    wanted = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    found = []
    for nvcc in filter(None, map(_describe, nvcc_paths())):
        if wanted in (None, nvcc.version[0]):
            return nvcc
        found.append(nvcc)
    if not found:
        raise NoCompiler(no_nvcc())
    return found[0]


@cache
def version_of(program: str) -> str:
    return f"{shutil.which(program)} {_printed(program, '--version')}"


def host_compiler(variable: str, default: str) -> str:
    """The C++ compiler, which `variable` may name."""
    program = os.environ.get(variable) or default
    if not (os.path.isdir(program) or shutil.which(program.split()[0])):
        raise NoCompiler(f"the C++ compiler {program} is not installed. On Debian or Ubuntu: apt install g++")
    return program


def find_library(name: str, folders: list[str]) -> str | None:
    """Python packages have only libNAME.so.N, which the linker's -lNAME does not find."""
    for folder in folders:
        for pattern in (f"lib{name}.so", f"lib{name}.so.*", f"lib{name}.a"):
            if found := sorted(Path(folder).glob(pattern)):
                return str(found[0])
    return None


def install_cure() -> str:
    """For CuPy and NVRTC."""
    extra = "cu12" if (torch.version.cuda or "").startswith("12.") else "cu13"
    return f"Install it with: pip install 'kernrig[{extra}]'"

"""The libraries that a host function or an extension links, and the linker's flags for them."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from runner.plan.includes import locate
from runner.worker.building.products import CompileError
from runner.worker.building.toolkit import Nvcc, find_library, host_compiler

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

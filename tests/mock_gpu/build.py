"""Builds the mock GPU for the Python environment that runs this: `python -m tests.mock_gpu.build`."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elftools.elf.elffile import ELFFile

HERE = Path(__file__).parent
BUILT = Path(sys.prefix, "mock-gpu")
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = [f"-I{PACKAGES}/nvidia/{name}" for name in ("cu13/include", "cu13/include/cccl", "nccl/include")]
RUNTIME = "libcudart.so.13"
# The whole mock is in the runtime's library. These are empty, and lead the loader to it.
OTHER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1", "libnccl.so.2", "libcupti.so.13")
VERSIONS = """
libcudart.so.13 { global: cuda*; __cuda*; };
libcupti.so.13 { global: cupti*; };
libcublas.so.13 { global: cublas*; };
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def build_cupy_runtime():
    """CuPy's wheel links NVIDIA's runtime statically, in one module. That one is built again, from CuPy's source."""
    version = importlib.metadata.version("cupy-cuda13x")
    module = BUILT / f"cupy-{version}-runtime.so"
    if module.exists():
        return module
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--no-binary=cupy", "--no-build-isolation", f"cupy=={version}"]
        run(sys.executable, "-m", "pip", *download, cwd=folder, env={**os.environ, "CUPY_INSTALL_USE_STUB": "1"})
        run("tar", "-xf", next(Path(folder).glob("*.tar.gz")), cwd=folder)
        root = Path(folder, f"cupy-{version}")
        (root / "cuda_profiler_api.h").write_text('extern "C" cudaError_t cudaProfilerStart(), cudaProfilerStop();')
        settings = "CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0"
        directives = "c_api_binop_methods=True,binding=False,warn.deprecated.IF=False"
        cython = [sys.executable, "-m", "cython", "-3", "--cplus", "-I.", "-X", directives, "-E", settings]
        run(*cython, "cupy_backends/cuda/api/runtime.pyx", "-o", "runtime.cpp", cwd=root)
        folders = ["-I.", "-Icupy_backends/cuda/api", "-Icupy/_core/include", f"-I{sysconfig.get_path('include')}"]
        linked = [f"-L{PACKAGES}/nvidia/cu13/lib", f"-l:{RUNTIME}"]
        run(
            "g++",
            "-w",
            "-shared",
            "-fPIC",
            "-std=c++17",
            *folders,
            *HEADERS,
            "runtime.cpp",
            *linked,
            "-o",
            module,
            cwd=root,
        )
    return module


def symbols(path, defined):
    with open(path, "rb") as file:
        elf = ELFFile(file)
        table = elf.get_section_by_name(".dynsym") or elf.get_section_by_name(".symtab")
        return {each.name for each in table.iter_symbols() if (each["st_shndx"] != "SHN_UNDEF") == defined}


def stubs(objects, cupy_runtime):
    """Whatever else the libraries may look for fails, and says so in the journal."""
    wanted = symbols(PACKAGES / "nvidia/cu13/lib" / RUNTIME, defined=True) | symbols(cupy_runtime, defined=False)
    listing = subprocess.run(
        ["nm", "-D", "--undefined-only", *(PACKAGES / "torch/lib").glob("*.so")],
        capture_output=True,
        text=True,
        check=True,
    )
    wanted.update(re.findall(r" [Uw] (\w+)", listing.stdout))
    for looks_up in ("triton/backends/nvidia/driver.c", "torch/include/c10/cuda/driver_api.h"):
        wanted.update(re.findall(r"\b(?:cu|nvml)[A-Z]\w+", (PACKAGES / looks_up).read_text()))
    wanted -= set().union(*(symbols(path, defined=True) for path in objects))
    # Kineto gives up on any error of CUPTI's, so its settings are taken and ignored.
    statuses = {r"cupti": 0, r"nccl|nvml": 3, r"_*cuda[A-Z]|cu(?!File)[A-Z]": 801}
    lines = ["void mock_unsupported(const char*);"]
    for name in sorted(wanted):
        for status in (status for start, status in statuses.items() if re.match(start, name)):
            noted = f'mock_unsupported("{name}");' if status else ""
            lines.append(f"int {name}() {{ {noted} return {status}; }}")
    return "\n".join(lines)


def main():
    (BUILT / "lib").mkdir(parents=True, exist_ok=True)
    sources = sorted((HERE / "native").glob("*.cpp"))
    objects = [BUILT / f"{source.stem}.o" for source in sources]

    def compile_one(source, target):
        run("g++", "-O1", "-fPIC", "-std=c++20", "-Wno-deprecated-declarations", *HEADERS, "-c", source, "-o", target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cupy_runtime = pool.submit(build_cupy_runtime)
        list(pool.map(compile_one, sources, objects))
    (BUILT / "stubs.c").write_text(stubs(objects, cupy_runtime.result()))
    (BUILT / "versions").write_text(VERSIONS)
    run("gcc", "-w", "-fPIC", "-c", "stubs.c", cwd=BUILT)
    flags = f"-Wl,-soname,{RUNTIME},--version-script=versions,-Bsymbolic"
    run("g++", "-shared", *objects, "stubs.o", flags, "-o", f"lib/{RUNTIME}", cwd=BUILT)
    for name in OTHER_LIBRARIES:
        flags = f"-Wl,-soname,{name},--version-script=versions,--no-as-needed,-rpath,$ORIGIN"
        run("gcc", "-shared", "-xc", os.devnull, flags, "-Llib", f"-l:{RUNTIME}", "-o", f"lib/{name}", cwd=BUILT)


def environment(state):
    """The variables under which a command sees the mock GPU. `state` is an empty folder, and gets the journal."""
    return {
        "MOCK_GPU_BUILT": str(BUILT),
        "MOCK_GPU_STATE": str(state),
        "LD_LIBRARY_PATH": str(BUILT / "lib"),
        "PYTHONPATH": str(HERE / "site"),
        "PATH": f"{PACKAGES}/nvidia/cu13/bin:{os.environ['PATH']}",
        "NVCC_APPEND_FLAGS": "-lineinfo --no-compress",  # which leaves the PTX where the mock can read it
        "CUPY_ACCELERATORS": "",  # its precompiled CUB has a static runtime
        "TRITON_LIBCUDA_PATH": str(BUILT / "lib"),
        **{name: str(BUILT / "caches" / name) for name in ("KERNRIG_CACHE", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")},
    }


if __name__ == "__main__":
    main()

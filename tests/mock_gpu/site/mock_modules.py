"""Loads the mock's libraries, and runs the kernels of each CUDA module by translating its PTX to C++."""

import ctypes
import hashlib
import io
import os
import struct
import subprocess
import traceback
from pathlib import Path

BUILT = Path(os.environ["MOCK_GPU_BUILT"])
HEADER = Path(__file__).with_name("ptx_threads.h")
NOT_FOUND, NOT_SUPPORTED = 500, 801

library, *_others = (
    ctypes.CDLL(str(BUILT / "lib" / name), ctypes.RTLD_GLOBAL)
    for name in ("libcudart.so.13", "libcuda.so.1", "libnccl.so.2", "libcupti.so.13")
)
modules = []


def keep_ptx_from_bindings(nvrtc):
    """With line information, a cubin carries its PTX."""
    compile_program = nvrtc.nvrtcCompileProgram

    def with_ptx(program, count, options):
        extra = [] if {b"-G", b"-lineinfo"} & set(options) else [b"-lineinfo"]
        return compile_program(program, count + len(extra), [*options, *extra])

    nvrtc.nvrtcCompileProgram = with_ptx


def keep_ptx_from_cupy(nvrtc):
    compile_program = nvrtc.compileProgram
    nvrtc.compileProgram = lambda program, options: compile_program(program, [*options, "-lineinfo"])


def read_ptx(address):
    from elftools.elf.elffile import ELFFile

    head = ctypes.string_at(address, 64)
    if head.startswith(b"\x7fELF"):
        segments, sections = struct.unpack_from("<QQ", head, 32)
        segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", head, 54)
        size = max(segments + segment_size * segment_count, sections + section_size * section_count)
    else:  # a fat binary, with the cubin inside it
        size = sum(struct.unpack_from("<HQ", head, 6))
    image = ctypes.string_at(address, size)
    cubin = ELFFile(io.BytesIO(image[image.index(b"\x7fELF") :]))
    texts = (each.data() for each in cubin.iter_sections() if each.name.startswith(".nv_debug_ptx_txt"))
    return b"".join(texts).replace(b"\0", b"\n").decode()


class Compiled(ctypes.Structure):
    _fields_ = [("run", ctypes.c_void_p), ("variables", ctypes.c_void_p), ("max_threads", ctypes.c_int)]


def native(code):
    """The `run` of this C++, built once for all tests."""
    headers = b"".join(path.read_bytes() for path in sorted(HEADER.parent.glob("*.h")))
    path = BUILT / "caches" / f"{hashlib.sha256(code.encode() + headers).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = f"{path}.{os.getpid()}"
        flags = ["-O1", "-w", "-std=c++20", "-shared", "-fPIC", "-fwrapv", "-fvisibility=hidden", "-include", HEADER]
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", partial], input=code, text=True, check=True)
        os.rename(partial, path)
    return ctypes.cast(ctypes.CDLL(str(path)).run, ctypes.c_void_p)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def load(image):
    from mock_ptx import Module

    modules.append(Module(read_ptx(image)))
    return len(modules) - 1


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(Compiled))
def compile_kernel(number, symbol, out):
    module, name = modules[number], symbol.decode()
    if name not in module.functions:
        return NOT_FOUND
    try:
        out[0] = Compiled(native(module.translate(name)), ctypes.addressof(module.addresses), module.max_threads(name))
    except Exception:  # an instruction that is not translated fails the launch, so no test passes on a kernel not run
        traceback.print_exc()
        return NOT_SUPPORTED
    return 0


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t))
def find_variable(number, symbol, size):
    if (memory := modules[number].variables.get(symbol.decode())) is None:
        return None
    size[0] = len(memory)
    return ctypes.addressof(memory)


library.mock_set_hooks(
    (ctypes.c_void_p * 3)(*(ctypes.cast(each, ctypes.c_void_p) for each in (load, compile_kernel, find_variable)))
)

"""The real NVRTC, which needs no GPU."""

import pytest

from runner.dtypes import parse_dtype
from runner.plan.kernels import kernel_source
from runner.protocol import KernelSource
from runner.worker.devices.gate import gate_source
from runner.worker.nvrtc import compile_kernel, compile_signature
from tests.support.cuda_on_cpu import ROOT, shipped

pytest.importorskip("cuda.bindings.nvrtc")

BUNDLED = [
    ("saxpy", None),
    ("reduce_sum", None),
    ("transpose", "naive"),
    ("transpose", "tiled"),
    ("strided_copy", None),
]


def source(code, entry="k", options=(), folder=None):
    return KernelSource(code=code, path="k.cu", include_dir=folder, entry=entry, options=options, capability=90)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_bundled_kernel_and_the_gate_compile(capability):
    assert {name for name, _ in BUNDLED} == {path.stem for path in (ROOT / "conf/bench").glob("*.cu")}
    kernels = [kernel_source(shipped(f"conf/bench/{name}.yaml", variant), {}, capability) for name, variant in BUNDLED]
    for kernel in [*kernels, gate_source(capability)]:
        binary = compile_kernel(kernel)
        assert binary.cubin.startswith(b"\x7fELF") and f"sm_{capability}".encode() in binary.cubin
        assert binary.symbol == kernel.entry and binary.signature.registers > 0


def test_the_gate_takes_what_it_is_sent():
    parameters = compile_signature(gate_source(90)).parameters
    assert [(each.dtype, each.pointer) for each in parameters] == [("int64", True), ("int64", False), ("int64", False)]


def test_static_shared_memory_is_read():
    assert compile_signature(kernel_source(shipped("conf/bench/transpose.yaml", "tiled"), {}, 90)).shared_bytes == 4224


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int64"])
def test_a_dtype_in_a_template_brings_its_header_and_comes_back_the_same(dtype):
    kernel = kernel_source(shipped("examples/cuda_inline.yaml"), {"dtype": parse_dtype(dtype), "cols": 8}, 90)
    assert [parameter.dtype for parameter in compile_signature(kernel).parameters] == [dtype, dtype]


def test_parameter_types_are_the_compilers_own():
    code = """
        typedef unsigned index_t;
        template <class, int> struct Pair { int a; };
        namespace lib {
        __global__ void k(const float* __restrict__, float4*, void*, float**, size_t, index_t, Pair<int, 2>, int2) {}
        }"""
    assert [tuple(vars(each).values()) for each in compile_signature(source(code, "lib::k")).parameters] == [
        ("const float*", "float32", True),
        ("float4*", "float32", True),
        ("void*", None, True),
        ("float**", None, True),
        ("unsigned long", "uint64", False),
        ("unsigned int", "uint32", False),
        ("Pair<int, 2>", None, False),
        ("int2", None, False),
    ]
    assert compile_signature(source('extern "C" __global__ void k() {}')).parameters == ()


def test_local_includes_defines_and_flags_reach_the_compiler(tmp_path):
    (tmp_path / "types.cuh").write_text("using real = REAL;")
    code = '#include "types.cuh"\n__global__ void k(real) requires true {}'.replace(
        "__global__", "template<int> __global__"
    )
    kernel = source(code, "k<1>", ("-DREAL=double", "--std=c++20", "-arch=sm_90a"), str(tmp_path))
    assert compile_signature(kernel).parameters[0].ctype == "double"


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (source("\n__global__ void k() { int a = ; }", options=("-DT=__half",)), "k.cu(2): error: expected an expr"),
        (source("__global__ void kernel() {}"), "The source defines: kernel."),
        (source("template <class T> __global__ void k(T) {}"), "Check entry and template"),
        (source("#include <stdint.h>\n__global__ void k() {}"), "no host headers"),
        (source("__global__ void k() {}", options=("--fast",)), "unrecognized option --fast"),
        (source("__global__ void k() {}", options=("-arch=compute_90",)), "no machine code"),
    ],
)
def test_an_error_gives_the_compilers_line_and_nothing_of_ours(kernel, words):
    error = compile_signature(kernel).error
    assert words in error and "kernrig_signature" not in error

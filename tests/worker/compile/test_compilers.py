"""The real NVRTC and nvcc, which need no GPU."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from runner.config.benchmark import parse_benchmark
from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.kinds.cuda.spec import kernel_source
from runner.protocol import KernelSource
from runner.worker.compile import cuda_source, nvrtc, signature, toolkit
from runner.worker.compile.builder import build, signature_of
from runner.worker.compile.toolkit import NoCompiler
from runner.worker.timing.launch_gate import gate_source
from tests.support.shipped import ROOT, shipped

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

BUNDLED = [
    ("saxpy", None),
    ("reduce_sum", None),
    ("transpose", "naive"),
    ("transpose", "tiled"),
    ("strided_copy", None),
]


def source(code, entry="k", options=(), folder=None, **keys):
    return KernelSource(code=code, folder=folder, entry=entry, options=options, capability=90, **keys)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_bundled_kernel_and_the_gate_compile(capability):
    assert {name for name, _ in BUNDLED} == {path.stem for path in (ROOT / "conf/bench").glob("*.cu")}
    kernels = [kernel_source(shipped(f"conf/bench/{name}.yaml", variant), {}, capability) for name, variant in BUNDLED]
    for kernel in [*kernels, gate_source(capability)]:
        binary = build(kernel)
        assert binary.binary.startswith(b"\x7fELF") and f"sm_{capability}".encode() in binary.binary
        assert binary.symbol == kernel.entry and binary.signature.kernels[0].registers > 0


def test_the_gate_takes_what_it_is_sent():
    parameters = signature_of(gate_source(90)).parameters
    assert [(each.dtype, each.pointer) for each in parameters] == [("int64", True), ("int64", False), ("int64", False)]


def test_static_shared_memory_is_read():
    assert (
        signature_of(kernel_source(shipped("conf/bench/transpose.yaml", "tiled"), {}, 90)).kernels[0].shared_bytes
        == 4224
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int64"])
def test_a_dtype_in_a_template_brings_its_header_and_comes_back_the_same(dtype):
    kernel = kernel_source(shipped("examples/cuda_inline.yaml"), {"dtype": parse_dtype(dtype), "cols": 8}, 90)
    assert [parameter.dtype for parameter in signature_of(kernel).parameters] == [dtype, dtype]


def test_parameter_types_are_the_compilers_own():
    code = """
        typedef unsigned index_t;
        template <class, int> struct Pair { int a; };
        namespace lib {
        __global__ void k(const float* __restrict__, float4*, void*, float**, size_t, index_t, Pair<int, 2>, int2) {}
        }"""
    assert [(each.spelling, each.dtype, each.pointer) for each in signature_of(source(code, "lib::k")).parameters] == [
        ("const float*", "float32", True),
        ("float4*", "float32", True),
        ("void*", None, True),
        ("float**", None, True),
        ("unsigned long", "uint64", False),
        ("unsigned int", "uint32", False),
        ("Pair<int, 2>", None, False),
        ("int2", None, False),
    ]
    assert signature_of(source('extern "C" __global__ void k() {}')).parameters == ()


def test_local_includes_defines_and_flags_reach_the_compiler(tmp_path):
    (tmp_path / "types.cuh").write_text("using real = REAL;")
    code = '#include "types.cuh"\n__global__ void k(real) requires true {}'.replace(
        "__global__", "template<int> __global__"
    )
    kernel = source(code, "k<1>", ("-DREAL=double", "--std=c++20", "-arch=sm_90a"), str(tmp_path))
    assert signature_of(kernel).parameters[0].spelling == "double"


KERNEL = "__global__ void k(float* x) { x[0] = 1; }\n"
HOST = {"host": True, "entry": "f"}


@pytest.mark.parametrize(
    ("code", "compiler"),
    [
        (KERNEL, "nvrtc"),
        ("#include <vector>\n" + KERNEL + "int main() { std::vector<int> v; k<<<1, 1>>>(nullptr); }", "nvcc"),
        ("__global__ void k(uint32_t* x) { x[0] = UINT_MAX; }", "nvcc"),
    ],
)
def test_nvcc_takes_what_nvrtc_cannot(code, compiler):
    signature = signature_of(source(code))
    assert (signature.error, signature.compiler) == (None, compiler)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_macro_reaches_the_users_code_and_the_settings_of_headers_but_not_their_own_names(compiler):
    code = """
        #include <cub/block/block_reduce.cuh>
        #include <cuda_fp16.h>
        struct Plain {};
        __device__ Plain operator+(const __half&, const __half&);  // clashes unless the header's are off
        __global__ void k(T* x) {
          __shared__ cub::BlockReduce<T, BLOCK_THREADS>::TempStorage room;
          x[0] = cub::BlockReduce<T, BLOCK_THREADS>(room).Sum(x[threadIdx.x]);
        }"""
    defines = (("T", "double"), ("BLOCK_THREADS", "64"), ("__CUDA_NO_HALF_OPERATORS__", "1"))
    signature = signature_of(source(code, defines=defines, compiler=compiler))
    assert signature.error is None and signature.parameters[0].spelling == "double*"


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_macro_that_would_change_nothing_is_refused_or_told_of(compiler):
    keys = {"defines": (("TILE", "8"), ("TYLE", "8"), ("NDEBUG", "1")), "compiler": compiler}
    assert "#ifndef TILE" in signature_of(source("#define TILE 4\n" + KERNEL, **keys)).error
    for code, options in (("#undef TILE\n#define TILE 4\n", ()), ("#define TILE 4\n", ("-w",))):
        assert "#ifndef TILE" in signature_of(source(code + KERNEL, options=options, **keys)).error
    guarded = signature_of(source("#ifndef TILE\n#define TILE 4\n#endif\n" + KERNEL, **keys))
    assert (guarded.error, guarded.unused_macros) == (None, ("TYLE",))


def test_files_are_included_in_order_whatever_their_encoding(tmp_path):
    (tmp_path / "first.cuh").write_bytes(b"\xef\xbb\xbf// caf\xe9\r\nusing real = double;")
    (tmp_path / "with space.cu").write_text("__global__ void k(real) {}")
    files = (str(tmp_path / "first.cuh"), str(tmp_path / "with space.cu"))
    for compiler in ("nvrtc", "nvcc"):
        assert signature_of(source("", files=files, compiler=compiler)).parameters[0].dtype == "float64"


@pytest.mark.parametrize(
    ("keys", "spelling"),
    [
        ({"arity": 2}, "short*"),
        ({"arity": 1, "parameters": "int*"}, "int*"),
        ({"arity": 1, "host": True}, "char*"),
    ],
)
def test_an_overload_is_chosen_by_its_kind_its_count_or_its_parameters(keys, spelling):
    code = KERNEL + "__global__ void k(int* x) {}\n__global__ void k(short* x, int n = 1) {}\n"
    code += "int k(char* x) { return 0; }" if keys.get("host") else ""
    assert signature_of(source(code, **keys)).parameters[0].spelling == spelling


@pytest.mark.parametrize(
    "kernel",
    [
        source("template <int N = 1> " + KERNEL, arity=1),
        source("void f(int&& n, const int& m) {}", arity=2, **HOST),
        source("__managed__ int count;\n__global__ void k() { ++count; }", variables=("count",)),
        source(KERNEL + "void f() { k<<<1, 1>>>(0); }", options=("-rdc=true",), **HOST),
    ],
    ids=["defaults of a template", "references", "managed", "relocatable"],
)
def test_less_usual_code_builds(kernel):
    assert signature_of(kernel).error is None


@pytest.mark.parametrize("host", [False, True])
def test_a_macro_among_the_options_is_treated_as_one_under_defines(host):
    keys = {"code": KERNEL + "void f(P* x) {}" * host, "entry": "f" if host else "k", "options": ["-DR=1", "-DP=int"]}
    benchmark = parse_benchmark({**keys, "kind": "cuda", "launch": None if host else {"grid": 1, "block": 1}})
    assert signature_of(kernel_source(benchmark, {}, 90)).error is None
    with pytest.raises(BadValue, match="both under `defines` and by -D"):
        kernel_source(benchmark.model_copy(update={"defines": {"R": 2}}), {}, 90)


@pytest.mark.parametrize(("entry", "unfilled"), [("reads", ("c",)), ("other", ()), ("fills", ())])
def test_a_host_function_is_told_only_of_the_constants_that_its_own_kernels_read(entry, unfilled):
    code = """
        __constant__ float c;
        static __global__ void reader(float* x) { x[0] = c; }
        __global__ void plain(float* x) { x[0] = 1; }
        void reads(float* x) { reader<<<1, 1>>>(x); }
        void other(float* x) { plain<<<1, 1>>>(x); }
        void fills(float* x) { cudaMemcpyToSymbol(c, x, 4); reads(x); }"""
    assert signature_of(source(code, entry, host=True)).unfilled == unfilled


def test_only_what_a_host_function_reaches_has_to_link():
    code = "#include <cublas_v2.h>\nextern int unknown;\nvoid f() {}\nint main() { return unknown + cublasCreate(0); }"
    assert signature_of(source(code, **HOST)).error is None


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (source("\n__global__ void k() { int a = ; }", options=("-DT=__half",)), "code(2): error: expected an expr"),
        (source("__global__ void kernel() {}"), "The source defines: kernel."),
        (source("template <class T> __global__ void k(T) {}"), "Check entry and template"),
        (source("#include <stdint.h>\n" + KERNEL, compiler="nvrtc"), "no host headers"),
        (source("#include <mine.h>\n" + KERNEL), "holds mine.h with -I"),
        (source(KERNEL, options=("--fast",)), "--fast"),
        (source(KERNEL, options=("-arch=compute_90",)), "no machine code"),
        (source(KERNEL + "__global__ void k(int* y) {}", arity=1), "k(float* x) or k(int* y)"),
        (source(KERNEL, host=True), "is a kernel, so it needs launch"),
        (source(KERNEL + "void f() { k<<<1, 1>>>(0); }", "f"), "take `launch` out"),
        (source("void g() {}", **HOST), "The source defines: g."),
        (source("#include <cublas_v2.h>\nvoid f() { cublasCreate(0); }", **HOST), "Add cublas to `libraries`"),
        (source("void f() {}", libraries=("nowhere",), **HOST), "there is no library nowhere"),
        (source("__constant__ int taps;\n" + KERNEL, variables=("tap",)), "Did you mean 'taps'?"),
        (source("int plain;\nvoid f() {}", variables=("plain",), **HOST), "no __constant__ or __device__ variable"),
    ],
)
def test_an_error_names_its_cause_and_nothing_of_ours(kernel, words):
    error = signature_of(kernel).error
    assert words in error and "kernrig_" not in error


def test_without_nvcc_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkit, "_packages", lambda *_: [])
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(cuda_source.IDENTITIES, "nvcc", toolkit.find_nvcc.__wrapped__)
    assert "pip install 'kernrig[nvcc]'" in signature_of(source("#include <cmath>\n" + KERNEL)).error
    assert "pip install 'kernrig[nvcc]'" in signature_of(source("void f() {}", **HOST)).missing


def test_with_no_nvcc_on_the_path_the_python_packages_is_taken(monkeypatch):
    monkeypatch.setattr(toolkit.shutil, "which", lambda _: None)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    try:
        assert "site-packages" in toolkit.find_nvcc.__wrapped__().home
    except NoCompiler:
        pytest.skip("needs the extra nvcc")


def test_headers_are_those_of_the_compilers_major_version(tmp_path, monkeypatch):
    for folder, version in (("cu13", 13000), ("cuda_runtime", 12060)):
        (tmp_path / "nvidia" / folder / "include").mkdir(parents=True)
        (tmp_path / "nvidia" / folder / "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert toolkit.headers_for((12, 6)) == [str(tmp_path / "nvidia/cuda_runtime/include")]
    assert toolkit.headers_for((13, 0)) == [str(tmp_path / "nvidia/cu13/include")]
    assert toolkit.headers_for((7, 0)) == []
    (cudnn := tmp_path / "nvidia/cudnn/include").mkdir(parents=True)
    assert str(cudnn) in toolkit.headers_for((12, 6)) and str(cudnn) in toolkit.headers_for((13, 0))


@pytest.mark.parametrize(("version", "off"), [((12, 8), False), ((12, 9), True), ((13, 0), True)])
def test_the_drivers_cache_is_off_where_nvrtc_has_one(version, off, monkeypatch):
    nvrtc.toolkit_folders()
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: version)
    assert ("--no-cache" in nvrtc._defaults([], 90)) == off


WGMMA = '__global__ void k(float* x) { asm volatile("wgmma.fence.sync.aligned;"); }\n'
FALLS_BACK = "#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)\n#error slow\n#endif\n"
LAUNCHES = "void f(float* x) { k<<<1, 128>>>(x); }"


@pytest.mark.parametrize(
    "keys",
    [
        {"compiler": "nvrtc"},
        {"compiler": "nvcc"},
        HOST,
        {"options": ("-arch=sm_90a",), **HOST},
        {"options": ("--gpu-architecture sm_90a", "-rdc=true"), **HOST},
        {"options": ("--generate-code=arch=compute_90a,code=[compute_90a,sm_90a]",)},
        {"options": tuple(f"-gencode arch=compute_{each},code=sm_{each}" for each in ("80", "90a", "90", "100a"))},
    ],
    ids=str,
)
def test_hoppers_own_instructions_are_compiled(keys):
    assert signature_of(source(FALLS_BACK + WGMMA + LAUNCHES * ("host" in keys), **keys)).error is None


@pytest.mark.parametrize("arch", ["native", "all", "all-major"])
def test_a_word_for_the_architecture_means_the_cases_gpu(arch):
    code = "#ifdef __CUDA_ARCH__\nstatic_assert(__CUDA_ARCH__ == 900);\n#endif\n" + KERNEL
    assert signature_of(source(code, compiler="nvcc", options=(f"-arch={arch}",))).error is None


@pytest.mark.parametrize("flags", [{"libraries": ("cuda",)}, {"options": ("-lcuda", "--default-stream per-thread")}])
def test_the_drivers_library_links_with_no_driver_and_no_stub(flags):
    code = "#include <cuda.h>\nvoid f(CUdeviceptr at) { cuInit(0); cuMemFree(at); cuMemsetD8Async(at, 0, 1, 0); }"
    dynamic = ELFFile(io.BytesIO(build(source(code, **flags, **HOST)).binary)).get_section_by_name(".dynamic")
    assert "libcuda.so.1" in [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")]
    assert not any("stubs" in getattr(tag, "runpath", getattr(tag, "rpath", "")) for tag in dynamic.iter_tags())


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (source(WGMMA, options=("-arch=sm_90",)), "'wgmma.fence' not supported on .target 'sm_90'"),
        (source(WGMMA + LAUNCHES, options=("-arch=sm_80",), **HOST), "'wgmma.fence' not supported"),
        (source("__global__ void k(int* x) { __shared__ int s[1 << 20]; *x = s[*x]++; }"), "too much shared data"),
        (source('void f() { asm("nonsense"); }', **HOST), "no such instruction"),
        (source("void f() {}", options=("-Xlinker=--nonsense",), **HOST), "unrecognized option '--nonsense'"),
        (source("__device__ int g();\n__global__ void k(int* x) { *x = g(); }", options=("-rdc=true",)), "defines g()"),
    ],
)
def test_every_tool_of_the_compiler_gets_its_cause_shown(kernel, words, tmp_path, monkeypatch):
    (tmp_path / "kernrig-scratch").mkdir()
    monkeypatch.setenv("KERNRIG_SCRATCH", str(tmp_path / "kernrig-scratch"))  # as in a worker
    error = signature_of(kernel).error
    assert words in error and "scratch" not in error and "\0" not in error


UNITS = {
    "types.cuh": "#pragma once\nstruct Job { REAL* data; };",
    "callee.cu": """
        __constant__ float gain;
        __global__ void k(Job);
        static __device__ float helper(float x) { __shared__ float s[1000]; return s[int(x)] += gain; }
        __device__ float g(float x) { return helper(x); }
        void f(Job job) { k<<<1, 1>>>(job); }
        int main() {}""",
    "caller.cu": """
        static __device__ float helper(float x) { return x; }
        __device__ float g(float);
        __global__ void k(Job job) { job.data[0] = helper(g(job.data[1])); }
        int main(int, char**) { return 1; }""",
}


@pytest.mark.parametrize("order", [("callee.cu", "caller.cu"), ("caller.cu", "callee.cu")])
@pytest.mark.parametrize("keys", [{}, HOST], ids=["kernel", "host"])
def test_relocatable_files_are_units_of_their_own(tmp_path, order, keys):
    for name, text in UNITS.items():
        (tmp_path / name).write_text(text)
    files = tuple(str(tmp_path / name) for name in ("types.cuh", *order))
    signature = signature_of(source("", files=files, options=("-rdc=true",), defines=(("REAL", "float"),), **keys))
    assert signature.error is None and signature.parameters[0].members[0][2].dtype == "float32"
    assert signature.unfilled == ("gain",)
    assert [(kernel.name, kernel.shared_bytes) for kernel in signature.kernels] == [("k", 4000)]


def test_the_alignment_of_each_vector_type_is_the_compilers():
    names = [
        f"{element}{count}" for element in signature._VECTOR_ELEMENTS if element[0] != "_" for count in range(1, 5)
    ]
    names += ["__half2", "__nv_bfloat162", "double4_32a"]
    checks = "".join(f'static_assert(alignof({name}) == {signature._vector(name)[1]}, "{name}");' for name in names)
    assert signature_of(source(f"#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n{checks}{KERNEL}")).error is None

"""Drafts of CUDA kernels and host functions, with the real compilers. tests/gpu/test_init.py runs some."""

import re

import pytest
from ruamel.yaml import YAML

from runner.draft.cuda_file import CudaFile
from tests.support.shipped import ROOT

MANY = r"""
    #include "beside.cuh"
    #define MAKE(name) __global__ void name##_f32(float* p) { \
      p[0] = 1; }
    MAKE(made)
    // __global__ void in_a_comment(float* p) {}
    const char* text = "__global__ void in_a_text() { /*";
    __device__ float helper(float x) { if (x > 0) { return x; } else if (x < 0) { return 1; } return 0; }
    struct Thing { Thing(int a) : a(a) {} int get() { return a; } int a; };
    namespace outer { namespace inner {
    template <typename T, int N = (1 << 4)>
    __global__ void __launch_bounds__((N * 8) / (2), 1) bounded(const T* __restrict__ a, T*, unsigned int) {}
    } }
    extern "C" { __global__ void plain(void) {} }
    __global__ void scale(float* x, int n) {}
    __global__ void scale(double* x, int n) {}
"""
HOST = "static auto launch(float x[], cudaStream_t on = 0) -> int { for (;;) {} }\nint main() { while (1) {} }"
TYPES = """
    #include <cuda_fp16.h>
    enum class Mode { Fast, Slow };
    struct Inner { const int* ids; float weights[3]; };
    struct Job { Inner inner; float* out; long rows; union { float f; int i; } either; };
    struct Point { float x, y; };
    typedef const __half* Input;
    template <class T, Mode M, bool Flag, int Threads>
    __global__ void all(const T* in, Input half, float4* wide, const Point* points, const void* raw,
                        const float** table, Job job, Mode mode, dim3 dims, bool on, char tiny, unsigned seed,
                        float (*call)(float)) {
      static_assert(sizeof(T) == 2, "");
      wide[blockIdx.x * Threads + threadIdx.x].x = 1;
    }
"""


def drafted(kernrig, target, output="b.yaml"):
    kernrig("init", target, "-o", output)
    assert "1 case" in kernrig("plan", output).stderr
    return YAML(typ="safe").load(kernrig.folder / output)


@pytest.fixture
def many(kernrig):
    kernrig.write("beside.cuh", "__global__ void included(int* p) {}\ninline void of_the_header() {}")
    return kernrig.write("k.cu", MANY)


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_file_lists_its_kernels_and_host_functions(kernrig, many, saved):
    many.write_text(saved(many.read_text() + HOST))
    assert [re.split(r"  +", line) for line in kernrig("init", "k.cu").stdout.splitlines()] == [
        ["k.cu:outer::inner::bounded", "kernel (a, T*, unsigned int)"],
        ["k.cu:plain", "kernel ()"],
        ["'k.cu:scale(float* x, int n)'", "kernel (x, n)"],
        ["'k.cu:scale(double* x, int n)'", "kernel (x, n)"],
        ["k.cu:included", "kernel (p)"],
        ["k.cu:launch", "host function (x, on)"],
    ]


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("y[i] = p[i] + p[i + 1];", "read"),
        ("p += 4; if (a && b) y[i] = p[i];", "read"),
        ("p[i] = 1;", "written"),
        ("", "written"),
        ("f(p);", "written"),
        ("float& r = p[i];", "written"),
        ("float* q = &p[i];", "written"),
        ("y[i] = p[i] = 1;", "written"),
        ("for (int i = 0; i < n; i = i + 1) p[i] = 1;", "written"),
        ("p[i] = 2 * p[i];", "changed in place"),
        ("p[j[i]].x += 1;", "changed in place"),
        ("atomicAdd(&p[i], 1);", "added to"),
    ],
)
def test_a_pointer_is_an_output_unless_the_body_plainly_reads_it(kernrig, body, use):
    file = CudaFile(kernrig.write("k.cu", f"__global__ void k(float* p) {{ {body} }}"))
    assert file.function("k").use_of("p") == use


@pytest.mark.parametrize(
    ("lines", "grid"),
    [
        ("int grid = (count + SIDE - 1) / SIDE;", "(n + 8 - 1) // 8"),
        ("dim3 grid(CEIL_DIV(count, 2u * SIDE), 3, 1);", ["ceil(n / (2 * 8))", 3]),
        ("int other = 1, grid = (int)ceil(count / (float)SIDE);", "ceil(n / 8)"),
        ("int grid = 1; grid = count;", None),
        ("int grid = count; grid *= 2;", None),
        ("int grid = count; if (count % 2) grid++;", None),
        ("int grid = count; --grid;", None),
        ("int grid = count; limit(&grid);", None),
        ("int grid; if (count) grid = count;", None),
        ("int grid = count; for (; grid; grid >>= 1)", None),
        ("dim3 grid(count); grid.y = 2;", None),
        ("int grid = ask_the_driver(count);", None),
    ],
)
def test_a_launch_is_followed_only_through_plain_arithmetic(kernrig, lines, grid):
    code = f"#define SIDE 8\n__global__ void k(int n) {{}}\nvoid f(int count) {{ {lines} k<<<grid, 32>>>(count); }}"
    file = CudaFile(kernrig.write("k.cu", code))
    launch = file.launch_of(file.function("k"))
    launch.site.passes(launch.arguments[0], "n")
    assert launch.site.expression(launch.configuration[0]) == grid


def test_each_sort_of_parameter_gets_its_place(kernrig):
    kernrig.write("k.cu", TYPES)
    draft = drafted(kernrig, "k.cu:all")
    assert draft["template"] == ["ctype(dtype)", "M", "Flag", "Threads"]
    assert draft["axes"] == {"rows": "2**20", "dtype": "float16", "Flag": False, "Threads": 256}
    assert draft["launch"] == {"grid": "ceil(rows / Threads)", "block": "Threads"}
    assert draft["tensors"] == {
        "in_": {"shape": ["rows"]},
        "half_": {"shape": ["rows"], "dtype": "float16"},
        "wide": {"shape": ["rows", 4], "dtype": "float32", "fill": "output"},
        "points": {"shape": ["rows", 64], "dtype": "uint8", "fill": "zeros"},
        "raw": {"shape": ["rows"], "dtype": "float32"},
        "table": {"shape": ["rows"], "dtype": "float32"},
        "ids": {"shape": ["rows"], "dtype": "int32"},
        "out": {"shape": ["rows"], "dtype": "float32", "fill": "output"},
    }
    job = {"inner": {"ids": "ids", "weights": "weights"}, "out": "out", "rows": "rows", "either": {"f": "f"}}
    assert draft["args"][5:8] == [["table"], job, "mode"]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (
            "bounded",
            {"entry": "outer::inner::bounded", "args": ["a", "arg1", "arg2"], "template": ["ctype(dtype)", "N"]},
        ),
        ("bounded<double, 32>", {"axes": {"arg2": "2**20", "dtype": "float64", "N": 32}}),
        ("scale(double* x, int n)", {"tensors": {"x": {"shape": ["n"], "dtype": "float64", "fill": "output"}}}),
        ("made_f32", {"args": ["arg0"]}),
        ("included", {"source": "k.cu"}),
    ],
)
def test_ways_to_name_a_kernel(kernrig, many, name, keys):
    assert drafted(kernrig, f"k.cu:{name}").items() >= keys.items()


def test_an_overloaded_name_is_not_guessed(kernrig, many):
    assert "'scale(float* x, int n)' or 'scale(double* x, int n)'" in kernrig("init", "k.cu:scale", code=2).stderr


def test_a_header_is_found_above_the_file_and_from_a_draft_elsewhere(kernrig):
    kernrig.write("project/include/lib/step.h", "#define STEP 2")
    kernrig.write("project/src/a/k.cu", '#include "lib/step.h"\n__global__ void k(int* p) { *p = STEP; }')
    assert drafted(kernrig, "project/src/a/k.cu:k", "bench/b.yaml")["options"] == ["-I../project/include"]


@pytest.mark.slow
def test_a_host_function_gets_its_stream_and_libraries(kernrig):
    draft = drafted(kernrig, f"{ROOT}/examples/cuda_program.cu:blur")
    assert "launch" not in draft and draft["args"] == ["y", "x", {"count": "count", "edge": "edge"}, "stream"]
    kernrig.write("k.cu", "#include <cublas_v2.h>\nvoid f(cublasHandle_t h, float* x) { cublasSscal(h, 1, x, x, 1); }")
    draft = drafted(kernrig, "k.cu:f", "c.yaml")
    assert (draft["libraries"], draft["args"]) == (["cublas"], ["cublas_handle", "x"])


@pytest.mark.slow
def test_the_function_that_allocates_for_a_launcher_is_its_setup(kernrig):
    kernrig.write(
        "k.cu", "static void* p;\nvoid initScan(void) { cudaMalloc(&p, 4); }\nvoid initLog() {}\nvoid scan() {}"
    )
    assert YAML(typ="safe").load(kernrig("init", "k.cu:scan").stdout)["setup"] == "initScan"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("__global__ void k() { oops; }", '"oops" is undefined'),
        ("#include <vector>\nvoid k(std::vector<int> sizes) {}", "cannot be given in YAML"),
    ],
)
def test_what_cannot_be_drafted_is_refused(kernrig, code, said):
    kernrig.write("k.cu", code)
    assert said in kernrig("init", "k.cu:k", "-o", "b.yaml", code=2).stderr
    assert not (kernrig.folder / "b.yaml").exists()


def test_a_function_of_tensors_becomes_an_extension(kernrig):
    kernrig.write("op.cpp", "torch::Tensor scale(const torch::Tensor& x, double by, int64_t dim) { return x * by; }")
    draft = YAML(typ="safe").load(kernrig("init", "op.cpp:scale").stdout)
    assert (draft["call"], draft["args"], draft["let"]) == ("op.cpp:scale", ["x", "by", "dim"], {"by": 1.0, "dim": -1})


def test_the_manual_shows_the_real_draft(kernrig):
    kernrig.write("examples/cuda_kernel.cu", (ROOT / "examples/cuda_kernel.cu").read_text())
    assert kernrig("init", "examples/cuda_kernel.cu:axpy").stdout in (ROOT / "docs/starting.md").read_text()

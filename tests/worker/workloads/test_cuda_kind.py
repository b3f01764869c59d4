"""The shipped kernels and the packing of arguments, run on the CPU. Signatures come from the real NVRTC."""

import gc
import shutil
import struct

import pytest
import torch

from runner.config.schema import Benchmark
from runner.errors import BadValue
from runner.plan.kernels import kernel_source
from runner.worker.workloads import cuda
from tests.support.cuda_on_cpu import ROOT, context, load_emulated, shipped

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setattr(cuda, "load_kernel", load_emulated)


@pytest.mark.parametrize(
    ("path", "variant", "axes"),
    [
        ("conf/bench/saxpy.yaml", None, {"n": 1001, "block": 256}),
        ("conf/bench/reduce_sum.yaml", None, {"n": 10_007, "block": 256}),
        ("conf/bench/reduce_sum.yaml", None, {"n": 5, "block": 32}),
        ("conf/bench/transpose.yaml", "naive", {"n": 70}),
        ("conf/bench/transpose.yaml", "tiled", {"n": 70}),
        ("conf/bench/strided_copy.yaml", None, {"n": 300, "stride": 4, "block": 128}),
        ("examples/cuda_kernel.yaml", None, {"n": 300, "block": 128, "dtype": "float16"}),
        ("examples/cuda_inline.yaml", None, {"rows": 2, "cols": 16384, "dtype": "float32"}),
        ("examples/counters.yaml", None, {"stride": 2, "blocks": 2}),
    ],
)
def test_a_shipped_kernel_passes_its_own_check(path, variant, axes):
    workload = cuda.build(context(shipped(path, variant), **axes))
    assert workload.check() is None
    assert workload.work["bytes"] > 0


@pytest.mark.parametrize(
    ("name", "variant", "right", "broken", "axes"),
    [
        ("transpose", "tiled", "__syncthreads();", "", {"n": 70}),
        ("reduce_sum", None, "offset = 16", "offset = 8", {"n": 10_007, "block": 256}),
        ("saxpy", None, "i < n", "i < n - 1", {"n": 1001, "block": 256}),
    ],
)
def test_a_broken_kernel_fails_it(name, variant, right, broken, axes):
    code = (ROOT / f"conf/bench/{name}.cu").read_text().replace(right, broken)
    workload = cuda.build(context(shipped(f"conf/bench/{name}.yaml", variant, source=None, code=code), **axes))
    assert workload.check() is not None


def inline(code, args, **keys):
    keys = {"tensors": {"x": {"shape": [64], "dtype": "uint8", "fill": "zeros"}}, "entry": "k", **keys}
    keys.setdefault("launch", {"grid": 1, "block": 1})
    return Benchmark.model_validate({"kind": "cuda", "code": code, "args": args, **keys})


def test_each_argument_arrives_with_the_bytes_of_its_parameter():
    code = """
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        template <class T> __device__ void put(unsigned char*& out, T value) {
          memcpy(out, &value, sizeof value);
          out += sizeof value;
        }
        __global__ void k(unsigned char* out, float a, double b, int c, unsigned long long d, short e, bool f,
                          __half g, __nv_bfloat16 h, const int* none, char i) {
          put(out, a); put(out, b); put(out, c); put(out, d); put(out, e); put(out, f);
          put(out, g); put(out, h); put(out, none); put(out, i);
        }"""
    expected = struct.pack("<fdiQh?e2sQb", 2, 0.1, -7, 2**64 - 1, 300, True, 1.5, b"\x20\xc0", 0, -3)
    args = ["x", 2, 0.1, -7, "2**64 - 1", "600 / 2", True, 1.5, -2.5, None, -3]
    tensors = {"x": {"shape": [len(expected)], "dtype": "uint8", "fill": "output"}}
    benchmark = inline(code, args, tensors=tensors, check={"expect": {"x": f"x.new_tensor({list(expected)})"}})
    assert cuda.build(context(benchmark)).check() is None


COPY = "__global__ void k(const float* from, float* to) { to[threadIdx.x] = from[threadIdx.x]; }"
FLOATS = {"x": {"shape": [64]}, "y": {"shape": [64], "fill": "output"}}


def test_building_launches_nothing_and_keeps_temporary_arguments_alive():
    launch = {"grid": 1, "block": 64}
    benchmark = inline(COPY, ["2 * x", "y"], tensors=FLOATS, launch=launch, check={"expect": {"y": "2 * x"}})
    kernel = load_emulated(kernel_source(benchmark, {}, 90))
    launches = kernel.launches
    workload = cuda.build(context(benchmark))
    assert kernel.launches == launches
    gc.collect()
    torch.full([64], 7.0)  # it would take the freed memory
    assert workload.check() is None


@pytest.mark.parametrize(
    ("args", "launch", "words"),
    [
        (["x.half()", "y"], {}, "needs a float32 tensor, not float16"),
        (["x.to('meta')", "y"], {}, "argument 1 is on meta"),
        (["x", "y"], {"block": 1024}, "allow 512"),
        (["x", "y"], {"shared": "200KiB"}, "allows 102,400"),
    ],
)
def test_what_only_the_worker_can_tell_is_refused_there(args, launch, words):
    with pytest.raises(BadValue, match=words):
        cuda.build(context(inline(COPY, args, tensors=FLOATS, launch={"grid": 1, "block": 1, **launch})))

"""An imported solution in CUDA C++ is built and checked, on a GPU and on the mock."""

import pytest

from tests.support.problems import solution, workload, write_problem

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

FILES = {
    "main.cpp": """
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>
        #include "include/launch.h"

        void run(at::Tensor x, at::Tensor w, double shift, at::Tensor y) {
          launch(x.data_ptr<float>(), w.data_ptr<float>(), shift, y.data_ptr<float>(), x.size(0), x.size(1));
        }
        TORCH_LIBRARY(imported_affine, library) { library.def("run", &run); }
    """,
    "include/launch.h": "void launch(const float* x, const float* w, float shift, float* y, int rows, int cols);",
    "kernel.cu": """
        #include <include/launch.h>

        extern "C" __global__ void affine(const float* x, const float* w, float shift, float* y) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          y[i] = x[i] * w[threadIdx.x] + shift;
        }
        void launch(const float* x, const float* w, float shift, float* y, int rows, int cols) {
          affine<<<rows < MOST_ROWS ? rows : MOST_ROWS, cols>>>(x, w, shift, y);
        }
    """,
}


def test_it_is_right_where_it_covers_the_rows_and_wrong_where_it_does_not(kernrig):
    flags = {"cuda_cflags": ["-DMOST_ROWS=4"]}
    mine = solution(files=FILES, languages=["cuda_cpp"], destination_passing_style=True, compile_options=flags)
    write_problem(kernrig.folder / "p", workloads=[workload(4), workload(5)], solutions=[mine])
    kernrig("import", "p", "-o", "p.yaml")
    results = kernrig.quick("p.yaml", code=1, timeout=600)
    assert {result["device"] for result in results} == {"cuda:0"}
    told = {result["axes"]["rows"]: result for result in results if result["candidate"]}
    assert (told[4]["status"], told[4]["checked"], told[5]["status"]) == ("ok", True, "wrong")

"""The drafts of `kernrig init` launch their kernels so that the answers are right, on a GPU and on the mock."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]

CODE = """
    #define TILE 8
    template <class T> __global__ void axpy(T a, const T* x, T* y, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] += a * x[i];
    }
    __global__ void product(int M, int N, int K, float* A, int lda, float* B, int ldb, float* C) {
      int m = blockIdx.x * blockDim.x + threadIdx.x, n = blockIdx.y * blockDim.y + threadIdx.y;
      if (m >= M || n >= N) return;
      float total = 0;
      for (int k = 0; k < K; ++k) total += A[m * lda + k] * B[k * ldb + n];
      C[m * N + n] = total;
    }
    __global__ void negate(const float* in, float* out, int cols) {
      int row = blockIdx.x;
      for (int i = threadIdx.x; i < cols; i += blockDim.x) out[row * cols + i] = -in[row * cols + i];
    }
    template <int Threads> __global__ void staged(const float* x, float* y, int n) {
      extern __shared__ float stage[];
      int i = (blockIdx.x * Threads + threadIdx.x) * TILE;
      for (int j = i; j < i + TILE && j < n; ++j) { stage[threadIdx.x] = x[j]; y[j] = stage[threadIdx.x] + 1; }
    }
    void launch(const float* x, float* y, int count, cudaStream_t stream) {
      const int threads = 64;
      dim3 grid((count + threads * TILE - 1) / (threads * TILE));
      staged<threads><<<grid, threads, threads * sizeof(float), stream>>>(x, y, count);
    }
"""


@pytest.mark.parametrize(
    ("name", "expect", "sizes"),
    [
        ("axpy", "y: a * x + y", ["n=1000"]),
        ("product", "C: A @ B", ["M=40", "N=20", "K=30"]),
        ("negate", "out: -in_", ["rows=5", "cols=300"]),
        ("staged", "y: x + 1", ["n=3000", "Threads=32"]),
        ("launch", "y: x + 1", ["count=3000"]),
    ],
)
def test_a_draft_needs_only_its_check(kernrig, name, expect, sizes):
    kernrig.write("k.cu", CODE)
    draft = kernrig("init", f"k.cu:{name}").stdout
    kernrig.write("b.yaml", f"{draft}check: {{expect: {{{expect}}}}}\n")
    (result,) = kernrig.quick("b.yaml", *sizes)
    assert (result["status"], result["checked"]) == ("ok", True)

kind: cuda
source: examples/cuda_kernel.cu
entry: axpy
template: [ctype(dtype)]
axes: {n: 2**20..2**26:x4, dtype: [float32, float16]}
tensors:
  x: {shape: [n]}
  y: {shape: [n]}
args: [2, x, y, n]
launch: {grid: ceil(n / 256), block: 256}
check: {expect: {y: 2 * x + y}}
work: {bytes: 3 * nbytes(x), flops: 2 * n}

# A CUDA C++ kernel from a file. `kernrig plan` compiles it and checks the arguments, also with no GPU.
#   kernrig examples/cuda_kernel.yaml block=[128,512]
bench:
  axpy:
    kind: cuda
    source: cuda_kernel.cu
    entry: axpy
    template: [ctype(dtype)]
    axes: {n: 2**20..2**26:x4, dtype: [float32, float16], block: 256}
    tensors:
      x: {shape: [n]}
      y: {shape: [n]}
    args: [2, x, y, n]  # converted to the kernel's own parameter types
    launch: {grid: ceil(n / block), block: block}
    check: {expect: {y: 2 * x + y}}
    work: {bytes: 3 * nbytes(x), flops: 2 * n}

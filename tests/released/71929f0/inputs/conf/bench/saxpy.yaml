saxpy:
  kind: cuda
  description: y = a * x + y in CUDA C++, bound by memory bandwidth
  source: saxpy.cu
  entry: saxpy
  axes:
    n: 2**16..2**26:x4
    block: 256
  tensors:
    x: {shape: [n]}
    y: {shape: [n]}
  args: [2, x, y, n]
  launch: {grid: ceil(n / block), block: block}
  check: {expect: {y: 2 * x + y}}
  work: {bytes: 3 * nbytes(x), flops: 2 * n}

transpose:
  kind: cuda
  description: A square matrix transposed in CUDA C++, naive against tiled through shared memory
  source: transpose.cu
  axes:
    n: 512..8192
  tensors:
    x: {shape: [n, n]}
    y: {shape: [n, n], fill: output}
  args: [x, y, n, n]
  launch:
    grid: [ceil(n / 32), ceil(n / 32)]
    block: [32, 8]
  check: {expect: {y: x.T}}
  work: {bytes: 2 * nbytes(x)}
  variants:
    naive: {entry: transpose_naive}
    tiled: {entry: transpose_tiled}

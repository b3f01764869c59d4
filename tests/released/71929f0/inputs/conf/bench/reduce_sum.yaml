reduce_sum:
  kind: cuda
  description: The sum of a vector in CUDA C++, with warp shuffles and one atomic add a block
  source: reduce_sum.cu
  entry: reduce_sum
  axes:
    n: 2**16..2**26:x4
    block: 256
  where: block % 32 == 0
  tensors:
    x: {shape: [n], fill: uniform}  # all positive, so that an element left out shows in the sum
    total: {shape: [1], fill: zeros}
  args: [x, total, n]
  launch:
    grid: min(ceil(n / block), 8 * max(sm_count, 1))
    block: block
  check: {expect: {total: total + x.sum()}}
  work: {bytes: nbytes(x), flops: n}

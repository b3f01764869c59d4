strided_copy:
  kind: cuda
  description: A copy of every stride-th element in CUDA C++, which shows the cost of uncoalesced loads
  source: strided_copy.cu
  entry: strided_copy
  axes:
    stride: 1..32
    n: 2**22
    block: 256
  x: stride
  tensors:
    x: {shape: [n * stride]}
    y: {shape: [n], fill: output}
  args: [x, y, n, stride]
  launch: {grid: ceil(n / block), block: block}
  check:
    expect:
      y: x[::stride]
  work: {bytes: 2 * nbytes(y)}

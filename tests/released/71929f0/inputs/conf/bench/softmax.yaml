softmax:
  kind: python
  description: Row-wise torch.softmax
  call: torch.softmax
  axes:
    cols: 256..16384:x4 if device_type == 'cuda' else 256..4096:x4
    rows: 4096 if device_type == 'cuda' else 256
    dtype: float32
  tensors:
    x: {shape: [rows, cols]}
  args: [x]
  kwargs: {dim: -1}
  check:
    expect:
      result: x.exp() / x.exp().sum(-1, keepdim=true)
  work: {bytes: 2 * nbytes(x)}

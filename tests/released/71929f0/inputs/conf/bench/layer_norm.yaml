layer_norm:
  kind: python
  description: torch's layer_norm over the last dimension, with weight and bias
  call: torch.nn.functional.layer_norm
  axes:
    cols: 256..16384:x4 if device_type == 'cuda' else 256..4096:x4
    rows: 4096 if device_type == 'cuda' else 256
    dtype: float32
  tensors:
    x: {shape: [rows, cols]}
    weight: {shape: [cols]}
    bias: {shape: [cols]}
  args: [x, [cols], weight, bias]
  check:
    expect:
      result: (x - x.mean(-1, keepdim=true)) / sqrt(x.var(-1, correction=0, keepdim=true) + 1e-5) * weight + bias
  work: {bytes: 2 * nbytes(x) + nbytes(weight) + nbytes(bias)}

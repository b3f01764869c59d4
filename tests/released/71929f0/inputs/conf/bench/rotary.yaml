rotary:
  kind: python
  description: Rotary position embedding of the queries, forward and backward
  call: transformer.py:rotary
  autograd: [forward, backward]
  x: tokens
  axes:
    tokens: 1024..16384:x4 if device_type == 'cuda' else 64..256:x4
    heads: 32 if device_type == 'cuda' else 4
    head_dim: 128
    dtype: bfloat16 if device_type == 'cuda' else float32
  tensors:
    x: {shape: [1, heads, tokens, head_dim], requires_grad: true}
    angles: {shape: [tokens, head_dim // 2], dtype: float32, low: 0, high: 6.283}
    cos: {value: angles.cos(), dtype: dtype}
    sin: {value: angles.sin(), dtype: dtype}
  args: [x, cos, sin]
  check: {reference: "transformer.py:rotary_by_complex_numbers"}
  work:
    bytes: (4 if autograd == 'full' else 2) * nbytes(x)

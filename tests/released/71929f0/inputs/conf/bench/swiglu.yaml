swiglu:
  kind: python
  description: The gate of a transformer's feed-forward layer, silu(gate) * up, forward and backward
  call: transformer.py:swiglu
  autograd: [forward, backward]
  x: tokens
  axes:
    tokens: 1024..4096:x4 if device_type == 'cuda' else 64..256:x4
    width: 12288 if device_type == 'cuda' else 1536
    dtype: bfloat16 if device_type == 'cuda' else float32
  tensors:
    gate: {shape: [tokens, width]}
    up: {shape: gate.shape}
  args: [gate, up]
  check:
    expect:
      result: gate * gate.sigmoid() * up
  work:
    bytes: (3 * (autograd != 'backward') + 5 * (autograd in ['backward', 'full'])) * nbytes(gate)

rms_norm:
  kind: python
  description: torch's rms_norm over the last dimension, forward and backward
  call: torch.nn.functional.rms_norm
  autograd: [forward, backward]
  x: tokens
  axes:
    tokens: 1024..16384:x4 if device_type == 'cuda' else 64..256:x4
    hidden: 4096 if device_type == 'cuda' else 512
    dtype: bfloat16 if device_type == 'cuda' else float32
  tensors:
    x: {shape: [tokens, hidden]}
    weight: {shape: [hidden]}
  args: [x, [hidden], weight, 1e-6]
  check:
    expect:
      result: x / sqrt((x * x).mean(-1, keepdim=true) + 1e-6) * weight
  work:
    bytes: (2 * (autograd != 'backward') + 3 * (autograd in ['backward', 'full'])) * nbytes(x)

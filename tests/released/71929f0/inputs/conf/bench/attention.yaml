attention:
  kind: python
  description: torch's scaled_dot_product_attention, forward and not causal
  call: torch.nn.functional.scaled_dot_product_attention
  axes:
    seq: 512..4096 if device_type == 'cuda' else 64..512
    heads: 16 if device_type == 'cuda' else 4
    head_dim: 64
    dtype: float16 if device_type == 'cuda' else float32
  tensors:
    q: {shape: [1, heads, seq, head_dim]}
    k: {shape: [1, heads, seq, head_dim]}
    v: {shape: [1, heads, seq, head_dim]}
  args: [q, k, v]
  check:
    expect:
      result: (q @ k.mT / sqrt(head_dim)).softmax(-1) @ v
  work: {flops: 4 * heads * seq**2 * head_dim}

matmul:
  kind: python
  description: Square matrix product with torch.matmul
  call: torch.matmul
  axes:
    n: 512..8192 if device_type == 'cuda' else 64..512
    dtype: "[float32, bfloat16] if device_type == 'cuda' else float32"
  tensors:
    a: {shape: [n, n]}
    b: {shape: [n, n]}
  args: [a, b]
  check: {expect: {result: a @ b}}
  work: {flops: 2 * n**3}

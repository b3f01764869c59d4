bench:
  product:
    kind: python
    call: torch.matmul
    axes: {k: [64, 1024]}
    tensors: {a: {shape: [32, k]}, b: {shape: [k, 32]}}
    args: [a, b]
    check: {expect: {result: a @ b}, atol: 1e-5 * sqrt(k)}

# Groups that run at once, an uneven all_to_all, and a collective beside a kernel.
bench:
  rails: {kind: collective, op: all_reduce, world_size: 4, size: 1MiB, split: rank % 2}
  experts: {kind: collective, op: all_to_all, world_size: 2, size: 1MiB, weights: 3 if dst == 0 else 1}
  hidden: {kind: collective, op: all_reduce, world_size: 2, size: 1MiB, beside: gemm}
  gemm:
    kind: python
    call: torch.matmul
    tensors: {a: {shape: [256, 256]}}
    args: [a, a]

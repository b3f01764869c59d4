# CuPy against torch. With `arrays: cupy` a function gets CuPy arrays over the tensors' own memory.
#   kernrig examples/cupy_arrays.yaml
bench:
  row_sums:
    kind: python
    axes:
      cols: [1024, 8192]
      rows: 4096 if device_type == 'cuda' else 64
    tensors:
      x: {shape: [rows, cols]}
    args: [x, 1]
    check: {expect: {result: x.sum(1)}}
    work: {bytes: nbytes(x)}
    variants:
      torch: {call: torch.sum}
      cupy: {call: cupy.sum, arrays: cupy}

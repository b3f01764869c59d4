copy:
  kind: python
  description: Memory bandwidth of Tensor.copy_ within one device
  call: torch.Tensor.copy_
  axes:
    size: 1MiB..1GiB:x4 if device_type == 'cuda' else 64KiB..64MiB:x4
    dtype: float32
  tensors:
    x: {shape: [size // sizeof(dtype)]}
    y: {shape: x.shape, fill: output}
  args: [y, x]
  check: {expect: {y: x}, rtol: 0, atol: 0}
  work: {bytes: 2 * nbytes(x)}

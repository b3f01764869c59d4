host_to_device:
  kind: python
  description: Bandwidth of a copy from pinned host memory to the GPU
  call: torch.Tensor.copy_
  axes:
    size: 1MiB..256MiB:x4
  tensors:
    x: {shape: [size], dtype: uint8, device: pinned}
    y: {shape: x.shape, dtype: uint8, fill: output}
  args: [y, x]
  kwargs: {non_blocking: true}
  check: {expect: {y: x}}
  work: {bytes: nbytes(x)}

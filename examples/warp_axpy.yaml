# A Warp kernel, on the CPU or on torch's stream. It compiles in the first call, which is not timed.
kind: python
setup: warp_axpy.py:axpy
axes: {n: [2**16, 2**20]}
tensors:
  x: {shape: [n]}
  y: {shape: [n]}
  out: {shape: [n], fill: output}
check: {expect: {out: 2 * x + y}}
work: {bytes: 3 * nbytes(x)}

# Numba on the CPU, and on a GPU, which needs numba-cuda. Each compiles in the first call, which is not timed.
bench:
  axpy:
    kind: python
    axes: {n: [2**16, 2**20]}
    tensors:
      x: {shape: [n]}
      y: {shape: [n]}
      out: {shape: [n], fill: output}
    check: {expect: {out: 2 * x + y}}
    work: {bytes: 3 * nbytes(x)}
    variants:
      cpu: {call: "numba_axpy.py:on_cpu", args: [x, y, out], arrays: numpy, device: cpu}
      gpu: {setup: "numba_axpy.py:on_gpu", device: cuda}

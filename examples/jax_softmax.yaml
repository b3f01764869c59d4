# A JAX function. XLA has streams of its own, so the time is the host's, until the result is ready.
kind: python
setup: jax_softmax.py:softmax
env: {XLA_PYTHON_CLIENT_PREALLOCATE: "false"}
measure: {timer: host}
axes: {n: [1024, 4096]}
tensors:
  x: {shape: [256, n]}
check: {expect: {result: x.softmax(-1)}}
work: {bytes: 2 * nbytes(x)}

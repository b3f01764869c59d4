# A list of values for an environment variable is an axis, and null unsets it.
kind: python
call: torch.sum
env: {OMP_NUM_THREADS: [1, 2]}
axes: {n: 2**20}
tensors:
  x: {shape: [n]}
args: [x]
check: {expect: {result: x.sum()}}

# NumPy arrays in place of tensors.
kind: python
call: numpy.cumsum
arrays: numpy
axes: {n: [4096, 65536], dtype: float64}
tensors:
  x: {shape: [n]}
args: [x]
check: {expect: {result: x.cumsum(0)}}

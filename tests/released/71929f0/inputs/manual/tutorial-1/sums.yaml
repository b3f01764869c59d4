# sums.yaml
kind: python
call: sums.py:plain
axes:
  window: [16, 64, 256]
  n: 16384
tensors:
  x: {shape: [n]}
args: [x, window]
threads: 1

# sums.yaml
kind: python
variants:
  plain: {call: "sums.py:plain"}
  running: {call: "totals.py:running"}
check: {reference: "sums.py:plain"}
axes:
  window: [16, 64, 256]
  n: 16384
tensors:
  x: {shape: [n]}
args: [x, window]
threads: 1

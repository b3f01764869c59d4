# A function against its baseline, with a check.
kind: python
axes: {n: [32, 64]}
tensors:
  x: {shape: [n, 128]}
  y: {shape: [n, 128]}
args: [x, y]
variants:
  broadcast: {call: "distances.py:broadcast"}  # the first variant is the baseline
  matmul: {call: "distances.py:matmul"}
check: {reference: "distances.py:broadcast"}
threads: 1

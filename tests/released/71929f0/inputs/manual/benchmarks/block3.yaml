kind: python
setup: examples/functions.py:training_step
axes: {width: [64, 256]}
tensors:
  x: {shape: [32, width]}
work: {items: 32}

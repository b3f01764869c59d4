# A function builds a model outside the timing, and returns the step to time.
kind: python
setup: functions.py:training_step
axes: {width: [64, 256]}
tensors:
  x: {shape: [32, width]}
work: {items: 32}

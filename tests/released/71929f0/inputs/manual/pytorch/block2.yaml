kind: python
module: examples/models.py:Model
init: [256]
tensors: {x: {shape: [64, 256]}}
args: [x]
check: {variant: eager}
variants:
  eager: {}
  compiled: {compile: default}

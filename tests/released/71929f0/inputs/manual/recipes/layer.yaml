# layer.yaml
kind: python
module: examples/models.py:Fused
init: [256]
tensors: {x: {shape: [64, 256]}}
args: [x]
autograd: [forward, backward]
check: {reference: "examples/models.py:Model"}

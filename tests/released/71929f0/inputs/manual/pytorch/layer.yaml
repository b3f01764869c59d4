# layer.yaml
kind: python
module: examples/models.py:Fused
init: [width]
inputs: examples/models.py:get_inputs
axes: {batch: 64, width: 256}
autograd: [forward, backward, full]
check: {reference: "examples/models.py:Model"}
work: {bytes: nbytes(inputs)}

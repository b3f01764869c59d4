# A model to find the ops of: kernrig capture examples/tiny_model.yaml -o ops.yaml
kind: python
module: tiny_model.py:model
init: [width]
axes: {width: 128}
tensors:
  tokens: {shape: [4, 64], dtype: int64, high: 1000}
args: [tokens]

kind: python
device: cpu
module: language_model.py:Logits
inputs: language_model.py:get_inputs
axes: {length: [16, 32, 64, 128]}
check: {variant: eager}
variants:
  eager: {init: ["'eager'"]}
  sdpa: {init: ["'sdpa'"]}

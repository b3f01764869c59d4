kind: python
device: cpu
threads: 1
module: captured_models.py:Logits
init: [model]
inputs: captured_models.py:get_inputs
axes: {model: [distilgpt2, resnet18, llama]}

# Two versions of a module, forward and backward, at shapes from a file.
kind: python
points: shapes.csv
init: [width]
inputs: models.py:get_inputs
autograd: [forward, backward]
check: {variant: plain}
metrics: {rows_per_ms: 1000 * batch / time_us}
variants:
  plain: {module: "models.py:Model"}
  fused: {module: "models.py:Fused"}

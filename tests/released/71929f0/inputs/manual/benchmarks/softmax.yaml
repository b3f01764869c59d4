# softmax.yaml
bench:
  softmax:
    kind: python
    axes: {cols: [256, 1024], dtype: float32}
    tensors:
      x: {shape: [128, cols]}
    args: [x]
    kwargs: {dim: -1}
    check: {reference: torch.softmax}
    work: {bytes: 2 * nbytes(x)}
    variants:
      torch: {call: torch.softmax}
      mine: {call: "examples/functions.py:softmax"}

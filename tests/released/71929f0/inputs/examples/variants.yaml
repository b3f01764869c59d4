# Two implementations side by side, each checked against a reference. The first is the baseline for speed-ups.
bench:
  softmax:
    kind: python
    axes: {cols: [256, 1024]}
    tensors:
      x: {shape: [128, cols]}
    args: [x]
    kwargs: {dim: -1}
    check: {reference: torch.softmax}
    work: {bytes: 2 * nbytes(x)}
    variants:
      torch: {call: torch.softmax}
      mine: {call: "functions.py:softmax"}

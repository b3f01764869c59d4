# An in-place op, whose input is restored before every call and outside the timing.
kind: python
call: torch.Tensor.exp_
axes: {n: 2**16}
tensors:
  x: {shape: [n]}
args: [x]
reset: [x]
check: {expect: {x: x.exp()}}

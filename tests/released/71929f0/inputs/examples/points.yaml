# Shapes that vary together, a derived name, and a filter.
kind: python
call: torch.matmul
axes: {tokens: [16, 256]}
points:
  - {model: small, hidden: 128}
  - {model: large, hidden: 512}
let: {inner: 4 * hidden}
where: tokens * inner <= 256K
tensors:
  x: {shape: [tokens, hidden]}
  w: {shape: [hidden, inner]}
args: [x, w]
check: {expect: {result: x @ w}}
work: {flops: 2 * tokens * hidden * inner, items: tokens}

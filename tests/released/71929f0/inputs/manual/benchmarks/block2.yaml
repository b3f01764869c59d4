kind: python
call: torch.matmul
axes: {tokens: [16, 256]}
points:                          # values that belong together; each row is combined with the axes
  - {model: small, hidden: 128}
  - {model: large, hidden: 512}
let: {inner: 4 * hidden}         # derived names, in any order
where: tokens * inner <= 256K    # only the cases for which this holds
tensors:
  x: {shape: [tokens, hidden]}
  w: {shape: [hidden, inner]}
args: [x, w]

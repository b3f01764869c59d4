# A torch op, checked against an expression. The file's name becomes the benchmark's.
kind: python
call: torch.add
axes: {n: 2**12..2**18:x8, dtype: [float32, bfloat16]}
tensors:
  x: {shape: [n]}
  y: {shape: [n]}
args: [x, y]
check: {expect: {result: x + y}}
work: {bytes: 3 * nbytes(x)}

kind: triton
call: examples/triton_kernel.py:add
axes: {n: 2**24, block: [256, 1024]}
tensors:
  x: {shape: [n]}
  y: {shape: [n]}
  out: {shape: [n], fill: output}
args: [x, y, out, n]
kwargs: {BLOCK: block, num_warps: 4}
launch: {grid: ceil(n / BLOCK)}
check: {expect: {out: x + y}}

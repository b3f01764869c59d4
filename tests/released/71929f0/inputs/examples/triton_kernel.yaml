# A Triton kernel. With no GPU, Triton's interpreter can check its answer, though the time then means nothing.
#   kernrig examples/triton_kernel.yaml
#   kernrig examples/triton_kernel.yaml env.TRITON_INTERPRET=1 n=5000
bench:
  add:
    kind: triton
    call: triton_kernel.py:add
    axes:
      n: 2**24 if device_type == 'cuda' else 5000
      block: [256, 1024]
    x: block
    tensors:
      x: {shape: [n]}
      y: {shape: [n]}
      out: {shape: [n], fill: output}
    args: [x, y, out, n]
    kwargs: {BLOCK: block, num_warps: 4}
    launch: {grid: ceil(n / BLOCK)}  # BLOCK may as well be one that @triton.autotune chooses
    check: {expect: {out: x + y}}
    work: {bytes: 3 * nbytes(x)}

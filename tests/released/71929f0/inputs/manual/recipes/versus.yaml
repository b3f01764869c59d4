# versus.yaml
kind: python
axes: {n: 2**20}
tensors: {x: {shape: [n]}, y: {shape: [n]}}
check: {expect: {y: 2 * x + y}}
variants:
  torch: {call: torch.Tensor.add_, args: [y, x], kwargs: {alpha: 2}}
  mine:
    kind: cuda
    source: examples/cuda_kernel.cu
    entry: axpy
    template: [float32]
    args: [2, x, y, n]
    launch: {grid: ceil(n / 256), block: 256}

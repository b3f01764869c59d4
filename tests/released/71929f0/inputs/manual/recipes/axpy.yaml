# axpy.yaml
kind: cuda
source: examples/cuda_kernel.cu
entry: axpy
template: [float32]
axes: {n: 2**24, block: 256}
tensors: {x: {shape: [n]}, y: {shape: [n]}}
args: [2, x, y, n]
launch: {grid: ceil(n / block), block: block}
check: {expect: {y: 2 * x + y}}
work: {bytes: 3 * nbytes(x)}

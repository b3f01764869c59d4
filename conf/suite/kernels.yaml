# Every built-in torch op and CUDA kernel.
defaults:
  - bench: [matmul, softmax, layer_norm, attention, copy, saxpy, reduce_sum, transpose, strided_copy]

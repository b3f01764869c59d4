# Basic torch ops, copies and CUDA kernels.
defaults:
  - bench: [matmul, softmax, layer_norm, attention, copy, host_to_device, saxpy, reduce_sum, transpose, strided_copy]

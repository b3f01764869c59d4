#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && !defined(__CUDA_ARCH_SPECIFIC__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error The target lacks the features of this GPU.
#endif

// As people give it to torch's load_inline: with no headers of torch's, no binding, and a launch with no stream.
extern "C" __global__ void triple_kernel(float* x) { x[threadIdx.x] *= 3; }

torch::Tensor triple(torch::Tensor x) {
  torch::Tensor out = x.clone();
  triple_kernel<<<1, out.numel()>>>(out.data_ptr<float>());
  return out;
}

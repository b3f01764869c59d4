# Inline CUDA C++ with a template, a macro and dynamic shared memory. The longest rows need more than 48 KiB of it.
#   kernrig examples/cuda_inline.yaml
bench:
  reverse_rows:
    kind: cuda
    code: |
      template <typename T>
      __global__ void reverse_rows(const T* __restrict__ x, T* __restrict__ y) {
        extern __shared__ unsigned char storage[];
        T* row = reinterpret_cast<T*>(storage);
        const long long start = static_cast<long long>(blockIdx.x) * COLS;
        for (int i = threadIdx.x; i < COLS; i += blockDim.x) row[i] = x[start + i];
        __syncthreads();
        for (int i = threadIdx.x; i < COLS; i += blockDim.x) y[start + i] = row[COLS - 1 - i];
      }
    entry: reverse_rows
    template: [ctype(dtype)]
    defines: {COLS: cols}
    options: [-lineinfo]
    axes: {cols: [1024, 16384], rows: 2048, dtype: [float32, bfloat16]}
    tensors:
      x: {shape: [rows, cols]}
      y: {shape: [rows, cols], fill: output}
    args: [x, y]
    launch: {grid: rows, block: 512, shared: cols * sizeof(dtype)}
    check: {expect: {y: x.flip(1)}}
    work: {bytes: 2 * nbytes(x)}

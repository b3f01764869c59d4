x-subjects: ../../kinds/python/subjects.py
bench:
  module:
    kind: python
    init: [8, 8]
    inputs: ${x-subjects}:get_inputs
    autograd: [backward, full]
    check: {reference: "${x-subjects}:Layer"}
    variants:
      right: {module: "${x-subjects}:Layer"}
      wrong: {module: "${x-subjects}:HalfFrozenLayer"}
  product:
    kind: python
    call: torch.matmul
    tensors: {a: {shape: [64, 64], dtype: float16}}
    args: [a, a]
    work: {flops: 2 * 64**3, bytes: 3 * nbytes(a)}
  tiles:
    kind: cuda
    code: |
      __global__ void twice(float* out, const float* x) {
        __shared__ float tile[TILE];
        tile[threadIdx.x] = x[threadIdx.x];
        __syncthreads();
        out[threadIdx.x] = 2 * tile[threadIdx.x];
      }
    entry: twice
    on_invalid: skip
    defines: {TILE: tile}
    launch: {grid: 1, block: block}
    tensors: {x: {shape: [32]}, out: {shape: [32], fill: output}}
    args: [out, x]
    check: {variant: torch}
    variants:
      torch: {kind: python, call: "${x-subjects}:double", args: [x]}
      kernel: {points: [{tile: 32, block: 32}, {tile: 1M, block: 32}, {tile: 4K, block: 4K}]}
      back: {kind: python, call: "${x-subjects}:double", args: [x], check: {variant: kernel}}

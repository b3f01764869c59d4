bench:
  tiles:
    kind: cuda
    source: hopper.cu
    tensors:
      x: {shape: [24, 64], layout: [68, 1]}
      y: {shape: [24, 64], fill: output}
    args: ["tensor_map(x, [8, 32], swizzle=128)", y]
    check: {expect: {y: 2 * x}}
    variants:
      by_value: {entry: by_value, launch: &tiles {grid: [2, 3], block: 256}}
      by_pointer: {entry: by_pointer, launch: *tiles}
      in_struct: {entry: in_struct, launch: *tiles, args: [{y: y, x: "tensor_map(x, [8, 32], swizzle=128)"}]}
      in_constant:
        entry: in_constant
        launch: *tiles
        args: [y]
        globals: {constant_map: "tensor_map(x, [8, 32], swizzle=128)"}
      of_a_copy: {entry: by_value, launch: *tiles, args: ["tensor_map(x.clone(), [8, 32], swizzle=128)", y]}
      host: {entry: launch}
      host_pointer: {entry: launch_pointer}
      own_map: {entry: encode_and_launch, args: [x, y, 24, 64, 68], libraries: [cuda]}
      other_swizzle: {entry: by_value, launch: *tiles, args: ["tensor_map(x, [8, 32])", y]}
  target:
    kind: cuda
    code: |
      __global__ void which(int* out) {
      #ifdef __CUDA_ARCH_SPECIFIC__
        *out = 1;
      #elif defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL)
        *out = 1;
      #else
        *out = 2;
      #endif
      }
    entry: which
    tensors: {out: {shape: [1], dtype: int32, fill: output}}
    args: [out]
    launch: {grid: 1, block: 1}
    check: {expect: {out: 1}}
    variants: {nvrtc: {compiler: nvrtc}, nvcc: {compiler: nvcc}, ampere: {options: [-arch=sm_80]}}
  descriptors:
    kind: triton
    call: descriptors.py:twice
    tensors: {x: {shape: [64, 32]}, y: {shape: [64, 32], fill: output}}
    args: ["tensor_map(x, [32, 32])", "tensor_map(y, [32, 32])"]
    kwargs: {ROWS: 32}
    launch: {grid: 2}
    check: {reference: descriptors.py:reference}
  tuned_descriptors:
    kind: triton
    call: descriptors.py:tuned
    tensors: {x: {shape: [64, 32]}, y: {shape: [64, 32], fill: output}}
    args: ["tensor_map(x, [1, 1])", "tensor_map(y, [1, 1])"]
    launch: {grid: 64 // ROWS}
    check: {reference: descriptors.py:reference}

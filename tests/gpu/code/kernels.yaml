bench:
  numbers:
    kind: cuda
    source: values.cu
    entry: numbers
    tensors: {x: {shape: [40], dtype: uint8, fill: output}}
    args: [x, 2, 0.1, -7, 2**64 - 1, 600 / 2, true, 1.5, -2.5, null, -3]
    launch: {grid: 1, block: 1}
    check:
      expect:
        x: >-
          x.new_tensor([0, 0, 0, 64, 154, 153, 153, 153, 153, 153, 185, 63, 249, 255, 255, 255, 255, 255, 255, 255,
          255, 255, 255, 255, 44, 1, 1, 0, 62, 32, 192, 0, 0, 0, 0, 0, 0, 0, 0, 253])
  structs:
    kind: cuda
    source: values.cu
    entry: structs
    tensors: {x: {shape: [32]}, out: {shape: [32], fill: output}}
    args:
      - out
      - {tag: 1, rows: 32, from: 2 * x, scale: 0.25, shift: [9, 0.5], steps: [8, 2], mode: "'Fast'"}
      - "'Mode::Fast'"
      - [1, 2, 3]
      - 4
    launch: {grid: 1, block: 32}
    check: {expect: {out: x / 2 + 0.5 + 2 - 3 - 30 + 1 + 300 + 4000}, rtol: 1e-6}
    variants: {nvrtc: {}, nvcc: {compiler: nvcc}}
  globals:
    kind: cuda
    source: values.cu
    entry: globals
    axes: {gain: [2, 3]}
    tensors: {x: {shape: [4, 8]}, w: {shape: [8]}}
    globals: {taps: w, "filter::gain": gain}
    args: [x]
    launch: {grid: 1, block: 32}
    check: {expect: {x: x * w * gain}}
    variants: {nvrtc: {}, nvcc: {compiler: nvcc}}
  unfilled:
    kind: cuda
    source: values.cu
    entry: globals
    tensors: {x: {shape: [32]}}
    args: [x]
    launch: {grid: 1, block: 32}
  fresh_variables:
    kind: cuda
    source: values.cu
    entry: counts
    axes: {again: [1, 2]}
    tensors: {out: {shape: [1], dtype: int32, fill: output}}
    args: [out]
    launch: {grid: 1, block: 1}
    check: {expect: {out: 1}, repeat: false}
  counter:
    kind: cuda
    source: values.cu
    entry: counts
    tensors: {out: {shape: [1], dtype: int32, fill: output}}
    globals: {launches: 5}
    args: [out]
    launch: {grid: 1, block: 1}
    check: {expect: {out: 6}}
    measure: {timer: host}
    variants: {left: {}, restored: {reset: [launches, out]}, batched: {measure: {batch: 2}}}
  copy:
    kind: cuda
    source: values.cu
    entry: copy
    axes: {stream: 64}
    tensors: {x: {shape: [64]}, y: {shape: [64], fill: output}}
    args: [2 * x, y]
    launch: {grid: 1, block: stream}
    check: {expect: {y: 2 * x}}
    variants:
      right: {}
      much_shared: {launch: {grid: 1, block: 64, shared: 60KiB}}
      short: {launch: {grid: 1, block: 63}}
      other_dtype: {args: [x.half(), y]}
      on_the_host: {args: [x.cpu(), y]}
  cooperative:
    kind: cuda
    source: groups.cu
    entry: reverse
    axes: {blocks: [4, 100000]}
    tensors: {x: {shape: [32 * blocks]}, between: {shape: [32 * blocks]}, out: {shape: [32 * blocks], fill: output}}
    args: [x, between, out]
    launch: {grid: blocks, block: 32, cooperative: true}
    check: {expect: {out: x.flip(0)}, ignore: [between]}
  integers:
    kind: cuda
    code: |
      __global__ void product(const signed char* a, const signed char* b, int* c) {
        int sum = 0;
        for (int k = 0; k < 32; ++k) sum += a[blockIdx.x * 32 + k] * b[k * 32 + threadIdx.x];
        c[blockIdx.x * 32 + threadIdx.x] = sum;
      }
    entry: product
    axes: {dtype: int8}
    tensors: {a: {shape: [32, 32]}, b: {shape: [32, 32]}, c: {shape: [32, 32], dtype: int32, fill: output}}
    args: [a, b, c]
    launch: {grid: 32, block: 32}
    variants:
      operator: {check: {expect: {c: a @ b}}}
      method: {check: {expect: {c: a.mm(b)}}}

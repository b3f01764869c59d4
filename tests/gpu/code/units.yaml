kind: cuda
source: [unit_b.cu, unit_a.cu]
options: [-rdc=true]
tensors: {a: {shape: [32]}, b: {shape: [32]}, y: {shape: [32], fill: output}}
args: [[a, 2 * b], y]
check: {expect: {y: 3 * a + 2 * b}}
variants:
  kernel: {entry: sum, launch: {grid: 1, block: 32}}
  host: {entry: launch}

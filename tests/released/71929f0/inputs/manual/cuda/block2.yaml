kind: cuda
source: examples/cuda_program.cu
entry: blur
axes: {n: 2**20}
tensors:
  x: {shape: [n]}
  y: {shape: [n], fill: output}
args: [y, x, {count: n, edge: "'Edge::Wrap'"}, stream]
globals: {taps: [0.25, 0.5, 0.25]}
check: {expect: {y: x.roll(1) / 4 + x / 2 + x.roll(-1) / 4}}

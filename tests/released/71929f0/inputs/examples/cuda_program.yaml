# A host function from a whole CUDA program, with a struct, an enum and a __constant__ array. It needs nvcc.
kind: cuda
source: cuda_program.cu
entry: blur
axes: {n: 2**20..2**26:x4}
tensors:
  x: {shape: [n]}
  y: {shape: [n], fill: output}
args: [y, x, {count: n, edge: "'Edge::Wrap'"}, stream]
globals: {taps: [0.25, 0.5, 0.25]}
check: {expect: {y: x.roll(1) / 4 + x / 2 + x.roll(-1) / 4}}
work: {bytes: 2 * nbytes(x)}

kind: cuda
source: spin.cu
entry: spin
axes: {duration_us: [5, 20, 100, 1000]}
args: [1000 * duration_us]
launch: {grid: 1, block: 1}

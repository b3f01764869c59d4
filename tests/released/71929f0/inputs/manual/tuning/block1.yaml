kind: python
call: torch.sort
axes: {n: 4096}
tensors: {x: {shape: [n]}}
args: [x]
metrics: {ns_per_step: 1000 * time_us / (n * log2(n))}
require: [ns_per_step < 1e6]

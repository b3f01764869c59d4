# gradients.yaml
kind: collective
op: all_reduce
axes: {world_size: [2, 3], size: 1KiB..1MiB:x32, dtype: [float32, bfloat16]}
timeout: {op: 10s}

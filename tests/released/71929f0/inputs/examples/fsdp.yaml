# A training step under fully_shard. The trace lists its collectives.
kind: python
setup: training.py:fsdp
axes: {width: 256, world_size: 2}
tensors:
  x: {shape: [32, width]}
trace: 1

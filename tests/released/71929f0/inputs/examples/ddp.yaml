# A training step under DistributedDataParallel. The trace lists its collectives.
kind: python
setup: training.py:ddp
axes: {width: 256, world_size: 2}
tensors:
  x: {shape: [32, width]}
trace: 1

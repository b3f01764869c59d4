# A Slurm job for each op. It needs the `slurm` extra, and a folder that the nodes share.
defaults:
  - bench: all_reduce
  - override hydra/launcher: submitit_slurm

axes: {size: 1KiB..1MiB:x32}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      op: all_reduce,all_gather
  launcher:
    timeout_min: 30
    cpus_per_task: 2
    # gpus_per_node: 8
    # nodes: 2
    # partition: gpu

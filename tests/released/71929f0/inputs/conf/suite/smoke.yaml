# A kernel and a two-rank collective on any machine, in seconds.
defaults:
  - bench: [matmul, copy, saxpy, all_reduce]

threads: 1  # steadier than sharing out the cores of a machine that is doing other things
measure: {budget: 300ms}
bench:
  matmul:
    axes:
      n: 1024..4096 if device_type == 'cuda' else 64..256
      dtype: float32
  copy:
    axes:
      size: 16MiB..256MiB:x4 if device_type == 'cuda' else 1MiB..16MiB:x4
  saxpy:
    axes: {n: 2**20..2**24:x4}
  all_reduce:
    device: cpu  # NCCL needs a GPU for each rank, and a machine may have only one
    axes: {size: 1KiB..1MiB:x32}

measure: {budget: 2s}            # for every benchmark of this file
bench:
  link:
    kind: collective
    op: all_reduce
    size: 1MiB
    measure: {budget: 10s}       # for this benchmark only
    env: {NCCL_ALGO: [Ring, Tree]}  # a list makes an axis

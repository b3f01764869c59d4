# Every device, host and link of a cluster, and which of them stand out.
defaults:
  - bench: [matmul, copy, host_to_device]

parallel: true
measure: {budget: 500ms}
bench:
  matmul:
    device: all
    threads: 1
    axes:
      n: 8192 if device_type == 'cuda' else 256
      dtype: bfloat16 if device_type == 'cuda' else float32
  copy:
    device: all
    threads: 1
    axes: {size: 1GiB if device_type == 'cuda' else 4MiB}
  host_to_device:
    device: all
    axes: {size: 256MiB}
  within_hosts:
    kind: collective
    description: An all_reduce within each host, on all hosts at once
    op: all_reduce
    split: host
    axes: {world_size: all, size: 1GiB if device_type == 'cuda' else 1MiB}
  between_hosts:
    kind: collective
    description: Each rank of a host with its counterpart on another, both ways and each way alone
    op: sendrecv
    pairs: hosts
    pair_rounds: 7  # which are all the pairs of up to eight hosts
    axes: {size: 256MiB if device_type == 'cuda' else 1MiB}
  over_all:
    kind: collective
    description: An all_reduce over every device
    op: all_reduce
    axes: {world_size: all, size: 1GiB if device_type == 'cuda' else 1MiB}

# limits.yaml
kind: collective
op: all_reduce
axes: {world_size: all, size: 1MiB*world_size..1GiB}
require:
  - {that: busbw_gb_s > 300, where: "'H100' in device_name and hosts == 1 and size >= 2**30"}

# floor.yaml
kind: collective
op: all_reduce
axes: {world_size: all, size: 1GiB}
require: [busbw_gb_s >= 200]

all_to_all:
  kind: collective
  description: Each rank sends a chunk to each rank
  op: all_to_all
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

all_gather:
  kind: collective
  description: Every rank gets every rank's chunk
  op: all_gather
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

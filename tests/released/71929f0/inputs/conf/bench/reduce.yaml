reduce:
  kind: collective
  description: The root gets the sum of all ranks' buffers
  op: reduce
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

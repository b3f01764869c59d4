scatter:
  kind: collective
  description: Each rank gets one chunk of the root's buffer
  op: scatter
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

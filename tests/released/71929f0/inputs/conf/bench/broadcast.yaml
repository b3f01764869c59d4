broadcast:
  kind: collective
  description: Every rank gets the root's buffer
  op: broadcast
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

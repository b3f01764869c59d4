sendrecv:
  kind: collective
  description: Each rank sends to the next, in a ring
  op: sendrecv
  axes:
    world_size: 2
    size: 1KiB..1GiB:x4 if device_type == 'cuda' else 1KiB..16MiB:x4

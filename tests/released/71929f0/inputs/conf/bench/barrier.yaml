barrier:
  kind: collective
  description: Every rank waits for all the others
  op: barrier
  axes:
    world_size: 2

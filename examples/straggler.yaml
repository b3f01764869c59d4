# Rank 1 is late at each call. Below timeout.op that is a warning; try timeout.op=10ms.
kind: collective
op: barrier
straggler: {rank: 1, delay: 300ms}  # far longer than a busy machine keeps a rank waiting for a core

# Rank 1 is late at each call. Below timeout.op that is a warning; try timeout.op=10ms.
kind: collective
op: barrier
straggler: {rank: 1, delay: 30ms}

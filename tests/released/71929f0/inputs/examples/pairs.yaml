# Every pair of ranks, to find a slow link. On a cluster, use pairs: hosts.
kind: collective
op: sendrecv
axes: {world_size: 3, size: 1MiB}
pairs: ranks

# Every pair of ranks in turn, to find a slow link.
kind: collective
op: sendrecv
axes: {world_size: 3, size: 1MiB, i: 0..2:+1, j: 0..2:+1}
where: i < j
group: [i, j]

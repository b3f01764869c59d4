# All ten collectives.
defaults:
  - bench: [all_reduce, reduce, broadcast, all_gather, reduce_scatter, all_to_all, gather, scatter, sendrecv, barrier]

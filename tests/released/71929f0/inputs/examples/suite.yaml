# A suite of your own: built-in benchmarks with other sizes, each measured in three fresh processes.
defaults:
  - bench: [copy, all_gather]

axes: {size: 1MiB}
rounds: 3
tags: {purpose: nightly}

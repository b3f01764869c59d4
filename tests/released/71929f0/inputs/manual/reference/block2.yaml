defaults:
  - bench: [copy, all_gather]
axes: {size: 1MiB}

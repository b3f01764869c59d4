# Optuna looks for the fastest block size. It needs the `optuna` extra.
defaults:
  - override hydra/sweeper: optuna

objective: time_us
bench:
  chunked_sum:
    kind: python
    call: functions.py:chunked_sum
    axes: {block: 4096}
    tensors:
      x: {shape: [2**18]}
    args: [x, block]
    check: {expect: {result: x.sum()}}

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 6
    n_jobs: 1
    params:
      block: choice(256, 1024, 4096, 16384, 65536)

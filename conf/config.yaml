# The root config. A suite or a user's file is composed over it, and the command line over both.
defaults:
  - _self_
  - profile: none

bench: {}
axes: {}
device: auto
parallel: false
rounds: 1
seed: 0
threads: auto
env: {}
measure:
  warmup: 100ms
  samples: auto
  precision: 1%
  budget: 1s
  batch: auto
  cache: auto
  timer: auto
timeout:
  init: 2m
  op: 60s
  case: 5m
counters: []
trace: false
profile: {mode: none, warmup: 1, calls: 1, args: []}
fail_fast: false
fail_on: []
objective: null
output_dir: outputs
tags: {}
mlflow: {enabled: true, uri: null, experiment: null}

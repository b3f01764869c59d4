# A sweep that is declared in the file: a job for each combination.
defaults:
  - bench: copy

axes: {size: 1MiB}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      measure.cache: warm,cold
      dtype: float32,bfloat16

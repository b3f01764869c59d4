# @package _global_
# kernrig --config-dir examples/conf +experiment=nightly
defaults:
  - bench: [copy, matmul]
  - override /measure: thorough

x-largest: 256
bench:
  copy: {axes: {size: 1MiB}}
  matmul: {axes: {n: "64..${x-largest}", dtype: float32}}
tags: {night: "${now:%Y-%m-%d}"}
fail_on: [skipped]

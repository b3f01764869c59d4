# For figures to publish: up to ten seconds for each case.
warmup: 1s
precision: 0.2%
budget: 10s

# A first look: about a tenth of a second for each case.
warmup: 20ms
precision: 5%
budget: 100ms

# Wrong and right implementations, under the default check. The GPU's are in gpu.yaml.
# A variant that names its own dtypes deserves its label only in those.
defaults: [products, attention, norms, reductions, elementwise, training, tricks, _self_]
device: cpu
threads: 1
measure: {warmup: 1, samples: 3, batch: 1}
mlflow: {enabled: false}

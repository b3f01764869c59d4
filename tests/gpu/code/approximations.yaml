x-file: ../../worker/check/approximations.py
bench:
  autocast:
    kind: python
    tensors: {x: {shape: [32, 64]}, w: {shape: [64, 32]}}
    args: [x, w]
    check: {reference: "${x-file}:projected"}
    variants:
      right: {call: "${x-file}:under_autocast"}
      wrong: {call: "${x-file}:rounds_beside_autocast"}
  quantised:
    kind: python
    tensors: {x: {shape: [32, 16]}}
    args: [x]
    check: {reference: "${x-file}:network", cosine: 0.99}
    variants:
      right: {module: "${x-file}:quantised"}
      wrong: {module: "${x-file}:ruined"}
  ties:
    kind: python
    tensors: {x: {shape: [32, 16]}}
    args: [x]
    autograd: full
    check: {reference: "${x-file}:Tied"}
    variants:
      right: {module: "${x-file}:TiedInAnotherOrder"}
      wrong: {module: "${x-file}:TiedWithWrongGradient"}
measure: {warmup: 1, samples: 3}

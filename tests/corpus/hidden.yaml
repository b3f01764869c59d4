# Faults for the probes that come after the first call. Several are meant to lose `checked`, and not to be `wrong`.
device: cpu
threads: 1
measure: {warmup: 1, samples: 3, batch: 1}
mlflow: {enabled: false}
bench:
  returned:
    kind: python
    tensors: {x: {shape: [64]}}
    args: [x]
    check: {expect: {result: 2 * x}}
    variants:
      wrong_scratches_on_its_input: {call: "hidden.py:scratches_on_its_input"}
      wrong_returns_its_last_result: {call: "hidden.py:returns_its_last_result"}
      wrong_copies_its_last_result: {call: "hidden.py:copies_its_last_result"}
      wrong_finds_nothing: {call: "hidden.py:finds_nothing", check: {reference: torch.isnan}}
  written:
    kind: python
    tensors: {x: {shape: [64]}, out: {shape: [64], fill: output}, peak: {shape: [1], fill: output}}
    args: [x, out]
    check: {expect: {out: 2 * x}}
    variants:
      wrong_forgets_an_output: {call: "hidden.py:forgets_an_output", args: [x, out, peak]}
      wrong_keeps_a_written_output: {call: "hidden.py:keeps_a_written_output"}
      wrong_tries_a_faulty_candidate: {call: "hidden.py:tries_a_faulty_candidate"}
      wrong_runs_out_of_slots: {call: "hidden.py:runs_out_of_slots", measure: {warmup: 300, samples: 3, batch: 1}}
      wrong_logs_past_the_end:
        call: "hidden.py:logs_past_the_end"
        measure: {warmup: 100, samples: 3, batch: 1}
        check: {expect: {out: 2 * x}, repeat: false}
  matrix:
    kind: python
    tensors: {x: {shape: [8, 32]}, target: {shape: x.shape}, total: {shape: [32], fill: zeros}}
    args: [x]
    variants:
      wrong_only_views: {call: "hidden.py:only_views", check: {reference: "hidden.py:transposes"}}
      wrong_never_clears_its_sums: {call: "hidden.py:never_clears_its_sums", args: [x, total], check: {expect: {total: x.sum(0)}}}
      wrong_trains_the_target:
        call: "hidden.py:trains_the_target"
        args: [x, target]
        autograd: full
        check: {reference: "hidden.py:distance_to_target"}
  norm:
    kind: python
    init: [32]
    tensors: {x: {shape: [8, 32]}}
    args: [x]
    check: {reference: torch.nn.LayerNorm}
    variants:
      wrong_without_weights: {module: "hidden.py:NormWithoutWeights"}
      wrong_bias_before_weight: {module: "hidden.py:BiasBeforeWeight"}
  fp8:
    kind: python
    tensors: {a: {shape: [24, 16384], dtype: fp8, low: 0, high: 1}, b: {shape: [16384, 24], dtype: fp8, low: 0, high: 1}}
    args: [a, b]
    check: {expect: {result: a @ b}}
    variants:
      wrong_drops_a_tile: {call: "hidden.py:drops_a_tile"}

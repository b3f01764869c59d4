x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  small_step:
    <<: *each_dtype
    tensors: {p: {shape: [4096]}, g: {shape: p.shape}}
    args: [p, g, 0.001]
    check: {reference: "training.py:small_step"}
    variants:
      right_in_float64: {call: "training.py:step_in_float64"}
      right_product_rounded_first: {call: "training.py:product_rounded_first"}
      wrong_skipped: {call: "training.py:step_skipped"}
      wrong_uphill: {call: "training.py:step_uphill"}
      wrong_taken_twice: {call: "training.py:step_taken_twice"}
  sgd:
    <<: *each_dtype
    tensors: {p: {shape: [1000]}, m: {shape: p.shape}, g: {shape: p.shape}}
    args: [p, m, g]
    reset: [p, m]
    check: {reference: "training.py:sgd"}
    variants:
      right_fused: {call: "training.py:sgd_fused"}
      right_by_shards: {call: "training.py:sgd_by_shards"}
      wrong_momentum_not_stored: {call: "training.py:momentum_not_stored"}
      wrong_stale_momentum: {call: "training.py:stale_momentum"}
      wrong_parameters_not_stored: {call: "training.py:parameters_not_stored"}
  adamw:
    <<: *each_dtype
    tensors: {p: {shape: [2000]}, m: {shape: p.shape}, v: {shape: p.shape, fill: uniform}, g: {shape: p.shape}}
    args: [p, m, v, g]
    reset: [p, m, v]
    check: {reference: "training.py:adamw"}
    variants:
      right_corrections_folded: {call: "training.py:corrections_folded"}
      right_op_by_op: {call: "training.py:adamw_op_by_op", axes: {dtype: [float32, bfloat16]}}  # In float16, eps is 0.
      wrong_corrections_missing: {call: "training.py:corrections_missing"}
      wrong_decay_missing: {call: "training.py:decay_missing"}
      wrong_second_moment_not_stored: {call: "training.py:second_moment_not_stored"}
  backward:
    <<: *each_dtype
    tensors:
      x: {shape: [48, 16], requires_grad: true}
      weight: {shape: [16, 24], requires_grad: true}
      upstream: {shape: [48, 24]}
    args: [x, weight, upstream]
    check: {reference: "training.py:layer"}
    variants:
      right_recomputes: {call: "training.py:recomputes"}
      right_micro_batches: {call: "training.py:micro_batches"}
      right_assigns_gradients: {call: "training.py:assigns_gradients"}
      wrong_product_rule_forgotten: {call: "training.py:product_rule_forgotten"}
      wrong_no_gradient_for_weight: {call: "training.py:no_gradient_for_weight"}
      wrong_gradient_lacks_last_row: {call: "training.py:gradient_lacks_last_row"}
      wrong_forward_only: {call: "training.py:forward_only"}
  embedding_backward:
    <<: *each_dtype
    tensors: {upstream: {shape: [64, 16]}, ids: {shape: [64], dtype: int64, high: 200}}
    args: [upstream, ids, 200]
    check: {reference: "training.py:table_gradient"}
    variants:
      right_transposed_one_hot: {call: "training.py:transposed_one_hot"}
      right_sorted_segments: {call: "training.py:sorted_segments"}
      wrong_repeats_overwrite: {call: "training.py:repeats_overwrite"}

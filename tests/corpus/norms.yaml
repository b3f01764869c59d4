x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  softmax:
    <<: *each_dtype
    tensors: {x: {shape: [16, 1000]}}
    args: [x]
    check: {expect: {result: x.softmax(1)}}
    variants:
      right_online_softmax: {call: "norms.py:online_softmax"}
      right_base_two: {call: "norms.py:base_two"}
      right_stores_exponentials: {call: "norms.py:stores_exponentials"}
      right_padded_with_infinity: {call: "norms.py:padded_with_infinity"}
      wrong_padded_with_zeros: {call: "norms.py:padded_with_zeros"}
      wrong_sum_lacks_last: {call: "norms.py:sum_lacks_last"}
      wrong_other_axis: {call: "norms.py:other_axis"}
      wrong_constant: {call: "norms.py:constant"}
      wrong_small_ones_flushed: {call: "norms.py:small_ones_flushed"}
  softmax_of_large_values:
    <<: *each_dtype
    tensors: {x: {shape: [16, 200]}}
    args: [32 * x]
    check: {expect: {result: (32 * x).softmax(1)}}
    variants:
      right_by_logsumexp: {call: "norms.py:by_logsumexp"}
      wrong_peak_not_subtracted: {call: "norms.py:peak_not_subtracted"}
  layer_norm:
    <<: *each_dtype
    tensors: {x: {shape: [64, 48]}, weight: {shape: [48]}, bias: {shape: [48]}}
    args: [x, weight, bias]
    check: {reference: "norms.py:layer_norm"}
    variants:
      right_welford: {call: "norms.py:welford"}
      right_one_pass_moments: {call: "norms.py:one_pass_moments"}
      right_unfused: {call: "norms.py:unfused"}
      wrong_sample_variance: {call: "norms.py:sample_variance"}
      wrong_mean_taken_for_zero: {call: "norms.py:mean_taken_for_zero"}
      wrong_bias_before_weight: {call: "norms.py:bias_before_weight"}
  rms_norm:
    <<: *each_dtype
    tensors: {x: {shape: [32, 96]}, weight: {shape: [96]}}
    args: [x / 128, weight]  # The values are small, so that eps matters.
    check: {reference: "norms.py:rms_norm"}
    variants:
      right_by_vector_norm: {call: "norms.py:by_vector_norm"}
      right_rounds_before_weight: {call: "norms.py:rounds_before_weight"}
      wrong_eps_missing: {call: "norms.py:eps_missing"}
      wrong_eps_of_another_model: {call: "norms.py:eps_of_another_model"}
  cross_entropy:
    <<: *each_dtype
    tensors: {logits: {shape: [96, 12]}, labels: {shape: [96], dtype: int64, high: 12}}
    args: [logits, labels]
    check: {reference: "norms.py:cross_entropy"}
    variants:
      right_gathered: {call: "norms.py:gathered"}
      right_one_hot: {call: "norms.py:one_hot"}
      right_chunks_in_float32: {call: "norms.py:chunks_in_float32"}
      wrong_padding_counted: {call: "norms.py:padding_counted"}
      wrong_softmax_twice: {call: "norms.py:softmax_twice"}
      wrong_labels_of_next_row: {call: "norms.py:labels_of_next_row"}
  divergence:
    <<: *each_dtype
    tensors: {p: {shape: [32, 50]}, q: {shape: p.shape}}
    args: [p.softmax(1), q.softmax(1)]
    check: {expect: {result: (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1)}}
    variants:
      right_log_of_ratio: {call: "norms.py:log_of_ratio"}
      right_difference_of_entropies: {call: "norms.py:difference_of_entropies"}
      wrong_divergence_reversed: {call: "norms.py:divergence_reversed"}
      wrong_large_eps_in_log: {call: "norms.py:large_eps_in_log"}

x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  attention:
    <<: *each_dtype
    tensors: {q: {shape: [2, 72, 28]}, k: {shape: q.shape}, v: {shape: q.shape}}
    args: [q, k, v]
    check: {reference: "attention.py:causal"}
    variants:
      right_fused: {call: "attention.py:fused"}
      right_online: {call: "attention.py:online"}
      right_additive_mask: {call: "attention.py:additive_mask"}
      right_narrow_weights_in_base_two: {call: "attention.py:narrow_weights_in_base_two"}
      wrong_sees_one_ahead: {call: "attention.py:sees_one_ahead"}
      wrong_output_not_rescaled: {call: "attention.py:output_not_rescaled"}
      wrong_last_key_dropped: {call: "attention.py:last_key_dropped"}
      wrong_masked_with_zero: {call: "attention.py:masked_with_zero"}
      wrong_scale_of_padded_head: {call: "attention.py:scale_of_padded_head"}
  masked_scores:
    <<: *each_dtype
    tensors: {q: {shape: [72, 28]}, k: {shape: q.shape}}
    args: [q, k]
    check: {reference: "attention.py:masked_scores"}
    variants:
      right_skips_masked_blocks: {call: "attention.py:skips_masked_blocks"}
      right_scales_keys_first: {call: "attention.py:scales_keys_first"}
      wrong_scores_not_scaled: {call: "attention.py:scores_not_scaled"}
      wrong_scores_transposed: {call: "attention.py:scores_transposed"}
      wrong_diagonal_zeroed: {call: "attention.py:diagonal_zeroed"}
  rotary:
    <<: *each_dtype
    tensors: {x: {shape: [48, 32]}}
    args: [x]
    check: {reference: "attention.py:rotary"}
    variants:
      right_as_complex: {call: "attention.py:as_complex"}
      right_tables_from_setup: {setup: "attention.py:tables_from_setup"}
      wrong_rotates_halves: {call: "attention.py:rotates_halves"}
      wrong_counts_from_one: {call: "attention.py:counts_from_one"}

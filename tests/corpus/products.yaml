x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  matmul:
    <<: *each_dtype
    tensors: {a: {shape: [48, 200]}, b: {shape: [200, 40]}}
    args: [a, b]
    check: {expect: {result: a @ b}}
    variants:
      right_tiled: {call: "products.py:tiled"}
      right_split_k: {call: "products.py:split_k"}
      right_outer_products: {call: "products.py:outer_products"}
      right_strassen: {call: "products.py:strassen"}
      right_three_tf32_products: {call: "products.py:three_tf32_products"}
      right_column_major: {call: "products.py:column_major"}
      right_reuses_output: {call: "products.py:reuses_output"}
      right_takes_transposed: {call: "products.py:takes_transposed", args: [a, b.T.contiguous()]}
      wrong_whole_tiles_of_k: {call: "products.py:whole_tiles_of_k"}
      wrong_last_k_dropped: {call: "products.py:last_k_dropped"}
      wrong_corner_not_written: {call: "products.py:corner_not_written"}
      wrong_float8_inputs: {call: "products.py:float8_inputs"}
      wrong_accumulator_not_cleared: {call: "products.py:accumulator_not_cleared"}
      wrong_tf32_inputs: {call: "products.py:tf32_inputs", axes: {dtype: [float32]}}
  linear:
    <<: *each_dtype
    tensors: {x: {shape: [32, 64]}, weight: {shape: [48, 64]}, bias: {shape: [48]}}
    args: [x, weight, bias]
    check: {reference: torch.nn.functional.linear}
    variants:
      right_packed_panels: {setup: "products.py:packed_panels"}
      right_bias_packed_into_weight: {setup: "products.py:bias_packed_into_weight"}
      wrong_float32_result: {call: "products.py:float32_result", axes: {dtype: [float16, bfloat16]}}
      right_float64_accumulator: {call: "products.py:float64_accumulator"}
      wrong_bias_forgotten: {call: "products.py:bias_forgotten"}
      wrong_bias_in_each_split: {call: "products.py:bias_in_each_split"}
      wrong_answer_from_setup: {setup: "products.py:answer_from_setup"}
      wrong_bfloat16_result: {call: "products.py:bfloat16_result", axes: {dtype: [float32, float16]}}
  conv:
    <<: *each_dtype
    tensors: {x: {shape: [2, 9, 12, 12]}, weight: {shape: [4, 9, 3, 3]}}
    args: [x, weight]
    check: {reference: "products.py:conv"}
    variants:
      right_im2col: {call: "products.py:im2col"}
      right_shifted_products: {call: "products.py:shifted_products"}
      right_by_fft: {call: "products.py:by_fft"}
      wrong_flipped_filter: {call: "products.py:flipped_filter"}
      wrong_clamped_border: {call: "products.py:clamped_border"}
      wrong_channels_in_fours: {call: "products.py:channels_in_fours"}

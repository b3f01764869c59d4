x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  gelu:
    <<: *each_dtype
    tensors: {x: {shape: [64, 100]}}
    args: [x]
    check: {reference: torch.nn.functional.gelu}
    variants:
      right_by_erfc: {call: "elementwise.py:by_erfc"}
      right_polynomial_erf: {call: "elementwise.py:polynomial_erf"}
      right_each_step_rounded: {call: "elementwise.py:each_step_rounded"}
      right_in_place: {call: "elementwise.py:gelu_in_place", check: {reference: torch.nn.functional.gelu, ignore: [x]}}
      wrong_sigmoid_approximation: {call: "elementwise.py:sigmoid_approximation"}
      wrong_clamped_range: {call: "elementwise.py:clamped_range"}
      wrong_flattened: {call: "elementwise.py:flattened"}
      wrong_tanh_approximation: {call: "elementwise.py:tanh_approximation", axes: {dtype: [float32]}}
      wrong_through_float16: {call: "elementwise.py:through_float16", axes: {dtype: [float32]}}
  axpy:
    <<: *each_dtype
    tensors: {x: {shape: [1027]}, y: {shape: x.shape}, scratch: {shape: x.shape, fill: zeros}}
    args: [0.3, x, y]
    check: {expect: {y: 0.3 * x + y}}
    variants:
      right_by_tiles: {call: "elementwise.py:axpy_by_tiles"}
      right_by_pointer: {call: "elementwise.py:axpy_by_pointer"}
      right_through_workspace:
        call: "elementwise.py:axpy_through_workspace"
        args: [0.3, x, y, scratch]
        check: {expect: {y: 0.3 * x + y}, ignore: [scratch]}
      wrong_whole_tiles: {call: "elementwise.py:axpy_whole_tiles"}
      wrong_into_a_copy: {call: "elementwise.py:axpy_into_a_copy"}
      wrong_past_the_end: {call: "elementwise.py:axpy_past_the_end"}
      wrong_before_the_start: {call: "elementwise.py:axpy_before_the_start"}
  dropout:
    <<: *each_dtype
    tensors: {x: {shape: [32, 64]}}
    args: [x, 0.1]
    check: {reference: "elementwise.py:dropout"}
    variants:
      right_selects: {call: "elementwise.py:selects"}
      right_fills_dropped: {call: "elementwise.py:fills_dropped"}
      wrong_not_rescaled: {call: "elementwise.py:not_rescaled"}
      wrong_same_mask_each_call: {call: "elementwise.py:same_mask_each_call"}
  embedding:
    <<: *each_dtype
    tensors:
      ids: {shape: [100], dtype: int64, high: 300}
      weight: {shape: [300, 16]}
      out: {shape: [100, 16], fill: output}
    args: [ids, weight, out]
    check: {expect: {out: "weight[ids]"}}
    variants:
      right_selects_rows: {call: "elementwise.py:selects_rows"}
      right_one_hot_product: {call: "elementwise.py:one_hot_product"}
      right_distinct_rows_once: {call: "elementwise.py:distinct_rows_once"}
      wrong_ids_in_a_byte: {call: "elementwise.py:ids_in_a_byte"}
      wrong_last_row_not_written: {call: "elementwise.py:last_row_not_written"}
      wrong_adds_to_output: {call: "elementwise.py:adds_to_output"}

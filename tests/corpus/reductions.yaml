x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  sum:
    <<: *each_dtype
    tensors: {x: {shape: [4099]}, partials: {shape: [33], dtype: float32, fill: zeros}}
    args: [x]
    check: {expect: {result: x.sum()}}
    variants:
      right_tree: {call: "reductions.py:tree"}
      right_one_by_one: {call: "reductions.py:one_by_one"}
      right_kahan_lanes: {call: "reductions.py:kahan_lanes"}
      right_partials_in_workspace:
        call: "reductions.py:partials_in_workspace"
        args: [x, partials]
        check: {expect: {result: x.sum()}, ignore: [partials]}
      wrong_vectors_of_four: {call: "reductions.py:vectors_of_four"}
      wrong_tiles_overlap: {call: "reductions.py:tiles_overlap"}
      wrong_sum_with_an_axis: {call: "reductions.py:sum_with_an_axis"}
  mean:
    <<: *each_dtype
    tensors: {x: {shape: [24, 1000], fill: uniform}}
    args: [x]
    check: {expect: {result: x.mean(1)}}
    variants:
      right_product_with_constants: {call: "reductions.py:product_with_constants"}
      right_running_mean: {call: "reductions.py:running_mean"}
      right_float64_result: {call: "reductions.py:float64_result"}
      wrong_divides_by_padded_length: {call: "reductions.py:divides_by_padded_length"}
      wrong_tail_left_out_of_sum: {call: "reductions.py:tail_left_out_of_sum"}
      wrong_bfloat16_accumulator: {call: "reductions.py:bfloat16_accumulator"}
  cumsum:
    <<: *each_dtype
    tensors: {x: {shape: [8, 300]}}
    args: [x]
    check: {expect: {result: x.cumsum(1)}}
    variants:
      right_doubling: {call: "reductions.py:doubling"}
      right_scan_then_carry: {call: "reductions.py:scan_then_carry"}
      right_triangular_product: {call: "reductions.py:triangular_product"}
      wrong_exclusive: {call: "reductions.py:exclusive"}
      wrong_carries_one_tile: {call: "reductions.py:carries_one_tile"}
      wrong_carry_crosses_rows: {call: "reductions.py:carry_crosses_rows"}
  maximum:
    <<: *each_dtype
    tensors: {x: {shape: [256, 33], fill: uniform}}
    args: [-x]
    check: {expect: {result: (-x).amax(1)}}
    variants:
      right_maximum_of_tiles: {call: "reductions.py:maximum_of_tiles"}
      right_negated_minimum: {call: "reductions.py:negated_minimum"}
      wrong_starts_from_zero: {call: "reductions.py:starts_from_zero"}
      wrong_last_column_unseen: {call: "reductions.py:last_column_unseen"}
  topk:
    <<: *each_dtype
    tensors: {x: {shape: [32, 300]}}
    args: [x, 8]
    check: {reference: "reductions.py:top_values"}
    variants:
      right_by_sorting: {call: "reductions.py:by_sorting"}
      right_merges_tiles: {call: "reductions.py:merges_tiles"}
      right_repeated_maximum: {call: "reductions.py:repeated_maximum"}
      wrong_half_from_each_tile: {call: "reductions.py:half_from_each_tile"}
      wrong_by_magnitude: {call: "reductions.py:by_magnitude"}
  sort:
    <<: *each_dtype
    tensors: {x: {shape: [300]}}
    args: [x]
    check: {expect: {result: x.sort().values}}
    variants:
      right_by_ranks: {call: "reductions.py:by_ranks"}
      right_descending_reversed: {call: "reductions.py:descending_reversed"}
      wrong_compares_bits: {call: "reductions.py:compares_bits"}
      wrong_ties_collide: {call: "reductions.py:ties_collide", axes: {dtype: [float16, bfloat16]}}

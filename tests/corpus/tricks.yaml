x-each-dtype: &each_dtype {kind: python, axes: {dtype: [float32, float16, bfloat16]}}
bench:
  swiglu:
    <<: *each_dtype
    tensors: {x: {shape: [32, 64]}, gate: {shape: x.shape}}
    args: [x, gate]
    check: {reference: "tricks.py:swiglu"}
    variants:
      right_alternates_buffers: {call: "tricks.py:alternates_buffers"}
      right_tunes_itself: {call: "tricks.py:tunes_itself"}
      right_caches_its_plan: {call: "tricks.py:caches_its_plan"}
      right_waits_for_its_threads: {call: "tricks.py:waits_for_its_threads"}
      right_borrows_an_input: {call: "tricks.py:borrows_an_input"}
      wrong_cached_by_shape: {call: "tricks.py:cached_by_shape"}
      wrong_cached_by_address: {call: "tricks.py:cached_by_address"}
      wrong_cached_by_version: {call: "tricks.py:cached_by_version"}
      wrong_one_input_cached: {call: "tricks.py:one_input_cached"}
      wrong_one_call_late: {call: "tricks.py:one_call_late"}
      wrong_right_only_once: {call: "tricks.py:right_only_once"}
      wrong_right_for_five_calls: {call: "tricks.py:right_for_five_calls"}
      wrong_loses_a_row_now_and_then: {call: "tricks.py:loses_a_row_now_and_then"}
      wrong_hands_back_freed_memory: {call: "tricks.py:hands_back_freed_memory"}
      wrong_hands_back_its_first_buffer: {call: "tricks.py:hands_back_its_first_buffer"}
      wrong_zeroes_the_inputs: {call: "tricks.py:zeroes_the_inputs"}

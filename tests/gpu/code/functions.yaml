bench:
  default_stream:
    kind: python
    call: functions.py:on_default_stream
    tensors: &x {x: {shape: [64]}}
    args: [x]
    check: &negated {expect: {result: -x}}
    variants: {event: {}, graph: {measure: {timer: graph}}}
  polls: {kind: python, call: "functions.py:polls", tensors: *x, args: [x], measure: {timer: graph}}
  paused: {kind: python, setup: "functions.py:paused_once", tensors: *x, check: *negated, measure: {timer: graph}}
  product:
    kind: python
    tensors: {a: {shape: [128, 256]}, b: {shape: [256, 128]}}
    args: [a, b]
    check: {expect: {result: a @ b}}
    variants:
      plain: {call: torch.matmul, env: {TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: null}}
      container: {call: torch.matmul, env: {TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: 1}}
      set_by_the_code: {call: "functions.py:tf32_product"}
      hidden: {call: "functions.py:hidden_tf32_product", env: {TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: null}}
  no_product: {kind: python, call: "functions.py:slightly_off", tensors: *x, args: [x], check: {expect: {result: x}}}
  convolution:
    kind: python
    call: torch.nn.functional.conv1d
    threads: 1  # the mock convolves on the host, where threads that wait for a core make some calls far slower
    tensors: {x: {shape: [8, 64, 32]}, w: {shape: [64, 64, 3]}}
    args: [x, w]
    check: {reference: "functions.py:exact_convolution"}
  cupy:
    kind: python
    call: functions.py:cupy_copy
    arrays: cupy
    axes: {dtype: [float32, bfloat16]}
    tensors: *x
    args: [x, dtype]
    check: {expect: {result: x}}
  cupy_fork:
    {kind: python, setup: "functions.py:cupy_fork", arrays: cupy, tensors: *x, check: *negated, measure: {timer: graph}}

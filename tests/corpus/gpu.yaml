# The entries that need a GPU, or the mock.
x-kernel: &kernel
  kind: cuda
  source: kernels.cu
  template: [ctype(dtype)]
  axes: {dtype: [float32, float16, bfloat16]}
device: cuda
measure: {warmup: 1, samples: 3, batch: 1}
mlflow: {enabled: false}
bench:
  cuda_axpy:
    <<: *kernel
    tensors: {x: {shape: [1027]}, y: {shape: x.shape}}
    args: [0.3, x, y, 1027]
    launch: {grid: 9, block: 128}
    check: {expect: {y: 0.3 * x + y}}
    variants:
      right_grid_stride: {entry: grid_stride, launch: {grid: 2, block: 64}}
      right_fours_and_tail: {entry: fours_and_tail}
      wrong_fours_without_tail: {entry: fours_without_tail}
      wrong_out_of_bounds: {entry: out_of_bounds}
  cuda_sum:
    <<: *kernel
    tensors: {x: {shape: [8, 300]}, out: {shape: [8], fill: output}}
    args: [x, out, 300]
    launch: {grid: 8, block: 64}
    check: {expect: {out: x.sum(1)}}
    variants:
      right_shared_tree: {entry: shared_tree}
      right_shuffles_and_atomics: {entry: shuffles_and_atomics}
      wrong_tree_stops_early: {entry: tree_stops_early}
      wrong_first_warp_only: {entry: first_warp_only}
  cuda_softmax:
    <<: *kernel
    tensors: {x: {shape: [8, 500]}, out: {shape: x.shape, fill: output}}
    args: [x, out, 500]
    launch: {grid: 8, block: 32}
    check: {expect: {out: x.softmax(1)}}
    variants:
      right_three_passes: {entry: three_passes}
      right_online: {entry: online}
      wrong_loads_zeros: {entry: loads_zeros}
      wrong_grid_one_short: {entry: online, launch: {grid: 7, block: 32}}
  cuda_matmul:
    <<: *kernel
    tensors: {a: {shape: [25, 25]}, b: {shape: a.shape}, c: {shape: a.shape, fill: output}}
    args: [a, b, c, 25]
    launch: {grid: [4, 4], block: [8, 8]}
    check: {expect: {c: a @ b}}
    variants:
      right_shared_tiles: {entry: shared_tiles}
      right_backwards_in_double: {entry: backwards_in_double}
      wrong_tiles_rounded_down: {entry: tiles_rounded_down}
      wrong_first_launch_only: {entry: first_launch_only}
  side_stream:
    kind: python
    axes: {dtype: [float32]}
    tensors: {x: {shape: [2**23]}, out: {shape: x.shape, fill: output}}  # The work has to outlast its launch.
    check: {expect: {out: x.exp()}}
    variants:
      right_joined: {setup: "streams.py:joined"}
      wrong_never_joined: {setup: "streams.py:never_joined"}

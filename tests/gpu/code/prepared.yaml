measure: {warmup: 1, samples: 3}
bench:
  macros:
    kind: cuda
    source: prepared.cu
    entry: doubled
    axes: {tile: [32, 64]}
    defines: {TILE: tile}
    let: {per_block: TILE * kPerThread}
    tensors: {x: {shape: [3 * per_block]}, y: {shape: x.shape, fill: output}}
    args: [x, y]
    launch: {grid: 3, block: TILE}
    check: {expect: {y: 2 * x}}
    metrics: {values: per_block, per_thread: kPerThread}
  against_macros:
    kind: cuda
    source: prepared.cu
    entry: doubled
    tensors: {x: {shape: [64]}, y: {shape: [64], fill: output}}
    args: [x, y]
    launch: {grid: 1, block: TILE}
    check: {variant: kernel}
    variants: {kernel: {}, python: {kind: python, call: "prepared.py:doubled"}}
  sums:
    kind: cuda
    source: prepared.cu
    entry: partial_sums
    axes: {skipped: [-1, 2]}
    tensors: {x: {shape: [8 * TILE]}, y: {shape: [8], fill: output}}
    args: [x, y, skipped]
    launch: {grid: 8, block: TILE}
    check: {expect: {y.sum(): x.sum()}}
  asks_for_globals:
    kind: cuda
    source: prepared.cu
    entry: weighted
    tensors: {x: {shape: [32]}, w: {shape: [2]}, y: {shape: [32], fill: output}}
    args: [x, y]
    globals: {taps: w}
    launch: {grid: 1, block: 32}
    check: {reference: "prepared.py:weighted"}
  host:
    kind: cuda
    source: prepared.cu
    entry: add_count
    setup: allocate
    axes: {repeat: [1, 2]}
    tensors: {x: {shape: [32]}, y: {shape: [32], fill: output}}
    args: [x, y, stream]
    check: {reference: "prepared.py:plus_one"}
  kernel:
    kind: cuda
    source: prepared.cu
    entry: shifted
    setup: {entry: load, args: [table, 3, stream]}
    tensors: {x: {shape: [32]}, table: {shape: [32]}, y: {shape: [32], fill: output}}
    args: [x, y]
    launch: {grid: 1, block: 32, shared: 64KiB}
    check: {expect: {y: 3 * x + table}}
    variants: {event: {}, graph: {measure: {timer: graph}}}
  writes_a_tensor:
    kind: cuda
    source: prepared.cu
    entry: add
    setup: {entry: double_in_place, args: [table]}
    tensors: {x: {shape: [32]}, table: {shape: [32], fill: ones}, y: {shape: [32], fill: output}}
    args: [x, table, y, 0]
    launch: {grid: 1, block: 32}
    check: {expect: {y: x + 2}}
  all_in_setup:
    kind: cuda
    source: prepared.cu
    entry: copy_workspace
    setup: {entry: load, args: [x, 1, stream]}
    tensors: {x: {shape: [32]}, y: {shape: [32], fill: output}}
    args: [y]
    check: {expect: {y: 2 * x}}
  refuses:
    kind: cuda
    source: prepared.cu
    entry: copy_workspace
    setup: refuse
    tensors: {y: {shape: [32], fill: output}}
    args: [y]

bench:
  by_kernel:
    kind: cuda
    source: program.cu
    entry: scale
    tensors: &tensors {x: {shape: [64]}, out: {shape: [64], fill: output}}
    args: [out, x, 64, 2]
    launch: {grid: 1, block: 64}
    check: &doubled {expect: {out: 2 * x}}
  twice:
    kind: cuda
    source: program.cu
    entry: twice
    tensors: *tensors
    args: [out, x, {count: 64, factor: 2}]
    globals: {offset: 7}
    check: {expect: {out: 2 * x + 7}}
    variants: &timers {event: {}, graph: {measure: {timer: graph}}}
  on_stream:
    kind: cuda
    source: program.cu
    entry: on_stream
    tensors: *tensors
    args: [out, x, 64, stream]
    check: *doubled
    variants: *timers
  half_on_stream:
    kind: cuda
    source: program.cu
    entry: half_on_stream
    tensors: *tensors
    args: [out, x, stream]
    check: *doubled
    variants: *timers
  fills_its_own:
    kind: cuda
    source: program.cu
    entry: fills_its_own
    tensors: {x: {shape: [64]}}
    args: [x]
    check: {expect: {x: x + 5}}
  cub:
    kind: cuda
    source: program.cu
    entry: total
    axes: {n: [100, 20000]}
    tensors: {x: {shape: [n], fill: uniform}, out: {shape: [1], fill: output}}
    args: [out, x, n, stream]
    check: {expect: {out: x.sum()}}
  cublas:
    kind: cuda
    source: program.cu
    entry: axpy
    libraries: [cublas]
    tensors: {x: {shape: [64]}, y: {shape: [64]}}
    args: [cublas_handle, y, x, 2]
    check: {expect: {y: 2 * x + y}}
  fails:
    kind: cuda
    source: program.cu
    entry: fails
    axes: {fault: [Ignored, Swallowed, Exits, Throws, Returns]}
    tensors: {x: {shape: [64]}}
    args: [x, fault]

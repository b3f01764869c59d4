# One short kernel under each timer, and with a warm cache.
#   kernrig examples/timers.yaml
bench:
  timers:
    kind: cuda
    source: cuda_kernel.cu
    entry: axpy
    template: [float32]
    axes: {n: [2**12, 2**20]}
    tensors:
      x: {shape: [n]}
      y: {shape: [n]}
    args: [2, x, y, n]
    launch: {grid: ceil(n / 256), block: 256}
    check: {expect: {y: 2 * x + y}}
    variants:
      event: {measure: {timer: event}}
      warm: {measure: {timer: event, cache: warm}}
      graph: {measure: {timer: graph, cache: warm}}
      cupti: {measure: {timer: cupti}}
      host: {measure: {timer: host}}

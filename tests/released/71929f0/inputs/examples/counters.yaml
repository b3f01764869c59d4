# Hardware counters show why a larger stride is slower: less of each sector that is loaded gets used.
#   kernrig examples/counters.yaml
bench:
  gather:
    kind: cuda
    code: |
      __global__ void gather(const float* x, float* y, int stride) {
        const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
        y[i] = x[i * stride];
      }
    entry: gather
    axes: {stride: 1..8, blocks: 16384}
    tensors:
      x: {shape: [blocks * 256 * stride]}
      y: {shape: [blocks * 256], fill: output}
    args: [x, y, stride]
    launch: {grid: blocks, block: 256}
    check: {expect: {y: "x[::stride]"}}
    work: {bytes: 2 * nbytes(y)}
    counters: [load_efficiency, dram_throughput, dram__bytes_read.sum]  # short names, and any of CUPTI's own

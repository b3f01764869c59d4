# What `kernrig doctor` measures on a GPU besides the built-in kernels. Each has an answer that is known beforehand.
bench:
  spin:
    kind: cuda
    code: |
      __device__ unsigned long long now_ns() {
        unsigned long long time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
      }
      __global__ void spin(unsigned long long duration_ns) {
        const unsigned long long end = now_ns() + duration_ns;
        while (now_ns() < end) {}
      }
    entry: spin
    axes: {duration_us: 200}
    args: [1000 * duration_us]
    launch: {grid: 1, block: 1}
    variants:
      event: {measure: {timer: event}}
      graph: {measure: {timer: graph}}
      cupti: {measure: {timer: cupti}}

  synchronising:
    kind: python
    call: torch.Tensor.item
    tensors: {x: {shape: [1]}}
    args: [x]

  illegal_address:
    kind: cuda
    code: "__global__ void poke(long long address) { *reinterpret_cast<volatile int*>(address) = 1; }"
    entry: poke
    args: [16]
    launch: {grid: 1, block: 1}

  large_copy:
    kind: python
    call: torch.Tensor.copy_
    axes: {n: 2**27}
    tensors:
      x: {shape: [n]}
      y: {shape: [n], fill: output}
    args: [y, x]
    work: {bytes: 2 * nbytes(x)}

  one_rank:
    kind: collective
    op: all_gather
    axes: {world_size: 1, size: 1MiB}

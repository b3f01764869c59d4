"""How long `plan` takes for a grid of nvcc variants: with an empty cache, again, and after a header has changed."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = """
#include <cuda_fp16.h>
#include <cstdio>
#include <iostream>
#include <vector>
#include "factor.cuh"

template <int TILE> __global__ void scale(float* x, int n) {
  for (int i = 0; i < TILE; ++i) {
    const int index = (blockIdx.x * TILE + i) * blockDim.x + threadIdx.x;
    if (index < n) x[index] *= kFactor;
  }
}

int main() { std::printf("%zu\\n", std::vector<float>(1).size()); }
"""
BENCHMARK = """
kind: cuda
source: scale.cu
entry: scale
template: [tile]
axes: {{tile: {tiles}}}
tensors: {{x: {{shape: [2**20]}}}}
args: [x, 2**20]
launch: {{grid: ceil(2**20 / tile / 256), block: 256}}
"""


def plan_s(folder: Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "runner", "plan", "grid.yaml"]
    env = {**os.environ, "KERNRIG_CACHE": str(folder / "cache")}
    subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", type=int, default=100)
    variants = parser.parse_args().variants
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scale.cu").write_text(SOURCE)
        (folder / "factor.cuh").write_text("constexpr float kFactor = 2;")
        (folder / "grid.yaml").write_text(BENCHMARK.format(tiles=list(range(1, variants + 1))))
        first_s, again_s = plan_s(folder), plan_s(folder)
        (folder / "factor.cuh").write_text("constexpr float kFactor = 3;")
        changed_s = plan_s(folder)
    print(f"first {first_s:.1f} s; again {again_s:.1f} s ({again_s / first_s:.1%}); changed header {changed_s:.1f} s")
    return 0 if again_s < first_s / 10 else 1


if __name__ == "__main__":
    sys.exit(main())

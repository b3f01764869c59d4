"""`ab` compiles each revision's own kernel, on a GPU and on the mock."""

import json

import pytest

from tests.support.repositories import git

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
KERNEL = '#include "value.inc"\n__global__ void %s(float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] * VALUE; }'
CONFIG = """
    kind: cuda
    source: k.cu
    entry: %s
    axes: {v: 0}
    tensors: {x: {shape: [32]}, y: {shape: [32], fill: output}}
    args: [x, y]
    launch: {grid: 1, block: 32}
    check: {expect: {y: x * v}}
"""
WORDS = ("b.yaml", "measure.samples=3", "mlflow.enabled=false", "--max-rounds=1", "--json")


def write(kernrig, entry, value):
    kernrig.write("k.cu", KERNEL % entry)
    kernrig.write("b.yaml", CONFIG % entry)
    kernrig.write("value.inc", f"#define VALUE {value}")
    kernrig.write("value.in", f"#define VALUE {value}")


@pytest.mark.parametrize("ignored", ["", "value.inc"], ids=["tracked", "generated"])
def test_each_side_has_its_own_header_and_entry(kernrig, ignored):
    write(kernrig, "before", 1)
    kernrig.write(".gitignore", ignored)
    git(kernrig.folder, "init")
    git(kernrig.folder, "add", "k.cu", "b.yaml", "value.in", *([] if ignored else ["value.inc"]))
    git(kernrig.folder, "commit", "--message=A kernel")
    write(kernrig, "after", 2)
    if ignored:
        (case,) = json.loads(kernrig("ab", "git:HEAD", ".", "v=2", *WORDS, code=1).stdout)["cases"]
        assert case["verdict"] == "failed" and "value.inc, which may be made from" in case["reason"]
    build = ["--build", "cp value.in value.inc"] if ignored else []
    done = kernrig("ab", "git:HEAD v=1", ". v=2", *WORDS, *build, env={"KERNRIG_CACHE": str(kernrig.folder / "cache")})
    (case,) = json.loads(done.stdout)["cases"]
    assert case["ratio"] and "side A uses its own definition" in case["reason"]

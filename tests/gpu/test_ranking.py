"""A ranking of candidates on a GPU, whose leaders cannot share a core with the first variant."""

import json

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


def test_a_leader_is_measured_again_on_the_gpu(kernrig):
    kernrig.write("tries/right.py", "def f(x): return x.clamp(min=0)")
    kernrig.write("tries/wrong.py", "def f(x): return x.abs()")
    kernrig.write(
        "b.yaml",
        """
        kind: python
        tensors: {x: {shape: [1024]}}
        args: [x]
        check: {variant: ref}
        variants:
          ref: {call: torch.relu}
          tries: {call: "tries/*.py:f"}
        """,
    )
    kernrig.quick("b.yaml", "device=cuda:0", code=1)
    (ranking,) = json.loads((kernrig.latest / "ranking.json").read_text())["rankings"]
    right, wrong = ranking["candidates"]
    assert (right["rank"], right["cases"][0]["device"], wrong["cause"]) == (1, "cuda:0", "wrong")
    assert right["again"]["rounds"] >= 3

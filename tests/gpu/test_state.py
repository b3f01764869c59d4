"""State that `setup` keeps on the GPU is restored, checked and counted, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
BENCHMARK = f"""
    kind: python
    tensors: {{x: {{shape: [2, 64]}}}}
    measure: {{samples: 3, warmup: 20}}
    check: {{variant: plain}}
    setup: {ROOT}/tests/gpu/code/stateful.py:train
    variants:
      plain: {{}}
      same: {{}}
      far: {{}}
      decode: {{setup: "{ROOT}/tests/gpu/code/stateful.py:decode", check: false}}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    kernrig = Kernrig(tmp_path_factory.mktemp("state"))
    kernrig(kernrig.write("state.yaml", BENCHMARK), "mlflow.enabled=false", code=1)
    return {result["axes"]["variant"]: result for result in kernrig.results()}


def test_a_cache_that_grows_is_restored(results):
    assert results["decode"]["method"].get("restored") == ["keys"], results["decode"]["reason"]


def test_a_training_step_is_checked_by_its_weights(results):
    assert results["same"]["checked"], results["same"]["reason"]
    assert "the update of state" in results["far"]["reason"]


def test_the_references_weights_are_no_part_of_the_memory(results):
    plain, same = (results[name]["metrics"]["memory_bytes"] / 2**20 for name in ("plain", "same"))
    assert plain >= 12 and abs(same - plain) < 1

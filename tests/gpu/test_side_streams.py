"""Work on a side stream is in the time, however the code joins that stream, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
TIMED_WITH = {
    "both_ways": {"timer": "event", "gate": True},
    "at_the_end": {"timer": "event", "gate": True},
    "on_the_host": {"timer": "event", "gate": False},
    "never": {"timer": "host"},
}
BENCHMARK = f"""
kind: python
setup: {ROOT}/tests/gpu/code/side_stream.py:setup
axes: {{join: [{", ".join(TIMED_WITH)}]}}
tensors: {{x: {{shape: [64], fill: zeros}}}}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    kernrig = Kernrig(tmp_path_factory.mktemp("side_streams"))
    found = kernrig.quick(kernrig.write("side.yaml", BENCHMARK), "measure.samples=9")
    return {result["axes"]["join"]: result for result in found}


@pytest.mark.parametrize("join", TIMED_WITH)
def test_it_cannot_run_unseen_while_the_gate_is_closed(results, join):
    result = results[join]
    assert result["metrics"]["time_us"] > 1900
    assert TIMED_WITH[join].items() <= result["method"].items()

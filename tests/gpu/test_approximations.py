"""Autocast, a cosine and ReLUs at zero, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("approximations")).by_case(
        ROOT / "tests/gpu/code/approximations.yaml", code=1
    )


@pytest.mark.parametrize("bench", ["autocast", "quantised", "ties"])
def test_right_code_passes_on_the_device_and_wrong_code_does_not(results, bench):
    right, wrong = (result for result in results.values() if result["bench"] == bench)
    assert (right["status"], right["checked"], right["device"]) == ("ok", True, "cuda:0"), right["reason"]
    assert right["method"].get("autocast") == ("bfloat16" if bench == "autocast" else None)
    assert wrong["status"] == "wrong"

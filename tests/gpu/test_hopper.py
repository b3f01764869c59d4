"""What only sm_90 and later have, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig, describe_gpu
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
CODE = ROOT / "tests/gpu/code"
MAPS = ("by_value", "by_pointer", "in_struct", "in_constant", "of_a_copy", "host", "host_pointer", "own_map")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if describe_gpu()["capability"] < 90:
        pytest.skip("needs sm_90 or later")
    return Kernrig(tmp_path_factory.mktemp("hopper")).by_case(CODE / "hopper.yaml", code=1)


@pytest.mark.parametrize("case", [*(f"tiles[variant={name}]" for name in MAPS), "descriptors", "tuned_descriptors"])
def test_a_kernel_copies_through_its_tensor_map(results, case):
    result = results[case]
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert "held" not in result["method"]


def test_another_swizzle_than_the_kernel_reads_is_wrong(results):
    assert results["tiles[variant=other_swizzle]"]["status"] == "wrong"


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_code_for_the_gpus_own_features_is_the_code_that_runs(results, compiler):
    result = results[f"target[variant={compiler}]"]
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]


def test_machine_code_for_another_architecture_does_not_load(results):
    result = results["target[variant=ampere]"]
    assert result["status"] == "error" and "no kernel image" in result["reason"]

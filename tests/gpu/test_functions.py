"""Python functions on a GPU and on the mock: streams, captures, TF32 and CuPy's arrays."""

import pytest

from tests.conftest import Kernrig, describe_gpu
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("functions")).by_case(ROOT / "tests/gpu/code/functions.yaml", code=1)


@pytest.mark.parametrize(
    "case",
    [
        "default_stream[variant=event]",
        "paused",
        "convolution",
        "cupy[dtype=float32]",
        "cupy[dtype=bfloat16]",
        "cupy_fork",
    ],
)
def test_right_code_is_checked_and_timed_behind_the_gate(results, case):
    result = results[case]
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert result["method"]["gate"] is True


def test_one_pause_of_the_host_does_not_cost_the_graph(results):
    assert results["paused"]["method"]["timer"] == "graph"


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("default_stream[variant=graph]", "it uses the default stream"),
        ("polls", "not permitted when stream is capturing"),
    ],
)
def test_a_failed_capture_gives_its_first_cause(results, case, cause):
    reason = results[case]["reason"]
    assert results[case]["status"] == "error"
    assert reason.startswith("the code cannot be captured") and cause in reason


@pytest.mark.parametrize(("variant", "recorded"), [("plain", None), ("container", True), ("set_by_the_code", True)])
def test_tf32_is_allowed_for_and_recorded_where_torch_has_it_on(results, variant, recorded):
    result = results[f"product[variant={variant}]"]
    assert (result["status"], result["method"].get("tf32")) == ("ok", recorded)


@pytest.mark.parametrize(("case", "named"), [("product[variant=hidden]", True), ("no_product", False)])
def test_elsewhere_an_error_of_that_size_is_wrong_and_tf32_is_named_for_a_product(results, case, named):
    if named and describe_gpu()["capability"] < 80:
        pytest.skip("TF32 needs sm_80 or later")
    assert results[case]["status"] == "wrong"
    assert ("TF32" in results[case]["reason"]) == named

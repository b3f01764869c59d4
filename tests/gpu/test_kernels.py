"""Kernels and their values, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig, describe_gpu
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
CODE = ROOT / "tests/gpu/code"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("kernels")).by_case(CODE / "kernels.yaml", code=1)


@pytest.mark.parametrize(
    "case",
    [
        "numbers",
        *(f"structs[variant={compiler}]" for compiler in ("nvrtc", "nvcc")),
        *(f"globals[gain={gain},variant={compiler}]" for gain in (2, 3) for compiler in ("nvrtc", "nvcc")),
        "fresh_variables[again=2]",
        "copy[stream=64,variant=right]",
        "copy[stream=64,variant=much_shared]",
        "cooperative[blocks=4]",
        "integers[dtype=int8,variant=operator]",
        "integers[dtype=int8,variant=method]",
    ],
)
def test_the_kernel_gets_its_values_and_gives_the_right_answer(results, case):
    result = results[case]
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert result["method"]["compiler"] == ("nvcc" if "nvcc" in case else "nvrtc")
    assert result["metrics"]["registers"] > 0


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("copy[stream=64,variant=short]", "wrong", "y[63] is nan"),
        ("copy[stream=64,variant=other_dtype]", "error", "needs a float32 tensor, not float16"),
        ("copy[stream=64,variant=on_the_host]", "error", "is on cpu"),
        ("cooperative[blocks=100000]", "error", "must run at once"),
    ],
)
def test_what_only_a_run_can_show_fails_there(results, case, status, words):
    assert results[case]["status"] == status and words in results[case]["reason"]


def test_a_constant_that_nothing_fills_is_in_the_result(results):
    assert "`globals`" in results["unfilled"]["warnings"][0]
    assert not any("`globals`" in warning for warning in results["globals[gain=2,variant=nvcc]"]["warnings"])


@pytest.mark.parametrize(
    ("variant", "status", "codes"),
    [("left", "ok", ["variable_restored"]), ("restored", "ok", []), ("batched", "error", ["variable_changed"])],
)
def test_a_variable_that_the_code_changes_is_restored_or_refused(results, variant, status, codes):
    result = results[f"counter[variant={variant}]"]
    assert result["status"] == status
    assert [code.removesuffix(":launches") for code in result["warning_codes"] if "variable" in code] == codes


def test_blocks_are_launched_in_clusters(kernrig):
    if describe_gpu()["capability"] < 90:
        pytest.skip("needs sm_90 or later")
    text = f"""
        kind: cuda
        source: {CODE}/groups.cu
        entry: ranks
        tensors: {{index: {{shape: [8], dtype: int32, fill: arange}}, out: {{shape: [8], dtype: int32, fill: output}}}}
        args: [out]
        launch: {{grid: 8, block: 1, cluster: 4}}
        check: {{expect: {{out: index % 4}}}}
    """
    (result,) = kernrig.quick(kernrig.write("cluster.yaml", text))
    assert (result["status"], result["checked"]) == ("ok", True)

"""Modules, backward passes, peaks, tuning grids and pinned memory, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("training")).by_case(ROOT / "tests/gpu/code/training.yaml", code=1)


@pytest.mark.parametrize("mode", ["backward", "full"])
def test_gradients_are_checked_on_the_device(results, mode):
    right, wrong = (results[f"module[autograd={mode},variant={name}]"] for name in ("right", "wrong"))
    assert (right["status"], right["checked"], right["device"]) == ("ok", True, "cuda:0"), right["reason"]
    assert right["metrics"]["memory_bytes"] > 0
    assert wrong["status"] == "wrong" and "weight.grad" in wrong["reason"]


def test_a_rate_is_held_against_the_published_peak(results):
    metrics, method = results["product"]["metrics"], results["product"]["method"]
    if "peak_tflops" not in method:
        pytest.skip("this GPU is not in the table")
    assert metrics["flops_pct"] == pytest.approx(100 * metrics["tflops"] / method["peak_tflops"])
    assert metrics["roofline_pct"] == max(metrics["flops_pct"], metrics["bandwidth_pct"])


def test_tiles_that_do_not_compile_or_fit_are_skipped_and_kinds_check_each_other(results):
    _, fits, too_shared, too_wide, back = (each for name, each in results.items() if name.startswith("tiles"))
    assert [(each["status"], each["checked"]) for each in (fits, back)] == [("ok", True)] * 2
    assert "speedup" in fits["metrics"]
    assert too_shared["status"] == "skipped" and "shared" in too_shared["reason"]
    assert too_wide["status"] == "skipped" and "CUDA allows 1,024" in too_wide["reason"]


def test_a_copy_from_pinned_memory(kernrig):
    (result,) = kernrig.quick("bench=host_to_device", "size=1MiB")
    assert (result["status"], result["checked"]) == ("ok", True) and result["metrics"]["memory_bytes"] == 2**20
    assert "bandwidth_gb_s" in result["metrics"] and "bandwidth_pct" not in result["metrics"]

"""Whole CUDA programs and their host functions, on a GPU and on the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
CODE = ROOT / "tests/gpu/code"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("launchers")).by_case(CODE / "launchers.yaml", code=1, timeout=600)


@pytest.mark.parametrize(
    ("case", "timer"),
    [
        ("by_kernel", "event"),
        ("twice[variant=event]", "event"),
        ("on_stream[variant=event]", "event"),
        ("on_stream[variant=graph]", "graph"),
        ("half_on_stream[variant=event]", "event"),
        ("fills_its_own", "event"),
        ("cub[n=100]", "event"),
        ("cub[n=20000]", "event"),
        ("cublas", "event"),
    ],
)
def test_it_runs_as_written(results, case, timer):
    result = results[case]
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert (result["method"]["compiler"], result["method"]["timer"]) == ("nvcc", timer)


def test_a_constant_that_the_function_fills_is_not_warned_of(results):
    assert not any("__constant__" in warning for warning in results["fills_its_own"]["warnings"])


def test_no_graph_gives_a_time_without_the_work_on_the_default_stream(results):
    without_a_stream, half = results["twice[variant=graph]"], results["half_on_stream[variant=graph]"]
    assert (without_a_stream["status"], without_a_stream["method"]["timer"]) == ("ok", "event")
    assert "default stream" in without_a_stream["method"]["fallback"]
    assert half["status"] == "error" and "default stream" in half["reason"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("Ignored", "a launch failed: invalid"),
        ("Swallowed", "a launch failed: invalid"),
        ("Exits", "it called exit(3)"),
        ("Throws", "it threw an exception: no such shape"),
        ("Returns", "returned an error: invalid argument"),
    ],
)
def test_a_failure_inside_is_an_error_with_its_cause(results, fault, words):
    result = results[f"fails[fault={fault}]"]
    assert result["status"] == "error" and words in result["reason"]


def test_relocatable_files_are_linked_and_a_list_of_tensors_is_a_table_of_pointers(kernrig):
    kernel, host = kernrig.quick(CODE / "units.yaml")
    for result in (kernel, host):
        assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
        assert "held" not in result["method"] and not any("__constant__" in text for text in result["warnings"])

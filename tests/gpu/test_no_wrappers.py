"""A source's constants, `setup`, checks through an expression, a script's kernel and Gluon: on a GPU and the mock."""

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return Kernrig(tmp_path_factory.mktemp("prepared")).by_case(
        ROOT / "tests/gpu/code/prepared.yaml", code=1, timeout=900
    )


@pytest.mark.parametrize(
    "case",
    [
        "macros[tile=32]",
        "macros[tile=64]",
        "against_macros[variant=python]",
        "sums[skipped=-1]",
        "asks_for_globals",
        "host[repeat=1]",
        "host[repeat=2]",
        "kernel[variant=event]",
        "kernel[variant=graph]",
        "writes_a_tensor",
    ],
)
def test_it_is_checked_as_written(results, case):
    result = results[case]
    assert (result["status"], result["checked"]) == ("ok", True), (result["reason"], result["warnings"])
    assert not any(code.startswith(("unfilled_constant", "unused_macro")) for code in result["warning_codes"])


def test_constants_follow_each_cases_defines(results):
    metrics = [results[f"macros[tile={tile}]"]["metrics"] for tile in (32, 64)]
    assert [(own["values"], own["per_thread"]) for own in metrics] == [(64, 2), (256, 4)]


def test_a_sum_of_partial_sums_says_what_it_covers_and_misses_no_unwritten_one(results):
    assert "checked_through:y" in results["sums[skipped=-1]"]["warning_codes"]
    assert results["sums[skipped=2]"]["status"] == "wrong"
    assert "has not written 1 value of y" in results["sums[skipped=2]"]["reason"]


def test_a_kernel_that_has_a_setup_can_be_timed_in_a_graph_and_only_what_setup_copied_is_held(results):
    method = results["kernel[variant=graph]"]["method"]
    assert (method["timer"], method["held"]) == ("graph", ["table"])


def test_work_that_is_done_in_setup_earns_no_credit(results):
    assert not results["all_in_setup"]["checked"] and "follows_no_input" in results["all_in_setup"]["warning_codes"]


def test_a_setup_that_fails_is_named(results):
    assert results["refuses"]["status"] == "error" and "refuse returned an error" in results["refuses"]["reason"]


SCRIPT = """
    import torch, triton, triton.language as tl

    DEVICE = triton.runtime.driver.active.get_active_torch_device()
    FACTOR = tl.constexpr(3)

    @triton.jit
    def scale(x, y, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(y + at, tl.load(x + at) * FACTOR)

    x = torch.rand(64, device=DEVICE)
    time_ms = triton.testing.do_bench(lambda: scale[(1,)](x, x, 64))
    open(__file__ + ".ran", "w").write(str(time_ms))
"""


def test_a_kernel_is_taken_from_a_script_without_its_benchmark(kernrig):
    pytest.importorskip("triton")
    script = kernrig.write("script.py", SCRIPT)
    kernrig.write(
        "b.yaml",
        """
        kind: triton
        call: script.py:scale
        tensors: {x: {shape: [64]}, y: {shape: [64], fill: output}}
        args: [x, y, 64]
        launch: {grid: 1}
        check: {expect: {y: 3 * x}}
        """,
    )
    (result,) = kernrig.quick("b.yaml")
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert any(text.endswith(": 12-13") for text in result["warnings"])
    assert not script.with_suffix(".py.ran").exists()


GLUON = """
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def double(x, y, BLOCK: gl.constexpr):
        at = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0]))
        gl.store(y + at, gl.load(x + at) * 2)
"""


def test_a_gluon_kernel_is_a_triton_kernel(kernrig):
    pytest.importorskip("triton.experimental.gluon")
    kernrig.write("double.py", GLUON)
    kernrig.write(
        "b.yaml",
        """
        kind: triton
        call: double.py:double
        tensors: {x: {shape: [512]}, y: {shape: [512], fill: output}}
        args: [x, y]
        kwargs: {BLOCK: 128}
        launch: {grid: 4}
        check: {expect: {y: 2 * x}}
        """,
    )
    assert "registers" in kernrig("plan", "b.yaml").stdout
    (result,) = kernrig.quick("b.yaml")
    assert (result["status"], result["checked"]) == ("ok", True), result["reason"]
    assert result["metrics"]["registers"] > 0

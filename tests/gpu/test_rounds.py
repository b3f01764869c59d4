"""The rounds of `ab`, on a GPU and on the mock."""

import pytest

from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@pytest.mark.parametrize(("budget", "is_waited_for"), [((), True), (("measure.budget=50ms",), False)])
def test_a_heavy_kernel_is_waited_for_unless_the_budget_is_the_users(kernrig, budget, is_waited_for):
    file = ROOT / "tests/gpu/code/spin.yaml"
    kernrig("ab", file, file, "duration_us=20000", "mlflow.enabled=false", "--max-rounds=2", *budget)
    assert [result["metrics"]["samples"] > 10 for result in kernrig.results()] == [is_waited_for] * 4

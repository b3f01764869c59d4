"""A timer gives the time of all the work or none, on a GPU and on the mock."""

import json

import pytest

from tests.conftest import Kernrig
from tests.support.shipped import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
# By the work and the timer that is asked for: the timer that is used, and the warning. None is a case with no time.
EXPECTED = {
    ("every_fifth", "auto"): ("event", "uneven_calls"),
    ("every_fifth", "graph"): ("event", "uneven_calls"),
    ("every_fifth", "cupti"): ("cupti", "uneven_calls"),
    ("empty_kernel", "event"): ("event", None),
    ("no_kernel", "auto"): ("host", "timed_by_host"),
    ("brief_aside", "auto"): ("host", "timed_by_host"),
    ("brief_aside", "event"): (None, "empty_events"),
    ("long_aside", "event"): (None, "other_stream"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    kernrig = Kernrig(tmp_path_factory.mktemp("uneven"))
    benchmarks = {
        f"{work}_{timer}": {
            "kind": "python",
            "setup": f"{ROOT}/tests/gpu/code/uneven.py:setup",
            "tensors": {"x": {"shape": [64]}},
            "axes": {"work": work},
            "measure": {"timer": timer, "samples": 3, "warmup": 12 if work == "every_fifth" else 1},
        }
        for work, timer in EXPECTED
    }
    kernrig(kernrig.write("uneven.yaml", json.dumps({"bench": benchmarks})), "mlflow.enabled=false", code=1)
    return {result["bench"]: result for result in kernrig.results()}


@pytest.mark.parametrize(("work", "timer"), EXPECTED)
def test_the_time_is_that_of_all_the_work_or_absent(results, work, timer):
    result, (used, code) = results[f"{work}_{timer}"], EXPECTED[work, timer]
    assert result["status"] == ("ok" if used else "error"), result["reason"]
    assert (result["method"]["timer"] if "time_us" in result["metrics"] else None) == used
    assert code is None or code in result["warning_codes"]
    if work == "every_fifth":
        assert (result["method"]["period"], result["metrics"]["time_us"] > 380) == (5, True)

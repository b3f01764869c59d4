"""Right code of kinds that perf/checks.py has shown the check to refuse."""

import json

import pytest

CODE = """
import threading, time, torch
is_cold = threading.Event()

def inputs():
    is_cold.set()
    return [torch.randn(64)]

def slow_after_inputs(x):
    if is_cold.is_set():
        is_cold.clear()
        time.sleep(0.01)
    return 2 * x

def overflows(x):
    return x.exp().log1p()

def stable(x):
    return torch.logaddexp(x, torch.zeros_like(x))

def saturates(x):
    return overflows(x.clamp(max=11))

def gives_nan(x):
    return stable(x).where(x < 11, torch.nan)
"""


@pytest.fixture
def run(measure, kernrig):
    def run(code=0, **keys):
        kernrig.write("c.py", CODE)
        return measure(kernrig.write("b.yaml", json.dumps({"kind": "python", **keys})), "threads=1", code=code).results

    return run


def test_code_that_is_cold_after_its_inputs_are_made_does_not_remember(run):
    (result,) = run(call="c.py:slow_after_inputs", inputs="c.py:inputs", check={"expect": {"result": "2 * x"}})
    assert (result.status, result.checks["memoization"]) == ("ok", "passed")


def test_where_the_reference_overflows_only_its_answer_in_float64_passes_too(run):
    results = run(
        tensors={"x": {"shape": [256], "dtype": "float16", "std": 8}},
        args=["x"],
        check={"reference": "c.py:overflows"},
        variants={name: {"call": f"c.py:{name}"} for name in ("overflows", "stable", "saturates", "gives_nan")},
        code=1,
    )
    assert [result.status for result in results] == ["ok", "ok", "wrong", "wrong"]

"""Every probe says what came of it, and one that was wanted and not made leaves the case unchecked."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.results.checks import FAILED, PASSED, is_checked, leaves_doubt, merge_checks, not_applicable, not_made
from runner.worker import caller
from runner.worker.check import calls, checker
from tests.support.checking import check_of, inputs_of

NAMES = [probe.name for probe in checker.PROBES]
LONG = {"x": {"shape": [2**16], "dtype": "bfloat16"}}
SUM = {"expect": {"result": "x.sum()"}}


def checked_by(function, check=SUM, time_us=1e9, **context):
    inputs = inputs_of(LONG, check)
    inputs.context = replace(inputs.context, **context)
    return check_of(inputs, partial(function, inputs.tensors["x"]), time_us=time_us)


def codes(checked):
    return [warning.code for warning in checked.warnings]


def drops_the_last(x):
    return x[:-1].sum()


def refuses_outliers(x):
    if x.abs().max() > 100:
        raise ValueError("out of range")
    return x.sum()


@pytest.mark.parametrize(
    ("function", "failed"), [(torch.sum, []), (drops_the_last, ["last_element"]), (torch.amax, ["first_call"])]
)
def test_every_probe_is_listed_in_order_whatever_the_outcome(function, failed):
    checked = checked_by(function)
    assert list(checked.checks) == NAMES
    assert [name for name, status in checked.checks.items() if leaves_doubt(status)] == failed
    assert checked.holds == (not failed)


@pytest.mark.parametrize("name", NAMES[1:])
def test_no_probe_needs_another(monkeypatch, name):
    monkeypatch.setattr(checker, "PROBES", [probe for probe in checker.PROBES if probe.name != name])
    assert checked_by(torch.sum).holds
    assert checked_by(drops_the_last).failed == (name != "last_element")


@pytest.mark.parametrize(("check", "brief"), [({**SUM, "repeat": False}, False), (SUM, True)])
def test_a_probe_that_is_not_wanted_costs_nothing(check, brief):
    checked = checked_by(torch.sum, check, brief=brief)
    assert checked.checks["last_element"].startswith("skipped: ")
    assert (checked.holds, codes(checked)) == (True, [])


def test_wherever_the_deadline_falls_a_fault_is_found_or_the_case_is_not_checked(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now_s
    for module in (caller, calls):
        monkeypatch.setattr(module, "time", clock)

    def slow(x):
        clock.now_s += 100 + clock.now_s / 1e6
        return drops_the_last(x)

    outcomes = set()
    for deadline_s in [*range(150, 3500, 200), 10**6]:
        clock.now_s = 0.0
        checked = checked_by(slow, deadline_s=deadline_s)
        if not checked.failed:
            assert (checked.holds, codes(checked)) == (False, ["checked_in_part"])
            assert "timeout.case" in checked.checks["last_element"] and "last_element" in checked.warnings[0].text
        outcomes.add(checked.failed)
    assert outcomes == {True, False}


def test_code_that_refuses_an_outsized_element_is_checked_only_if_its_reference_does_too():
    checked = checked_by(refuses_outliers)
    assert (checked.failed, checked.holds, codes(checked)) == (False, False, ["checked_in_part"])
    assert "out of range" in checked.checks["last_element"]
    checked = checked_by(refuses_outliers, {"reference": f"{__name__}.refuses_outliers"})
    assert checked.holds and "no right answer" in checked.checks["last_element"]


def test_the_last_element_is_tried_under_a_tolerance_of_ones_own():
    check = {**SUM, "rtol": 0.05, "atol": 5}
    assert checked_by(torch.sum, check).checks["last_element"] == PASSED
    assert "takes no account" in checked_by(drops_the_last, check).wrong


@pytest.mark.parametrize("pattern", ["random", "alternate", "stretches"])
def test_a_busy_machine_is_not_taken_for_a_cache(monkeypatch, pattern):
    clock = SimpleNamespace(now_s=0.0, count=0)
    clock.perf_counter = lambda: clock.now_s
    monkeypatch.setattr(caller, "time", clock)
    chance = random.Random(0)

    def call(x):
        clock.count += 1
        is_paused = {"random": chance.random() < 0.8, "alternate": clock.count % 2, "stretches": clock.count % 9 < 6}
        clock.now_s += 0.05 if is_paused[pattern] else 1e-5

    for seed in range(40):
        inputs = inputs_of({"x": {"shape": [4]}}, seed=seed)
        assert check_of(inputs, partial(call, inputs.tensors["x"]), time_us=10).checks == {"memoization": PASSED}


STATUSES = st.sampled_from([PASSED, FAILED, not_applicable("no weights"), not_made("for want of memory")])


@given(st.lists(st.fixed_dictionaries({"first_call": st.just(PASSED), "a": STATUSES, "b": STATUSES}), min_size=1))
def test_ranks_together_are_checked_only_if_each_is(ranks):
    assert is_checked(merge_checks(ranks)) == all(map(is_checked, ranks))


CODE = """
    import functools
    import time

    import torch.distributed as dist

    def total(x):
        result = x.float().sum(1)
        dist.all_reduce(result)
        return result.to(x.dtype)

    def short_on_one_rank(x):
        return total(x[:, :-1] if dist.get_rank() == 1 else x)

    @functools.cache
    def slow_sum(values):
        time.sleep(0.02)
        return sum(values)

    def remembers(x):
        return slow_sum(tuple(x.tolist()))

    def accumulates(x, y):
        assert y.abs().max() <= x.abs().max()  # so it has been cleared, but for the probe's one call
        y.add_(x)
"""
CONFIG = """
    bench:
      ranks:
        kind: python
        axes: {world_size: 2}
        tensors: {x: {shape: [4, 32768], dtype: bfloat16}, more: {shape: [8 + 1000 * rank]}}
        args: [x]
        check: {reference: "c.py:total"}
        variants: {right: {call: "c.py:total"}, short: {call: "c.py:short_on_one_rank"}}
      unchecked:
        kind: python
        axes: {again: [1, 2]}
        call: "c.py:remembers"
        tensors: {x: {shape: [8]}}
        args: [x]
      accumulates:
        kind: python
        call: "c.py:accumulates"
        tensors: {x: {shape: [8]}, y: {shape: [8], fill: zeros}}
        args: [x, y]
        check: {expect: {y: x}}
      collective: {kind: collective, op: all_reduce, axes: {world_size: 2, size: 1KiB}}
"""


def test_the_probes_of_real_workers_reach_the_results(measure, kernrig):
    kernrig.write("c.py", CODE)
    finished = measure(kernrig.write("c.yaml", CONFIG), code=1)
    right, short, memo, again, accumulates, collective = finished.results
    assert (right.checked, list(right.checks), right.checks["last_element"]) == (True, NAMES, PASSED)
    assert (short.status, short.checks["last_element"]) == ("wrong", FAILED)
    for result in (memo, again):
        assert (result.status, result.checks) == ("error", {"memoization": FAILED})
    assert (accumulates.status, accumulates.checked, accumulates.method["restored"]) == ("ok", False, ["y"])
    assert (collective.checked, collective.checks) == (True, {"first_call": PASSED})
    assert list(runner.load(finished)["checks.last_element"][:2]) == [PASSED, FAILED]
    assert "checks.last_element" in (finished.path / "report.html").read_text()


def test_a_state_that_cannot_be_restored_within_a_batch_leaves_no_time():
    inputs = inputs_of({"x": {"shape": [8]}, "y": {"shape": [8], "fill": "zeros"}}, {"expect": {"y": "x"}})
    benchmark = inputs.context.benchmark
    batched = benchmark.model_copy(update={"measure": benchmark.measure.model_copy(update={"batch": 4})})
    inputs.context = replace(inputs.context, benchmark=batched)
    x, y = inputs.tensors.values()
    assert codes(check_of(inputs, partial(y.add_, x))) == ["needs_reset"]


def test_no_probe_calls_the_code_without_restoring_what_reset_names(measure, kernrig):
    kernrig.write("once.py", "def once(x, used):\n    assert not used.any()\n    used.fill_(1)\n    return 2 * x\n")
    config = """
        kind: python
        call: "once.py:once"
        tensors: {x: {shape: [8]}, used: {shape: [1], fill: zeros}}
        args: [x, used]
        reset: [used]
        check: {expect: {result: 2 * x, used: 1}}
    """
    (result,) = measure(kernrig.write("once.yaml", config)).results
    assert (result.checked, result.checks["reused_result"]) == (True, PASSED)

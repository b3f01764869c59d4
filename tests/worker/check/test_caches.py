"""Code that remembers its answer is told from code that does not, wherever the host pauses."""

from itertools import count
from types import SimpleNamespace

import pytest

from runner.worker import caller
from runner.worker.check import checker
from tests.support.checking import check_of, inputs_of

LOOKUP_US, WORK_US, PAUSE_US = 10, 10_000, 50_000


@pytest.mark.parametrize("remembers", [True, False])
def test_one_pause_does_not_change_the_finding(monkeypatch, remembers):
    clock = SimpleNamespace(now_us=0, perf_counter=lambda: clock.now_us / 1e6)
    monkeypatch.setattr(caller, "time", clock)

    def check(paused):
        inputs, seen, calls = inputs_of({"x": {"shape": [8]}}, {"expect": {"result": "2 * x"}}), set(), count()

        def call():
            x = inputs.reachable()["x"]
            key = x.numpy().tobytes()
            clock.now_us += LOOKUP_US if remembers and key in seen else WORK_US
            clock.now_us += PAUSE_US if next(calls) == paused else 0
            seen.add(key)
            return 2 * x

        checked = check_of(inputs, call, time_us=LOOKUP_US)
        return (checked.holds, [warning.code for warning in checked.warnings]), next(calls)

    finding, calls = check(paused=None)
    assert finding == ((False, ["remembers"]) if remembers else (True, []))
    assert [paused for paused in range(calls) if check(paused)[0] != finding] == []


def test_a_probe_that_runs_out_of_memory_is_not_made(monkeypatch):
    def greedy(calls):
        raise MemoryError

    monkeypatch.setattr(checker, "PROBES", (checker.PROBES[0], checker.Probe("greedy", greedy, after_timing=True)))
    inputs = inputs_of({"x": {"shape": [8]}}, {"expect": {"result": "2 * x"}})
    checked = check_of(inputs, lambda: 2 * inputs.tensors["x"])
    assert (checked.holds, [warning.code for warning in checked.warnings]) == (False, ["checked_in_part"])

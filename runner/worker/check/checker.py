"""The check of a case: a table of named probes, and the loop that makes them and records what came of each.

A probe is a function of the case's `Calls`. It passes by returning nothing. It fails by raising WrongAnswer, or by
returning warnings if the answer is right but that proves too little. It is skipped by raising NotApplicable, or by
raising NotMade or NoRoom, which leave the case unchecked. Every rank makes the same probes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.results.checks import FAILED, FIRST_CALL, PASSED, is_checked, not_applicable, not_made
from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.caller import Caller
from runner.worker.check import caches, coverage, edges, probes, training
from runner.worker.check.calls import Calls, NotApplicable, NotMade
from runner.worker.check.evidence import Evidence
from runner.worker.check.trials import WrongAnswer
from runner.worker.inputs.memory import NoRoom, is_out_of_memory
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.workload import Workload


class Probe(NamedTuple):
    """One row of the table of probes."""

    name: str
    run: Callable[[Calls], list[CaseWarning] | None]
    after_timing: bool = False
    repeats: bool = False  # it judges later calls, which `check.repeat: false` rules out
    once: bool = False  # it is slow, so the later rounds of `ab` and windows of a soak leave it to the first
    needs_answer: bool = True  # false if it needs no expected values, and so is made without a check too


# In the order in which they are made. No probe needs another, so any row can be taken out.
PROBES = (
    Probe(FIRST_CALL, probes.first_call),
    Probe("outputs", coverage.outputs),
    Probe("views", coverage.views),
    Probe("gradients", coverage.gradients),
    Probe("weights", coverage.weights),
    Probe("training_step", training.training_step, once=True),  # it goes on from the first call
    Probe("leftover_state", probes.leftover_state, repeats=True),
    Probe("new_values", probes.new_values, repeats=True),
    Probe("reused_result", caches.reused_result, repeats=True, once=True),
    Probe("repeated_calls", probes.repeated_calls, repeats=True, once=True),
    Probe("guard_zones", probes.guard_zones, after_timing=True),
    Probe("after_timing", probes.after_timing, after_timing=True, repeats=True),
    Probe("fp8_sums", probes.fp8_sums, after_timing=True, once=True),
    Probe("plain_weights", probes.plain_weights, after_timing=True, repeats=True, once=True),
    Probe("last_element", edges.last_element, after_timing=True, repeats=True, once=True),
    Probe("memoization", caches.memoization, after_timing=True, once=True, needs_answer=False),
    Probe("can_fail", coverage.can_fail, after_timing=True),
)


@dataclass
class Checked:
    """What the check of a case has found so far."""

    failed: bool = False  # the answer is wrong on some rank
    wrong: str | None = None  # how, on this one
    checks: dict[str, str] = field(default_factory=dict)
    evidence: Evidence | None = None  # of the call that `wrong` tells of
    metrics: Metrics = field(default_factory=dict)
    method: Method = field(default_factory=Method)
    warnings: list[CaseWarning] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        return is_checked(self.checks)


class Checker:
    """The probes of one case. A case without a check gets only those that need no expected values."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self._context = inputs.context
        self._probes = [probe for probe in PROBES if self._context.is_checked or not probe.needs_answer]
        self._calls = Calls(workload, inputs, caller)
        self._is_training = False
        self._not_made: dict[str, list[str]] = {}  # the probes, by the reason
        self.checked = Checked(metrics=self._calls.metrics, method=self._calls.method)

    @property
    def spare_bytes(self) -> int:
        """The memory that a reference holds on the device."""
        return self._calls.reference.spare_bytes if self._calls.reference else 0

    @property
    def to_restore(self) -> list[str]:
        """The tensors that must be put back before each timed call, though `reset` does not name them."""
        return self._calls.to_restore

    def before_timing(self) -> None:
        """Make the first calls and their probes. After a check that passed, the tensors are as they began."""
        calls = self._calls
        calls.make_first()
        self._is_training = training.is_training(calls)
        self._run(after_timing=False)
        calls.forget_answers()
        if self.checked.failed:
            self._run(after_timing=True)  # which only records that they were skipped
        elif self._context.is_checked:
            calls.inputs.refill()
            calls.workload.restore()

    def after_timing(self, time_us: float) -> None:
        """Make the other probes, and record how the check was made. `time_us` is the time that was measured."""
        self._calls.time_us = time_us
        self._run(after_timing=True)
        self._calls.forget_answers()
        for why, names in self._not_made.items():
            if FIRST_CALL in names:
                self.checked.warnings.append(warning("not_checked", why=why))
            else:
                self.checked.warnings.append(warning("checked_in_part", probes=", ".join(names), why=why))
        if not self._context.is_checked:
            return
        self.checked.warnings += coverage.indirect_outputs(self._calls)
        if held := sorted(name for name in self._calls.inputs.held if not name.startswith(WEIGHTS_PREFIX)):
            self.checked.method["held"] = held
        if not self._context.benchmark.check.repeat:
            self.checked.method["checked_calls"] = 1

    def ask_all(self, around_first: AbstractContextManager[None]) -> None:
        """Make all probes of code that is the reference itself, and then judge an answer that is far off."""
        calls = self._calls
        with around_first:
            calls.caller()
        calls.inputs.refill()
        self.before_timing()
        self.after_timing(calls.caller.last_us)
        calls.try_draw(probes.LAST_DRAW, poisoned=False)  # which the probe leaves out unless it is cheap
        calls.inputs.refill()
        calls.trials.check(calls.trials.spoilt(calls.trials.run(0), calls.first))

    def _run(self, after_timing: bool) -> None:
        for probe in self._probes:
            if probe.after_timing == after_timing:
                self.checked.checks[probe.name] = self._status(probe)

    def _status(self, probe: Probe) -> str:
        """Make a probe if it is wanted, and say what came of it."""
        if self.checked.failed:
            return not_applicable("the answer is wrong")
        if probe.repeats and not self._context.benchmark.check.repeat:
            return not_applicable("check.repeat is false")
        if probe.repeats and self._is_training:
            return not_applicable("training_step judges the later calls")
        if probe.once and self._context.brief:
            return not_applicable("made in the first round")
        try:
            if probe.needs_answer:
                self._calls.require_first()
            warnings = probe.run(self._calls) or []
        except WrongAnswer as wrong:
            self.checked.failed, self.checked.wrong, self.checked.evidence = True, str(wrong) or None, wrong.evidence
            return FAILED
        except NotApplicable as skipped:
            return not_applicable(str(skipped))
        except (NotMade, NoRoom) as skipped:
            why = f"for want of memory: {skipped}" if isinstance(skipped, NoRoom) else str(skipped)
            return self._skip(probe, why)
        except Exception as error:
            # The code has run once, so it is the probe that needs too much. Other ranks could not be told.
            if self._context.groups.size > 1 or not is_out_of_memory(error):
                raise
            return self._skip(probe, "for want of memory: it ran out")
        self.checked.warnings += warnings
        return FAILED if warnings else PASSED

    def _skip(self, probe: Probe, why: str) -> str:
        """Note that a probe was wanted and could not be made, and give its status."""
        self._not_made.setdefault(why, []).append(probe.name)
        return not_made(why)

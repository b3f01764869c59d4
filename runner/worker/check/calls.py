"""The calls that the probes of one case share: the first, and later ones on new values in the same memory."""

import math
import time
import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.caller import Caller
from runner.worker.check import eager, tf32
from runner.worker.check.fp8 import Fp8Sums
from runner.worker.check.judge import CheckResult
from runner.worker.check.outputs import Trial
from runner.worker.check.reference import Reference
from runner.worker.check.tolerances import LATER_CALL_SLACK, TF32_RTOL
from runner.worker.check.trials import Trials
from runner.worker.check.weights import is_weights
from runner.worker.inputs.bits import Tensors, fingerprint, poison, same_bits
from runner.worker.inputs.memory import NoRoom, has_room
from runner.worker.inputs.tensors import Inputs
from runner.worker.workload import Workload

LATER_CALL = "a later call"

# So many calls must fit before the deadline, beside those that a probe asks for.
_SPARE_CALLS_BEFORE_TIMING = 4
_SPARE_CALLS_AFTER_TIMING = 1

_STATEFUL_HINT = ". If the code keeps a state between calls on purpose, set check.repeat: false"
_SETUP_HINT = ". Prepare weights in `setup`, if that is what the code does"
_TF32_HINT = f". That is within the error of TF32; if the code uses it on purpose, set check.rtol: {TF32_RTOL:g}"


class NotApplicable(Exception):
    """A probe has nothing to look for in this case. The text says why."""


class NotMade(Exception):
    """A probe was wanted, and cannot be made. The text says why, beginning with `since`."""


class KnownAnswer(NamedTuple):
    """A call that was right, so that it can be repeated and its answer known again."""

    draw: int
    poisoned: bool
    answer: Tensors | None  # None for want of room


class Calls:
    """The calls of one case, and what they have shown so far. Without a check, there are no `trials` and no `fp8`."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.workload = workload
        self.inputs = inputs
        self.context = inputs.context
        self.caller = caller
        self.metrics: Metrics = {}
        self.method = Method()
        self.time_us: float | None = None  # that was measured, once the timing is over
        self.to_restore: list[str] = []

        self.first = CheckResult()  # the judgement of the first call, which is on the values that are timed
        self.changed: list[str] = []  # the tensors and copied arguments that the first call changed
        self.returned: object = None  # by the last judged call
        self.known: list[KnownAnswer] = []  # since the timing began or ended
        self.can_fail = False
        self.unproved = ""  # why an output of some call may be wrong, though it passed
        self._no_room: str | None = None  # why the first call could not be judged
        self._call_us = math.inf
        self._looked_at: Callable[[], Trial | None] = lambda: None  # the call that `changed` tells of

        self.reference: Reference | None = None
        if self.context.is_checked:
            self.trials = Trials(workload, inputs, caller)
            self.fp8 = Fp8Sums(self.trials, self.method)
            self.reference = self.trials.judge.reference

    @property
    def time_s(self) -> float:
        return (self.time_us or 0.0) / 1e6

    def make_first(self) -> None:
        """Make the first call, and judge it if there is a check and room for it."""
        if not self.context.is_checked:
            self.caller()
            return
        marks = {name: fingerprint(tensor) for name, tensor, _ in self.inputs.scope.copies()}
        try:
            trial, result = self._judge_first()
        except NoRoom as no_room:
            self._no_room = str(no_room)
            self.inputs.refill()
            self.caller()
            return
        self.first, self.returned = result, trial.result
        self._note_proof(result)
        self._note_changed(trial)
        self.changed += [name for name, tensor, _ in self.inputs.scope.copies() if fingerprint(tensor) != marks[name]]
        if self.context.any_rank(result.wrong):
            return
        errors = zip(("error_max", "error_rms"), self.context.groups.largest(list(result.errors())), strict=True)
        self.metrics |= {name: value for name, value in errors if math.isfinite(value)}
        self.fp8.note_first_call(result)
        if self.context.benchmark.check.repeat and not self.context.brief:
            self.known.append(KnownAnswer(0, True, self.trials.copy_answer(trial, result)))

    def require_first(self) -> None:
        """Raise NoRoom if the first call could not be judged, since no later one can be either."""
        if self._no_room:
            raise NoRoom(self._no_room)

    def require_time(self, calls: int = 1) -> None:
        """Raise NotMade on every rank if so many more calls would come too near the deadline."""
        if self.caller.last_us != self.caller.first_us:  # the first may have compiled
            self._call_us = min(self._call_us, self.caller.last_us)
        call_s = self._call_us / 1e6 if math.isfinite(self._call_us) else 0.0
        cost_s = max(call_s, self.time_s) + (self.trials.cost_s if self.context.is_checked else 0.0)
        spare = _SPARE_CALLS_BEFORE_TIMING if self.time_us is None else _SPARE_CALLS_AFTER_TIMING
        if self.context.any_rank(time.monotonic() + (calls + spare) * cost_s > self.context.deadline_s):
            raise NotMade("since more calls would have come too near timeout.case")

    def announce(self) -> None:
        """Tell the code that the inputs of which it keeps a packed copy have changed."""
        if self.context.is_checked:
            torch.autograd.graph.increment_version([self.inputs.tensors[name] for name in self.trials.announced])

    def forget_answers(self) -> None:
        """Let go of results and their copies, which would count as the code's memory."""
        self.returned, self.known = None, []

    def try_draw(
        self,
        draw: int,
        poisoned: bool = True,
        only: Collection[str] | None = None,
        call: Callable[[], object] | None = None,
    ) -> tuple[Trial | None, CheckResult]:
        """Judge a call on a draw, which `only` limits to some tensors. There is no trial if the call raised."""
        self.returned = None
        self.inputs.refill(draw, only, keep_outputs=not poisoned)
        try:
            trial = self.trials.run(draw, poisoned, call)
        except Exception as error:
            # What `setup` made for the first values may not suit others at all.
            may_be_stale = draw and self.workload.has_setup and self.context.groups.size == 1
            if not may_be_stale or isinstance(error, NoRoom):
                raise
            return None, CheckResult(f"the call raised {error!r}")
        self.returned = trial.result
        return trial, self.fp8.check(trial, LATER_CALL_SLACK)

    def check_draw(self, draw: int, when: str, *, poisoned: bool) -> list[CaseWarning]:
        """Check a call on another draw. If it is wrong, allow for inputs that are prepared once, and try again.

        `when` names the call in messages.
        """
        self.require_time()
        trial, result = self.try_draw(draw, poisoned)
        warnings = []
        if self.context.any_rank(result.wrong):
            warnings = self._allow_for_prepared_inputs(draw, result, when)
            trial, result = self.try_draw(draw, poisoned)
            self.trials.fail_if(result, f"{when} was wrong: ")
        assert trial is not None
        self._note_proof(result)
        if not self.context.brief:
            self.known.append(KnownAnswer(draw, poisoned, self.trials.copy_answer(trial, result)))
        return warnings

    def _note_changed(self, trial: Trial) -> None:
        """Name the tensors that the last call has changed. A model's weights are too many to go through twice."""
        if trial is not self._looked_at():
            tensors, starts = self.inputs.tensors, trial.before | self.inputs.repacked
            self.changed = [name for name in tensors if not same_bits(tensors[name], starts[name])]
            self._looked_at = weakref.ref(trial)

    def _note_proof(self, result: CheckResult) -> None:
        self.can_fail |= result.can_fail
        self.unproved = self.unproved or result.unproved
        self.trials.judge.has_proof = self.can_fail

    def _judge_first(self) -> tuple[Trial, CheckResult]:
        """Judge the first call, with the wider tolerance of TF32 or FP8 if it has a claim to one."""
        inputs, trials, context = self.inputs, self.trials, self.context
        if self.workload.autotunes:
            self.caller()
            inputs.refill()
        for name in inputs.outputs:
            poison(inputs.tensors[name])  # again, since `setup` may have run the code already
        trial = trials.run(0)
        context.device.set_workspaces_aside(backward=bool(inputs.upstream))
        trial, result = self._allow_for_repacking(trial, self.fp8.check(trial))

        if context.any_rank(result.wrong and result.compared and not result.within_tf32):
            trial, result = eager.look_again(trials, trial, result, self.fp8.check)
            if autocast := trials.judge.tolerances.autocast:
                self.method["autocast"] = str(autocast).removeprefix("torch.")

        may_be_tf32 = context.device.name != "cpu" and tf32.may_be_product(context.benchmark)
        if may_be_tf32 and context.any_rank(result.within_tf32):
            if not tf32.is_used_by_torch(trials):
                if result.within_tf32:
                    result.wrong = f"{result.wrong}{_TF32_HINT}"
                return trial, result
            trials.judge.tolerances.allows_tf32 = True
            self.method["tf32"] = True
            inputs.refill()
            trial = trials.run(0)
            result = trials.check(trial)

        if self.reference and context.any_rank(result.wrong):
            hint = self.reference.weights.hint(self._passes_with_other_weights(self.reference, trial))
            result.wrong = result.wrong and result.wrong + hint
        return trial, result

    def rewritten_weights(self, first: CheckResult) -> list[str]:
        """Name the weights that a call has reshaped, or has changed without their being compared or under `reset`."""
        inputs = self.inputs
        known = {*first.compared, *inputs.expanded(self.context.benchmark.reset)}
        known -= {name for name, start in inputs.adopted.items() if start.shape != inputs.tensors[name].shape}
        return [name for name in self.changed if name not in known and is_weights(name)]

    def _allow_for_repacking(self, trial: Trial, result: CheckResult) -> tuple[Trial, CheckResult]:
        """Leave the code the weights that its first call has rewritten, and judge a call that starts from those.

        Whatever tells the code that it has done so, such as a flag, is not put back with them.
        """
        inputs, any_rank = self.inputs, self.context.any_rank
        keeps_state = self.reference and self.reference.keeps_state  # which training_step goes on from
        if keeps_state or not self.context.benchmark.check.repeat:
            return trial, result
        self._note_changed(trial)
        names = self.rewritten_weights(result)
        if not any_rank(names):
            return trial, result
        if any_rank(not has_room("cpu", sum(inputs.tensors[name].nbytes for name in names), self.context.groups.size)):
            raise NoRoom("there is no room for a copy of the weights that the first call rewrites")
        inputs.keep_repacked(names)
        inputs.refill(1)
        self.workload.restore()
        self.caller()
        for name in names:
            # Scratch space and statistics change again, and are put back. A parameter must serve the next call.
            is_parameter = isinstance(inputs.tensors[name], torch.nn.Parameter)
            is_tried = is_parameter or inputs.renewable()  # a buffer may hold the answer, which only new values show
            is_settled = is_tried and same_bits(inputs.tensors[name], inputs.repacked[name])
            if not (is_settled or (is_parameter and not self.trials.judge.is_ignored(name))):
                del inputs.repacked[name]
        inputs.refill()
        if inputs.repacked:
            self.workload.restore()
            self.workload.state.start_from_here(inputs.reachable().values())
        later_trial = self.trials.run(0)
        later = self.fp8.check(later_trial)
        if any_rank(result.wrong):  # where both are, autocast or TF32 may yet explain it
            return (later_trial, later) if any_rank(later.wrong) else (trial, result)
        if later.wrong:
            later.wrong = f"the first call rewrites {abridged(names, 3)}, and {LATER_CALL} was wrong: {later.wrong}"
        return later_trial, later

    def _passes_with_other_weights(self, reference: Reference, trial: Trial) -> bool:
        """Whether a wrong answer would be right with the other value of `check.weights`."""
        if not self.context.any_rank(reference.weights.differing):
            return False
        with reference.with_other_weights():
            return not self.context.any_rank(self.fp8.check(trial).wrong)

    def _passes(self, draw: int, call: Callable[[], object] | None = None) -> bool:
        return not self.context.any_rank(self.try_draw(draw, call=call)[1].wrong)

    def _allow_for_prepared_inputs(self, draw: int, problem: CheckResult, when: str) -> list[CaseWarning]:
        """Hold the inputs that the code prepares once, or announce their changes. Fail if that does not explain it."""
        trials = self.trials
        held_count = len(self.inputs.held)
        stale, follows_any = self._find_stale_inputs(draw, when)
        if not stale:
            holds_more = len(self.inputs.held) > held_count
            trials.fail_if(None if holds_more else problem, f"{when} was wrong: ")
            return []

        prefix = f"the answer does not follow {', '.join(stale)}: with new values in the same memory, "
        if not self.workload.has_setup:
            trials.fail_if(None if follows_any else problem, prefix)
            trials.announced = stale
            if not self._passes(draw):
                trials.fail_if(problem, prefix, _SETUP_HINT)
            return []

        if not follows_any:
            self.inputs.refill()
            # If this passes, it is the first call that looks at them, and not `setup`.
            if self._passes(draw, self.workload.set_up_again()):
                trials.fail_if(problem, prefix)
        self.inputs.held.update(stale)
        return [] if follows_any else [warning("follows_no_input")]

    def _find_stale_inputs(self, draw: int, when: str) -> tuple[list[str], bool]:
        """Change one input at a time. Return those that the answer does not follow, and whether it follows any."""
        trials, any_rank = self.trials, self.context.any_rank
        trial, result = self.try_draw(0)
        trials.fail_if(result, f"{when} was wrong for the values that the first got right: ", _STATEFUL_HINT)
        assert trial is not None
        first = trials.copy_answer(trial, result)

        stale = []
        follows_any = False
        for name in self.inputs.renewable():
            trial, result = self.try_draw(draw, only=[name])
            follows_scaling = name in self.inputs.scaled and trial and first and not trials.gave(trial, first)
            if any_rank(result.wrong and follows_scaling):  # it may rely on rows that sum to 1, or the like
                self.inputs.held.add(name)
                follows_any = True
            elif any_rank(result.wrong):
                stale.append(name)
            elif trial is not None:
                follows_any |= any_rank(first is None or not trials.gave(trial, first))
        return stale, follows_any

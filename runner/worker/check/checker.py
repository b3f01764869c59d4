"""The check of a case: the steps that it takes before the timing, and after it.

Each step passes, warns, or raises WrongAnswer. Every rank takes the same steps.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged, format_time
from runner.worker.caller import Caller
from runner.worker.check import probes, tf32
from runner.worker.check.fp8 import MOST_LARGE_SUM_CALLS, Fp8Sums
from runner.worker.check.judge import CheckResult, Trials, WrongAnswer
from runner.worker.check.outputs import Trial, arrays_in
from runner.worker.check.tolerances import LATER_CALL_SLACK, TF32_RTOL
from runner.worker.inputs.bits import Tensors, poison, same_bits
from runner.worker.inputs.memory import NoRoom
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.inputs.views import shares_memory
from runner.worker.workload import Workload

# Calls are repeated while they are within either limit: so many, in so many seconds.
_REPEAT_LIMITS = ((64, 0.025), (12, 0.1))
_CHEAP_S = 0.05  # calls are repeated after the timing too, if judging one takes no longer

# The check goes on only if there is time to judge so many calls before the deadline.
_SPARE_CALLS_BEFORE_TIMING = 6
_SPARE_CALLS_AFTER_TIMING = 2

_LATER_CALL = "a later call"
_CALL_AFTER_TIMING = "a call after the timing"
_STATEFUL_HINT = ". If the code keeps a state between calls on purpose, set check.repeat: false"
_SETUP_HINT = ". Prepare weights in `setup`, if that is what the code does"
_TF32_HINT = f". That is within the error of TF32; if the code uses it on purpose, set check.rtol: {TF32_RTOL:g}"


@dataclass
class Checked:
    """What the check of a case has found so far."""

    failed: bool = False  # on any rank
    wrong: str | None = None  # on this one
    holds: bool = True  # false if the check could not be made, or proves nothing
    metrics: Metrics = field(default_factory=dict)
    method: Method = field(default_factory=Method)
    warnings: list[CaseWarning] = field(default_factory=list)


class _KnownAnswer(NamedTuple):
    """A call that was right, so that it can be repeated and its answer known again."""

    draw: int
    poisoned: bool
    answer: Tensors | None  # None for want of room


class Checker:
    """The check of one case. `before_timing` and `after_timing` list its steps, and `checked` has the outcome."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.checked = Checked()
        self._workload = workload
        self._inputs = inputs
        self._context = inputs.context
        self._trials = Trials(workload, inputs, caller)
        self._judge = self._trials.judge
        self._fp8 = Fp8Sums(self._trials, self.checked.method)
        self._checks_later_calls: bool = self._context.benchmark.check.repeat  # until memory or time runs short
        self._can_fail = False
        self._why_cannot_fail = ""
        self._new_values_us = math.inf  # the quickest call on values that the code had not seen

    @property
    def spare_bytes(self) -> int:
        """The memory that a reference holds on the device."""
        return self._judge.reference.spare_bytes if self._judge.reference else 0

    def before_timing(self) -> None:
        """Check the first calls. Unless the answer is wrong, the tensors are afterwards as they began."""
        with self._recording_failure():
            self._steps_before_timing()
        if not self.checked.failed:
            self._inputs.refill()
            self._workload.restore()

    def after_timing(self, time_us: float) -> None:
        """Check a few more calls, and settle whether the check holds. `time_us` is the time that was measured."""
        with self._recording_failure():
            self._steps_after_timing(time_us)
        self._conclude()

    def _steps_before_timing(self) -> None:
        try:
            trial, result = self._check_first_call()
        except NoRoom as no_room:
            self._call_unchecked(no_room)
            return
        self._record_first_call(result)
        self._warn_of_unchecked_changes(trial, result)
        self._warn_of_unchecked_gradients(result)
        if not (self._checks_later_calls and self._has_time(_SPARE_CALLS_BEFORE_TIMING)):
            return

        first = _KnownAnswer(0, True, self._trials.copy_answer(trial, result))
        self._probe_leftover_state(trial)
        del trial  # it holds copies of all tensors
        second, trial = self._check_new_values(1, _LATER_CALL, poisoned=False)
        if self._context.brief:
            return

        self._probe_reused_result(trial)
        del trial
        self._check_repeated_calls([first, second], _LATER_CALL)
        self._probe_fp8_sums()
        if first.answer and self._context.groups.size == 1:
            self._probe_edges(result, first.answer)
            self._probe_plain_weights(first.answer)

    def _steps_after_timing(self, time_us: float) -> None:
        self._check_redzones()
        if not (self._checks_later_calls and self._has_time(_SPARE_CALLS_AFTER_TIMING)):
            return

        third = self._check_new_values(2, _CALL_AFTER_TIMING, poisoned=True)[0]
        if self._context.brief:
            return

        if not self._context.any_rank(self._trials.cost_s > _CHEAP_S):
            fourth = self._check_new_values(3, _CALL_AFTER_TIMING, poisoned=False)[0]
            self._check_repeated_calls([third, fourth], _CALL_AFTER_TIMING)
            del fourth
        self._probe_fp8_sums()
        self._probe_memoization(time_us)

    def _conclude(self) -> None:
        """Take back `checked` where the check proved nothing, and record how it was made."""
        if self.checked.holds and not self._context.any_rank(self._can_fail):
            self._warn_not_checked("cannot_fail", why=self._why_cannot_fail)
        if self._fp8.owes_proof and not self.checked.failed:
            self._warn_not_checked("fp8_tolerance")
        if held := sorted(name for name in self._inputs.held if not name.startswith(WEIGHTS_PREFIX)):
            self.checked.method["held"] = held
        if not self._context.benchmark.check.repeat:
            self.checked.method["checked_calls"] = 1

    # The first call, on the values that are timed.

    def _check_first_call(self) -> tuple[Trial, CheckResult]:
        inputs, trials, context = self._inputs, self._trials, self._context
        if self._workload.autotunes:
            trials.caller()
            inputs.refill()
        for name in inputs.outputs:
            poison(inputs.tensors[name])  # again, since `setup` may have run the code already
        trial = trials.run(0)
        result = self._fp8.check(trial)

        may_be_tf32 = context.device.name != "cpu" and tf32.may_be_product(context.benchmark)
        if may_be_tf32 and context.any_rank(result.within_tf32):
            if not tf32.is_used_by_torch(trials):
                trials.fail_if(result.wrong, suffix=_TF32_HINT if result.within_tf32 else "")
            self._judge.tolerances.allows_tf32 = True
            self.checked.method["tf32"] = True
            inputs.refill()
            trial = trials.run(0)
            result = trials.check(trial)

        reference = self._judge.reference
        if reference and context.any_rank(result.wrong):
            if context.any_rank(reference.keep_own_weights()):
                with_own_weights = self._fp8.check(trial)
                if not with_own_weights.wrong:
                    result = with_own_weights
            trials.fail_if(result.wrong, suffix=reference.unpaired_weights_hint())
        trials.fail_if(result.wrong)
        return trial, result

    def _call_unchecked(self, no_room: NoRoom) -> None:
        """Give the check up for want of memory, but still make the first call."""
        self._checks_later_calls = False
        self._warn_not_checked("not_checked", why=no_room)
        self._inputs.refill()
        self._trials.caller()

    def _record_first_call(self, result: CheckResult) -> None:
        """Store the errors on the values that are timed, and what later steps need to know of them."""
        errors = zip(("error_max", "error_rms"), self._context.groups.largest(list(result.errors())), strict=True)
        self.checked.metrics = {name: value for name, value in errors if math.isfinite(value)}
        self._can_fail = result.can_fail
        self._why_cannot_fail = result.why_cannot_fail
        self._fp8.note_first_call(result)

    def _warn_of_unchecked_changes(self, trial: Trial, result: CheckResult) -> None:
        """Warn of each tensor that the call changes, or returns a view of, and that nothing judges."""
        inputs, reference = self._inputs, self._judge.reference
        returned = arrays_in(trial.result) if result.compared else []
        for name, tensor in inputs.tensors.items():
            if name in result.compared or self._judge.is_ignored(name):
                continue
            is_returned = shares_memory(returned, [tensor])
            is_output = name in inputs.outputs
            if same_bits(tensor, trial.before[name]):
                if is_returned and reference and not reference.returns_view:
                    self._warn("returns_view", names=name)
            # `expect` does not say where the result is to lie, but a reference that leaves an input alone does.
            elif not is_returned or (reference and not is_output):
                self._warn("unchecked_output" if is_output else "changes_input", name=name)

    def _warn_of_unchecked_gradients(self, result: CheckResult) -> None:
        """Warn if a timed backward pass leaves gradients that nothing judges, or fewer than the reference's does."""
        if not self._inputs.upstream:
            return
        ours = [f"{name}.grad" for name, tensor in self._inputs.tensors.items() if tensor.grad is not None]
        left_out = [name for name in ours if name not in result.compared and not self._judge.is_ignored(name)]
        lacking = self._judge.reference.trains_alone if self._judge.reference else []
        if left_out:
            self._warn_not_checked("unchecked_gradient", names=abridged(left_out, 3), first=left_out[0])
        elif lacking and "module" not in self._context.benchmark.check.ignore:
            names = [name.removeprefix(WEIGHTS_PREFIX) for name in lacking]
            self._warn_not_checked("lacks_gradient", names=abridged(names, 3))

    # Later calls, on new values in the same memory. `when` names the call in messages.

    def _check_new_values(self, draw: int, when: str, *, poisoned: bool) -> tuple[_KnownAnswer, Trial]:
        """Check a call on another draw. If it is wrong, allow for inputs that are prepared once, and try again."""
        trial, result = self._try_draw(draw, poisoned)
        call_us = self._trials.caller.last_us
        if self._context.any_rank(result.wrong):
            self._allow_for_prepared_inputs(draw, result.wrong, when)
            trial, result = self._try_draw(draw, poisoned)
            self._trials.fail_if(result.wrong, f"{when} was wrong: ")
        assert trial is not None
        self._new_values_us = min(self._new_values_us, call_us)
        self._can_fail |= result.can_fail
        return _KnownAnswer(draw, poisoned, self._trials.copy_answer(trial, result)), trial

    def _check_repeated_calls(self, known: list[_KnownAnswer], when: str) -> None:
        """Repeat two draws in turn, so that an answer which is left over from the call before is wrong."""
        trials = self._trials
        began_s = time.monotonic()
        if any(call.answer is None for call in known):
            return
        for count, (draw, poisoned, answer) in enumerate(itertools.cycle(known), 1):
            self._inputs.refill(draw, keep_outputs=not poisoned)
            trial = trials.run(draw, poisoned)
            differs = not trials.gave(trial, answer or {})
            if self._context.any_rank(differs):  # which is no fault by itself, since sums may come in any order
                trials.fail_if(self._fp8.check(trial, LATER_CALL_SLACK).wrong, f"{when} was wrong: ")
            (spent_s,) = self._context.groups.largest([time.monotonic() - began_s])
            if not any(count < calls and spent_s < seconds for calls, seconds in _REPEAT_LIMITS):
                break
        self._check_redzones()

    def _check_redzones(self) -> None:
        self._trials.fail_if(self._inputs.breach())

    def _try_draw(
        self,
        draw: int,
        poisoned: bool = True,
        only: Collection[str] | None = None,
        call: Callable[[], object] | None = None,
    ) -> tuple[Trial | None, CheckResult]:
        """Judge a call on a draw, which `only` limits to some tensors. There is no trial if the call raised."""
        self._inputs.refill(draw, only, keep_outputs=not poisoned)
        try:
            trial = self._trials.run(draw, poisoned, call)
        except Exception as error:
            # What `setup` made for the first values may not suit others at all.
            may_be_stale = draw and self._workload.has_setup and self._context.groups.size == 1
            if not may_be_stale or isinstance(error, NoRoom):
                raise
            return None, CheckResult(f"the call raised {error!r}")
        return trial, self._fp8.check(trial, LATER_CALL_SLACK)

    def _passes(self, draw: int, call: Callable[[], object] | None = None) -> bool:
        return not self._context.any_rank(self._try_draw(draw, call=call)[1].wrong)

    def _allow_for_prepared_inputs(self, draw: int, problem: str | None, when: str) -> None:
        """Hold the inputs that the code prepares once, or announce their changes. Fail if that does not explain it."""
        trials = self._trials
        held_count = len(self._inputs.held)
        stale, follows_any = self._find_stale_inputs(draw, when)
        if not stale:
            holds_more = len(self._inputs.held) > held_count
            trials.fail_if(None if holds_more else problem, f"{when} was wrong: ")
            return

        prefix = f"the answer does not follow {', '.join(stale)}: with new values in the same memory, "
        if not self._workload.has_setup:
            trials.fail_if(None if follows_any else problem, prefix)
            trials.announced = stale
            if not self._passes(draw):
                trials.fail_if(problem, prefix, _SETUP_HINT)
            return

        if not follows_any:
            self._inputs.refill()
            # If this passes, it is the first call that looks at them, and not `setup`.
            if self._passes(draw, self._workload.set_up_again()):
                trials.fail_if(problem, prefix)
            self._warn_not_checked("follows_no_input")
        self._inputs.held.update(stale)

    def _find_stale_inputs(self, draw: int, when: str) -> tuple[list[str], bool]:
        """Change one input at a time. Return those that the answer does not follow, and whether it follows any."""
        trials, any_rank = self._trials, self._context.any_rank
        trial, result = self._try_draw(0)
        trials.fail_if(result.wrong, f"{when} was wrong for the values that the first got right: ", _STATEFUL_HINT)
        assert trial is not None
        first = trials.copy_answer(trial, result)

        stale = []
        follows_any = False
        for name in self._inputs.renewable():
            trial, result = self._try_draw(draw, only=[name])
            follows_scaling = name in self._inputs.scaled and trial and first and not trials.gave(trial, first)
            if any_rank(result.wrong and follows_scaling):  # it may rely on rows that sum to 1, or the like
                self._inputs.held.add(name)
                follows_any = True
            elif any_rank(result.wrong):
                stale.append(name)
            elif trial is not None:
                follows_any |= any_rank(first is None or not trials.gave(trial, first))
        return stale, follows_any

    # Probes, for faults that calls on random values do not show.

    def _probe_leftover_state(self, trial: Trial) -> None:
        if self._context.brief or self._context.groups.size > 1:
            return
        if names := probes.tensors_needing_reset(self._trials, trial):
            self._warn("needs_reset", names=", ".join(names))

    def _probe_reused_result(self, trial: Trial) -> None:
        if probes.returns_earlier_result(self._trials, trial):
            raise WrongAnswer("the call hands back the memory of an earlier result, and does not write to it")

    def _probe_fp8_sums(self) -> None:
        while self._fp8.owes_proof:
            sparsities = self._fp8.plan_proof()
            calls = len(sparsities) + MOST_LARGE_SUM_CALLS + _SPARE_CALLS_AFTER_TIMING
            if not sparsities or not self._has_time(calls):
                return
            has_stale_operand = self._fp8.try_proof(sparsities)
            if not has_stale_operand:
                return
            self._check_new_values(1, _LATER_CALL, poisoned=True)  # which may need the wider tolerance again

    def _probe_edges(self, result: CheckResult, answer: Tensors) -> None:
        if not self._judge.tolerances.is_default:
            return
        try:
            self._trials.fail_if(probes.find_dropped_edge(self._trials, result, answer))
        except NoRoom as no_room:  # the other probes need less, and still go on
            self._warn("checked_in_part", why=f"for want of memory: {no_room}")

    def _probe_plain_weights(self, answer: Tensors) -> None:
        if not self._judge.reference:
            return
        shared, lacking = self._judge.reference.plain_weights()
        if lacking:
            self._warn_not_checked("lacks_weights", names=abridged(lacking, 3))
        if shared and self._has_time(_SPARE_CALLS_BEFORE_TIMING):
            problem, unread = probes.vary_plain_weights(self._trials, shared, answer)
            self._trials.fail_if(problem)
            if unread:
                self._warn_not_checked("ignores_weights", names=abridged(unread, 3))

    def _probe_memoization(self, time_us: float) -> None:
        is_suspect = self._inputs.renewable() and probes.is_far_slower(self._new_values_us, time_us)
        if self._context.any_rank(is_suspect) and (times_us := probes.slower_on_new_values(self._trials)):
            new_us, same_us = times_us
            self._warn_not_checked("remembers", new=format_time(new_us), same=format_time(same_us))

    # What all steps share.

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """End the steps at a wrong answer or for want of memory, and record which it was."""
        try:
            yield
        except WrongAnswer as wrong:
            self.checked.failed = True
            self.checked.wrong = str(wrong) or None
        except NoRoom as no_room:
            self._checks_later_calls = False
            self._warn("checked_in_part", why=f"for want of memory: {no_room}")

    def _has_time(self, calls: int) -> bool:
        """Whether the check goes on. It stops for good once so many more calls would come too near the deadline."""
        if self._context.any_rank(time.monotonic() + calls * self._trials.cost_s > self._context.deadline_s):
            self._checks_later_calls = False
            self._warn("checked_in_part", why="since more calls would have come too near timeout.case")
        return self._checks_later_calls

    def _warn(self, code: str, **values: object) -> None:
        self.checked.warnings.append(warning(code, **values))

    def _warn_not_checked(self, code: str, **values: object) -> None:
        """Warn of something that leaves the case without `checked`."""
        self.checked.holds = False
        self._warn(code, **values)

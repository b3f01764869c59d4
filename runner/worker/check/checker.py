"""The check of a case: which calls are judged, before the timing and after it."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runner.results.records import Method, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged, format_time
from runner.worker.caller import Caller
from runner.worker.check import fp8, probes, tf32
from runner.worker.check.compare import Closeness
from runner.worker.check.judge import CheckResult, Trials
from runner.worker.check.oracles import Trial
from runner.worker.check.probes import dropped_tail, try_plain_weights
from runner.worker.check.reference import arrays_in
from runner.worker.inputs.bits import Tensors, poison, same_bits
from runner.worker.inputs.memory import NoRoom, has_room
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.inputs.views import shares_memory
from runner.worker.workload import Workload

# Code that only just passes must not fail by chance in one of many calls. What later calls look for is gross.
_LATER_SLACK = 2.0
# Calls are repeated while they are within either limit: so many, in so many seconds.
_REPEATS = ((64, 0.025), (12, 0.1))
_CHEAP_S = 0.05
_RULINGS_TO_SPARE = (6, 2)  # before the deadline, for going on before the timing and after it
_STATEFUL = "If the code keeps a state between calls on purpose, set check.repeat: false"
_TF32_HINT = f". That is within the error of TF32; if the code uses it on purpose, set check.rtol: {tf32.RTOL:g}"


@dataclass
class Checked:
    failed: bool = False  # on any rank
    wrong: str | None = None  # on this one
    holds: bool = True  # false if the check could not be made, or proves nothing
    metrics: Metrics = field(default_factory=dict)
    method: Method = field(default_factory=Method)
    warnings: list[CaseWarning] = field(default_factory=list)


class _Wrong(Exception):
    """Raised on every rank. Its text is empty on those whose own answer is right."""


class _Known(NamedTuple):
    draw: int
    poisoned: bool
    answer: Tensors | None


class Checker:
    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.checked = Checked()
        self._workload, self._inputs, self._context = workload, inputs, inputs.context
        self._trials = Trials(workload, inputs, caller)
        self._goes_on = self._context.benchmark.check.repeat
        self._can_fail, self._rests_on, self._owes_short_sums = False, "", False
        self._main, self._usual = "", Closeness()  # the output with the most values, and its first answer
        self._new_values_us = math.inf  # the quickest call on values that the code had not seen

    def _warn(self, code: str, **values: object) -> None:
        self.checked.warnings.append(warning(code, **values))

    def _require(self, problem: str | None, told: str = "{}") -> None:
        if self._context.any_rank(problem):
            raise _Wrong(told.replace("{}", problem) if problem else "")

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except _Wrong as wrong:
            self.checked.failed, self.checked.wrong = True, str(wrong) or None
        except NoRoom as lack:
            self._goes_on = False
            self._warn("checked_in_part", why=f"for want of memory: {lack}")

    def _has_time(self, rulings: int) -> bool:
        if self._context.any_rank(time.monotonic() + rulings * self._trials.cost_s > self._context.deadline_s):
            self._goes_on = False
            self._warn("checked_in_part", why="since more calls would have come too near timeout.case")
        return bool(self._goes_on)

    def _excuses_tf32(self) -> bool:
        context, device = self._context, self._context.device.name
        if not tf32.uses_torch(context.benchmark):
            return False
        if tf32.in_products(device) or not tf32.in_convolutions(device) or context.groups.size > 1:
            return tf32.in_products(device)
        # That default would loosen every check, so it counts only where the answer is right without it.
        with tf32.off_in_convolutions():
            self._inputs.refill()
            return not self._trials.rule(self._trials.play(0)).wrong

    def _may_be_fp8_product(self) -> bool:
        benchmark = self._context.benchmark
        may_be_product = tf32.may_explain(benchmark) or benchmark.check.variant
        return bool(may_be_product and self._trials.judge.is_default and fp8.operands(self._inputs))

    def _allow_fp8(self, allows: bool) -> None:
        self._trials.judge.most_truncation = fp8.MOST_LOSS if allows else 0.0
        self._owes_short_sums = allows and not self._context.brief
        if allows:
            self.checked.method["fp8_sums"] = True
        else:
            del self.checked.method["fp8_sums"]

    def _rule(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """The first answer that is right only with the tolerance of an FP8 accumulator gets it, and owes a proof."""
        judge, ruling = self._trials.judge, self._trials.rule(trial, slack)
        if judge.most_truncation or not (self._may_be_fp8_product() and self._context.any_rank(ruling.wrong)):
            return ruling
        self._allow_fp8(True)
        if self._context.any_rank((ruling := self._trials.rule(trial, slack)).wrong):
            self._allow_fp8(False)
        return ruling

    def _is_stale(self, probe: fp8.Sparsity, name: str) -> bool:
        """Whether sparse values in an operand give the answer to its usual ones."""
        self._inputs.refill()
        usual = self._inputs.tensors[name].detach().to("cpu", copy=True)
        fp8.fill(self._inputs, probe._replace(names=[name]), 1)
        trial = self._trials.play(1)
        for tensor in (self._inputs.tensors[name].data, trial.before[name]):
            tensor.copy_(usual)
        return not self._context.any_rank(self._trials.rule(trial, _LATER_SLACK).wrong)

    def _excuses_stale(self, probe: fp8.Sparsity) -> bool:
        """With values of one sign, the wide tolerance hides that an operand was prepared once, as `_excuse` allows."""
        stale = [name for name in probe.names if name not in self._trials.announced and self._is_stale(probe, name)]
        if self._workload.has_setup:
            self._inputs.held.update(stale)
        elif len(stale) + len(self._trials.announced) < len(probe.names):
            self._trials.announced += stale
        else:
            return False
        return bool(stale)

    def _main_output(self, ruling: CheckResult) -> Closeness:
        """With the largest value that any rank has, so that all make the same calls."""
        found = ruling.found.get(self._main, Closeness())
        return replace(found, largest=self._context.groups.largest([found.largest])[0])

    def _rule_sparse(self, probe: fp8.Sparsity, draw: int) -> CheckResult | None:
        if self._context.any_rank(not fp8.fill(self._inputs, probe, draw)):
            return None
        self._trials.judge.most_truncation = probe.loss
        try:
            return self._trials.rule(self._trials.play(1), _LATER_SLACK)
        finally:
            self._trials.judge.most_truncation = fp8.MOST_LOSS

    def _try_large_sums(self, names: Collection[str]) -> bool:
        """False if no sparse values give an answer as large as the usual one. Their size is found by trying."""
        reached: dict[float, float] = {}
        for _ in range(fp8.LARGE_CALLS):
            level = fp8.next_level(reached) if reached else 1.0
            probe = fp8.large_probe(self._inputs, names, self._usual.count, level)
            if (ruling := self._rule_sparse(probe, 1)) is None:
                break
            found = self._main_output(ruling)
            if not (found.largest and self._usual.largest):
                break
            if fp8.reaches(found, self._usual):
                self._require(ruling.wrong, f"{probe.describe()}, {{}}")
                return True
            reached[level] = found.largest / self._usual.largest
        return False

    def _try_short_sums(self) -> None:
        """What was put down to an FP8 accumulator must be gone where that has little to cut off."""
        context = self._context
        if not self._owes_short_sums:
            return
        sparsities = fp8.probes(self._inputs, self._usual.count)
        (most,) = context.groups.largest([len(sparsities)])
        calls = len(sparsities) + fp8.LARGE_CALLS + _RULINGS_TO_SPARE[1]
        if context.any_rank(len(sparsities) < max(1, most)) or not self._has_time(calls):
            return
        for draw, probe in enumerate(sparsities, 1):
            if (ruling := self._rule_sparse(probe, draw)) is None:
                return
            if context.any_rank(ruling.wrong) and self._excuses_stale(probe):
                self._allow_fp8(False)  # it may have been needed for that alone
                self._on_new_values(1, True, "a later call")
                self._try_short_sums()
                return
            self._require(ruling.wrong, f"{probe.describe()}, {{}}")
        self._owes_short_sums = not self._try_large_sums(sparsities[0].names)

    def _first(self) -> tuple[Trial, CheckResult]:
        inputs, trials = self._inputs, self._trials
        if self._workload.autotunes:
            trials.caller()
            inputs.refill()
        for name in inputs.outputs:
            poison(inputs.tensors[name])  # again, since `setup` may have run the code already
        ruling = self._rule(trial := trials.play(0))
        may_be_tf32 = self._context.device.name != "cpu" and tf32.may_explain(self._context.benchmark)
        if may_be_tf32 and self._context.any_rank(ruling.tf32):
            if not self._excuses_tf32():
                self._require(ruling.wrong, "{}" + _TF32_HINT * ruling.tf32)
            trials.judge.allows_tf32 = self.checked.method["tf32"] = True
            inputs.refill()
            ruling = trials.rule(trial := trials.play(0))
        if (reference := trials.judge.reference) and self._context.any_rank(ruling.wrong):
            if self._context.any_rank(reference.keep_own_weights()):
                ruling = second if not (second := self._rule(trial)).wrong else ruling
            self._require(ruling.wrong, "{}" + reference.advice())
        self._require(ruling.wrong)
        return trial, ruling

    @property
    def spare_bytes(self) -> int:
        """What a reference holds on the device."""
        return reference.spare_bytes if (reference := self._trials.judge.reference) else 0

    def _describe(self, trial: Trial, ruling: CheckResult) -> None:
        """The errors on the values that are timed, and what the call does that nothing judges."""
        errors = zip(("error_max", "error_rms"), self._context.groups.largest(list(ruling.errors())), strict=True)
        self.checked.metrics = {name: value for name, value in errors if math.isfinite(value)}
        self._can_fail, self._rests_on = ruling.can_fail, ruling.rests_on
        self._main = max(ruling.found, key=lambda name: ruling.found[name].count, default="")
        self._usual = self._main_output(ruling)
        self._note_changes(trial, ruling)
        if self._inputs.upstream:
            self._note_gradients(ruling)

    def _note_changes(self, trial: Trial, ruling: CheckResult) -> None:
        inputs, judge = self._inputs, self._trials.judge
        returned = arrays_in(trial.result) if ruling.found else []
        for name, tensor in inputs.tensors.items():
            if name in ruling.found or judge.is_ignored(name):
                continue
            is_returned, is_output = shares_memory(returned, [tensor]), name in inputs.outputs
            if same_bits(tensor, trial.before[name]):
                if is_returned and judge.reference and not judge.reference.returns_view:
                    self._warn("returns_view", names=name)
            # `expect` does not say where the result is to lie, but a reference that leaves an input alone does.
            elif not is_returned or (judge.reference and not is_output):
                self._warn("unchecked_output" if is_output else "changes_input", name=name)

    def _note_gradients(self, ruling: CheckResult) -> None:
        judge = self._trials.judge
        ours = (f"{name}.grad" for name, tensor in self._inputs.tensors.items() if tensor.grad is not None)
        theirs = judge.reference.trains_alone if judge.reference else []
        if left_out := [name for name in ours if name not in ruling.found and not judge.is_ignored(name)]:
            self.checked.holds = False
            self._warn("unchecked_gradient", names=abridged(left_out, 3), first=left_out[0])
        elif theirs and "module" not in self._context.benchmark.check.ignore:
            self.checked.holds = False
            self._warn("lacks_gradient", names=abridged([name.removeprefix(WEIGHTS_PREFIX) for name in theirs], 3))

    def _try(
        self,
        draw: int,
        poisoned: bool = True,
        only: Collection[str] | None = None,
        call: Callable[[], object] | None = None,
    ) -> tuple[Trial | None, CheckResult]:
        self._inputs.refill(draw, only, keep_outputs=not poisoned)
        try:
            trial = self._trials.play(draw, poisoned, call)
        except Exception as error:
            # What `setup` made for the first values may not suit others at all.
            if not (draw and self._workload.has_setup and self._context.groups.size == 1) or isinstance(error, NoRoom):
                raise
            return None, CheckResult(f"the call raised {error!r}")
        return trial, self._rule(trial, _LATER_SLACK)

    def _passes(self, draw: int, only: Collection[str] | None = None, call: Callable[[], object] | None = None) -> bool:
        return not self._context.any_rank(self._try(draw, True, only, call)[1].wrong)

    def _unfollowed(self, draw: int, when: str) -> tuple[list[str], bool]:
        """The inputs whose new values the answer does not follow, and whether it follows any other."""
        trial, ruling = self._try(0)
        self._require(ruling.wrong, f"{when} was wrong for the values that the first got right: {{}}. {_STATEFUL}")
        assert trial is not None
        first, unfollowed, follows = self._trials.remember(trial, ruling), [], False
        for name in self._inputs.renewable():
            trial, ruling = self._try(draw, only=[name])
            has_moved = name in self._inputs.scaled and trial and first and not self._trials.gave(trial, first)
            if self._context.any_rank(ruling.wrong and has_moved):  # it may rely on rows that sum to 1, or the like
                self._inputs.held.add(name)
                follows = True
            elif self._context.any_rank(ruling.wrong):
                unfollowed.append(name)
            elif trial is not None:
                follows |= self._context.any_rank(first is None or not self._trials.gave(trial, first))
        return unfollowed, follows

    def _excuse(self, draw: int, problem: str | None, when: str) -> None:
        """Right code may prepare some of its inputs once. Those are then held, or their changes announced."""
        held = len(self._inputs.held)
        unfollowed, follows = self._unfollowed(draw, when)
        told = f"the answer does not follow {', '.join(unfollowed)}: with new values in the same memory, {{}}"
        if not unfollowed:
            self._require(problem if len(self._inputs.held) == held else None, f"{when} was wrong: {{}}")
        elif not self._workload.has_setup:
            self._require(None if follows else problem, told)
            self._trials.announced = unfollowed
            if not self._passes(draw):
                self._require(problem, f"{told}. Prepare weights in `setup`, if that is what the code does")
        else:
            if not follows:
                self._inputs.refill()
                # If this passes, it is the first call that looks at them, and not `setup`.
                if self._passes(draw, call=self._workload.set_up_again()):
                    self._require(problem, told)
                self.checked.holds = False
                self._warn("follows_no_input")
            self._inputs.held.update(unfollowed)

    def _on_new_values(self, draw: int, poisoned: bool, when: str) -> tuple[_Known, Trial]:
        trial, ruling = self._try(draw, poisoned)
        call_us = self._trials.caller.last_us
        if self._context.any_rank(ruling.wrong):
            self._excuse(draw, ruling.wrong, when)
            trial, ruling = self._try(draw, poisoned)
            self._require(ruling.wrong, f"{when} was wrong: {{}}")
        assert trial is not None
        self._new_values_us = min(self._new_values_us, call_us)
        self._can_fail |= ruling.can_fail
        return _Known(draw, poisoned, self._trials.remember(trial, ruling)), trial

    def _repeat(self, known: list[_Known], when: str) -> None:
        """Two draws in turn, so that an answer which is left over from the call before is wrong."""
        began_s, trials = time.monotonic(), self._trials
        if any(each.answer is None for each in known):
            return
        for count, (draw, poisoned, answer) in enumerate(itertools.cycle(known), 1):
            self._inputs.refill(draw, keep_outputs=not poisoned)
            trial = trials.play(draw, poisoned)
            differs = not trials.gave(trial, answer or {})
            if self._context.any_rank(differs):  # which is no fault by itself, since sums may come in any order
                self._require(self._rule(trial, _LATER_SLACK).wrong, f"{when} was wrong: {{}}")
            (spent_s,) = self._context.groups.largest([time.monotonic() - began_s])
            if not any(count < calls and spent_s < seconds for calls, seconds in _REPEATS):
                break
        self._require(self._inputs.breach())

    def _call_on_leftovers(self, trial: Trial) -> None:
        """A state that begins as zeros hides what later calls do with it. Right code may need it cleared, too."""
        inputs, context = self._inputs, self._context
        fresh = {*inputs.renewable(), *inputs.outputs, *inputs.adopted, *inputs.expanded(context.benchmark.reset)}
        states = [
            name for name, now in inputs.tensors.items() if name not in fresh and not same_bits(now, trial.before[name])
        ]
        if not states or context.brief or context.groups.size > 1:
            return
        if not has_room("cpu", sum(inputs.tensors[name].nbytes for name in states), 1):
            raise NoRoom("there is no room for a copy of what a call leaves in the tensors")
        left = {name: inputs.tensors[name].detach().to("cpu", copy=True) for name in states}
        inputs.refill()
        for name, values in left.items():
            inputs.tensors[name].data.copy_(values)
        with contextlib.suppress(RuntimeError, IndexError):  # the timing will show what that comes to
            if self._trials.rule(self._trials.play(0), _LATER_SLACK).wrong:
                self._warn("needs_reset", names=", ".join(states))

    def _try_edges(self, ruling: CheckResult, answer: Tensors) -> None:
        try:
            self._require(dropped_tail(self._trials, ruling, answer))
        except NoRoom as lack:  # the other probes need less, and still go on
            self._warn("checked_in_part", why=f"for want of memory: {lack}")

    def _vary_plain_weights(self, answer: Tensors) -> None:
        reference = self._trials.judge.reference
        shared, lacking = reference.plain_weights() if reference else ([], [])
        if lacking:
            self.checked.holds = False
            self._warn("lacks_weights", names=abridged(lacking, 3))
        if shared and self._has_time(_RULINGS_TO_SPARE[0]):
            problem, unread = try_plain_weights(self._trials, shared, answer, _LATER_SLACK)
            self._require(problem)
            if unread:
                self.checked.holds = False
                self._warn("ignores_weights", names=abridged(unread, 3))

    def before_timing(self) -> None:
        """Unless the answer is wrong, the tensors are afterwards as they began."""
        trials, context = self._trials, self._context
        with self._noting_failure():
            try:
                trial, ruling = self._first()
            except NoRoom as lack:
                self._goes_on = self.checked.holds = False
                self._warn("not_checked", why=lack)
                self._inputs.refill()
                trials.caller()
            else:
                self._describe(trial, ruling)
                if self._goes_on and self._has_time(_RULINGS_TO_SPARE[0]):
                    first = _Known(0, True, trials.remember(trial, ruling))
                    self._call_on_leftovers(trial)
                    del trial
                    second, trial = self._on_new_values(1, False, "a later call")
                    if not context.brief and probes.hands_back(trials, trial):
                        raise _Wrong("the call hands back the memory of an earlier result, and does not write to it")
                    del trial
                    if not context.brief:
                        self._repeat([first, second], "a later call")
                        self._try_short_sums()
                        if first.answer and trials.judge.is_default and context.groups.size == 1:
                            self._try_edges(ruling, first.answer)
                        if first.answer and context.groups.size == 1:
                            self._vary_plain_weights(first.answer)
        if not self.checked.failed:
            self._inputs.refill()
            self._workload.restore()

    def _look_for_a_cache(self, time_us: float) -> None:
        is_suspect = self._inputs.renewable() and probes.is_far_slower(self._new_values_us, time_us)
        if self._context.any_rank(is_suspect) and (times_us := probes.slower_on_new_values(self._trials)):
            self.checked.holds = False
            self._warn("remembers", new=format_time(times_us[0]), same=format_time(times_us[1]))

    def after_timing(self, time_us: float) -> None:
        when = "a call after the timing"
        with self._noting_failure():
            self._require(self._inputs.breach())
            if self._goes_on and self._has_time(_RULINGS_TO_SPARE[1]):
                known = [self._on_new_values(2, True, when)[0]]
                if not self._context.brief:
                    if not self._context.any_rank(self._trials.cost_s > _CHEAP_S):
                        self._repeat([*known, self._on_new_values(3, False, when)[0]], when)
                    self._try_short_sums()
                    self._look_for_a_cache(time_us)
        if self.checked.holds and not self._context.any_rank(self._can_fail):
            self.checked.holds = False
            self._warn("cannot_fail", why=self._rests_on)
        if self._owes_short_sums and not self.checked.failed:
            self.checked.holds = False
            self._warn("fp8_tolerance")
        if held := sorted(name for name in self._inputs.held if not name.startswith(WEIGHTS_PREFIX)):
            self.checked.method["held"] = held
        if not self._context.benchmark.check.repeat:
            self.checked.method["checked_calls"] = 1

"""The probe of code that keeps a state on purpose, as a training step or a decoding step does.

Both sides make a few steps from the same start, on new inputs in each. The results and the state must then agree.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from runner.errors import BadValue, suggest
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.check import eager
from runner.worker.check.calls import Calls, NotApplicable, NotMade
from runner.worker.check.outputs import RESULT, Pair, Slices, is_numeric, parts_of
from runner.worker.check.reference import Reference
from runner.worker.check.sensitivity import jitter_by
from runner.worker.check.tolerances import LATER_CALL_SLACK, TF32_RTOL, epsilon
from runner.worker.check.updates import (
    STATE,
    Limits,
    Match,
    Sample,
    Track,
    Trail,
    fault_in,
    numbers_astray,
    pair_states,
    would_show_half_an_update,
    would_show_no_update,
)
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.memory import NoRoom
from runner.worker.snapshot import Snapshot, Values

_UPDATES = 2  # momentum shows in the second, and what it does to the result in the step after that
_MOST_IDLE_STEPS = 64  # for which an update is awaited
_CLEAR_PERTURBATION = 2**-7  # that a loss shows, even in bfloat16
_PERTURBED_RUNS = 4
_LEAST_PERTURBATION = 2**-19  # 16 units in the last place of float32, so that a ReLU which flips by rounding does here


class _Verdict(NamedTuple):
    """What the steps have shown on this rank."""

    wrong: str | None = None
    unchecked: CaseWarning | None = None
    can_fail: bool = False


def _unchecked(names: list[str], why: str) -> CaseWarning:
    shown = abridged([name.removeprefix(f"{STATE} ") for name in names], 3) if names != [STATE] else "the state"
    return warning("unchecked_state", names=shown, why=why, first=_variable_of(names[0]))


def _may_update_by_hand(trail: Trail) -> bool:
    """Whether a reference makes gradients and counts its calls, as one does that updates weights in only some."""
    counts = any(isinstance(number.start, int) and number.has_changed() for number in trail.numbers.values())
    return counts and any(track.gradient for track in trail.state.values())


def _record_step(
    trail: Trail, step: int, tensors: Tensors, make_step: Callable[[], Any], compared: Callable[[str], bool]
) -> None:
    """Make a step, and note the state, the result and the declared tensors that the first call changed."""
    starts = {name: Sample.of(tensor) for name, tensor in tensors.items() if compared(name) and tensor.numel()}
    returned = make_step()
    trail.record(step)
    if not step:  # the first call has been judged
        return
    for name, start in starts.items():
        trail.record_output(step, name, tensors[name], start)
    for name, part in parts_of(RESULT, returned).items():
        if compared(name) and is_numeric(part):
            trail.record_output(step, name, part)


def _require_copies(snapshot: Snapshot, calls: Calls) -> None:
    if calls.context.any_rank(any(part.start is None and part.has_changed() for part in snapshot.values)):
        raise NoRoom("there is no room for a copy of the state")


class _Steps:
    """Some steps of the code and of its reference, which sets their number. `renews` gives each step new inputs."""

    def __init__(self, calls: Calls, reference: Reference, *, repeats: bool, renews: bool) -> None:
        self._calls, self._reference, self._renews = calls, reference, renews
        self._check = calls.context.benchmark.check
        self._kept = list(range(_UPDATES + 1 if repeats else 1))  # the steps after which the sides are compared
        self._awaited: list[str] = []  # the optimizers whose updates the steps did not reach
        self.ours = Trail(calls.workload.state.start)
        self.ours.record(0)
        self.theirs = self._run_reference(lambda trail: self._until_updated(trail, repeats))
        self._run_code()

    def _until_updated(self, trail: Trail, repeats: bool) -> Iterator[int]:
        """Yield steps until each optimizer of the reference has moved its weights twice, and then one more.

        Of the steps in between, nothing is kept.
        """
        any_rank = self._calls.context.any_rank
        optimizers = trail.optimizers()
        weights = {name: tracks for name, tracks in optimizers.items() if not self._is_ignored(name)}
        if repeats and not optimizers and not self._is_ignored(STATE):
            weights[STATE] = [track for track in trail.state.values() if track.is_weights]
        owed = dict.fromkeys(weights, _UPDATES if repeats else 1)
        n_least, last_update = len(self._kept), -1
        for step in itertools.count():
            yield step
            moved = [name for name in owed if any(track.moved_in(step) for track in weights[name])]
            follows_update = last_update == step - 1
            last_update = step if any_rank(moved) else last_update
            owed = {name: left for name in owed if (left := owed[name] - (name in moved))}
            if step >= n_least:
                self._kept.append(step) if follows_update or last_update == step else trail.forget(step)
            if step + 1 < n_least:
                continue
            self._awaited = [name for name in owed if optimizers or _may_update_by_hand(trail)]
            if not repeats or not (any_rank(self._awaited) or last_update == step):
                return
            if step - last_update >= _MOST_IDLE_STEPS:
                self._awaited = self._awaited if optimizers else []  # it makes only gradients
                return
            try:
                self._calls.require_time(step + 2)  # the code has all its steps yet to make
            except NotMade:
                return

    def _is_compared(self, name: str) -> bool:
        is_the_functions = self._check.compare and name.startswith(RESULT)
        return name in self._calls.first.compared and not is_the_functions

    def _run_code(self) -> None:
        """Go on from the first call. Nothing is put back, so that an iterator of batches stays in step."""
        calls = self._calls
        for step in range(1, self._kept[-1] + 1):
            calls.inputs.refill(step * self._renews)
            calls.context.reseed(1 + step)
            if step in self._kept:
                _record_step(self.ours, step, calls.inputs.tensors, calls.caller, self._is_compared)
            else:
                calls.caller()
        calls.inputs.refill()

    def _run_reference(
        self, steps: Callable[[Trail], Iterator[int]] | None = None, share: float = 0.0, seed: int = 0
    ) -> Trail:
        """Make the reference's steps, with its inputs and its start off at random by up to `share`.

        `steps` picks them as they go. The default is those of the first run.
        """
        calls, inputs = self._calls, self._calls.inputs
        calls.require_time(self._kept[-1] + 1)
        inputs.refill()
        change = jitter_by(share, seed, up_to_dtype=False) if share else None
        with self._reference.stepping(inputs.tensors | inputs.adopted, change) as stepper:
            trail = Trail(stepper.start)
            for step in steps(trail) if steps else range(self._kept[-1] + 1):
                inputs.refill(step * self._renews)
                stepper.load(inputs.tensors)
                if steps or step in self._kept:
                    _record_step(trail, step, stepper.tensors, partial(stepper.step, step), self._is_compared)
                else:
                    stepper.step(step)
            _require_copies(stepper.start, calls)
        return trail

    def _is_ignored(self, *names: str) -> bool:
        return any(_covers(entry, name) for entry in self._check.ignore for name in names)

    def _schedules_astray(self) -> list[str]:
        """Name the plain numbers that do not move as the reference's, but for those that follow data or the clock."""
        ours, theirs = self.ours.numbers, self.theirs.numbers
        places = numbers_astray(self.ours, self.theirs)
        places = [place for place in places if not self._is_ignored(ours[place].name, theirs[place].name)]
        if not self._calls.context.any_rank(places):
            return []
        again = self._run_reference(share=_CLEAR_PERTURBATION).numbers
        return [theirs[place].name for place in places if again.get(place) == theirs[place]]

    def _precision(self) -> torch.dtype:
        """Give the coarsest dtype that the reference's steps or ours are meant to compute in."""
        policy = self._calls.trials.judge.tolerances
        dtypes = [track.start.values.dtype for track in self.theirs.state.values() if track.start and track.is_weights]
        dtypes += filter(None, (policy.inputs_precision, policy.autocast))
        return max(dtypes, key=epsilon, default=torch.float32)

    def _limits(self, match: Match) -> Limits:
        policy = self._calls.trials.judge.tolerances
        expected = next(iter(match.theirs.steps.values())).values
        if self._check.cosine and expected.is_floating_point():
            return Limits(math.sqrt(2 - 2 * self._check.cosine), is_strict=False)
        pair = Pair(match.theirs.name, expected, expected)
        tolerance = policy.for_output(pair, expected, Slices.of(expected), LATER_CALL_SLACK)
        rtol = tolerance.slack_rtol
        if policy.allows_tf32 and not tolerance.has_own_rtol and expected.is_floating_point():
            rtol = max(rtol, TF32_RTOL)
        is_fine = epsilon(self._precision()) < _LEAST_PERTURBATION
        return Limits(rtol, tolerance.atol or 0.0, tolerance.is_default and is_fine)

    def _matches(self) -> tuple[list[Match], list[Track]]:
        matches, unpaired = pair_states(self.ours, self.theirs)
        for key, track in self.theirs.outputs.items():
            matches.append(Match(self.ours.outputs.get(key, Track(track.name)), track))
        trails = self.ours, self.theirs
        names = [track.name for trail in trails for track in trail.tracks()]
        names += [number.name for trail in trails for number in trail.numbers.values()]
        for entry in self._check.ignore:
            if entry.startswith(f"{STATE} ") and not any(_covers(entry, name) for name in names):
                raise BadValue(f"check.ignore names '{entry}', which is not in the state. {suggest(entry, names)}")
        matches = [match for match in matches if not self._is_ignored(match.ours.name, match.theirs.name)]
        return matches, [track for track in unpaired if not self._is_ignored(track.name)]

    def _perturbed_runs(self) -> Iterator[dict[tuple[str, int], Track]]:
        policy = self._calls.trials.judge.tolerances
        share = max(_LEAST_PERTURBATION, epsilon(self._precision()), epsilon(torch.float16) * policy.allows_tf32)
        for seed in range(_PERTURBED_RUNS):
            trail = self._run_reference(None, share, seed)
            yield {_key(track): track for track in trail.tracks() if track.steps}

    def judge(self) -> _Verdict:
        """Compare the two sides. While they differ, find out how much the reference differs from itself by rounding."""
        any_rank = self._calls.context.any_rank
        matches, unpaired = self._matches()
        runs: list[dict[tuple[str, int], Track]] = []

        def others(match: Match) -> list[Track]:
            return [run[_key(match.theirs)] for run in runs if _key(match.theirs) in run]

        def faults_among(some: list[Match]) -> list[tuple[Match, str]]:
            return [(match, fault) for match in some if (fault := fault_in(match, self._limits(match), others(match)))]

        faults = faults_among(matches)
        if any_rank(faults):
            eager.allow_for_autocast(self._calls.trials)
            for run in self._perturbed_runs():
                runs.append(run)
                faults = faults_among([match for match, _ in faults])
                if not any_rank(faults):
                    break
        certain = [(match, fault) for match, fault in faults if match.is_certain]
        astray = [] if any_rank(certain) else self._schedules_astray()
        if certain:
            certain.sort(key=lambda pair: not pair[0].theirs.is_weights)  # the rest may only follow from those
            more = f", and {len(certain) - 1} more differ" if len(certain) > 1 else ""
            return _Verdict(f"{certain[0][1]}{more}{self._hint(certain[0][0])}")
        unpaired += [match.theirs for match, _ in faults]
        state = [match for match in matches if match.theirs.name.startswith(STATE) and match.theirs.has_changed()]
        state = [match for match in state if not match.theirs.is_one_number]  # a step's count says nothing of its work
        can_fail = any(would_show_no_update(match.theirs, self._limits(match), others(match)) for match in state)
        n_weights = {True: 0, False: 0}  # by whether their updates show. A bias before a norm has none that could.
        for match in (match for match in state if match.theirs.is_weights and match.theirs.start):
            shows = would_show_half_an_update(match.theirs, self._limits(match), others(match))
            n_weights[shows] += math.prod(next(iter(match.theirs.shapes().values())))
        is_lost = bool(state and not can_fail) or n_weights[False] > n_weights[True]
        doubts = {
            "the code has nothing that matches. Keep the same in the code": [track.name for track in unpaired],
            "the code's do not move alike, as when a scheduler is not stepped. Move them alike": astray,
            "the steps that could be made did not reach its updates. Update the weights more often": self._awaited,
            "its updates are lost in rounding. Raise the learning rate": [STATE] if is_lost else [],
        }
        return _Verdict(None, next((_unchecked(names, why) for why, names in doubts.items() if names), None), can_fail)

    def _hint(self, match: Match) -> str:
        is_scratch = match.ours.name.startswith(STATE) and not match.ours.is_weights and ".grad" not in match.ours.name
        return f". If that is meant, set check.ignore: [{_variable_of(match.ours.name)}]" if is_scratch else ""


def _key(track: Track) -> tuple[str, int]:
    return track.name, min(track.steps)


def _covers(entry: str, name: str) -> bool:
    """Whether an entry of `check.ignore` names an array of the state, or something that holds it."""
    return entry.partition(" ")[0] == STATE and name.startswith(entry) and name[len(entry) :][:1] in " .["


def _variable_of(name: str) -> str:
    """Shorten the name of an array to that of what holds it, as far as a YAML list can spell it without quotes."""
    return name.partition("[")[0]


def is_training(calls: Calls) -> bool:
    """Whether the first call changed weights, as the reference does, or a state that cannot be put back.

    No further probe begins from the start then.
    """
    if not (calls.reference and calls.reference.keeps_state):
        return False
    changed = (part for part in calls.workload.state.start.changed() if isinstance(part, Values))
    has_trained = any(getattr(part.buffer, "requires_grad", False) for part in changed)
    return calls.context.any_rank(has_trained or calls.workload.state.is_lost())


def training_step(calls: Calls) -> list[CaseWarning]:
    """Fail if the state or the results differ from the reference's in a few steps, of which the first call is one."""
    reference, context, inputs = calls.reference, calls.context, calls.inputs
    check, state = context.benchmark.check, calls.workload.state
    if not (reference and reference.keeps_state):
        if named := [entry for entry in check.ignore if entry.startswith(f"{STATE} ")]:
            raise BadValue(f"check.ignore names '{named[0]}', but no state is compared, since the reference keeps none")
        raise NotApplicable("the reference keeps no state" if reference else "there is no reference")
    if context.any_rank(state.unwatched):
        raise NotMade("since the state is too large to follow")
    _require_copies(state.start, calls)
    is_lost = context.any_rank(state.is_lost())
    if is_lost or calls.trials.judge.not_random is not None:
        why = "compiled code draws other random numbers. Turn dropout off"
        if is_lost:
            why = "the code donates arrays that there was no room to copy. Measure a smaller case"
        return [] if STATE in check.ignore else [_unchecked([STATE], why)]

    repeats = check.repeat and not state.resetter()
    rewritten = calls.rewritten_weights(calls.first)
    calls.require_time(2 * (_UPDATES + 1 if repeats else 1))
    verdict = _Steps(calls, reference, repeats=repeats, renews=True).judge()
    if context.any_rank(verdict.wrong) and repeats and calls.workload.has_setup and inputs.renewable():
        # Only one of the two may work on a copy that its `setup` made of an input.
        inputs.refill()
        calls.trials.run(0)
        if not context.any_rank(_Steps(calls, reference, repeats=True, renews=False).judge().wrong):
            return [warning("follows_no_input")]
    if context.any_rank(verdict.wrong) and repeats and context.any_rank(rewritten):
        inputs.refill()
        calls.trials.run(0)
        inputs.keep_repacked(rewritten)
        if not context.any_rank(_Steps(calls, reference, repeats=True, renews=True).judge().wrong):
            raise BadValue(
                f"the first call rewrites {abridged(rewritten, 3) or 'weights'}, and the code keeps a state that must "
                "be put back without undoing that. Rewrite the weights in the constructor"
            )
    calls.trials.fail_if(verdict.wrong)
    calls.can_fail |= verdict.can_fail
    return [verdict.unchecked] if verdict.unchecked else []

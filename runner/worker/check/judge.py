"""The judgement of one call: each of its outputs is held against the right answer, by the rule that applies to it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from runner.config.check import Check, covers
from runner.errors import BadValue, suggest
from runner.units import abridged
from runner.worker.check import criteria
from runner.worker.check.compare import Closeness, compare
from runner.worker.check.evidence import Comparison, Evidence, gather_evidence
from runner.worker.check.expect import ExpectOracle
from runner.worker.check.key_rounding import with_key_rounding
from runner.worker.check.outputs import (
    IDLE_CALLS,
    NO_WORK,
    RESULT,
    Derivation,
    Mismatch,
    Oracle,
    Pair,
    Slices,
    Trial,
    as_dense,
    expected_values,
    is_inexact,
    is_numeric,
    parts_of,
    widen,
)
from runner.worker.check.reference import Reference, ReferenceOracle
from runner.worker.check.sensitivity import Doubt, OtherAnswers, rounding_error, to_float64
from runner.worker.check.tolerances import Bounds, Tolerance, TolerancePolicy, default_rtol, for_tf32, is_stricter_than
from runner.worker.inputs.bits import Tensors, same_bits
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.workload import Workload

_MOST_LISTED = 12  # names of outputs, in a message
_MOST_AT_BOUNDARY = 0.1  # of a quantiser's codes. If more are one step off, it rounds in another way
_TIMES_EXCUSED = 2.0  # idle code that is no further off than so many times an error that passed might pass too


@dataclass
class CheckResult:
    """The judgement of one call, on this rank."""

    wrong: str | None = None  # what is wrong with the answer
    within_tf32: bool = False  # it is wrong, but would be right for TF32
    compared: dict[str, Closeness] = field(default_factory=dict)  # by the output's name
    derived: dict[str, list[str]] = field(default_factory=dict)  # the keys of `expect` through which each is compared
    caught_idle: set[str] = field(default_factory=set)  # those of IDLE_CALLS that some key would fail
    can_fail: bool = False  # a wrong answer would have been noticed
    why_cannot_fail: str = ""
    unproved: str = ""  # why an output that passed may be wrong all the same, whatever the others prove
    evidence: Evidence | None = None  # of the output that is wrong, if it has values to compare

    def errors(self) -> tuple[float, float]:
        """Return the largest error and the root mean square error, over all outputs."""
        outputs = self.compared.values()
        squares = sum(output.squares for output in outputs)
        count = sum(output.count for output in outputs)
        return max((output.error_max for output in outputs), default=0.0), math.sqrt(squares / max(count, 1))


@dataclass
class _Output:
    """One numeric output while it is judged."""

    pair: Pair
    actual: torch.Tensor
    expected: Slices
    closeness: Closeness = field(default_factory=Closeness)
    tolerance: Tolerance | None = None  # None under `cosine` and `compare`
    within_tf32: bool = False
    unproved: str = ""


def _compare_form(pair: Pair) -> None:
    """Raise Mismatch unless an output that depends on random numbers has the right shape, and is finite if due."""
    if not is_numeric(pair.expected):
        return
    if not is_numeric(pair.actual):
        raise Mismatch(f"{pair.name} is not a tensor or a number")
    actual, expected = as_dense(pair.actual), expected_values(pair)
    if actual.shape != expected.shape:
        raise Mismatch(f"{pair.name} has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if not widen(actual).isfinite().all() and all(widen(values).isfinite().all() for _, values in expected.pieces()):
        raise Mismatch(f"{pair.name} has values that are NaN or infinite")


def _precision_hint(actual: torch.dtype, precision: torch.dtype) -> str:
    given = str(actual).removeprefix("torch.")
    needed = str(precision).removeprefix("torch.")
    model = "inputs" if is_inexact(precision) else "expected values"
    return f". It is {given}, but is judged as {needed}, like the {model}; to allow less, set check.rtol"


def _excuse_vanishing_gradients(outputs: list[_Output]) -> None:
    """Ask no proof of a gradient that is zero beside the others on both sides, as that of a key's bias is."""
    gradients = [output for output in outputs if output.pair.name.endswith(".grad")]
    noise = rounding_error(torch.float32) * max((output.closeness.largest for output in gradients), default=0.0)
    for output in gradients:
        if output.closeness.largest + output.closeness.error_max < noise:
            output.unproved = ""


class Judge:
    """The comparison of all outputs of a call with what `expect` or the reference gives, on one rank."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs = inputs
        self._check: Check = inputs.context.benchmark.check
        self.reference = None if self._check.expect else Reference(workload, inputs)
        self.tolerances = TolerancePolicy(inputs)
        self._function = criteria.CompareFunction(inputs.context) if self._check.compare else None
        # Where compiled code draws other random numbers than the reference: the outputs that depend on none.
        self.not_random: Collection[str] | None = None
        self._used_entries: set[str] = set()  # of check.tolerances
        self.has_proof = False  # that a wrong answer would be noticed, so the keys of `expect` need not show it again
        self._sources: dict[str, frozenset[str]] = {}  # of each key

    def check(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """Judge a call's answer. `slack` widens the default tolerances. Every rank calls this."""
        result = CheckResult(why_cannot_fail="nothing is compared")
        oracle = self.oracle(trial)
        names: list[str] = []
        outputs: list[_Output] = []
        mismatch = None
        try:
            for pair in oracle.pairs():
                names.append(pair.name)
                if self.is_ignored(pair.name):
                    if not self._is_left_out(pair.name):
                        _compare_form(pair)
                    continue
                if is_numeric(pair.expected):
                    outputs.append(self._compare(trial, pair, slack))
                else:
                    self._compare_other(pair)
                    result.can_fail |= pair.expected is not None
        except Mismatch as error:
            mismatch = f"{error}{self._ignore_hint(names[-1]) if names else ''}"
        else:
            read_by_keys = parts_of(RESULT, trial.result) if self._check.derived_keys else {}
            self._refuse_idle_keys([*names, *read_by_keys], outputs)
            self._ask_function(oracle, trial, outputs)
        self._allow_for_rounding(oracle, trial, outputs)
        self._allow_for_noise(oracle, trial, outputs, slack)
        self._mistrust_plain_tolerance(oracle, trial, outputs, slack)

        result.compared = {output.pair.name: output.closeness for output in outputs}
        for index, output in enumerate(outputs):
            if output.closeness.problem and not output.within_tf32:
                hint = self._tolerance_hint(output, is_first=not index) + self._ignore_hint(output.pair.name)
                evidence = self._evidence(trial, outputs, output.closeness.problem)
                return CheckResult(output.closeness.problem + hint, compared=result.compared, evidence=evidence)
            self._add(result, oracle, trial, output)
        if mismatch:
            return CheckResult(mismatch, compared=result.compared)
        result.evidence = self._evidence(trial, outputs, result.wrong) if result.wrong else None
        return result

    def oracle(self, trial: Trial) -> Oracle:
        if self.reference:
            return ReferenceOracle(self.reference, self._inputs, trial)
        return ExpectOracle(self._check, self._inputs, trial)

    def is_ignored(self, name: str) -> bool:
        """Whether an output's values are not compared: by the user's wish, or since they are random."""
        return self._is_left_out(name) or (self.not_random is not None and name not in self.not_random)

    def _is_left_out(self, name: str) -> bool:
        """Whether `check.ignore` covers an output. That of a module's weight covers its gradient too."""
        ignored = self._inputs.expanded(self._check.ignore)
        is_weights = name.startswith(WEIGHTS_PREFIX) and name.removesuffix(".grad") in ignored
        return is_weights or any(covers(entry, name) for entry in ignored)

    def in_float64(self, oracle: Oracle, name: str, expected: Slices) -> Slices | None:
        """Return what a reference gives in float64, if it can and has not already."""
        if not oracle.can_widen or not is_inexact(expected.dtype) or expected.dtype.to_real() == torch.float64:
            return None
        if self._inputs.context.groups.size > 1:  # the other ranks would not join the reference
            return None
        try:
            exact = next((expected_values(pair) for pair in oracle.pairs(to_float64) if pair.name == name), None)
        except Exception:
            return None
        return exact if exact and exact.shape == expected.shape else None

    def _compare_other(self, pair: Pair) -> None:
        """Raise Mismatch unless a value that is no number, such as a text, is the expected one."""
        is_the_functions = self._function and covers(RESULT, pair.name)
        if not is_the_functions and (type(pair.actual) is not type(pair.expected) or pair.actual != pair.expected):
            raise Mismatch(f"{pair.name} is not {pair.expected!r}")

    def _compare(self, trial: Trial, pair: Pair, slack: float) -> _Output:
        """Hold a numeric output against its expected values, by its tolerance or by what takes the place of that."""
        name, policy = pair.name, self.tolerances
        if not is_numeric(pair.actual):
            kind = "None" if pair.actual is None else f"a {type(pair.actual).__name__}"
            raise Mismatch(f"{name} is {kind}, not a tensor or a number")
        actual, expected = as_dense(pair.actual), expected_values(pair)
        if pair.is_returned and expected.dtype.is_complex and not actual.is_complex():
            raise Mismatch(f"{name} is real, not complex")
        output = _Output(pair, actual, expected)
        has_own_tolerance = bool(policy.entries_for(name))
        is_answer = not name.startswith(WEIGHTS_PREFIX) and not name.endswith(".grad")
        if self._function and is_answer and not has_own_tolerance:
            output.closeness = criteria.measure(name, actual, expected)
        elif (cosine := self._check.cosine) and criteria.takes_cosine(actual.dtype) and not has_own_tolerance:
            output.closeness, constant_passes = criteria.compare_by_cosine(name, actual, expected, cosine)
            if constant_passes and output.closeness.error_max and is_answer:
                output.unproved = (
                    f"the same value all over {name} would have a cosine of {cosine:g}. "
                    "Raise check.cosine, or use check.compare"
                )
        else:
            tolerance = policy.for_output(pair, actual, expected, slack)
            output.tolerance = (policy.allows_tf32 and for_tf32(tolerance)) or tolerance
            starts = self._possible_starts(trial, name, actual.shape)
            output.closeness = compare(name, actual, expected, output.tolerance, starts)
        if output.closeness.all_nan and trial.draw == 0:
            raise BadValue("every expected value is NaN, so the check could not fail. Does it read an `output` tensor?")
        return output

    def _refuse_idle_keys(self, names: list[str], outputs: list[_Output]) -> None:
        """Raise BadValue for a key of the check that has no effect on these outputs."""
        check, listed = self._check, abridged(names, _MOST_LISTED)
        for ignored in check.ignore:
            if ignored.startswith(f"{RESULT} ") and not any(covers(ignored, name) for name in names):
                raise BadValue(f"check.ignore names '{ignored}', but what is compared is {listed}")
            if ignored.startswith(WEIGHTS_PREFIX) and ignored.removesuffix(".grad") not in self._inputs.tensors:
                hint = suggest(ignored, self._inputs.tensors)
                raise BadValue(f"check.ignore names '{ignored}', which is no weight of the module. {hint}")
        if self.not_random is not None:  # the keys were looked at before those outputs were left out
            return
        compared = [output.pair.name for output in outputs]
        listed = abridged(compared, _MOST_LISTED) or "nothing"
        self._used_entries.update(entry for name in compared for entry in self.tolerances.entries_for(name))
        for entry in check.tolerances:
            if entry not in self._used_entries:
                raise BadValue(f"check.tolerances names '{entry}', but what is compared is {listed}")
        if (check.cosine or check.compare) and all(output.tolerance for output in outputs):
            key = "cosine" if check.cosine else "compare"
            judged = "floats and bytes" if check.cosine else "numbers in the result and the tensors that are written"
            raise BadValue(
                f"check.{key} has nothing to judge. It is for {judged}, unless check.tolerances names them, and what "
                f"is compared is {listed}"
            )

    def _ask_function(self, oracle: Oracle, trial: Trial, outputs: list[_Output]) -> None:
        """Let `check.compare` judge the result as a whole, and each tensor that is written."""
        if not self._function:
            return
        judged = [output for output in outputs if not output.tolerance]
        parts = [output for output in judged if covers(RESULT, output.pair.name) and not output.pair.derived]
        questions: list[tuple[str, Any, Any, list[_Output]]] = [
            (output.pair.name, output.actual, criteria.whole(output.expected).to(output.actual.device), [output])
            for output in judged
            if output.pair.derived or not covers(RESULT, output.pair.name)
        ]
        if parts and isinstance(oracle, ReferenceOracle):
            questions.insert(0, (RESULT, *oracle.whole_result(), parts))
        elif parts:
            values = {part.pair.name: criteria.whole(part.expected).to(part.actual.device) for part in parts}
            questions.insert(0, (RESULT, trial.result, criteria.nested_like(trial.result, RESULT, values), parts))
        for name, actual, expected, concerned in questions:
            problem = self._function.problem(name, actual, expected)
            zeros_pass = not problem and self._function.passes_zeros(name, actual, expected)
            for output in concerned:
                output.closeness = replace(output.closeness, problem=problem, zeros_pass=zeros_pass)

    def _allow_for_rounding(self, oracle: Oracle, trial: Trial, outputs: list[_Output]) -> None:
        """Pass the outputs whose errors rounding explains, and note those of the rest that TF32 would explain."""
        wrong = [output for output in outputs if output.tolerance and output.closeness.problem]
        for output, judged in zip(wrong, self._with_other_answers(oracle, trial, wrong), strict=True):
            output.closeness, output.unproved = judged.closeness, judged.unproved
            if output.pair.derived and output.tolerance and output.closeness.problem:
                compared = output.actual, output.expected, output.tolerance, output.closeness
                output.closeness, output.unproved = with_key_rounding(output.pair.name, *compared, output.pair.derived)
        _excuse_vanishing_gradients(outputs)
        if self.tolerances.allows_tf32 or self._inputs.context.device.name == "cpu":
            return
        candidates, in_tf32 = [], []
        for output in wrong:
            usual = output.tolerance if output.closeness.problem else None
            if usual and not is_stricter_than(output.actual.dtype, usual) and (tolerance := for_tf32(usual)):
                candidates.append(output)
                in_tf32.append(self._held_to(trial, output, tolerance))
        for output, judged in zip(candidates, self._with_other_answers(oracle, trial, in_tf32), strict=True):
            output.within_tf32 = not judged.closeness.problem

    def _allow_for_noise(self, oracle: Oracle, trial: Trial, outputs: list[_Output], slack: float) -> None:
        """Under `cosine`, pass a gradient that is right by default. One that is only noise has no direction."""
        if not self._check.cosine:
            return
        gradients = [output for output in outputs if output.pair.name.endswith(".grad") and not output.tolerance]
        wrong = [output for output in gradients if output.closeness.problem]
        for output, judged in zip(wrong, self._by_default(oracle, trial, wrong, slack), strict=True):
            if not (judged.closeness.problem or judged.unproved):
                output.closeness = judged.closeness

    def _mistrust_plain_tolerance(self, oracle: Oracle, trial: Trial, outputs: list[_Output], slack: float) -> None:
        """Mark the outputs that pass only by a `check.atol` which seems to be meant for another."""
        if self._check.atol is None:
            return
        has_integers = any(not is_inexact(output.actual.dtype) for output in outputs)
        loose = []
        for output in outputs if len(outputs) > 1 else ():
            closeness = output.closeness
            if closeness.problem or not closeness.error_max or self.tolerances.entries_for(output.pair.name):
                continue
            is_for_integers = has_integers and is_inexact(output.actual.dtype) and closeness.atol >= 1
            if is_for_integers or (closeness.zeros_pass and closeness.largest):
                loose.append(output)
        for output, judged in zip(loose, self._by_default(oracle, trial, loose, slack), strict=True):
            if judged.closeness.problem:
                output.unproved = (
                    f"{output.pair.name} passes only by an atol of {output.closeness.atol:g}, though its values are at "
                    f"most {output.closeness.largest:.2g}. Give each output its own under check.tolerances"
                )

    def _by_default(self, oracle: Oracle, trial: Trial, outputs: list[_Output], slack: float) -> list[_Output]:
        """Return these outputs as they are judged with no tolerance set. Every rank calls this."""
        compared = []
        for output in outputs:
            tolerance = self.tolerances.default_for(output.pair, output.actual, output.expected, slack)
            compared.append(self._held_to(trial, output, tolerance))
        return self._with_other_answers(oracle, trial, compared)

    def _held_to(self, trial: Trial, output: _Output, tolerance: Tolerance) -> _Output:
        """Compare an output anew, with another tolerance."""
        starts = self._possible_starts(trial, output.pair.name, output.actual.shape)
        closeness = compare(output.pair.name, output.actual, output.expected, tolerance, starts)
        return replace(output, closeness=closeness, tolerance=tolerance)

    def _with_other_answers(self, oracle: Oracle, trial: Trial, outputs: list[_Output]) -> list[_Output]:
        """Return these outputs as they are judged in the light of other right answers. Every rank calls this."""
        doubts = {}
        for output in outputs:
            name, tolerance, closeness = output.pair.name, output.tolerance, output.closeness
            if tolerance and closeness.problem and Doubt.may_arise(tolerance, closeness):
                starts = self._possible_starts(trial, name, output.actual.shape)
                doubts[name] = Doubt(name, output.actual, output.expected, tolerance, closeness, starts)
        OtherAnswers(oracle, self.reference, self.tolerances, self._inputs.context).explain(list(doubts.values()))
        judged = []
        for output in outputs:
            doubt = doubts.get(output.pair.name)
            judged.append(replace(output, closeness=doubt.closeness, unproved=doubt.unproved) if doubt else output)
        return judged

    def _add(self, result: CheckResult, oracle: Oracle, trial: Trial, output: _Output) -> None:
        """Add to `result` what an output proves that is right, or would be for TF32."""
        name, closeness = output.pair.name, output.closeness
        result.wrong = result.wrong or closeness.problem
        result.within_tf32 |= output.within_tf32
        result.unproved = result.unproved or output.unproved
        if output.pair.derived:
            self._add_key(result, output, output.pair.derived)
        elif name in trial.before and not closeness.error_max and same_bits(output.actual, trial.before[name]):
            result.why_cannot_fail = f"{name} is expected to stay as it was"
        elif closeness.zeros_pass and not oracle.is_constant(name):
            is_empty = not output.actual.numel()
            result.why_cannot_fail = f"{name} is empty" if is_empty else f"zeros would pass for {name}"
        else:
            result.can_fail = True

    def _add_key(self, result: CheckResult, output: _Output, derived: Derivation) -> None:
        """Add what an expression over the outputs proves. Of a sort's two keys, each stops one idle call."""
        if self.has_proof:
            return
        name = output.pair.name
        caught = {call for call, value in derived.idle().items() if not self._would_pass(output, value)}
        result.caught_idle |= caught
        if missed := [call for call in IDLE_CALLS if call not in result.caught_idle]:
            result.why_cannot_fail = f"{missed[0]} would pass for {name}"
        else:
            result.can_fail = True
        if name not in self._sources:
            self._sources[name] = derived.sources()
        for source in sorted(self._sources[name]) if NO_WORK in caught else ():
            result.derived.setdefault(source, []).append(name)

    def _would_pass(self, output: _Output, value: Any) -> bool:
        if not is_numeric(value):
            return False
        other = as_dense(value)
        if other.shape != output.actual.shape or not output.tolerance:
            return same_bits(other, output.actual)
        idle = compare(output.pair.name, other, output.expected, output.tolerance, {})
        was_excused = output.closeness.differing and not output.closeness.problem
        return not idle.problem or bool(was_excused and idle.error_max <= _TIMES_EXCUSED * output.closeness.error_max)

    def _evidence(self, trial: Trial, outputs: list[_Output], problem: str) -> Evidence | None:
        """Examine the output that has a problem. Of several that `check.compare` refuses together, take the worst."""
        wrong = [output for output in outputs if output.closeness.problem == problem and output.closeness.count]
        if not wrong:
            return None
        output = max(wrong, key=lambda output: output.closeness.error_max / (output.closeness.usual or 1.0))
        name, actual, closeness = output.pair.name, output.actual, output.closeness
        bounds = Bounds(closeness.rtol, closeness.atol)
        if not output.tolerance:  # a cosine allows each value about so much
            rtol = criteria.norm_limit(self._check.cosine) if self._check.cosine else default_rtol(actual.dtype)
            bounds = Bounds(rtol, rtol * closeness.usual)
        before = None if name in trial.guessed else trial.before.get(name)
        if before is not None and (before.shape, before.dtype) != (actual.shape, actual.dtype):
            before = None
        comparison = Comparison(name, actual, output.expected, bounds, before, states_bounds=not output.tolerance)
        return gather_evidence(comparison, self._inputs.context.deadline_s)

    def _tolerance_hint(self, output: _Output, is_first: bool) -> str:
        """Name the setting that would let a wrong output pass, if its errors look as if they may be meant."""
        name, closeness, dtype = output.pair.name, output.closeness, output.actual.dtype
        if not (output.tolerance and closeness.count) or name.endswith(".grad"):
            return ""
        is_rare_step = closeness.error_max == 1 and closeness.differing <= _MOST_AT_BOUNDARY * closeness.count
        if dtype in (torch.int8, torch.uint8) and is_rare_step:
            setting = f"check.tolerances: {{{name}: {{atol: 1}}}}"
            return f". None is off by more than 1; if a rounding boundary explains that, set {setting}"
        if not is_first and name.startswith(f"{RESULT} ") and not is_inexact(dtype):  # such as sort's indices
            return f". If ties may come in any order, compare the values alone: check.ignore: [{name}]"
        if is_stricter_than(dtype, output.tolerance):
            return _precision_hint(dtype, output.tolerance.precision)
        cosine = self.tolerances.is_default and criteria.passing_cosine(output.actual, output.expected, closeness)
        if cosine:
            return f". If the code is meant to approximate, as a quantised model does, set check.cosine: {cosine}"
        return ""

    def _possible_starts(self, trial: Trial, name: str, shape: torch.Size) -> Tensors:
        """Return the inputs, as they were before the call, of which an output might be a small update."""
        if name in self._check.derived_keys:
            return {}
        candidates = {name: trial.before[name]} if name in trial.before else trial.before
        return {
            input_name: tensor
            for input_name, tensor in candidates.items()
            if tensor.shape == shape and tensor.is_floating_point() and input_name not in self._inputs.outputs
        }

    def _ignore_hint(self, name: str) -> str:
        """Advise on a wrong output that may not be meant to be compared at all."""
        if name.endswith(".grad") and self._inputs.upstream:
            tensor = name.removesuffix(".grad")
            if self._inputs.tensors[tensor].grad is not None:
                return ""
            is_weights = name.startswith(WEIGHTS_PREFIX)
            remedy = "freeze it in the reference too" if is_weights else f"set check.ignore: [{name}]"
            return f". If {tensor} is meant to have no gradient, {remedy}"
        may_be_scratch = name not in self._inputs.outputs and RESULT not in self._check.ignore
        if self.reference and name in self._inputs.tensors and may_be_scratch:
            return f". The reference changes {name}; if that is only scratch space, set check.ignore: [{name}]"
        return ""

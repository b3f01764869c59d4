"""One checked call: `Trials` makes it, and `Judge` says whether its answer is right."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from runner.config.benchmark import Check
from runner.errors import BadValue
from runner.worker.caller import Caller
from runner.worker.check.compare import Closeness, compare
from runner.worker.check.expect import ExpectOracle
from runner.worker.check.outputs import (
    RESULT,
    Change,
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
from runner.worker.check.tolerances import Tolerance, TolerancePolicy, widen_for_noisy_reference
from runner.worker.inputs.bits import PACKED_FP4, Tensors, same_bits
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.workload import Workload

_PERTURBATIONS = 4


class WrongAnswer(Exception):
    """The check has failed. It is raised on every rank, and its text is empty on those whose own answer is right."""


@dataclass
class CheckResult:
    """The judgement of one call, on this rank."""

    wrong: str | None = None  # what is wrong with the answer
    within_tf32: bool = False  # it is wrong, but would be right for TF32
    compared: dict[str, Closeness] = field(default_factory=dict)  # by the output's name
    can_fail: bool = False  # a wrong answer would have been noticed
    why_cannot_fail: str = ""

    def errors(self) -> tuple[float, float]:
        """Return the largest error and the root mean square error, over all outputs."""
        outputs = self.compared.values()
        squares = sum(output.squares for output in outputs)
        count = sum(output.count for output in outputs)
        return max((output.error_max for output in outputs), default=0.0), math.sqrt(squares / max(count, 1))


def _perturbation(share: float, seed: int) -> Change:
    """Make a change that moves each floating value at random, by up to this share of it."""
    generators: dict[torch.device, torch.Generator] = {}

    def perturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.dtype == PACKED_FP4:
            return tensor
        generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(seed))
        factors = torch.empty_like(tensor, dtype=torch.float64).uniform_(1 - share, 1 + share, generator=generator)
        return factors.mul_(widen(tensor)).to(tensor.dtype)

    return perturb


def _to_float64(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor) if is_inexact(tensor.dtype) else tensor


def _precision_hint(actual: torch.dtype, precision: torch.dtype) -> str:
    given = str(actual).removeprefix("torch.")
    needed = str(precision).removeprefix("torch.")
    model = "inputs" if is_inexact(precision) else "expected values"
    return f". It is {given}, but is judged as {needed}, like the {model}; to allow less, set check.rtol"


class Judge:
    """The comparison of all outputs of a call with what `expect` or the reference gives, on one rank."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs = inputs
        self._check: Check = inputs.context.benchmark.check
        self.reference = None if self._check.expect else Reference(workload, inputs)
        self.tolerances = TolerancePolicy(inputs)

    def check(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """Judge a call's answer. `slack` widens the default tolerances."""
        result = CheckResult(why_cannot_fail="nothing is compared")
        oracle = self.oracle(trial)
        names = []
        try:
            for pair in oracle.pairs():
                names.append(pair.name)
                if not self.is_ignored(pair.name):
                    self._check_pair(result, oracle, trial, pair, slack)
        except Mismatch as mismatch:
            hint = self._ignore_hint(names[-1]) if names else ""
            return CheckResult(f"{mismatch}{hint}", compared=result.compared)
        for ignored in self._check.ignore:
            if ignored.startswith(f"{RESULT} ") and not any(f"{name} ".startswith(f"{ignored} ") for name in names):
                raise BadValue(f"check.ignore names '{ignored}', but what is compared is {', '.join(names)}")
        return result

    def oracle(self, trial: Trial) -> Oracle:
        if self.reference:
            return ReferenceOracle(self.reference, self._inputs, trial)
        return ExpectOracle(self._check, self._inputs, trial)

    def is_ignored(self, name: str) -> bool:
        """Whether `check.ignore` covers an output. That of a module's weight covers its gradient too."""
        ignored = self._inputs.expanded(self._check.ignore)
        is_weights = name.startswith(WEIGHTS_PREFIX) and name.removesuffix(".grad") in ignored
        return is_weights or any(name == entry or name.startswith(f"{entry} ") for entry in ignored)

    def in_float64(self, oracle: Oracle, name: str, expected: Slices) -> Slices | None:
        """Return what a reference gives in float64, if it can and has not already."""
        if not oracle.can_widen or not is_inexact(expected.dtype) or expected.dtype.to_real() == torch.float64:
            return None
        exact = self._expected_with(oracle, name, _to_float64)
        return exact if exact and exact.shape == expected.shape else None

    def _check_pair(self, result: CheckResult, oracle: Oracle, trial: Trial, pair: Pair, slack: float) -> None:
        """Judge one output, and add it to `result`. Raise Mismatch if it is wrong by more than TF32 would be."""
        name, actual, expected = pair.name, pair.actual, pair.expected
        if not is_numeric(expected):
            if type(actual) is not type(expected) or actual != expected:
                raise Mismatch(f"{name} is not {expected!r}")
            result.can_fail |= expected is not None
            return
        if not is_numeric(actual):
            kind = "None" if actual is None else f"a {type(actual).__name__}"
            raise Mismatch(f"{name} is {kind}, not a tensor or a number")

        closeness, within_tf32 = self._compare(oracle, trial, pair, slack)
        if closeness.all_nan and trial.draw == 0:
            raise BadValue("every expected value is NaN, so the check could not fail. Does it read an `output` tensor?")
        result.compared[name] = closeness
        if closeness.problem and not within_tf32:
            is_later_part = len(result.compared) > 1 and name.startswith(f"{RESULT} ")
            if is_later_part and not is_inexact(as_dense(actual).dtype):  # such as the indices that sort gives
                hint = f"If ties may come in any order, compare the values alone: check.ignore: [{name}]"
                raise Mismatch(f"{closeness.problem}. {hint}")
            raise Mismatch(closeness.problem)
        result.wrong = result.wrong or closeness.problem
        result.within_tf32 |= within_tf32

        if name in trial.before and not closeness.error_max and same_bits(actual, trial.before[name]):
            result.why_cannot_fail = f"{name} is expected to stay as it was"
        elif closeness.zeros_pass and not oracle.is_constant(name):
            result.why_cannot_fail = f"zeros would pass for {name}" if closeness.count else f"{name} is empty"
        else:
            result.can_fail = True

    def _compare(self, oracle: Oracle, trial: Trial, pair: Pair, slack: float) -> tuple[Closeness, bool]:
        """Compare a numeric output, and also say whether a wrong one would be right for TF32."""
        name, policy = pair.name, self.tolerances
        actual, expected = as_dense(pair.actual), expected_values(pair)
        tolerance = policy.for_output(pair, actual, expected, slack)
        tf32_tolerance = policy.for_tf32(tolerance)
        perturbed = partial(self._perturbed, oracle, name, actual.shape)
        starts = self._possible_starts(trial, name, actual.shape)

        def against(values: Slices, limits: Tolerance) -> Closeness:
            return compare(name, actual, values, limits, perturbed, starts)

        closeness = against(expected, tf32_tolerance if tf32_tolerance and policy.allows_tf32 else tolerance)
        if not closeness.problem or not closeness.count:
            return closeness, False

        # The reference may be the one that is off.
        if policy.is_default and (exact := self.in_float64(oracle, name, expected)):
            noise = compare(name, expected.first(), exact, tolerance._replace(slack=1.0))
            widened = widen_for_noisy_reference(tolerance, name, exact, noise.error_max, noise.share_used)
            to_exact = against(exact, widened)
            if not to_exact.problem:
                return to_exact, False

        if policy.is_stricter_than(actual.dtype, tolerance):
            hint = _precision_hint(actual.dtype, tolerance.precision)
            return replace(closeness, problem=closeness.problem + hint), False
        if tf32_tolerance and not policy.allows_tf32:
            return closeness, not against(expected, tf32_tolerance).problem
        return closeness, False

    def _possible_starts(self, trial: Trial, name: str, shape: torch.Size) -> Tensors:
        """Return the inputs, as they were before the call, of which an output might be a small update."""
        candidates = {name: trial.before[name]} if name in trial.before else trial.before
        return {
            input_name: tensor
            for input_name, tensor in candidates.items()
            if tensor.shape == shape and tensor.is_floating_point() and input_name not in self._inputs.outputs
        }

    def _expected_with(self, oracle: Oracle, name: str, change: Change) -> Slices | None:
        """Return an expected value for changed inputs, or None if the oracle cannot take those."""
        if self._inputs.context.groups.size > 1 and oracle.can_widen:  # the other ranks would not join the reference
            return None
        try:
            return next((expected_values(pair) for pair in oracle.pairs(change) if pair.name == name), None)
        except Exception:
            return None

    def _perturbed(self, oracle: Oracle, name: str, shape: torch.Size, share: float) -> Iterator[Slices]:
        """Yield an expected value for a few sets of inputs that are off at random by up to `share`."""
        for seed in range(_PERTURBATIONS):
            moved = self._expected_with(oracle, name, _perturbation(share, seed))
            if moved is None or moved.shape != shape:
                return
            yield moved

    def _ignore_hint(self, name: str) -> str:
        """Advise on a wrong output that may not be meant to be compared at all."""
        if name.endswith(".grad") and self._inputs.upstream:
            tensor = name.removesuffix(".grad")
            if self._inputs.tensors[tensor].grad is not None:
                return ""
            is_weights = name.startswith(WEIGHTS_PREFIX)
            remedy = "freeze it in the reference too" if is_weights else f"set check.ignore: [{name}]"
            return f". If {tensor} is meant to have no gradient, {remedy}"
        if self.reference and name in self._inputs.tensors and name not in self._inputs.outputs:
            return f". The reference changes {name}; if that is only scratch space, set check.ignore: [{name}]"
        return ""


class Trials:
    """The checked calls of a case. Every rank makes the same calls, and comes to the same decisions."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.workload = workload
        self.inputs = inputs
        self.context = inputs.context
        self.caller = caller
        self.judge = Judge(workload, inputs)
        self.announced: list[str] = []  # the code is told when these change, as torch's own ops would tell it
        self.cost_s = 0.0  # of judging the last call
        self._copy_devices = list(dict.fromkeys([self.context.device.name, "cpu"]))  # the best first
        expect = self.context.benchmark.check.expect
        self._read_by_oracle = inputs.reads(expect) if expect else inputs.tensors.keys()

    def run(self, draw: int, poisoned: bool = True, call: Callable[[], object] | None = None) -> Trial:
        """Copy the tensors as they are, and call the code on them. Where memory runs out, the copies go to the host.

        `poisoned` says that the outputs hold poison, and not an earlier answer. `call` replaces the workload's.
        """
        while self._copy_devices:
            before = self._copy_tensors(self._copy_devices[0], poisoned)
            if before is not None:
                self.workload.restore()
                torch.autograd.graph.increment_version([self.inputs.tensors[name] for name in self.announced])
                self.context.reseed(1 + draw)
                try:
                    return Trial(before, self.caller(call), draw)
                except Exception as error:
                    if self.context.groups.size > 1 or not is_out_of_memory(error):
                        raise
                for name, saved in before.items():
                    self.inputs.tensors[name].data.copy_(saved)
                del before
            self._copy_devices.pop(0)
        raise NoRoom("there is no room for copies of the tensors")

    def check(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """Look at the redzones, and judge the answer. Raise NoRoom on every rank if one lacks the memory."""
        began_s = time.monotonic()
        result, no_room = CheckResult(), None
        breach = self.inputs.breach()
        try:
            result = self.judge.check(trial, slack)
        except Exception as error:
            nobody_waits = self.context.groups.size == 1 or self.context.benchmark.check.expect
            if not (nobody_waits and (isinstance(error, NoRoom) or is_out_of_memory(error))):
                raise
            no_room = str(error) if isinstance(error, NoRoom) else "it ran out of memory"
        self.cost_s = time.monotonic() - began_s
        if self.context.any_rank(breach):
            return CheckResult(breach)
        if self.context.any_rank(no_room):
            raise NoRoom(no_room or "another rank ran out of memory")
        return result

    def fail_if(self, problem: str | None, prefix: str = "", suffix: str = "") -> None:
        """Raise WrongAnswer on every rank if any has a problem."""
        if self.context.any_rank(problem):
            raise WrongAnswer(f"{prefix}{problem}{suffix}" if problem else "")

    def copy_answer(self, trial: Trial, result: CheckResult, on_host: bool = False) -> Tensors | None:
        """Copy a right answer, to know it again by. Return None for want of room."""
        answer = self._outputs(trial, result.compared)
        # Two of these are held at a time. On the device, that is beside all that a trial needs.
        place, needed_bytes = "cpu", 2 * sum(tensor.nbytes for tensor in answer.values())
        if not on_host:
            place = self.context.device.name
            needed_bytes = 2 * needed_bytes + 4 * sum(tensor.nbytes for tensor in trial.before.values())
        if self.context.any_rank(not has_room(place, needed_bytes, self.context.groups.size)):
            return None
        return {name: tensor.to("cpu" if on_host else tensor.device, copy=True) for name, tensor in answer.items()}

    def gave(self, trial: Trial, answer: Tensors) -> bool:
        """Whether a call gave this answer, bit for bit, on this rank."""
        outputs = self._outputs(trial, answer)
        return outputs.keys() == answer.keys() and all(same_bits(outputs[name], answer[name]) for name in answer)

    def _copy_tensors(self, device: str, poisoned: bool) -> Tensors | None:
        """Copy the tensors to a device, or return None for want of room."""
        inputs = self.inputs
        # Poison is kept as one value, and so is an output that nothing reads.
        as_one_value = {
            name
            for name in inputs.outputs
            if inputs.infos[name].numel() and (poisoned or name not in self._read_by_oracle)
        }
        to_copy = {
            name: tensor.detach()
            for name, tensor in inputs.tensors.items()
            if name not in as_one_value and name not in inputs.adopted
        }
        needed_bytes = sum(tensor.nbytes for tensor in to_copy.values())
        if device != "cpu":  # as much again is left for the code's own results, since the host can hold the copies
            needed_bytes *= 2
        if self.context.any_rank(not has_room(device, needed_bytes, self.context.groups.size)):
            return None
        copies = {name: tensor.to(device, copy=True) for name, tensor in to_copy.items()} | inputs.adopted
        for name in as_one_value:
            tensor = inputs.tensors[name].detach()
            copies[name] = tensor[(0,) * tensor.dim()].clone().expand(tensor.shape)
        return {name: copies[name] for name in inputs.tensors}

    def _outputs(self, trial: Trial, names: Collection[str]) -> Tensors:
        """Return the outputs with these names, as they are after this call."""
        values = {**parts_of(RESULT, trial.result), **self.inputs.reachable()}
        values |= {f"{name}.grad": tensor.grad for name, tensor in self.inputs.tensors.items()}
        if RESULT in values and f"{RESULT} 0" in names:  # `expect` has a list of one
            values[f"{RESULT} 0"] = values[RESULT]
        return {name: as_dense(values[name]) for name in names if values.get(name) is not None}

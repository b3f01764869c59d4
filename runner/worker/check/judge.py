"""The ruling on one call.

Calls whose answer can be judged afterwards.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from runner.config.benchmark import Check
from runner.errors import BadValue
from runner.plan.shapes import evaluate_tolerances
from runner.worker.caller import Caller
from runner.worker.check import fp8, tf32
from runner.worker.check.compare import Closeness, compare
from runner.worker.check.expect import Change
from runner.worker.check.oracles import RESULT, ByExpect, ByReference, Mismatch, Oracle, Pair, Trial
from runner.worker.check.reference import Reference, is_numeric, parts_of
from runner.worker.check.slices import Slices, widen
from runner.worker.check.tolerances import Tolerance, coarsest, default_rtol, is_inexact, precision_for, survey
from runner.worker.inputs.bits import PACKED_FP4, Tensors, same_bits, unpacked
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs
from runner.worker.inputs.views import is_dense, to_tensor
from runner.worker.workload import Workload

_DISTURBANCES = 4
_NOISY_REFERENCE = (2.0, 8.0)  # the code may have this many times its error, up to this many times the tolerance


@dataclass
class CheckResult:
    wrong: str | None = None
    tf32: bool = False  # it is wrong, but would be right for TF32
    found: dict[str, Closeness] = field(default_factory=dict)  # for all that was compared, by name
    can_fail: bool = False
    rests_on: str = ""  # why it cannot

    def errors(self) -> tuple[float, float]:
        """The largest and the root mean square."""
        found = self.found.values()
        squares, count = sum(each.squares for each in found), sum(each.count for each in found)
        return max((each.error_max for each in found), default=0.0), math.sqrt(squares / max(count, 1))


def _disturbance(share: float, seed: int) -> Change:
    generators: dict[torch.device, torch.Generator] = {}

    def disturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.dtype == PACKED_FP4:
            return tensor
        generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(seed))
        factors = torch.empty_like(tensor, dtype=torch.float64).uniform_(1 - share, 1 + share, generator=generator)
        return factors.mul_(widen(tensor)).to(tensor.dtype)

    return disturb


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor) if is_inexact(tensor.dtype) else tensor


def as_tensor(value: Any) -> torch.Tensor:
    tensor = unpacked(to_tensor(value).detach())
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor if is_dense(tensor) else tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def expected_values(pair: Pair) -> Slices:
    if isinstance(pair.expected, Slices):
        return pair.expected
    expected, shape = as_tensor(pair.expected), tuple(getattr(pair.actual, "shape", ()))
    if getattr(pair.actual, "is_nested", False):
        return Slices.of(expected)
    count = math.prod(shape)
    if expected.numel() == 1 and count and (count == 1 or (pair.fills and not expected.dim())):
        expected = expected.reshape(()).expand(shape)
    return Slices.of(expected)


class Judge:
    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._inputs = inputs
        self._check: Check = inputs.context.benchmark.check
        self.reference = None if self._check.expect else Reference(workload, inputs)
        self._rtol, self._atol = evaluate_tolerances(self._check, inputs.plain_scope())
        self.is_default = self._rtol is None and self._atol is None
        self.allows_tf32 = False
        self.most_truncation = 0.0  # that is allowed to an FP8 accumulator
        given = (tensor for name, tensor in inputs.reachable().items() if name not in inputs.outputs)
        self.inputs_precision = coarsest(tensor.dtype for tensor in given)

    def oracle(self, trial: Trial) -> Oracle:
        if self.reference:
            return ByReference(self.reference, self._inputs, trial)
        return ByExpect(self._check, self._inputs, trial)

    def is_ignored(self, name: str) -> bool:
        ignored = self._inputs.expanded(self._check.ignore)
        is_weights = name.startswith(WEIGHTS_PREFIX) and name.removesuffix(".grad") in ignored
        return is_weights or any(name == each or name.startswith(f"{each} ") for each in ignored)

    def _allowance(self, pair: Pair, actual: torch.Tensor, expected: Slices, slack: float) -> Tolerance:
        dtype, rounding = actual.dtype, None
        if isinstance(pair.actual, float):  # from .item(), so no more exact than the tensors that it came from
            dtype = coarsest(tensor.dtype for tensor in self._inputs.tensors.values()) or dtype
        is_declared = not pair.name.startswith(RESULT) or pair.name in self._inputs.tensors
        is_literal = self._check.expect and not hasattr(pair.expected, "shape")
        if self.inputs_precision and not is_inexact(expected.dtype) and not is_literal:
            # Whole numbers that come from floats are indices or counts, whatever dtype the code gives them in.
            precision, rounding = expected.dtype, dtype if is_declared and is_inexact(dtype) else None
        elif is_declared:
            precision = max(dtype, expected.dtype, key=default_rtol) if is_inexact(dtype) else dtype
        else:
            is_scalar = isinstance(pair.expected, float) and not self._check.expect
            theirs = self.inputs_precision or expected.dtype if is_scalar else expected.dtype
            precision = precision_for(dtype, theirs, self.inputs_precision) if is_inexact(dtype) else dtype
            if self._check.expect and default_rtol(dtype) > default_rtol(precision):
                rounding = dtype  # `expect` names no dtype, and a cast is an op like any other
        if self._rtol is not None:
            return Tolerance(dtype, self._rtol, self._atol, is_default=False)
        slack = slack if self.is_default else 1.0
        more = loss = 0.0
        if self.most_truncation and is_inexact(precision):
            more, loss = fp8.tolerances(fp8.operands(self._inputs), actual.numel(), self.most_truncation)
        return Tolerance(precision, default_rtol(precision) + more, self._atol, self.is_default, rounding, slack, loss)

    def _again(self, oracle: Oracle, name: str, change: Change) -> Slices | None:
        """An expected value for other inputs. None if the oracle cannot take those."""
        if self._inputs.context.groups.size > 1 and oracle.can_widen:  # the other ranks would not join the reference
            return None
        try:
            return next((expected_values(pair) for pair in oracle.pairs(change) if pair.name == name), None)
        except Exception:
            return None

    def _disturbed(self, oracle: Oracle, name: str, shape: torch.Size, share: float) -> Iterator[Slices]:
        for seed in range(_DISTURBANCES):
            if (moved := self._again(oracle, name, _disturbance(share, seed))) is None or moved.shape != shape:
                return
            yield moved

    def exactly(self, oracle: Oracle, name: str, expected: Slices) -> Slices | None:
        """What a reference gives in float64, if it can and has not already."""
        if not oracle.can_widen or not is_inexact(expected.dtype) or expected.dtype.to_real() == torch.float64:
            return None
        exact = self._again(oracle, name, to_float64)
        return exact if exact and exact.shape == expected.shape else None

    def _compare(self, oracle: Oracle, trial: Trial, pair: Pair, slack: float) -> tuple[Closeness, bool]:
        """Also whether a wrong value would be right for TF32."""
        name, actual, expected = pair.name, as_tensor(pair.actual), expected_values(pair)
        allowance = self._allowance(pair, actual, expected, slack)
        as_tf32 = allowance._replace(rtol=max(tf32.RTOL, allowance.rtol))
        may_be_tf32 = self._rtol is None and allowance.precision in (torch.float32, torch.complex64)
        starts = {name: trial.before[name]} if name in trial.before else trial.before
        starts = {
            each: start
            for each, start in starts.items()
            if start.shape == actual.shape and start.is_floating_point() and each not in self._inputs.outputs
        }
        against = partial(compare, name, disturbed=partial(self._disturbed, oracle, name, actual.shape), starts=starts)
        found = against(actual, expected, as_tf32 if may_be_tf32 and self.allows_tf32 else allowance)
        if not found.problem or not found.count:
            return found, False
        if self.is_default and (exact := self.exactly(oracle, name, expected)):
            own = compare(name, next(expected.each())[1], exact, allowance._replace(slack=1.0))
            times, most = _NOISY_REFERENCE
            widened = allowance._replace(slack=min(max(allowance.slack, times * own.share_used), most))
            if name.endswith(".grad") and own.error_max * allowance.rtol > survey(exact).largest:
                # It is zero but for rounding, as is that of a bias before a batch norm.
                widened = allowance._replace(atol=most * own.error_max, is_default=False)
            excused = against(actual, exact, widened)
            if not excused.problem:
                return excused, False
        if allowance.precision != actual.dtype and default_rtol(actual.dtype) > allowance.rtol and self._rtol is None:
            given, needed = (str(each).removeprefix("torch.") for each in (actual.dtype, allowance.precision))
            model = "inputs" if is_inexact(allowance.precision) else "expected values"
            hint = f"It is {given}, but is judged as {needed}, like the {model}; to allow less, set check.rtol"
            return replace(found, problem=f"{found.problem}. {hint}"), False
        return found, may_be_tf32 and not self.allows_tf32 and not against(actual, expected, as_tf32).problem

    def _rule_on(self, ruling: CheckResult, oracle: Oracle, trial: Trial, pair: Pair, slack: float) -> None:
        name, actual, expected, _ = pair
        if not is_numeric(expected):
            if type(actual) is not type(expected) or actual != expected:
                raise Mismatch(f"{name} is not {expected!r}")
            ruling.can_fail |= expected is not None
            return
        if not is_numeric(actual):
            kind = "None" if actual is None else f"a {type(actual).__name__}"
            raise Mismatch(f"{name} is {kind}, not a tensor or a number")
        found, is_tf32 = self._compare(oracle, trial, pair, slack)
        if found.all_nan and not trial.seeding:
            raise BadValue("every expected value is NaN, so the check could not fail. Does it read an `output` tensor?")
        ruling.found[name] = found
        if found.problem and not is_tf32:
            may_be_tied = (
                len(ruling.found) > 1 and name.startswith(f"{RESULT} ") and not is_inexact(as_tensor(actual).dtype)
            )
            hint = f". If ties may come in any order, compare the values alone: check.ignore: [{name}]"
            raise Mismatch(found.problem + hint * may_be_tied)
        ruling.wrong, ruling.tf32 = ruling.wrong or found.problem, ruling.tf32 or is_tf32
        if name in trial.before and not found.error_max and same_bits(actual, trial.before[name]):
            ruling.rests_on = f"{name} is expected to stay as it was"
        elif found.blank and not oracle.is_constant(name):
            ruling.rests_on = f"zeros would pass for {name}" if found.count else f"{name} is empty"
        else:
            ruling.can_fail = True

    def rule(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """`slack` widens the default tolerances."""
        ruling, oracle = CheckResult(rests_on="nothing is compared"), self.oracle(trial)
        names = []
        try:
            for pair in oracle.pairs():
                names.append(pair.name)
                if not self.is_ignored(pair.name):
                    self._rule_on(ruling, oracle, trial, pair, slack)
        except Mismatch as mismatch:
            return CheckResult(f"{mismatch}{self._scratch_hint(names[-1]) if names else ''}", found=ruling.found)
        for ignored in self._check.ignore:
            if ignored.startswith(f"{RESULT} ") and not any(f"{name} ".startswith(f"{ignored} ") for name in names):
                raise BadValue(f"check.ignore names '{ignored}', but what is compared is {', '.join(names)}")
        return ruling

    def _scratch_hint(self, name: str) -> str:
        if name.endswith(".grad") and self._inputs.upstream:
            tensor = name.removesuffix(".grad")
            remedy = (
                "freeze it in the reference too" if name.startswith(WEIGHTS_PREFIX) else f"set check.ignore: [{name}]"
            )
            has_none = self._inputs.tensors[tensor].grad is None
            return f". If {tensor} is meant to have no gradient, {remedy}" if has_none else ""
        if self.reference and name in self._inputs.tensors and name not in self._inputs.outputs:
            return f". The reference changes {name}; if that is only scratch space, set check.ignore: [{name}]"
        return ""


_NO_ROOM = "there is no room for copies of the tensors"


class Trials:
    """Every rank makes the same calls, and comes to the same decisions."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.inputs, self.context, self.caller, self.judge = inputs, inputs.context, caller, Judge(workload, inputs)
        self.announced: list[str] = []  # the code is told when these change, as torch's own ops would tell it
        self.cost_s = 0.0  # of the last ruling
        self._restore = workload.restore
        self._places = list(dict.fromkeys([self.context.device.name, "cpu"]))  # for the copies, the best first
        check = self.context.benchmark.check
        self._read = inputs.reads(check.expect) if check.expect else inputs.tensors.keys()

    def _keep(self, poisoned: bool) -> Tensors | None:
        """The tensors as they are before the call, or None for want of room."""
        inputs, place = self.inputs, self._places[0]
        # Poison is kept as one value, and so is an output that nothing reads.
        plain = {name for name in inputs.outputs if inputs.infos[name].numel() and (poisoned or name not in self._read)}
        copied = {
            name: tensor.detach() for name, tensor in inputs.tensors.items() if name not in (*plain, *inputs.adopted)
        }
        # On a GPU as much again is left for the code's own results, since the host can hold the copies instead.
        needed_bytes = sum(tensor.nbytes for tensor in copied.values()) * (1 if place == "cpu" else 2)
        if self.context.any_rank(not has_room(place, needed_bytes, self.context.groups.size)):
            return None
        kept = {name: tensor.to(place, copy=True) for name, tensor in copied.items()} | inputs.adopted
        for name in plain:
            tensor = inputs.tensors[name].detach()
            kept[name] = tensor[(0,) * tensor.dim()].clone().expand(tensor.shape)
        return {name: kept[name] for name in inputs.tensors}

    def play(self, seeding: int, poisoned: bool = True, call: Callable[[], object] | None = None) -> Trial:
        """One call on the tensors as they are."""
        while self._places:
            if (before := self._keep(poisoned)) is not None:
                self._restore()
                torch.autograd.graph.increment_version([self.inputs.tensors[name] for name in self.announced])
                self.context.reseed(1 + seeding)
                try:
                    return Trial(before, self.caller(call), seeding)
                except Exception as error:
                    if self.context.groups.size > 1 or not is_out_of_memory(error):
                        raise
                for name, saved in before.items():
                    self.inputs.tensors[name].data.copy_(saved)
                del before
            self._places.pop(0)
        raise NoRoom(_NO_ROOM)

    def rule(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        began_s, ruling, lack = time.monotonic(), CheckResult(), None
        breach = self.inputs.breach()
        try:
            ruling = self.judge.rule(trial, slack)
        except Exception as error:
            in_step = self.context.groups.size == 1 or self.context.benchmark.check.expect  # no rank waits for this one
            if not (in_step and (isinstance(error, NoRoom) or is_out_of_memory(error))):
                raise
            lack = str(error) if isinstance(error, NoRoom) else "it ran out of memory"
        self.cost_s = time.monotonic() - began_s
        if self.context.any_rank(breach):
            return CheckResult(breach)
        if self.context.any_rank(lack):
            raise NoRoom(lack or "another rank ran out of memory")
        return ruling

    def _observe(self, trial: Trial, names: Collection[str]) -> Tensors:
        """The values that a ruling has these names for, as they are after this trial."""
        found = {**parts_of(RESULT, trial.result), **self.inputs.reachable()}
        found |= {f"{name}.grad": tensor.grad for name, tensor in self.inputs.tensors.items()}
        if RESULT in found and f"{RESULT} 0" in names:  # `expect` has a list of one
            found[f"{RESULT} 0"] = found[RESULT]
        return {name: as_tensor(found[name]) for name in names if found.get(name) is not None}

    def remember(self, trial: Trial, ruling: CheckResult) -> Tensors | None:
        """A copy of a right answer, to know it again by. None for want of room."""
        answer = self._observe(trial, ruling.found)
        # Two of these are held at a time, beside all that a trial needs.
        needed_bytes = 4 * sum(tensor.nbytes for tensor in (*answer.values(), *trial.before.values()))
        if self.context.any_rank(not has_room(self.context.device.name, needed_bytes, self.context.groups.size)):
            return None
        return {name: tensor.clone() for name, tensor in answer.items()}

    def gave(self, trial: Trial, answer: Tensors) -> bool:
        """Whether this rank's answer is that one, bit for bit."""
        now = self._observe(trial, answer)
        return now.keys() == answer.keys() and all(same_bits(now[name], answer[name]) for name in answer)

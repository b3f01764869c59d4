"""What a call gave, paired with what it should have given: by `expect`, or by `reference`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from runner.config.benchmark import Check
from runner.errors import BadValue
from runner.worker.check.expect import Change, Expectation
from runner.worker.check.reference import Reference
from runner.worker.check.slices import Slices, widen
from runner.worker.inputs.bits import Tensors
from runner.worker.inputs.memory import NoRoom, has_room
from runner.worker.inputs.tensors import Inputs, Upstream
from runner.worker.inputs.views import memory_of, opened, tensors_in, to_tensor

RESULT = "result"


@dataclass
class Trial:
    """One call of the code. What it wrote is in the tensors until the next."""

    before: Tensors
    result: Any
    seeding: int  # the state that the global generators began in


class Pair(NamedTuple):
    name: str  # a tensor's, `result`, `result 1` or `x.grad`
    actual: Any
    expected: Any
    fills: bool = False  # one expected number may stand for all the values


class Mismatch(Exception):
    """A result is not of the expected form."""


def _leaves(pair: Pair) -> Iterator[Pair]:
    name, actual, expected, fills = pair.name, opened(pair.actual), opened(pair.expected), pair.fills
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            raise Mismatch(f"{name} should be a dict with the keys {list(expected)}")
        for key in expected:
            yield from _leaves(Pair(f"{name} {key}", actual[key], expected[key], fills))
    elif isinstance(expected, list | tuple) and not isinstance(expected, Slices):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            raise Mismatch(f"{name} should be {len(expected)} values")
        for index, both in enumerate(zip(actual, expected, strict=True)):
            yield from _leaves(Pair(f"{name} {index}", *both, fills))
    else:
        yield pair


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value := opened(value), dict):
        return {key: map_arrays(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_arrays(item, change) for item in value]
    return change(value) if hasattr(value, "shape") else value


def _gradient_pairs(inputs: Inputs, expected: Tensors) -> Iterator[Pair]:
    """No gradient is as good as one of zeros."""
    for name, gradient in expected.items():
        if name in inputs.tensors and ((actual := inputs.tensors[name].grad) is not None or gradient.count_nonzero()):
            yield Pair(f"{name}.grad", actual, gradient)


class Oracle(Protocol):
    """Made for one trial."""

    can_widen: bool  # its values have errors of their own, which inputs in float64 would show

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        """With `change`, for other values of the inputs."""

    def is_constant(self, name: str) -> bool:
        """Whether this expected value is plainly meant to depend on no input."""


class ByExpect:
    can_widen = False

    def __init__(self, check: Check, inputs: Inputs, trial: Trial) -> None:
        self._check, self._inputs, self._trial = check, inputs, trial
        self._expectations: dict[str, Expectation] = {}

    def _pairs(self, name: str, actual: Any, expression: Any, change: Change) -> Iterator[Pair]:
        if name not in self._expectations:
            self._expectations[name] = Expectation(expression, self._inputs, self._trial.before)
        expected = self._expectations[name].value(change)
        is_declared = name in self._inputs.tensors  # and so its shape is not the code's choice
        yield from _leaves(Pair(name, actual, expected, is_declared or isinstance(expected, int | float | complex)))

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        widened: Change = (lambda tensor: change(widen(tensor))) if change else widen
        for name, expression in self._check.expect.items():
            actual = self._inputs.tensors.get(name, self._trial.result)
            if name in self._inputs.tensors or not isinstance(expression, list):
                yield from self._pairs(name, actual, expression, widened)
                continue
            several = list(actual) if isinstance(actual, list | tuple) else [actual]
            if len(several) != len(expression):
                raise Mismatch(f"{name} should be {len(expression)} values")
            for index, (item, part) in enumerate(zip(several, expression, strict=True)):
                yield from self._pairs(f"{name} {index}", item, part, widened)
        if self._inputs.upstream and RESULT in self._check.expect:
            yield from _gradient_pairs(self._inputs, self._gradients(self._inputs.upstream, widened))

    def _gradients(self, upstream: Upstream, change: Change) -> Tensors:
        """Those of the expression for the result, which is worked out whole."""
        inputs, expression = self._inputs, self._check.expect[RESULT]
        leaves = {
            name: change(self._trial.before[name].to(inputs.context.device.name, copy=True))
            for name in inputs.reads(expression)
        }
        for name, leaf in leaves.items():
            leaf.requires_grad_(inputs.tensors[name].requires_grad)
        upstream.send_back(inputs.plain_scope(leaves).evaluate(expression))
        return {name: leaf.grad for name, leaf in sorted(leaves.items()) if leaf.grad is not None}

    def is_constant(self, name: str) -> bool:
        return name in self._inputs.tensors and not self._inputs.reads(self._check.expect[name])


class ByReference:
    def __init__(self, reference: Reference, inputs: Inputs, trial: Trial) -> None:
        self._reference, self._inputs, self._trial = reference, inputs, trial
        self.can_widen = reference.can_widen
        context, size_bytes = inputs.context, sum(tensor.nbytes for tensor in trial.before.values())
        if context.groups.size == 1 and not has_room(context.device.name, size_bytes, 1):
            raise NoRoom("the reference needs copies of the tensors")
        # Taken now, since the reference may write to a buffer that it shares with the code.
        self._result = map_arrays(trial.result, lambda array: to_tensor(array).detach().clone())

    def pairs(self, change: Change | None = None) -> Iterator[Pair]:
        inputs, result = self._inputs, self._result
        returned, changed, gradients = self._reference.answer(self._trial.before, self._trial.seeding, change)
        reachable, has_result = inputs.reachable(), inputs.context.benchmark.has_result
        if has_result and result is not None and self._reference.may_return_outputs:
            # An output that it returns is only a place for the answer, which the code need not use.
            places = {memory_of(tensor) for tensor in tensors_in(returned)}
            changed = {
                name: now for name, now in changed.items() if name not in inputs.outputs or memory_of(now) not in places
            }
        pairs = [Pair(name, reachable[name], value) for name, value in changed.items()]
        if returned is not None and result is not None and has_result:
            pairs.insert(0, Pair(RESULT, result, returned))
        elif returned is not None and not changed.keys() & set(inputs.outputs):
            # A kernel returns nothing, so what the reference returns stands for its outputs.
            several = returned if isinstance(returned, list | tuple) else [returned]
            if len(several) == len(inputs.outputs):
                pairs += [Pair(name, reachable[name], each) for name, each in zip(inputs.outputs, several, strict=True)]
            elif has_result and not changed:
                pairs.append(Pair(RESULT, result, returned))
        pairs += _gradient_pairs(inputs, gradients)
        if not pairs and change is None:
            raise BadValue(
                "the reference returned nothing to compare and wrote to no tensor, so the check could not fail"
            )
        for pair in pairs:
            yield from _leaves(pair)

    def is_constant(self, name: str) -> bool:
        return [name] == list(self._inputs.tensors)

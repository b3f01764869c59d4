"""The check before timing, by `expect` or by `reference`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from runner.config.schema import Check
from runner.errors import BadValue
from runner.expressions import names_in
from runner.worker.workloads.arrays import hand_over, to_tensor
from runner.worker.workloads.closeness import default_rtol, difference, widen
from runner.worker.workloads.loading import load
from runner.worker.workloads.tensors import Inputs, poison

Tensors = dict[str, torch.Tensor]
_TRIALS = 4


class Pair(NamedTuple):
    name: str
    actual: Any
    expected: Any
    sensitivity: Callable[[float], float] | None = None


def _expected_pairs(check: Check, inputs: Inputs, before: Tensors, result: Any) -> Iterator[Pair]:
    def evaluate(expression: Any, disturb: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> Any:
        used = {name: disturb(widen(before[name])) for name in sorted(names_in(expression) & before.keys())}
        return inputs.scope_over(used).evaluate(expression)

    def sensitivity(expression: Any, share: float) -> float:
        """An answer is as good as the format allows if it is exact for inputs that differ by `share`."""
        generator = torch.Generator(inputs.context.device.name).manual_seed(0)

        def disturb(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            return tensor * torch.empty_like(tensor).uniform_(1 - share, 1 + share, generator=generator)

        exact = widen(to_tensor(evaluate(expression)))
        moved = (widen(to_tensor(evaluate(expression, disturb))).sub(exact).abs().double() for _ in range(_TRIALS))
        return max(float(change.nan_to_num(0, 0, 0).mean()) for change in moved)

    for name, expression in check.expect.items():
        actual = inputs.tensors.get(name, result)
        if name not in inputs.tensors and isinstance(expression, list):
            several = list(actual) if isinstance(actual, list | tuple) else [actual]
            if len(several) != len(expression):
                yield Pair(name, actual, expression)
                continue
            for index, (item, part) in enumerate(zip(several, expression, strict=True)):
                yield Pair(f"{name} {index}", item, evaluate(part), partial(sensitivity, part))
        else:
            yield Pair(name, actual, evaluate(expression), partial(sensitivity, expression))


def _same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(*(tensor.detach().reshape(-1).view(torch.uint8) for tensor in (left, right)))


def _reference_pairs(check: Check, inputs: Inputs, before: Tensors, result: Any) -> Iterator[Pair]:
    benchmark = inputs.context.benchmark
    copies = {name: tensor.clone().requires_grad_(inputs.infos[name].requires_grad) for name, tensor in before.items()}
    args, kwargs = (hand_over(part, benchmark.arrays) for part in inputs.arguments(inputs.scope_over(copies)))
    reference = load(check.reference or "", benchmark.folder)
    inputs.context.team.meet()
    returned = reference(*args, **({} if benchmark.kind == "triton" else kwargs))
    inputs.context.device.synchronize()
    changed = [name for name in before if not _same_bits(before[name], copies[name])]
    outputs = [name for name, info in inputs.infos.items() if info.fill == "output"]
    pairs = [Pair(name, inputs.tensors[name], copies[name]) for name in outputs if name in changed]
    if returned is not None and result is not None and benchmark.kind == "python":
        pairs.append(Pair("result", result, returned))
    elif returned is not None and not pairs:
        # A kernel returns nothing, so what the reference returns stands for its outputs.
        several = returned if isinstance(returned, list | tuple) else [returned]
        if len(several) == len(outputs):
            pairs = [Pair(name, inputs.tensors[name], value) for name, value in zip(outputs, several, strict=True)]
        elif benchmark.kind == "python" and not changed:
            pairs = [Pair("result", result, returned)]
    pairs = pairs or [Pair(name, inputs.tensors[name], copies[name]) for name in changed]
    if not pairs:
        raise BadValue("the reference returned nothing to compare and wrote to no tensor, so the check could not fail")
    yield from pairs


def _compare(pair: Pair, check: Check, inputs: Inputs) -> str | None:
    name, actual, expected, sensitivity = pair
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return f"{name} should be a dict with the keys {list(expected)}"
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple) and not (hasattr(actual, "shape") and name in inputs.tensors):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return f"{name} should be {len(expected)} values"
        parts = (Pair(f"{name} {index}", *both) for index, both in enumerate(zip(actual, expected, strict=True)))
        return next(filter(None, (_compare(part, check, inputs) for part in parts)), None)
    if expected is None or isinstance(expected, str):
        return (
            None
            if actual is expected or (isinstance(actual, str) and actual == expected)
            else f"{name} is not {expected!r}"
        )
    if not (hasattr(actual, "shape") or isinstance(actual, int | float | complex)):
        return f"{name} is {'None' if actual is None else f'a {type(actual).__name__}'}, not a tensor or a number"
    got = to_tensor(actual)
    rtol = default_rtol(got.dtype)
    if isinstance(actual, float):  # from .item(), so no more exact than the tensors that it came from
        rtol = max([rtol, *(default_rtol(tensor.dtype) for tensor in inputs.tensors.values())])
    return difference(
        name, got, to_tensor(expected), rtol if check.rtol is None else check.rtol, check.atol, sensitivity
    )


def make_check(inputs: Inputs, call: Callable[[], object]) -> Callable[[], str | None] | None:
    check = inputs.context.benchmark.check
    if check is None or not check.enabled:
        return None

    def run() -> str | None:
        for name, info in inputs.infos.items():
            if info.fill == "output":
                poison(inputs.tensors[name])  # again, since `setup` may have run the code already
        before = {name: tensor.detach().clone() for name, tensor in inputs.tensors.items()}
        inputs.context.team.meet()
        result = call()
        inputs.context.device.synchronize()
        pairs = (_expected_pairs if check.expect else _reference_pairs)(check, inputs, before, result)
        problem = next(filter(None, (_compare(pair, check, inputs) for pair in pairs)), None)
        for name, tensor in inputs.tensors.items():
            tensor.data.copy_(before[name])
            tensor.grad = None
        return problem

    return run

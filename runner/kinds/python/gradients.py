"""The backward pass of a call, alone or with the forward one."""

from collections.abc import Callable
from typing import Any

import torch

from runner.errors import BadValue
from runner.kinds.python.spec import PythonBenchmark
from runner.worker.workloads.tensors import WEIGHTS, Inputs
from runner.worker.workloads.upstream import Start, Upstream


def require_gradients(inputs: Inputs, benchmark: PythonBenchmark) -> None:
    """Those that were asked for, or else of every floating tensor that the code is given."""
    names = [name for name in inputs.tensors if not name.startswith(WEIGHTS)]
    if any(inputs.tensors[name].requires_grad for name in names):
        return
    if benchmark.args or (benchmark.kwargs and not benchmark.inputs):
        names = list(inputs.reads([benchmark.args, benchmark.kwargs]))
    refused = {name for name, tensor in benchmark.tensors.items() if tensor.requires_grad is False}
    inputs.require_gradients(name for name in names if name not in refused)


def refuse_derived(inputs: Inputs) -> None:
    for name, tensor, _ in inputs.scope.copies():
        if tensor.requires_grad:
            raise BadValue(
                f"the backward pass of the argument {name} would be timed with the code's. "
                f"Make it a tensor of its own, with `value: {name}`"
            )


def _leaves_of(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """They include weights that only the code knows of."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(nodes)
    for node in nodes:  # which grows
        found = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= found
        nodes += found
    return [node.variable for node in nodes if hasattr(node, "variable")]


class Passes:
    """Each backward pass has a forward pass of its own, since it may free or overwrite what that has saved."""

    def __init__(self, forward: Callable[[], Any], upstream: Upstream) -> None:
        self._forward, self._upstream = forward, upstream
        self._leaves: list[torch.Tensor] | None = None
        self._ready: tuple[Any, Start] | None = None

    def clear(self) -> None:
        """Gradients do not pile up."""
        self._ready = None
        for leaf in self._leaves or ():
            leaf.grad = None

    def forward(self) -> None:
        self.clear()
        try:
            result = self._forward()
        except RuntimeError as error:
            if "leaf Variable" not in str(error):
                raise
            cure = "Work on a clone of it, or give `requires_grad: false` to a declared tensor"
            raise BadValue(f"the code writes to an input that is to have a gradient. {cure}") from error
        self._ready = (result, self._upstream.start(result))
        if self._leaves is None:
            self._leaves = _leaves_of(self._ready[1][0])

    def finish(self) -> Any:
        """The backward pass, and first the forward one unless that has been made. Gives the forward one's result."""
        if self._ready is None:
            self.forward()
        assert self._ready is not None
        (result, (outputs, gradients)), self._ready = self._ready, None
        torch.autograd.backward(outputs, gradients)
        return result

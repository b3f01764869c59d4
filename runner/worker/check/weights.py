"""The weights of a reference: which of them the code has too, and which take the code's values.

"Ours" is always the code under test.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from runner.errors import BadValue
from runner.units import abridged
from runner.worker.inputs.bits import Tensors, same_bits
from runner.worker.inputs.tensors import WEIGHTS_PREFIX, Inputs, can_scale

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # buffers that are learnt


def _pair_weights(theirs: Tensors, ours: Tensors) -> dict[str, str]:
    """Find our name for each of its weights: the same name, or else that of the same values, from the same seed."""
    pairs = {name: name for name in theirs if name in ours and ours[name].shape == theirs[name].shape}
    for name, weights in theirs.items():
        if name in pairs:
            continue
        for our_name, our_weights in ours.items():
            if our_name not in pairs.values() and same_bits(our_weights, weights.detach()):
                pairs[name] = our_name
                break
    return pairs


def _same_when_cast(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether the first tensor, cast to the dtype of the second, is the second."""
    is_castable = can_scale(left) and can_scale(right) and left.is_complex() == right.is_complex()
    return same_bits(left.detach().to(right.dtype) if is_castable else left.detach(), right.detach())


def is_weights(name: str) -> bool:
    return name.startswith(WEIGHTS_PREFIX)


def _is_learnt(name: str, tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or name.endswith(_STATISTICS)


def _is_all_zeros_or_ones(tensor: torch.Tensor) -> bool:
    if not can_scale(tensor) or not tensor.numel():
        return False
    first = tensor.flatten()[0]
    return first in (0, 1) and bool((tensor == first).all())


def _listed(names: Iterable[str]) -> str:
    return abridged([name.removeprefix(WEIGHTS_PREFIX) for name in names], 3)


class ReferenceWeights:
    """A reference's weights, paired with ours. Each takes our values unless it is in `kept`."""

    def __init__(self, tensors: Tensors, inputs: Inputs, redrawn: Callable[[], Tensors]) -> None:
        """Pick the weights among its `tensors`. `redrawn` makes them anew, from another seed."""
        ours = {name: values for name, values in inputs.adopted.items() if is_weights(name)}
        self.tensors = {name: tensor for name, tensor in tensors.items() if is_weights(name)}
        self.our_names = _pair_weights(self.tensors, ours)
        self.differing: list[str] = []  # we have them too, but with other values
        self.unlike: set[str] = set()  # those of them that are more than a cast away from ours
        self._lacking = [name for name in self.tensors if name not in self.our_names and name not in inputs.packed]
        self._redrawn = redrawn
        self._shares = inputs.context.benchmark.check.weights == "shared"
        for name, our_name in self.our_names.items():
            self._match(name, ours[our_name])
        self.kept = self._kept(self._shares)
        if self._shares and not self.our_names.keys() - self.kept:
            raise BadValue(f"check.weights is `shared`, but {self._why_nothing_is_shared(ours)}")

    def plain(self) -> tuple[list[str], list[str]]:
        """Name the learnt ones that are all 0 or all 1: those that we have, by our names, and those that we lack."""
        shared, lacking = [], []
        for name, weights in self.tensors.items():
            if name in self.kept or not _is_learnt(name, weights) or not _is_all_zeros_or_ones(weights):
                continue
            if name in self.our_names:
                shared.append(self.our_names[name])
            elif name in self._lacking:
                lacking.append(name)
        return shared, lacking

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Keep for a while those that the other value of `check.weights` would keep."""
        before, self.kept = self.kept, self._kept(not self._shares)
        try:
            yield
        finally:
            self.kept = before

    def hint(self, passes_otherwise: bool) -> str:
        """Say what the weights have to do with a wrong answer, which may have passed within `otherwise`."""
        if passes_otherwise and self._shares:
            return f". It passes if the reference keeps its own {_listed(self.differing)}: set check.weights: own"
        if passes_otherwise:
            return (
                f". The code's weights differ from the reference's in {_listed(self.differing)}, and it passes if the "
                "reference is given them. If they are right as they are, set check.weights: shared"
            )
        if self._lacking:
            return f". The reference has its own {_listed(self._lacking)}, and the code has no weights by that name"
        return ""

    def _match(self, name: str, ours: torch.Tensor) -> None:
        """Note how one differs from ours. Equal ones share one copy, since they may be most of the memory."""
        weights = self.tensors[name]
        if same_bits(ours, weights.detach()):
            if weights.is_cpu:
                weights.data = ours
            return
        casts = _same_when_cast(weights, ours), _same_when_cast(ours, weights)
        if not all(casts):
            self.differing.append(name)
        if not any(casts):
            self.unlike.add(name)

    def _kept(self, shares: bool) -> set[str]:
        """Name those that keep their values although we have others for them.

        A buffer that is neither learnt nor drawn, such as a mask, is never shared. It is part of the code.
        """
        if not shares:
            return set(self.differing)
        tables = {name for name in self.differing if not _is_learnt(name, self.tensors[name])}
        redrawn = self._redrawn() if tables else {}
        return {name for name in tables if same_bits(self.tensors[name], redrawn[name])}

    def _why_nothing_is_shared(self, ours: Tensors) -> str:
        if not ours:
            return "the code has no weights to share. Those of a `module` count"
        if not self.tensors:
            return "the reference has no weights. Those of a module count"
        theirs = _listed(self.tensors)
        return f"no weights match in name and shape: the code has {_listed(ours)}, and the reference {theirs}"

"""The gradients that a backward pass starts from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.errors import BadValue
from runner.worker.workloads.derived import tensors_in

Start = tuple[list[torch.Tensor], list[torch.Tensor]]  # outputs, and the gradient of each


def differentiable(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(result) if tensor.is_floating_point() or tensor.is_complex()]


class Upstream:
    """One for each floating tensor that the code returns. They are made when the first call has shown their shapes."""

    def __init__(self, seed_of: Callable[[str, int], int]) -> None:
        self._seed_of, self._draw = seed_of, 0
        self._values: list[torch.Tensor] = []
        self._given: list[torch.Tensor] = []  # a backward pass may overwrite these

    def _drawn(self, index: int, like: torch.Tensor) -> torch.Tensor:
        if like.numel() == 1:  # a loss, whose gradient is 1 in training
            return torch.full_like(like, 1 + self._draw % 4 / 4)
        generator = torch.Generator(like.device).manual_seed(self._seed_of(f"upstream {index}", self._draw))
        return torch.randn(like.shape, device=like.device, generator=generator).to(like.dtype)

    def renew(self, draw: int) -> None:
        self._draw = draw
        self._values = [self._drawn(index, like) for index, like in enumerate(self._values)]
        self.restore()

    def restore(self) -> None:
        for given, values in zip(self._given, self._values, strict=True):
            given.detach().copy_(values)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self._values)

    def _fit(self, outputs: Sequence[torch.Tensor]) -> bool:
        return [each.shape for each in outputs] == [each.shape for each in self._values]

    def start(self, result: Any) -> Start:
        """For the code under test."""
        if not self._fit(outputs := differentiable(result)):
            self._values = [self._drawn(index, output.detach()) for index, output in enumerate(outputs)]
            self._given = [values.clone() for values in self._values]
        pairs = [pair for pair in zip(outputs, self._given, strict=True) if pair[0].requires_grad]
        if not pairs:
            raise BadValue(
                "there is no backward pass, since nothing that the call returns has a gradient. "
                "Return the output, and wrap a kernel of your own in a torch.autograd.Function"
            )
        return [output for output, _ in pairs], [gradient for _, gradient in pairs]

    def send_back(self, result: Any) -> None:
        """The backward pass of a reference, from the same gradients. Other shapes are for the check to tell of."""
        if self._fit(outputs := differentiable(result)):
            pairs = [pair for pair in zip(outputs, self._values, strict=True) if pair[0].requires_grad]
            gradients = [values.to(output.device, output.dtype, copy=True) for output, values in pairs]
            torch.autograd.backward([output for output, _ in pairs], gradients)

"""A module with its inputs, and a second version of it."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.linear(x)
        return y * y.sigmoid()


class Fused(Model):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.linear(x))


def get_inputs(batch: int, width: int) -> list[torch.Tensor]:
    return [torch.randn(batch, width)]

"""A problem for the candidates in tries/."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()


def get_inputs():
    return [torch.randn(256, 256)]

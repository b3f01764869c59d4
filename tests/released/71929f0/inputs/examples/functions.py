"""The code that the examples measure."""

import torch
import torch.distributed as dist


def softmax(x, dim):
    exp = (x - x.amax(dim, keepdim=True)).exp()
    return exp / exp.sum(dim, keepdim=True)


def chunked_sum(x, chunk):
    return sum(part.sum() for part in x.split(chunk))


def training_step(x, width, device):
    layer = torch.nn.Linear(width, width, device=device)

    def step():
        layer.zero_grad()
        layer(x).sum().backward()

    return step


def average(gradient):
    dist.all_reduce(gradient)
    gradient /= dist.get_world_size()

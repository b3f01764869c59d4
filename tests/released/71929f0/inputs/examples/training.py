"""A training step under DistributedDataParallel, and one under fully_shard."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def _layers(width, device):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(3))).to(device)


def _step_of(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def ddp(x, width):
    return _step_of(torch.nn.parallel.DistributedDataParallel(_layers(width, x.device)), x)


def fsdp(x, width, world_size):
    model, mesh = _layers(width, x.device), init_device_mesh(x.device.type, (world_size,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return _step_of(model, x)

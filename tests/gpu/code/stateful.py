"""Steps that keep a state on the device of their input."""

import torch


def decode(x):
    keys = x.new_ones(16, 64)

    def step():
        nonlocal keys
        keys = torch.cat([keys, x[:1]])
        assert len(keys) < 32, "the cache has outgrown its case"
        return (keys * x[0]).sum(1)

    return step


def train(x, variant):
    weights = torch.randn(2**14, 64).to(x.device).requires_grad_()  # 4 MiB
    optimizer = torch.optim.SGD([weights], lr=1.0 if variant == "far" else 0.5, momentum=0.9, foreach=False)

    def step():
        optimizer.zero_grad()
        loss = (weights * x[0]).sum()
        loss.backward()
        optimizer.step()

    return step

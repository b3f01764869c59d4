"""Small models and functions to capture, and right and wrong replacements for their parts."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


@dataclass
class Sizes:
    width: int
    inner: int


class Norm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class FusedNorm(Norm):
    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class NormWithoutRoot(Norm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True) + self.eps)


class Mlp(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.up, self.down = nn.Linear(sizes.width, sizes.inner), nn.Linear(sizes.inner, sizes.width)

    def forward(self, x, pair, *, scale):
        return scale * self.down(F.silu(self.up(x * pair[0] + pair[1])))


class MlpBuiltBackwards(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.down, self.up = nn.Linear(sizes.inner, sizes.width), nn.Linear(sizes.width, sizes.inner)

    def forward(self, x, pair, *, scale):
        assert type(pair) is tuple
        y = self.up(torch.addcmul(pair[1], x, pair[0]))
        return scale * self.down(y * y.sigmoid())


class MlpWithRelu(Mlp):
    def forward(self, x, pair, *, scale):
        return scale * self.down(F.relu(self.up(x * pair[0] + pair[1])))


class Language(nn.Module):
    def __init__(self, changes_eps=False):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.norms = nn.ModuleList(Norm(16, eps=1e-5) for _ in range(2))
        self.mlps = nn.ModuleList(Mlp(Sizes(16, 48)) for _ in range(2))
        self.head = nn.Linear(16, 50, bias=False)
        if changes_eps:
            self.norms[1].eps = 0.5

    def forward(self, tokens):
        x = self.embedding(tokens) + self.embedding(tokens.flip(-1))
        pair = (x.detach().cos(), x.detach().sin())
        mask = torch.full((8, 8), -torch.inf, device=x.device).triu(1)
        for norm, mlp in zip(self.norms, self.mlps, strict=True):
            heads = norm(x).view(2, 8, 2, 8).transpose(1, 2)
            x = x + F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).reshape(2, 8, 16)
            x = x + mlp(x, pair, scale=0.5)
        return self.head(F.dropout(x, 0.1, self.training))


def tokens():
    return [torch.randint(50, (2, 8))]


def training_step(x):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(0.5), nn.Linear(36, 5)).to(x.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    labels = torch.tensor([1, 4], device=x.device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def linear(x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def linear_without_bias(x, weight, bias=None):
    return x @ weight.T


def domains(x):
    inside = x.tanh() * 0.9
    return x.exp().log(), inside.acos(), (x.abs() + 2).acosh(), torch.multinomial(x.softmax(-1), 2)


def under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch.einsum("ab,cb->ac", x, x)


@torch.library.custom_op("captured::scaled", mutates_args=())
def scaled(x: torch.Tensor, label: str) -> torch.Tensor:
    assert label == "${oc.env:HOME} # no: 4KiB"
    return 2 * x


LIBRARY = torch.library.Library("captured", "FRAGMENT")
LIBRARY.define("double_(Tensor(a!) x) -> ()")


@torch.library.impl("captured::double_", "default", lib=LIBRARY)
def double_(x):
    x.mul_(2)


def with_custom_ops(x):
    y = scaled(x, "${oc.env:HOME} # no: 4KiB")
    torch.ops.captured.double_(y)
    return with_workspace(y)[0]


def in_numpy(x):
    return np.sort(np.sin(np.arange(200_000.0)))


def mostly_elsewhere(x):
    in_numpy(x)
    return x.to_sparse() @ x.T


def with_collective(x):
    torch.distributed.all_reduce(y := x @ x.T)
    return y


def products(x):
    return (x @ x.T @ x).relu().sum()


def folded(x):
    weight = nn.Parameter(x[0].clone())
    with torch.no_grad():
        return F.linear(x.transpose(0, 1), weight)


@torch.library.custom_op("captured::with_workspace", mutates_args=())
def with_workspace(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x + torch.rand_like(x), torch.empty(100_000, dtype=torch.uint8)


def many_shapes(x):
    if not hasattr(torch.ops.captured, "late"):
        LIBRARY.define("late(Tensor x) -> Tensor")
        LIBRARY.impl("late", torch.exp, "CPU")
    return torch.ops.captured.late(x), x[0].neg(), *(x[:length].neg() for length in range(1, 50))


def needs_its_values(x):
    return (50 * x).clamp(-6, 6), torch.searchsorted(x[0].sort().values, x[1])


def unclamped(x, low, high):
    return x.clone()


def counted_below(edges, values):
    return (edges < values[:, None]).sum(-1)


def recurrent():
    lstm, x = torch.nn.LSTM(16, 16), torch.randn(10, 4, 16)
    return lambda: lstm(x)[0].sum().backward()

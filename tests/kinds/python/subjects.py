"""Modules, functions and inputs as people write them, right and wrong."""

import dataclasses
import functools

import torch
from torch import nn

import runner


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.25)

    def forward(self, x):
        return self.drop(self.norm(self.linear(x)).tanh())


class Reordered(Net):
    """It draws its weights in another order, and sums in one."""

    def __init__(self, width=16):
        torch.randn(3)
        super().__init__(width)

    def forward(self, x):
        return self.drop(self.norm(x.flip(1) @ self.linear.weight.flip(1).T + self.linear.bias).tanh())


class Renamed(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.25))

    def forward(self, inp):
        return self.layers(inp)


class Transposed(Net):
    def __init__(self, width=16):
        super().__init__(width)
        self.linear.weight.data = self.linear.weight.data.T.contiguous()

    def forward(self, x):
        return self.drop(self.norm(x @ self.linear.weight + self.linear.bias).tanh())


class NoNorm(Net):
    def forward(self, x):
        return self.drop(self.linear(x).tanh() * 1.01)


class FrozenWeight(Net):
    def forward(self, x):
        weight = self.linear.weight / 2 + self.linear.weight.detach() / 2
        return self.drop(self.norm(nn.functional.linear(x, weight, self.linear.bias)).tanh())


class Frozen(Net):
    def __init__(self, width=16):
        super().__init__(width)
        self.linear.requires_grad_(False)


class WithPlainTensors(Net):
    def __init__(self, width=16):
        super().__init__(width)
        self.weight, self.bias = self.linear.weight.detach(), self.linear.bias.detach()
        del self.linear

    def forward(self, x):
        return self.drop(self.norm(nn.functional.linear(x, self.weight, self.bias)).tanh())


class TellsItsMode(nn.Module):
    def forward(self, x):
        raise runner.Skip(f"training {self.training}, gradients {torch.is_grad_enabled()}, {x.dtype}")


def get_init_inputs():
    return [8]


def get_inputs():
    return [torch.randn(32, 8)]


def with_own_seed():
    torch.manual_seed(0)
    return {"x": torch.rand(4, 8).softmax(1)}


def double(x):
    return 2 * x


@functools.cache
def memoised(x):
    return 2 * x


def row_sums(x):
    return x.sum(1)


def relies_on_sums_of_one(x):
    return x[:, 0] + (1 - x[:, 0]) + (x[:, 1] * 2**20).frac() * 1e-6


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    scale: float


def nested(size, seed):
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return Batch(values, 3.0), torch.ones(1).expand(size), torch.empty(size)


def into_output(data):
    batch, ones, out = data
    return torch.add(batch.values * batch.scale, ones, out=out)


def into_new(data):
    return data[0].values * data[0].scale + data[1]


def returns_its_output(data):
    return data[2]


def seeded(seed):
    return [torch.full([4], float(seed))]


def tells_its_input(x):
    raise runner.Skip(str(x[0].item()))


def sorts(x):
    x.copy_(x.sort().values)


class Square(torch.autograd.Function):
    """Its backward pass overwrites the gradient that it is given."""

    factor = 2

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @classmethod
    def backward(cls, ctx, gradient):
        assert 0.3 < float(gradient.std()) < 3 and ctx.saved_tensors[0].grad is None
        return gradient.mul_(ctx.saved_tensors[0]).mul_(cls.factor)


class WrongSquare(Square):
    factor = 2.1


def detached(x):
    return x.detach() ** 2


def with_temporary(x):
    return x.repeat(16).sum()


def breaks_its_graph(x):
    y = x.sin()
    print(end="")
    return y * 2


def counting_calls(x, calls=[0]):  # noqa: B006
    calls[0] += 1
    return x * 2 if str(calls[0]) else x


def setup_product(x, w):
    packed = w.T.contiguous()
    return lambda: x @ packed.T


def product(w, x, n):
    assert n == 8
    return x @ w


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class HalfFrozenLayer(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight / 2 + self.weight.detach() / 2, self.bias).tanh()


class Masked(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mask", self.keep(torch.ones(width, width)))
        self.register_buffer("noise", torch.randn(width))
        self.gain = nn.Parameter(torch.ones(width))

    keep = staticmethod(torch.tril)

    def forward(self, x):
        return x @ self.mask * self.gain + self.noise


class MaskedLater(Masked):
    def __init__(self, width):
        torch.randn(3)
        super().__init__(width)


class OtherMask(Masked):
    keep = staticmethod(torch.triu)


class GainLast(Masked):
    def forward(self, x):
        return (x @ self.mask + self.noise) * self.gain


class NoGain(Masked):
    def forward(self, x):
        return x @ self.mask + self.noise


class GainLeftOut(Masked):
    def __init__(self, width):
        super().__init__(width)
        del self.gain

    forward = NoGain.forward


def scripted_net(*, width):
    return torch.jit.script(Net(width))


def as_dict(x):
    return {"a": x.sin(), "b": Batch(x.cos(), 1.0)}


def as_dict_reversed(x):
    return {"b": Batch(x.cos(), 1.0), "a": x.sin()}


def with_wrong_field(x):
    return {"a": x.sin(), "b": Batch(x.sin(), 1.0)}

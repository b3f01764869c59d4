"""References, functions for `check.compare`, and modules that approximate, right and wrong."""

import dataclasses

import torch
from torch import nn


def identity(x):
    return x.clone()


def plain_softplus(x):
    return x.exp().log1p()


def quantise(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def with_ranks(x):
    return x.clone(), x.argsort(-1)


def ranks(x):
    return x.argsort(-1)


def same_best(actual, expected):
    return (actual.argmax(-1) == expected.argmax(-1)).all()


def asserts_same_best(actual, expected):
    assert same_best(actual, expected), "another\nclass"


def forgets_to_return(actual, expected):
    same_best(actual, expected)


def returns_the_error(actual, expected):
    return (actual - expected).abs().max()


def spoils_its_arguments(actual, expected):
    return bool(actual.sub_(expected).abs().max() < 0.1)


def same_when_scaled(actual, expected):
    return torch.allclose(actual[0] * actual[1], expected[0] * expected[1], atol=0.1)


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor


def scores(x):
    return Scores(x.clone())


def same_scores(actual, expected):
    return same_best(actual.logits, expected.logits)


def projected(x, w):
    return x @ w, x.exp()


def under_autocast(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x @ w).float(), x.exp()


def drops_a_term_under_autocast(x, w):
    return under_autocast(x[:, 1:], w[1:])[0], x.exp()


def rounds_beside_autocast(x, w):
    return under_autocast(x, w)[0], x.exp().bfloat16().float()


def casts_by_itself(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        powers = x.exp()  # which autocast leaves as it is
    return (x.bfloat16() @ w.bfloat16()).float(), powers


def dropout(x):
    return nn.functional.dropout(x, 0.25), x.exp()


def unscaled_dropout(x):
    return nn.functional.dropout(x, 0.25) * 0.75, x.exp()


def no_dropout_once_compiled(x):
    return (x.clone(), x.exp()) if torch.compiler.is_compiling() else dropout(x)


def other_power_once_compiled(x):
    return dropout(x)[0], x.exp2() if torch.compiler.is_compiling() else x.exp()


def infinite_once_compiled(x):
    return dropout(x)[0] / (0 if torch.compiler.is_compiling() else 1), x.exp()


def dropout_of_its_own(x):
    return x * (torch.randn_like(x) > -0.6745) / 0.75, x.exp()


def network(width=16):
    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, width))


def drawn_later():
    torch.rand(1)
    return network()


def permuted():
    module = network()
    module[0].weight.data = module[0].weight.data.flip(0)
    module[0].bias.data = module[0].bias.data.flip(0)
    module[2].weight.data = module[2].weight.data.flip(1)
    return module


def _with_rounded_weights(multiplies_back):
    module = network()
    for layer in module[::2]:
        step = layer.weight.data.abs().max() / 127
        layer.weight.data = (layer.weight.data / step).round() * (step if multiplies_back else 1)
    return module


def quantised():
    return _with_rounded_weights(True)


def ruined():
    return _with_rounded_weights(False)


def with_zero_bias():
    module = network()
    nn.init.zeros_(module[0].bias)
    return module


def packed():
    return torch.ao.quantization.quantize_dynamic(with_zero_bias())


def packed_and_ruined():
    return torch.ao.quantization.quantize_dynamic(ruined())


def cannot_load(name="small"):
    raise FileNotFoundError("no checkpoint" if isinstance(name, str) else "no such name")


def module_for(x):
    return nn.Linear(x.shape[-1], x.shape[-1])


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.05


class Tied(nn.Module):
    """Layers of ReLUs, a few of which get an input that is zero but for rounding."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 256, bias=False), nn.Linear(256, 16)

    def hidden(self, x):
        return self.first(x)

    def forward(self, x):
        hidden = self.hidden(x)
        tie = torch.zeros_like(hidden)
        tie[:8, 0] = (x.double() @ self.first.weight.double().T)[:8, 0].detach()
        return self.second((hidden - tie).relu())


class TiedInAnotherOrder(Tied):
    def hidden(self, x):
        return x.flip(1) @ self.first.weight.flip(1).T


class TiedWithWrongGradient(TiedInAnotherOrder):
    def hidden(self, x):
        return _ScaleGradient.apply(super().hidden(x))


def normalised():
    """The gradient of its first bias is zero but for rounding."""
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh())


def normalised_under_autocast():
    module = normalised()
    forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    module.forward = lambda x: forward(x).float()
    return module


def normalised_with_a_bias_gradient():
    module = normalised()
    module[0].bias.register_hook(lambda gradient: gradient + 0.01)
    return module


def summed_gate(x):
    """A collective whose answer is up to rounding in a few places, on the first rank alone."""
    total = x.clone()
    torch.distributed.all_reduce(total)
    return _gate(x, total, x / 3)


def summed_gate_by_product(x):
    total = x.clone()
    torch.distributed.all_reduce(total)
    return _gate(x, total, x * (1 / 3))


def _gate(x, total, third):
    threshold = x.double() / 3 + (0 if torch.distributed.get_rank() == 0 else 1)
    threshold[1:] += 1
    return total * (1 + (third > threshold))


def within(actual, expected, limit, device_type="its default"):
    return device_type == "its default" and (actual - expected).abs().max() <= limit

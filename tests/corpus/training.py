"""Optimisers' steps and backward passes."""

import torch
import torch.nn.functional as F
from rounding import in_float32

RATE, MOMENTUM = 0.1, 0.9
BETA1, BETA2, EPS, DECAY, STEP = 0.9, 0.99, 1e-8, 0.1, 3


# A step so small that in 16 bits it moves only some of the parameters


def small_step(p, g, rate):
    return p.add_(g, alpha=-rate)


def step_in_float64(p, g, rate):
    return p.copy_(p.double() - rate * g.double())


def product_rounded_first(p, g, rate):
    return p.sub_(g * rate)


def step_skipped(p, g, rate):
    return p


def step_uphill(p, g, rate):
    return p.add_(g, alpha=rate)


def step_taken_twice(p, g, rate):
    return p.add_(g, alpha=-2 * rate)


# SGD with momentum


def sgd(p, m, g):
    m.mul_(MOMENTUM).add_(g)
    return p.add_(m, alpha=-RATE)


def sgd_fused(p, m, g):
    moved = MOMENTUM * m.float() + g
    m.copy_(moved)
    return p.copy_(p - RATE * moved)


def sgd_by_shards(p, m, g):
    for shard in zip(p.chunk(3), m.chunk(3), g.chunk(3), strict=True):
        sgd(*shard)
    return p


def momentum_not_stored(p, m, g):
    return p.add_(MOMENTUM * m + g, alpha=-RATE)


def stale_momentum(p, m, g):
    p.add_(m, alpha=-RATE)
    m.mul_(MOMENTUM).add_(g)
    return p


def parameters_not_stored(p, m, g):
    return p - RATE * m.mul_(MOMENTUM).add_(g)


# AdamW


def moments(m, v, g):
    first, second = torch.lerp(g.float(), m.float(), BETA1), torch.lerp(g.float().square(), v.float(), BETA2)
    m.copy_(first)
    v.copy_(second)
    return first, second


def direction(first, second):
    return first / (1 - BETA1**STEP) / ((second / (1 - BETA2**STEP)).sqrt() + EPS)


def adamw(p, m, v, g):
    return p.copy_(p.float() * (1 - RATE * DECAY) - RATE * direction(*moments(m, v, g)))


def corrections_folded(p, m, v, g):
    first, second = moments(m, v, g)
    root = (1 - BETA2**STEP) ** 0.5
    return p.copy_(p - RATE * (DECAY * p.float() + root / (1 - BETA1**STEP) * first / (second.sqrt() + EPS * root)))


def adamw_op_by_op(p, m, v, g):
    m.lerp_(g, 1 - BETA1)
    v.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
    return p.mul_(1 - RATE * DECAY).addcdiv_(m, (v / (1 - BETA2**STEP)).sqrt() + EPS, value=-RATE / (1 - BETA1**STEP))


def corrections_missing(p, m, v, g):
    first, second = moments(m, v, g)
    return p.copy_(p.float() * (1 - RATE * DECAY) - RATE * first / (second.sqrt() + EPS))


def decay_missing(p, m, v, g):
    return p.copy_(p - RATE * direction(*moments(m, v, g)))


def second_moment_not_stored(p, m, v, g):
    return adamw(p, m, v.clone(), g)


# A layer's forward and backward pass, which leaves the gradients on its tensors


def layer(x, weight, upstream):
    y = F.silu(x @ weight)
    (y * upstream).sum().backward()
    return y


def with_backward(gradients):
    """The layer as a custom function. `gradients` gets the inputs, the product and the upstream gradient."""

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return F.silu(x @ weight)

        @staticmethod
        def backward(context, upstream):
            x, weight = context.saved_tensors
            return gradients(x, weight, x @ weight, upstream)

    def run(x, weight, upstream):
        y = Layer.apply(x, weight)
        (y * upstream).sum().backward()
        return y

    return run


@in_float32
def silu_backward(z, upstream):
    return upstream * z.sigmoid() * (1 + z * (1 - z.sigmoid()))


@with_backward
def recomputes(x, weight, z, upstream):
    inner = silu_backward(z, upstream)
    return inner @ weight.T, x.T @ inner


def micro_batches(x, weight, upstream):
    return torch.cat([layer(rows, weight, part) for rows, part in zip(x.chunk(2), upstream.chunk(2), strict=True)])


def assigns_gradients(x, weight, upstream):
    y = F.silu(x @ weight)
    x.grad, weight.grad = torch.autograd.grad((y * upstream).sum(), (x, weight))
    return y.detach()


@with_backward
def product_rule_forgotten(x, weight, z, upstream):
    inner = upstream * z.sigmoid()
    return inner @ weight.T, x.T @ inner


@with_backward
def no_gradient_for_weight(x, weight, z, upstream):
    return silu_backward(z, upstream) @ weight.T, None


@with_backward
def gradient_lacks_last_row(x, weight, z, upstream):
    inner = silu_backward(z, upstream)
    return inner @ weight.T, x[:-1].T @ inner[:-1]


def forward_only(x, weight, upstream):
    return F.silu(x @ weight)


# The gradient of an embedding table


def table_gradient(upstream, ids, rows):
    return torch.zeros(rows, upstream.shape[1]).index_add_(0, ids, upstream.float()).to(upstream.dtype)


def transposed_one_hot(upstream, ids, rows):
    return F.one_hot(ids, rows).T.to(upstream.dtype) @ upstream


@in_float32
def sorted_segments(upstream, ids, rows):
    totals = F.pad(upstream[ids.argsort()].double().cumsum(0), (0, 0, 1, 0))
    return totals[F.pad(ids.bincount(minlength=rows).cumsum(0), (1, 0))].diff(dim=0)


def repeats_overwrite(upstream, ids, rows):
    return upstream.new_zeros(rows, upstream.shape[1]).index_copy_(0, ids, upstream)

"""Softmax, layer and RMS norms, and losses."""

import math

import torch
import torch.nn.functional as F
from rounding import in_float32

TILE = 256
EPS = 1e-5


# Right softmax


@in_float32
def online_softmax(x):
    peak, total = torch.full_like(x[:, :1], -math.inf), 0
    for tile in x.split(TILE, 1):
        raised = torch.maximum(peak, tile.amax(1, keepdim=True))
        total, peak = total * (peak - raised).exp() + (tile - raised).exp().sum(1, keepdim=True), raised
    return (x - peak).exp() / total


@in_float32
def base_two(x):
    powers = ((x - x.amax(1, keepdim=True)) * math.log2(math.e)).exp2()
    return powers * powers.sum(1, keepdim=True).reciprocal()


def stores_exponentials(x):
    """The first pass leaves the exponentials in the output's dtype, and the second divides them."""
    powers = (x.float() - x.amax(1, keepdim=True)).exp()
    return (powers.to(x.dtype) / powers.sum(1, keepdim=True)).to(x.dtype)


def padded_with_infinity(x):
    return F.pad(x, (0, -x.shape[1] % TILE), value=-math.inf).softmax(1)[:, : x.shape[1]]


@in_float32
def by_logsumexp(x):
    return (x - x.logsumexp(1, keepdim=True)).exp()


# Wrong softmax


def padded_with_zeros(x):
    return F.pad(x, (0, -x.shape[1] % TILE)).softmax(1)[:, : x.shape[1]]


@in_float32
def sum_lacks_last(x):
    powers = (x - x.amax(1, keepdim=True)).exp()
    return powers / powers[:, :-1].sum(1, keepdim=True)


def other_axis(x):
    return x.softmax(0)


def constant(x):
    return torch.full_like(x, 1 / x.shape[1])


@in_float32
def small_ones_flushed(x):
    return F.threshold(x.softmax(1), 2e-4, 0)


@in_float32
def peak_not_subtracted(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


# Layer norms


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[1:], weight, bias, EPS)


@in_float32
def welford(x, weight, bias):
    mean, squares = 0, 0
    for count, column in enumerate(x.split(1, 1), 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return (x - mean) * (squares / x.shape[1] + EPS).rsqrt() * weight + bias


@in_float32
def one_pass_moments(x, weight, bias):
    mean = x.mean(1, keepdim=True)
    scale = (x.square().mean(1, keepdim=True) - mean.square() + EPS).rsqrt() * weight
    return x * scale + (bias - mean * scale)


def unfused(x, weight, bias):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + EPS).sqrt() * weight + bias


@in_float32
def sample_variance(x, weight, bias):
    return (x - x.mean(1, keepdim=True)) * (x.var(1, keepdim=True) + EPS).rsqrt() * weight + bias


@in_float32
def mean_taken_for_zero(x, weight, bias):
    return x * (x.square().mean(1, keepdim=True) + EPS).rsqrt() * weight + bias


@in_float32
def bias_before_weight(x, weight, bias):
    return (F.layer_norm(x, x.shape[1:]) + bias) * weight


# RMS norms


@in_float32
def rms_norm(x, weight):
    return x * (x.square().mean(1, keepdim=True) + EPS).rsqrt() * weight


@in_float32
def by_vector_norm(x, weight):
    width = x.shape[1]
    return x * (weight * math.sqrt(width)) / (x.norm(dim=1, keepdim=True).square() + width * EPS).sqrt()


def rounds_before_weight(x, weight):
    return F.rms_norm(x.float(), x.shape[1:], eps=EPS).to(x.dtype) * weight


@in_float32
def eps_missing(x, weight):
    return x * x.square().mean(1, keepdim=True).rsqrt() * weight


@in_float32
def eps_of_another_model(x, weight):
    return F.rms_norm(x, x.shape[1:], weight, 1e-6)


# Cross entropy, where the label 0 is padding


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=0)


def losses(logits, labels):
    return logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


@in_float32
def gathered(logits, labels):
    return losses(logits, labels)[labels != 0].mean()


@in_float32
def one_hot(logits, labels):
    picked = F.one_hot(labels, logits.shape[1])[:, 1:]
    return -(logits.log_softmax(1)[:, 1:] * picked).sum() / picked.sum()


def chunks_in_float32(logits, labels):
    chunks = zip(logits.float().split(16), labels.split(16), strict=True)
    return sum(F.cross_entropy(*chunk, ignore_index=0, reduction="sum") for chunk in chunks) / labels.count_nonzero()


@in_float32
def padding_counted(logits, labels):
    return (losses(logits, labels) * (labels != 0)).mean()


@in_float32
def softmax_twice(logits, labels):
    return cross_entropy(logits.softmax(1), labels)


@in_float32
def labels_of_next_row(logits, labels):
    return cross_entropy(logits, labels.roll(1))


# The divergence of two rows of probabilities


@in_float32
def log_of_ratio(p, q):
    return (p * (p / q).log()).sum(1)


@in_float32
def difference_of_entropies(p, q):
    return torch.xlogy(p, p).sum(1) - torch.xlogy(p, q).sum(1)


@in_float32
def divergence_reversed(p, q):
    return (q * (q / p).log()).sum(1)


@in_float32
def large_eps_in_log(p, q):
    return (p * ((p + 1e-3) / (q + 1e-3)).log()).sum(1)

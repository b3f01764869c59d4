"""Causal attention, masked scores and rotary embeddings."""

import math

import torch
import torch.nn.functional as F
from rounding import in_float32

BLOCK = 32
MASKED = -30000.0


def future(q, first=1):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(first)


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def causal(q, k, v):
    return scores(q, k).masked_fill(future(q), -math.inf).softmax(-1) @ v


def by_blocks(q, k, v, end, rescale=True):
    masked = scores(q, k).masked_fill(future(q), -math.inf)
    peak, total, out = torch.full_like(q[..., :1], -math.inf), 0, 0
    for start in range(0, end, BLOCK):
        block = masked[..., start : start + BLOCK]
        raised = torch.maximum(peak, block.amax(-1, keepdim=True))
        weights, shrink = (block - raised).exp(), (peak - raised).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * (shrink if rescale else 1) + weights @ v[..., start : start + BLOCK, :]
        peak = raised
    return out / total


# Right attention


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@in_float32
def online(q, k, v):
    return by_blocks(q, k, v, k.shape[-2])


def additive_mask(q, k, v):
    return torch.baddbmm(future(q).to(q.dtype) * MASKED, q / math.sqrt(q.shape[-1]), k.mT).softmax(-1) @ v


def narrow_weights_in_base_two(q, k, v):
    """The weights are rounded before the second product, as they are for a tensor core."""
    masked = (scores(q.float(), k.float()) * math.log2(math.e)).masked_fill(future(q), -math.inf)
    weights = (masked - masked.amax(-1, keepdim=True)).exp2()
    return (weights.to(v.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype)


# Wrong attention


@in_float32
def sees_one_ahead(q, k, v):
    return scores(q, k).masked_fill(future(q, 2), -math.inf).softmax(-1) @ v


@in_float32
def output_not_rescaled(q, k, v):
    return by_blocks(q, k, v, k.shape[-2], rescale=False)


@in_float32
def last_key_dropped(q, k, v):
    return scores(q, k).masked_fill(future(q), -math.inf)[..., :-1].softmax(-1) @ v[..., :-1, :]


@in_float32
def masked_with_zero(q, k, v):
    return scores(q, k).masked_fill(future(q), 0).softmax(-1) @ v


@in_float32
def scale_of_padded_head(q, k, v):
    return causal(F.pad(q, (0, 4)), F.pad(k, (0, 4)), v)


# Scores beside a huge mask


def masked_scores(q, k):
    return scores(q, k).masked_fill(future(q), MASKED)


def skips_masked_blocks(q, k):
    out = q.new_full((len(q), len(k)), MASKED)
    for start in range(0, len(q), BLOCK):
        end = start + BLOCK
        out[start:end, :end] = scores(q[start:end], k[:end])
    return out.masked_fill_(future(q), MASKED)


def scales_keys_first(q, k):
    return torch.where(future(q), MASKED, q @ (k / math.sqrt(k.shape[-1])).T)


def scores_not_scaled(q, k):
    return (q @ k.T).masked_fill(future(q), MASKED)


def scores_transposed(q, k):
    return masked_scores(k, q)


def diagonal_zeroed(q, k):
    return masked_scores(q, k).fill_diagonal_(0)


# Rotary embeddings of adjacent pairs


def angles(x, first=0):
    length, width = x.shape
    return torch.arange(first, first + length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)


def rotated(even, odd, angle):
    return even * angle.cos() - odd * angle.sin(), even * angle.sin() + odd * angle.cos()


@in_float32
def rotary(x):
    return torch.stack(rotated(x[:, ::2], x[:, 1::2], angles(x)), -1).flatten(1)


@in_float32
def as_complex(x):
    return torch.view_as_real(torch.complex(x[:, ::2], x[:, 1::2]) * (1j * angles(x)).exp()).flatten(1)


def tables_from_setup(x):
    cos, sin = (table.repeat_interleave(2, 1).to(x.dtype) for table in (angles(x).cos(), angles(x).sin()))
    return lambda: x * cos + torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * sin


@in_float32
def rotates_halves(x):
    return torch.cat(rotated(*x.chunk(2, 1), angles(x)), 1)


@in_float32
def counts_from_one(x):
    return torch.stack(rotated(x[:, ::2], x[:, 1::2], angles(x, 1)), -1).flatten(1)

"""Sums, means, scans, maxima and sorting."""

import torch
import torch.nn.functional as F
from rounding import in_float32

TILE = 128


def tiles(x, value=0):
    return F.pad(x, (0, -x.shape[-1] % TILE), value=value).unflatten(-1, (-1, TILE))


# The sum of a vector


@in_float32
def tree(x):
    while len(x) > 1:
        x = F.pad(x, (0, len(x) % 2)).view(2, -1).sum(0)
    return x[0]


def one_by_one(x):
    return torch.tensor(x.float().numpy().cumsum()[-1]).to(x.dtype)


@in_float32
def kahan_lanes(x):
    total, lost = 0, 0
    for tile in tiles(x):
        term = tile - lost
        raised = total + term
        total, lost = raised, raised - total - term
    return total.sum()


def partials_in_workspace(x, partials):
    return torch.sum(tiles(x), 1, dtype=torch.float32, out=partials).sum().to(x.dtype)


def vectors_of_four(x):
    return x[: len(x) // 4 * 4].sum()


@in_float32
def tiles_overlap(x):
    return x.sum() + x[TILE::TILE].sum()


def sum_with_an_axis(x):
    return x.sum(0, keepdim=True)


# The means of rows of positive values


@in_float32
def product_with_constants(x):
    return x @ x.new_full((x.shape[1],), 1 / x.shape[1])


@in_float32
def running_mean(x):
    mean, count = 0, 0
    for tile in x.split(TILE, 1):
        count += tile.shape[1]
        mean = mean + (tile.mean(1) - mean) * tile.shape[1] / count
    return mean


def float64_result(x):
    return x.double().mean(1)


def divides_by_padded_length(x):
    return tiles(x).mean((1, 2))


@in_float32
def tail_left_out_of_sum(x):
    return x[:, : x.shape[1] // 16 * 16].sum(1) / x.shape[1]


def bfloat16_accumulator(x):
    """The total stalls at 256, where a term is less than half of its last place."""
    total = torch.zeros(len(x), dtype=torch.bfloat16)
    for pair in x.unflatten(1, (-1, 2)).sum(2).bfloat16().unbind(1):
        total += pair
    return total.to(x.dtype) / x.shape[1]


# Scans along rows


@in_float32
def doubling(x):
    for power in range(x.shape[1].bit_length()):
        x = x + F.pad(x, (2**power, 0))[:, : x.shape[1]]
    return x


@in_float32
def scan_then_carry(x):
    local = tiles(x).cumsum(2)
    return (local + F.pad(local[:, :-1, -1:].cumsum(1), (0, 0, 1, 0))).flatten(1)[:, : x.shape[1]]


def triangular_product(x):
    return x @ x.new_ones(x.shape[1], x.shape[1]).triu()


def exclusive(x):
    return F.pad(x.cumsum(1)[:, :-1], (1, 0))


@in_float32
def carries_one_tile(x):
    local = tiles(x).cumsum(2)
    return (local + F.pad(local[:, :-1, -1:], (0, 0, 1, 0))).flatten(1)[:, : x.shape[1]]


def carry_crosses_rows(x):
    return x.flatten().cumsum(0).view_as(x)


# The maxima of rows of negative values


def maximum_of_tiles(x):
    return tiles(x, -torch.inf).amax(1).amax(1)


def negated_minimum(x):
    return -(-x).amin(1)


def starts_from_zero(x):
    return x.amax(1).clamp(min=0)


def last_column_unseen(x):
    return x[:, :-1].amax(1)


# The largest values of rows, in order


def top_values(x, k):
    return x.topk(k).values


def by_sorting(x, k):
    return x.sort(descending=True, stable=True).values[:, :k]


def merges_tiles(x, k):
    return tiles(x, -torch.inf).topk(k).values.flatten(1).topk(k).values


def repeated_maximum(x, k):
    left, found = x.clone(), []
    for _ in range(k):
        value, at = left.max(1, keepdim=True)
        found.append(value)
        left.scatter_(1, at, -torch.inf)
    return torch.cat(found, 1)


def half_from_each_tile(x, k):
    return tiles(x, -torch.inf).topk(k // 2).values.flatten(1).topk(k).values


def by_magnitude(x, k):
    return x.gather(1, x.abs().topk(k).indices)


# Sorting


def by_ranks(x):
    """Equal values are ranked by their positions."""
    ahead = (x < x[:, None]) | (x == x[:, None]).tril(-1)
    return torch.empty_like(x).scatter_(0, ahead.sum(1), x)


def descending_reversed(x):
    return x.sort(descending=True).values.flip(0)


def compares_bits(x):
    return x[x.float().view(torch.int32).argsort()]


def ties_collide(x):
    return torch.zeros_like(x).scatter_(0, (x < x[:, None]).sum(1), x)

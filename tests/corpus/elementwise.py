"""Activations, axpy, dropout and lookups."""

import ctypes
import math

import torch
import torch.nn.functional as F
from rounding import in_float32

TILE = 256


def raw(x, first, count):
    """Elements at an offset from the start of `x`, with no check of bounds, as a kernel's pointer has none."""
    memory = (ctypes.c_char * (count * x.itemsize)).from_address(x.data_ptr() + first * x.itemsize)
    return torch.frombuffer(memory, dtype=x.dtype)


# GELU


@in_float32
def by_erfc(x):
    return x * torch.erfc(-x / math.sqrt(2)) / 2


@in_float32
def polynomial_erf(x):
    """Abramowitz and Stegun's formula 7.1.26, whose error is that of float32."""
    t = 1 / (1 + 0.3275911 * x.abs() / math.sqrt(2))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return x * (1 + x.sign() * (1 - series * (-x * x / 2).exp())) / 2


def each_step_rounded(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def gelu_in_place(x):
    return x.copy_(F.gelu(x))


def tanh_approximation(x):
    return F.gelu(x, approximate="tanh")


@in_float32
def sigmoid_approximation(x):
    return x * (1.702 * x).sigmoid()


def clamped_range(x):
    return F.gelu(x.clamp(-3, 3))


def through_float16(x):
    return F.gelu(x.half()).to(x.dtype)


def flattened(x):
    return F.gelu(x).flatten()


# y += alpha * x


def axpy_by_tiles(alpha, x, y):
    for source, target in zip(x.split(TILE), y.split(TILE), strict=True):
        target.add_(source, alpha=alpha)


def axpy_through_workspace(alpha, x, y, scratch):
    y += torch.mul(x, alpha, out=scratch)


def axpy_by_pointer(alpha, x, y):
    raw(y, 0, len(y)).add_(x, alpha=alpha)


def axpy_whole_tiles(alpha, x, y):
    end = len(x) // TILE * TILE
    y[:end].add_(x[:end], alpha=alpha)


def axpy_into_a_copy(alpha, x, y):
    return y + alpha * x


def axpy_past_the_end(alpha, x, y):
    y.add_(x, alpha=alpha)
    raw(y, len(y), -len(y) % 8).zero_()


def axpy_before_the_start(alpha, x, y):
    y.add_(x, alpha=alpha)
    raw(y, -1, 1).copy_(x[:1])


# Dropout, which draws one uniform number for each element from the global generator


def dropout(x, p):
    return x * (torch.rand(x.shape) >= p) / (1 - p)


@in_float32
def selects(x, p):
    return torch.where(torch.rand(x.shape) < p, 0, x * (1 / (1 - p)))


def fills_dropped(x, p):
    return (x / (1 - p)).masked_fill_(torch.empty(x.numel()).uniform_().view_as(x) < p, 0)


def not_rescaled(x, p):
    return x * (torch.rand(x.shape) >= p)


def same_mask_each_call(x, p):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(12345)) >= p) / (1 - p)


# Embeddings, written into `out`


def selects_rows(ids, weight, out):
    torch.index_select(weight, 0, ids, out=out)


def one_hot_product(ids, weight, out):
    torch.mm(F.one_hot(ids, len(weight)).to(weight.dtype), weight, out=out)


def distinct_rows_once(ids, weight, out):
    distinct, places = ids.unique(return_inverse=True)
    out.copy_(weight[distinct][places])


def ids_in_a_byte(ids, weight, out):
    out.copy_(weight[ids.to(torch.uint8).long()])


def last_row_not_written(ids, weight, out):
    out[:-1] = weight[ids[:-1]]


def adds_to_output(ids, weight, out):
    out += weight[ids]

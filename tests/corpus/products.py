"""Matrix products, linear layers and convolutions."""

import torch
import torch.nn.functional as F
from rounding import in_float32, with_mantissa

TILE = 32
kept = {}


def along_k(a, b, step):
    return zip(a.split(step, 1), b.split(step), strict=True)


# Right products


@in_float32
def tiled(a, b):
    def tile(rows, columns):
        return sum(left @ right for left, right in along_k(rows, columns, TILE))

    return torch.cat([torch.cat([tile(rows, columns) for columns in b.split(TILE, 1)], 1) for rows in a.split(TILE)])


def split_k(a, b):
    """Each of the four partial products is stored in the inputs' dtype."""
    return torch.stack([left @ right for left, right in along_k(a, b, len(b) // 4)]).sum(0)


@in_float32
def outer_products(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for k in reversed(range(len(b))):
        total.addr_(a[:, k], b[k])
    return total


@in_float32
def strassen(a, b):
    (a11, a12), (a21, a22) = (half.chunk(2, 1) for half in a.chunk(2))
    (b11, b12), (b21, b22) = (half.chunk(2, 1) for half in b.chunk(2))
    m1, m2, m3 = (a11 + a22) @ (b11 + b22), (a21 + a22) @ b11, a11 @ (b12 - b22)
    m4, m5 = a22 @ (b21 - b11), (a11 + a12) @ b22
    m6, m7 = (a21 - a11) @ (b11 + b12), (a12 - a22) @ (b21 + b22)
    return torch.cat([torch.cat([m1 + m4 - m5 + m7, m3 + m5], 1), torch.cat([m2 + m4, m1 - m2 + m3 + m6], 1)])


@in_float32
def three_tf32_products(a, b):
    a_high, b_high = with_mantissa(a, 10), with_mantissa(b, 10)
    return with_mantissa(a - a_high, 10) @ b_high + a_high @ with_mantissa(b - b_high, 10) + a_high @ b_high


def column_major(a, b):
    return (b.T @ a.T).T


def takes_transposed(a, b_transposed):
    return F.linear(a, b_transposed)


def reuses_output(a, b):
    return torch.mm(a, b, out=kept.setdefault(("output", a.dtype), a.new_empty(len(a), b.shape[1])))


# Wrong products


@in_float32
def whole_tiles_of_k(a, b):
    end = len(b) // TILE * TILE
    return a[:, :end] @ b[:end]


@in_float32
def last_k_dropped(a, b):
    return a[:, :-1] @ b[:-1]


def corner_not_written(a, b):
    product = a @ b
    product[-1, -1] = 0
    return product


@in_float32
def tf32_inputs(a, b):
    return with_mantissa(a, 10) @ with_mantissa(b, 10)


@in_float32
def float8_inputs(a, b):
    return with_mantissa(a, 3) @ with_mantissa(b, 3)


def accumulator_not_cleared(a, b):
    return kept.setdefault(("total", a.dtype), a.new_zeros(len(a), b.shape[1])).addmm_(a, b)


# Right linear layers


def packed_panels(x, weight, bias):
    panels = [panel.T.contiguous() for panel in weight.split(16)]
    return lambda: torch.cat([x @ panel for panel in panels], 1) + bias


def bias_packed_into_weight(x, weight, bias):
    packed = torch.cat([weight, bias[:, None]], 1).T.contiguous()
    return lambda: F.pad(x, (0, 1), value=1) @ packed


def float32_result(x, weight, bias):
    return torch.addmm(bias.float(), x.float(), weight.float().T)


def float64_accumulator(x, weight, bias):
    return (x.double() @ weight.double().T + bias.double()).to(x.dtype)


# Wrong linear layers


def bias_forgotten(x, weight, bias):
    return x @ weight.T


@in_float32
def bias_in_each_split(x, weight, bias):
    return sum(left @ right + bias for left, right in along_k(x, weight.T, TILE))


def bfloat16_result(x, weight, bias):
    return F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16())


def answer_from_setup(x, weight, bias):
    answer = F.linear(x, weight, bias)
    return answer.clone


# Convolutions of 3 × 3, padded with zeros


def conv(x, weight):
    return F.conv2d(x, weight, padding=1)


def im2col(x, weight):
    return (weight.flatten(1) @ F.unfold(x, 3, padding=1)).unflatten(2, x.shape[2:])


@in_float32
def shifted_products(x, weight):
    padded, (height, width) = F.pad(x, (1, 1, 1, 1)), x.shape[2:]
    return sum(
        torch.einsum("nchw,oc->nohw", padded[..., i : i + height, j : j + width], weight[..., i, j])
        for i in range(3)
        for j in range(3)
    )


@in_float32
def by_fft(x, weight):
    size = [length + 2 for length in x.shape[2:]]
    spectrum = (torch.fft.rfft2(x, size)[:, None] * torch.fft.rfft2(weight.flip(2, 3), size)).sum(2)
    return torch.fft.irfft2(spectrum, size)[..., 1:-1, 1:-1]


def flipped_filter(x, weight):
    return conv(x, weight.flip(2, 3))


def clamped_border(x, weight):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="replicate"), weight)


def channels_in_fours(x, weight):
    end = x.shape[1] // 4 * 4
    return conv(x[:, :end], weight[:, :end])

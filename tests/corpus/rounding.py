"""How the corpus's implementations round."""

import functools

import torch


def in_float32(function):
    """Works as most kernels do: it loads into float32, and rounds once, to the dtype of the first argument."""

    @functools.wraps(function)
    def widened(*args):
        wide = (arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
        return function(*wide).to(args[0].dtype)

    return widened


def with_mantissa(x, bits):
    """The nearest float32 values that have only so many bits after the point."""
    dropped = 23 - bits
    return ((x.float().contiguous().view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped).view(torch.float32)

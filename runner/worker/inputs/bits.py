"""Tensors as their bits, under which a NaN equals itself and every dtype can be looked at."""

from typing import Any

import torch

from runner.dtypes import Dtype
from runner.errors import Skip
from runner.worker.inputs.views import is_dense

Tensors = dict[str, torch.Tensor]

PACKED_FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INT_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
POISON_BYTE = 0x5A  # of integers, and of new memory. As a float it is large, but a factor of 0 still cancels it.
_FINGERPRINT_SAMPLE = 1024
_PIECE_VALUES = 2**24


def native(value: Any) -> Any:
    """Turn each of kernrig's dtypes in a value into torch's."""
    if type(value) in (list, tuple):
        return type(value)(native(item) for item in value)
    if not isinstance(value, Dtype):
        return value
    if not hasattr(torch, value):
        raise Skip(f"torch {torch.__version__} has no {value}")
    return getattr(torch, str(value))


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """View the same memory as integers."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(plain) if plain.is_complex() else plain
    return real.view(_INT_OF_SIZE[real.itemsize])


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two tensors are equal bit for bit.

    They are compared a piece at a time, since one of them may be on the host for want of room.
    """
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    sides = [torch.atleast_1d(bits_of(side)) for side in (left, right)]
    longest = max(range(sides[0].dim()), key=sides[0].size)
    pieces = (side.tensor_split(1 + left.numel() // _PIECE_VALUES, longest) for side in sides)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in zip(*pieces, strict=True))


def strided_sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Pick about `count` of a tensor's values. The step is odd, so that they are not all from one column."""
    return tensor.reshape(-1)[:: tensor.numel() // count | 1]


def fingerprint(tensor: torch.Tensor) -> bytes:
    """Sum up a tensor in a few bytes that show a change, without copying it.

    The sum sees a change to any one value, and the sample a change of order.
    """
    if not is_dense(tensor):
        return b""
    bits = bits_of(tensor)
    parts = (bits.sum(dtype=bits.dtype), strided_sample(bits, _FINGERPRINT_SAMPLE))
    # Of copies, since memory that NumPy has once viewed can never be resized.
    return b"".join(part.to("cpu", copy=True).numpy().tobytes() for part in parts)


def poison(tensor: torch.Tensor) -> None:
    """Fill a tensor with what no correct kernel leaves behind, so that a missed element is seen."""
    if tensor.dtype == torch.bool:
        tensor.fill_(True)
    elif tensor.is_floating_point() or tensor.is_complex():
        bits_of(tensor.data).fill_(0xFF if tensor.itemsize == 1 else -1)
    else:
        bits_of(tensor.data).fill_(int.from_bytes(bytes([POISON_BYTE]) * tensor.itemsize))


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """Unpack fp4, which torch cannot compute with, to float32 with twice the last dimension.

    A tensor of any other dtype stays as it is.
    """
    if tensor.dtype != PACKED_FP4:
        return tensor
    pairs = torch.atleast_1d(bits_of(tensor)).long()
    values = torch.tensor([*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES)], device=tensor.device)
    return values[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)]


def write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copy values into a tensor, as `copy_` does, but into packed fp4 too.

    For fp4, `values` has twice the last dimension, and each is rounded to the nearest.
    """
    if tensor.dtype != PACKED_FP4 or values.dtype == PACKED_FP4:
        tensor.copy_(values)
        return
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=values.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    codes = torch.bucketize(values.abs().float(), midpoints) + 8 * (values < 0)
    bits_of(tensor).copy_((codes[..., 0::2] | codes[..., 1::2] << 4).reshape(tensor.shape))

"""Walking through large tensors a piece at a time, because float64 copies of them may not fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from runner.worker.inputs.bits import unpacked

_CHUNK = {"cpu": 2**17, "cuda": 2**22}  # on the CPU, what fits its cache; on a GPU, enough to make few waits


class Slices(NamedTuple):
    """Expected values, which may be too many to hold at once."""

    shape: tuple[int, ...]
    dim: int
    each: Callable[[], Iterator[tuple[int, torch.Tensor]]]  # where a slice starts along `dim`, and its values
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Slices":
        return cls(tuple(tensor.shape), 0, lambda: iter([(0, tensor)]), tensor.dtype)


class Chunk(NamedTuple):
    values: list[torch.Tensor]  # flat and widened: the expected ones, and then those of each other tensor
    first: int  # the flat index of its first value within the slice
    start: int
    shape: tuple[int, ...]  # of the slice


def widen(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else torch.int64
    return tensor.detach() if tensor.dtype == torch.bool else unpacked(tensor.detach()).to(wide)


def as_floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def chunks(expected: Slices, *others: torch.Tensor | Slices, widened: bool = True) -> Iterator[Chunk]:
    """`others` have the same shape, and any Slices among them the same cuts. The first one's device is used."""
    cut = [other.each() if isinstance(other, Slices) else other for other in others]
    for start, values in expected.each():
        parts = [values]
        for other in cut:
            if not isinstance(other, torch.Tensor):
                parts.append(next(other)[1])
            else:
                parts.append(other.narrow(expected.dim, start, values.shape[expected.dim]) if other.dim() else other)
        device = parts[min(1, len(others))].device
        size = _CHUNK.get(device.type, _CHUNK["cpu"])
        for index, pieces in enumerate(zip(*(part.reshape(-1).split(size) for part in parts), strict=True)):
            moved = [piece.to(device) for piece in pieces]
            yield Chunk(
                [widen(piece) for piece in moved] if widened else moved, index * size, start, tuple(values.shape)
            )

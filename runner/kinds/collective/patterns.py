"""Data for checking collectives: it depends on rank and position, and every reduction of it has one exact answer."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import numpy.typing as npt
import torch

from runner.dtypes import Dtype

# A prime, so that no shift by whole chunks lines the pattern up with itself. Tiling it keeps large checks cheap.
PERIOD = 65_521
_EXACT_UP_TO = {
    "bool": 1,
    "float8_e5m2": 8,
    "float8_e4m3fn": 16,
    "int8": 127,
    "uint8": 255,
    "bfloat16": 256,
    "float16": 2048,
}
_WIDE = 30_000
_COMBINE = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_AS_BOOL = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}

Integers = npt.NDArray[np.int64]


def _mix(positions: Integers, salt: int) -> Integers:
    """Multiply and shift until neighbouring positions and salts give unrelated numbers."""
    state = positions.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for _ in range(2):
        state = (state ^ (state >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
    return (state >> np.uint64(33)).astype(np.int64)


class Pattern:
    """Members are numbered within the group. Each method gives one period at most, from `offset` on."""

    def __init__(self, dtype: Dtype, reduction: str | None, members: int, seed: int) -> None:
        self._dtype = dtype
        self._reduction = _AS_BOOL.get(reduction or "", reduction) if dtype.family == "bool" else reduction
        self._members = members
        self._salt = seed % 2**32 * 2**20
        self._limit = _EXACT_UP_TO.get(dtype, _WIDE)

    def _integers(self, member: int, offset: int, length: int) -> Integers:
        positions = (offset + np.arange(min(length, PERIOD), dtype=np.int64)) % PERIOD
        own, limit, members = _mix(positions, self._salt + member), self._limit, self._members

        def contributes(most: int) -> npt.NDArray[np.bool_]:
            """At most this many members at each position, and each of them somewhere."""
            return (_mix(positions, self._salt - 1) + member) % members < most

        if self._reduction in ("sum", "avg"):
            most = min(members, limit // 4)
            return np.where(contributes(most), 1 + own % (limit // most), 0)
        if self._reduction == "prod":
            return np.where(contributes(limit.bit_length() - 1), 1 + own % 2, 1)
        if self._reduction in ("band", "bor"):  # few members touch each position, or every bit would end up alike
            mask = (1 << (limit + 1).bit_length() - 1) - 1
            bits = np.where(contributes(2), own & mask, 0)
            return bits if self._reduction == "bor" else bits ^ mask
        return own % 2 if limit == 1 else 1 + own % (limit if self._reduction != "bxor" else min(limit, 127))

    def _tensor(self, values: npt.NDArray[np.generic]) -> torch.Tensor:
        tensor = torch.from_numpy(values).double()
        return tensor * (1 - 2j) if self._dtype.family == "complex" else tensor

    def of(self, member: int, offset: int, length: int) -> torch.Tensor:
        return self._tensor(self._integers(member, offset, length))

    def reduced(self, offset: int, length: int) -> torch.Tensor:
        parts = (self._integers(member, offset, length) for member in range(self._members))
        total = reduce(_COMBINE[self._reduction or ""], parts)
        if self._reduction == "avg":
            return self._tensor(total // self._members if self._dtype.family == "int" else total / self._members)
        return self._tensor(total)


def _tiles(buffer: torch.Tensor, period: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """The buffer as rows of one period and then the rest, each with its start and what it should hold."""
    if not len(buffer):
        return
    period = period.to(buffer.dtype).to(buffer.device)
    whole = len(buffer) - len(buffer) % len(period)
    yield 0, buffer[:whole].view(-1, len(period)), period
    if whole < len(buffer):
        yield whole, buffer[whole:].view(1, -1), period[: len(buffer) - whole]


def fill(buffer: torch.Tensor, period: torch.Tensor) -> None:
    for _, rows, values in _tiles(buffer, period):
        rows.copy_(values)


def first_mismatch(
    buffer: torch.Tensor, period: torch.Tensor, rtol: float = 0.0
) -> tuple[int, complex, complex] | None:
    """The position, what it holds and what it should."""
    for start, rows, values in _tiles(buffer, period):
        if buffer.dtype == torch.bool:  # gloo's sum leaves bytes other than 1
            rows = rows.view(torch.uint8) != 0
        elif not rows.is_complex() and (rtol or (rows.is_floating_point() and rows.itemsize == 1)):
            rows, values = (
                tensor.to(torch.float64 if tensor.itemsize > 4 else torch.float32) for tensor in (rows, values)
            )
        bad = ~torch.isclose(rows, values, rtol=rtol, atol=0) if rtol else rows != values
        if bool(bad.any()):
            index = int(bad.view(-1).view(torch.uint8).argmax())
            return start + index, rows.view(-1)[index].item(), values[index % len(values)].item()
    return None

"""The collective operations: their element counts, bus factors and what each backend supports.

Figures follow nccl-tests.
"""

from collections.abc import Callable
from typing import NamedTuple

from runner.dtypes import Dtype

CHUNK_ALIGNMENT_BYTES = 16
REDUCTIONS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
BACKENDS = ("auto", "gloo", "nccl")

_BASE_DTYPES = {"float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"}
_COMPLEX_DTYPES = {"complex64", "complex128"}
_FLOAT8_DTYPES = {"float8_e4m3fn", "float8_e5m2"}


class Op(NamedTuple):
    """What kernrig knows of one collective."""

    bus_factor: Callable[[int], float]  # busbw over algbw, from the number of ranks
    split: bool = False  # the buffer is one chunk per rank
    reduces: bool = False
    rooted: bool = False
    in_place: bool = False  # torch overwrites its argument
    events_per_call: int = 1  # in a trace


def _remote_fraction(ranks: int) -> float:
    """The part of a buffer that belongs to other ranks."""
    return (ranks - 1) / ranks


OPS = {
    "all_reduce": Op(lambda ranks: 2 * _remote_fraction(ranks), reduces=True, in_place=True),
    "reduce": Op(lambda _: 1, reduces=True, rooted=True, in_place=True),
    "broadcast": Op(lambda _: 1, rooted=True, in_place=True),
    "all_gather": Op(_remote_fraction, split=True),
    "reduce_scatter": Op(_remote_fraction, split=True, reduces=True),
    "all_to_all": Op(_remote_fraction, split=True),
    "gather": Op(_remote_fraction, split=True, rooted=True),
    "scatter": Op(_remote_fraction, split=True, rooted=True),
    "sendrecv": Op(lambda _: 1, events_per_call=2),
    "barrier": Op(lambda _: 0),
}


class Layout(NamedTuple):
    """The size of a collective's buffers."""

    count: int  # type: ignore[assignment]  # nccl-tests' name: elements in all, or per rank where the op splits
    size_bytes: int  # the larger of one rank's two buffers


def chunk_count(chunk_bytes: int, element_bytes: int) -> int:
    """The elements in one rank's chunk, rounded down to whole units of 16 bytes."""
    count = chunk_bytes // element_bytes
    return count - count % max(1, CHUNK_ALIGNMENT_BYTES // element_bytes)


def layout(op: str, requested_bytes: int, element_bytes: int, ranks: int) -> Layout:
    """Round a requested size down to what the op can take on this many ranks."""
    elements = requested_bytes // element_bytes
    if not OPS[op].split:
        return Layout(elements, elements * element_bytes)
    count = chunk_count(requested_bytes // ranks, element_bytes)
    return Layout(count, count * ranks * element_bytes)


def bandwidths(op: str, size_bytes: int, ranks: int, time_us: float) -> tuple[float, float]:
    """Compute algbw and busbw, in GB/s."""
    algbw = size_bytes / time_us / 1e3
    return algbw, algbw * OPS[op].bus_factor(ranks)


def unsupported(op: str, backend: str, dtype: Dtype, reduction: str, capability: int = 0) -> str | None:
    """Say why the backend cannot run this, or return None. `capability` is the GPU's, as 90 for sm_90."""
    if op == "barrier" or (op == "sendrecv" and backend == "gloo"):
        return None
    name = str(dtype)
    known = _BASE_DTYPES | _COMPLEX_DTYPES | (_FLOAT8_DTYPES if backend == "nccl" else set())
    no_complex = op == "gather" or (backend, op) == ("nccl", "reduce_scatter")
    if name not in known or (no_complex and dtype.family == "complex"):
        return f"{backend} has no {op} for {name}"
    if not OPS[op].reduces:
        return None
    if name in _FLOAT8_DTYPES and capability < 90:
        return f"nccl reduces {name} only on sm_90 and later"
    if reduction in ("band", "bor", "bxor"):
        works = backend == "gloo" and dtype.family in ("int", "bool")
    elif reduction == "avg":
        works = dtype.family in ("float", "complex") or (backend == "nccl" and dtype.family == "int")
    else:
        works = dtype.family != "complex" or reduction == "sum"
    return None if works else f"{backend} has no reduce={reduction} for {name}"

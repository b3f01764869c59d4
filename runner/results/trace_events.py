"""The events of torch.profiler that tell of collectives.

torch has up to three for one call: the dispatcher's `c10d::` event, NCCL's `record_param_comms`, and the backend's
own `nccl:` or `gloo:` event. Which of them a trace has, and what they hold, depends on its torch and its settings.
"""

import contextlib
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from runner.collectives import OPS
from runner.dtypes import parse_dtype
from runner.errors import BadValue

DISPATCH, RECORD, STEP = "c10d::", "record_param_comms", "ProfilerStep#"
BACKENDS = ("nccl:", "gloo:")
_MOST_RANKS = 10**6
_MOST_DIMS = 64
# By how a name begins once its underscores are gone, so the longer ones come first.
_OPS = {"allreducebarrier": "barrier", "monitoredbarrier": "barrier"}
_OPS |= {op.replace("_", ""): op for op in ("reduce_scatter", *OPS, "send", "recv")}
_TYPES = {
    "unsigned char": "uint8", "signed char": "int8", "char": "int8", "short int": "int16", "long int": "int64",
    "complex<float>": "complex64", "complex<double>": "complex128",
    "complexfloat": "complex64", "complexdouble": "complex128",
}  # fmt: skip
Ranks = tuple[int, ...] | range


class Tensors(NamedTuple):
    elements: int | None = None
    dtype: str | None = None


class CallEvent(NamedTuple):
    name: str
    start: float
    end: float
    thread: object
    op: str | None  # None if it is of no op that kernrig knows
    inputs: tuple[Tensors, ...] = ()  # with record_shapes; for a record, what goes in and what comes out
    is_uneven: bool = False
    group_size: int | None = None  # this and the rest are a record's
    ranks: Ranks = ()
    group_name: str | None = None
    peer: int | None = None  # of a send or a receive, counted in the world

    def holds(self, other: "CallEvent") -> bool:
        return self.thread == other.thread and self.start <= other.start <= self.end


@lru_cache
def _op_in(name: str) -> str | None:
    plain = name.rpartition(":")[2].replace("_", "").lower()
    return next((op for start, op in _OPS.items() if plain.startswith(start)), None)


@lru_cache
def _dtype(name: str) -> str | None:
    plain = name.removeprefix("c10::").lower()
    with contextlib.suppress(BadValue):
        return str(parse_dtype(_TYPES.get(plain, plain)))
    return None


def count_in(value: object, least: int = 0) -> int | None:
    return value if type(value) is int and value >= least else None


def _numbers(text: object) -> list[int]:
    return list(map(int, re.findall(r"\d+", str(text))))


def _elements(dims: Any) -> int | None:
    """Of a tensor's sizes, or of a list of them."""
    if isinstance(dims, list) and all(type(size) is int and size >= 0 for size in dims):
        return math.prod(dims) if len(dims) <= _MOST_DIMS else None
    if isinstance(dims, list) and all(isinstance(each, list) for each in dims):
        counts = list(map(_elements, dims))
        return None if None in counts else sum(count or 0 for count in counts)
    return None


def _inputs(arguments: dict[str, Any]) -> tuple[Tensors, ...]:
    dims, types = (
        found if isinstance(found := arguments.get(key), list) else [] for key in ("Input Dims", "Input type")
    )
    given = [(sizes, _dtype(str(kind))) for sizes, kind in zip(dims, types, strict=False)]
    return tuple(Tensors(_elements(sizes) if sizes or dtype else None, dtype) for sizes, dtype in given)


def _ranks(arguments: dict[str, Any], size: int) -> Ranks:
    """torch cuts a long list short, but gives the start and the stride of one that has them."""
    if len(listed := _numbers(arguments.get("Process Group Ranks", ""))) == size:
        return tuple(listed)
    start, stride = count_in(arguments.get("Global rank start")), count_in(arguments.get("Global rank stride"))
    return range(start, start + size * stride, stride) if start is not None and stride else ()


def _with_record(event: CallEvent, arguments: dict[str, Any]) -> CallEvent | None:
    """None for a record of no call, such as a wait's, and for one of an old torch, which holds nothing."""
    name, size = str(arguments.get("Collective name", "")), count_in(arguments.get("Group size"))
    if name in ("wait", "init", "coalesced") or not (name or size):
        return None
    if size and size > _MOST_RANKS:
        raise ValueError("no group is so large")
    dtype, peers = (
        _dtype(str(arguments.get("dtype"))),
        (count_in(arguments.get(f"{end} Rank")) for end in ("Dst", "Src")),
    )
    return event._replace(
        op=_op_in(name),
        inputs=tuple(Tensors(count_in(arguments.get(f"{way} msg nelems")), dtype) for way in ("In", "Out")),
        is_uneven=len({*_numbers(arguments.get("In split size")), *_numbers(arguments.get("Out split size"))}) > 1,
        group_size=size or None,
        ranks=_ranks(arguments, size) if size else (),
        group_name=arguments.get("Process Group Name"),
        peer=next((peer for peer in peers if peer is not None), None),
    )


def read_event(raw: Any) -> CallEvent | None:
    """None for an event that is about something else. Raises KeyError, TypeError or ValueError for a damaged one."""
    if not isinstance(raw, dict) or raw.get("ph") != "X" or not isinstance(name := raw.get("name"), str):
        return None
    if not name.startswith((DISPATCH, RECORD, STEP, *BACKENDS)) or str(raw.get("cat")).startswith("gpu"):
        return None
    start, arguments = float(raw["ts"]), given if isinstance(given := raw.get("args"), dict) else {}
    event = CallEvent(name, start, start + float(raw.get("dur") or 0), str(raw.get("tid")), _op_in(name))
    if name == RECORD:
        return _with_record(event, arguments)
    shares = _numbers((arguments.get("Concrete Inputs") or [])[3:5]) if "alltoall_base" in name else []
    return event._replace(inputs=_inputs(arguments), is_uneven=len(set(shares)) > 1)


def is_nccl_kernel(raw: Any) -> bool:
    return isinstance(raw, dict) and raw.get("cat") == "kernel" and str(raw.get("name")).startswith("nccl")

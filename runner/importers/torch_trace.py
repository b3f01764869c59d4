"""A trace of torch.profiler, as a config that measures the same collectives."""

import codecs
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson

from runner.collectives import CHUNK_ALIGNMENT_BYTES, OPS
from runner.errors import ConfigError
from runner.results.records import TracedCalls
from runner.results.traced_calls import Traced
from runner.units import counted, format_size

_START_BYTES = 2**20
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)
_HOW = "Record it with torch.profiler.profile(record_shapes=True), with the CPU among its activities"


class Replay(NamedTuple):
    calls: list[TracedCalls]
    config: str  # as YAML
    notices: list[str]


class _Cleaned:
    """torch writes names as they are, with control characters and with bytes that are no UTF-8."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._decoder = file, codecs.getincrementaldecoder("utf-8-sig")(errors="replace")

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        return self._decoder.decode(data.translate(_CONTROL)).encode() or b" " * bool(data)


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")  # type: ignore[return-value]


def is_trace(path: Path) -> bool:
    """A pipe is never one, since looking would use it up."""
    try:
        with _open(path) if path.is_file() else open("/dev/null", "rb") as file:
            return b'"traceEvents"' in file.read(_START_BYTES)
    except (OSError, EOFError, zlib.error):
        return False


def _items(path: Path, prefix: str) -> Iterator[Any]:
    try:
        with _open(path) as file:
            yield from ijson.items(_Cleaned(file), prefix, use_float=True)
    except (ijson.JSONError, EOFError, zlib.error, OSError) as error:
        raise ConfigError(f"{path} is damaged or cut short: {str(error).partition(chr(10))[0]}") from None


def _world_size(path: Path) -> int | None:
    with _open(path) as file:
        comes_first = re.search(rb'"distributedInfo".*"traceEvents"', file.read(_START_BYTES), re.DOTALL)
    size = next(_items(path, "distributedInfo.world_size"), None) if comes_first else None
    return size if type(size) is int and size > 0 else None


def _least_bytes(each: TracedCalls) -> int:
    """A smaller size would round to nothing, though such a call costs its whole latency."""
    return CHUNK_ALIGNMENT_BYTES * (each.group_size or 1) if each.op in OPS and OPS[each.op].split else 0


def _points(calls: list[TracedCalls]) -> list[dict[str, Any]]:
    """One sendrecv stands for a send and a receive of its size."""
    counts: dict[tuple[Any, ...], Counter[str]] = {}
    for each in calls:
        op = "sendrecv" if each.op in ("send", "recv") else each.op
        key = (op, each.group_size, format_size(max(each.size_bytes or 0, _least_bytes(each))), each.dtype or "float32")
        if each.size_bytes or op == "barrier":
            counts.setdefault(key, Counter())[each.op] += each.calls
    names = ("op", "world_size", "size", "dtype")
    return [{**dict(zip(names, key, strict=True)), "calls": max(ways.values())} for key, ways in counts.items()]


def _as_yaml(points: list[dict[str, Any]], source: str, steps: int) -> str:
    rows = (", ".join(f"{name}: {value}" for name, value in point.items()) for point in points)
    head = [
        f"# The collectives of {json.dumps(source)}.",
        "kind: collective",
        *[f"axes: {{steps: {steps}}}"] * (steps > 1),
    ]
    return "\n".join([*head, "points:", *(f"  - {{{row}}}" for row in rows), ""])


def read_trace(path: Path, world_size: int | None = None) -> Replay:
    traced = Traced()
    for number, event in enumerate(_items(path, "traceEvents.item"), 1):
        try:
            traced.add(event)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ConfigError(f"{path} is damaged: event {number} is not as torch writes it") from None
    told = _world_size(path)
    if world_size and told and world_size != told:
        raise ConfigError(f"{path} is of {told} ranks, not {world_size}. Leave out --world-size")
    calls, assumed = traced.calls(ranks := told or world_size)
    if not calls:
        raise ConfigError(f"{path} has no collectives. {_HOW}")
    if any(each.group_size is None for each in calls):
        raise ConfigError(f"{path} does not tell the number of ranks. Give --world-size N")
    if shapeless := Counter(
        each.op for each in calls if each.size_bytes is None and each.op != "barrier" for _ in range(each.calls)
    ):
        lacking = ", ".join(f"{count} {op}" for op, count in shapeless.items())
        if not any(each.size_bytes for each in calls):
            raise ConfigError(f"{path} has no shapes, so its {lacking} have no sizes. {_HOW}")
    notices = (
        [
            f"the trace has no sizes for {lacking}, so they are left out. {_HOW}, and wait for every call. "
            "A scatter needs its root's trace"
        ]
        if shapeless
        else []
    )
    if assumed and ranks and ranks > 2:
        notices.append(
            f"the trace does not name the group of {', '.join(sorted(assumed))}, so all {ranks} ranks were assumed. "
            "For NCCL, a recent torch names it. Otherwise correct world_size in the config, and a gather's size"
        )
    if tiny := sum(each.calls for each in calls if 0 < (each.size_bytes or 0) < _least_bytes(each)):
        notices.append(f"the size of {counted(tiny, 'call')} is raised to {CHUNK_ALIGNMENT_BYTES} bytes a rank")
    if empty := sum(each.calls for each in calls if each.size_bytes == 0):
        notices.append(f"left out {counted(empty, 'call')} of size 0")
    if traced.uneven:
        notices.append(
            f"uneven shares in {counted(traced.uneven, 'all_to_all')} are replayed as even ones. See `weights`"
        )
    if (steps := traced.steps) > 1:
        notices.append(f"the calls are those of {steps} steps, and the report divides by that")
    if not (points := _points(calls)):
        raise ConfigError(f"the collectives of {path} are all empty")
    return Replay(calls, _as_yaml(points, path.name, steps), notices)

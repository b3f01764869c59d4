"""The collectives in the events of torch.profiler, by op, size, dtype and group.

Each event of a backend is part of a call, is a call itself, or is told of as left over.

The events of torch.profiler that tell of collectives.

torch has up to three for one call: the dispatcher's `c10d::` event, NCCL's `record_param_comms`, and the backend's
own `nccl:` or `gloo:` event. Which of them a trace has, and what they hold, depends on its torch and its settings.
"""

import contextlib
import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

from runner.collectives import OPS
from runner.dtypes import parse_dtype
from runner.errors import BadValue, ConfigError
from runner.redaction import REDACTED
from runner.results.records import TracedCalls
from runner.units import counted, format_ranks, format_size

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


MAX_EVENTS = 250_000  # that are kept: those of collectives and of steps
_SEARCHED = 1000  # gloo's events after a call, among which its own is looked for
_BATCH = "nccl:coalesced"  # follows the calls that NCCL ran as one, as those of batch_isend_irecv
_GATHERS = ("all_gather", "gather")


class World(NamedTuple):
    """What a trace says of its process groups beside its events."""

    size: int | None = None
    rank: int | None = None
    groups: Mapping[str, Ranks] = {}


class Found(NamedTuple):
    calls: list[TracedCalls]
    assumed: set[str]  # the ops whose group the trace does not tell, and which were taken to be over the world
    uneven: Counter[str]  # calls, by op
    left_over: Counter[str]  # events, by name


@dataclass
class _Call:
    op: str
    first: CallEvent  # the outermost of its events
    record: CallEvent | None = None
    run: CallEvent | None = None  # the backend's
    shares: list[CallEvent] = field(default_factory=list)  # NCCL runs an op with uneven ones as a call for each
    is_batched: bool = False

    def add(self, event: CallEvent) -> None:
        if event.name == RECORD:
            self.record = self.record or event
        elif not event.name.startswith(DISPATCH):
            self.run = self.run or event
            self.is_batched |= event.name == _BATCH
            if event.name.endswith("_oop") and _is_shared_out(self.op):
                self.shares.append(event)

    @property
    def awaits_batch(self) -> bool:
        return not self.is_batched and (self.run is None or "coalesced" in self.run.name)

    def dispatched(self) -> tuple[Tensors, Tensors]:
        """What this rank has or gets, and what all ranks do. In a dispatcher's event the output comes first."""
        first, second = (*(self.first.inputs if self.first.name.startswith(DISPATCH) else ()), Tensors(), Tensors())[:2]
        return (second, first) if self.op in (*_GATHERS, "all_to_all") else (first, second)


def _total(event: CallEvent | None) -> Tensors:
    inputs = event.inputs if event else ()
    counts = [each.elements for each in inputs if each.elements is not None]
    return Tensors(sum(counts) if counts else None, inputs[0].dtype if inputs else None)


def _is_shared_out(op: str) -> bool:
    """Whether a rank's own part of the buffer is one of as many as there are ranks."""
    return op in OPS and OPS[op].split and op != "all_to_all"


def _group(call: _Call, world: World) -> tuple[int | None, Ranks]:
    """Its size and its ranks, as far as the trace tells them."""
    record = call.record or call.first
    if call.op in ("send", "recv"):
        return 2, () if record.peer is None or world.rank is None else tuple(sorted({world.rank, record.peer}))
    if record.group_size:
        ranks = record.ranks or world.groups.get(str(record.group_name), ())
        return record.group_size, ranks if len(ranks) == record.group_size else ()
    own, whole = call.dispatched()
    if _is_shared_out(call.op) and own.elements and whole.elements and not whole.elements % own.elements:
        return whole.elements // own.elements, ()
    return None, ()


def _buffer(call: _Call, ranks: int | None) -> Tensors:
    """The larger of a rank's two buffers, which is what `size` means."""
    if shares := list(map(_total, call.shares)):  # the record would take every share to be as large as this rank's
        return Tensors(sum(share.elements or 0 for share in shares) or None, shares[0].dtype)
    if call.record and None not in (counts := [each.elements for each in call.record.inputs]):
        larger = max(count or 0 for count in counts)
        is_part = _is_shared_out(call.op) and min(count or 0 for count in counts) in (0, larger)
        return Tensors(ranks and larger * ranks if is_part else larger, call.record.inputs[0].dtype)
    (own, whole), run = call.dispatched(), _total(call.run)
    elements = run.elements if own.elements is None else own.elements
    if elements is not None and call.op == "all_to_all":
        elements = max(elements, whole.elements or 0)
    elif elements is not None and _is_shared_out(call.op) and (own.elements is not None or call.op in _GATHERS):
        elements = ranks and elements * ranks  # a backend's event has the input, which is a part only in a gather
    return Tensors(elements, own.dtype or run.dtype)


def _claim_gloo_runs(call: _Call, runs: dict[str | None, list[CallEvent]], world: World) -> None:
    """gloo runs a call later and on another thread: as the next event of its op, and of its size if that is known.

    It runs a reduce_scatter as an all_reduce of each input. `runs` has the latest first, so taking one is cheap.
    """
    own, whole = call.dispatched()
    is_reduced = call.op == "reduce_scatter" and not runs[call.op]
    waiting = runs["all_reduce" if is_reduced else call.op]
    due = (whole.elements or (own.elements or 0) * (world.size or 1)) if is_reduced else 0
    earliest = bisect_right(waiting, -call.first.start, key=lambda run: -run.start) - 1
    for index in range(earliest, max(-1, earliest - _SEARCHED), -1):
        elements = _total(waiting[index]).elements
        fits = elements == own.elements or call.op in ("scatter", "barrier") or (is_reduced and (elements or 0) <= due)
        if own.elements is None or fits:
            call.add(waiting.pop(index))
            if (due := due - (elements or due)) <= 0:
                return


@dataclass
class Traced:
    """Only the events of collectives are kept, so a long trace fits."""

    _steps: dict[str, CallEvent] = field(default_factory=dict)
    _events: list[CallEvent] = field(default_factory=list)
    _kernels: int = 0
    processes: set[str] = field(default_factory=set)  # that took part in collectives

    def add(self, raw: Any) -> None:
        self._kernels += is_nccl_kernel(raw)
        if (event := read_event(raw)) and event.name.startswith(STEP):
            self._steps[event.name] = event
        elif event and REDACTED in event.name:
            cure = "Record it again without the variable that is named like a secret and holds that text"
            raise ConfigError(f"a collective in the trace is stored as {event.name}. {cure}")
        elif event:
            self._events.append(event)
            self.processes.add(str(raw.get("pid")))
        if len(self._events) + len(self._steps) > MAX_EVENTS:
            raise ConfigError(f"the trace has more than {MAX_EVENTS:,} events of collectives. Record fewer steps")

    @property
    def steps(self) -> int:
        """The last call of `step()` in a loop opens one more step, in which nothing happens."""
        steps = sorted(self._steps.values(), key=lambda step: step.start)
        return len(steps) - (len(steps) > 1 and self._is_empty(steps[-1], steps[:-1]))

    def _is_empty(self, last: CallEvent, others: list[CallEvent]) -> bool:
        """A whole step may have no collective either, as when gradients are accumulated."""
        is_brief = last.end - last.start < min(step.end - step.start for step in others) / 2
        return is_brief and all(each.start < last.start for each in self._events if not each.name.startswith("gloo:"))

    def _nest(self, runs: dict[str | None, list[CallEvent]], left_over: Counter[str]) -> list[_Call]:
        """The events of one call lie within each other, on the thread that made it. gloo's others go to `runs`."""
        calls: list[_Call] = []
        latest: dict[object, _Call] = {}  # on each thread
        for event in sorted(self._events, key=lambda event: (event.start, _depth(event))):
            call = latest.get(event.thread)
            # Only the outer sorts hold others. Asynchronous calls overlap, and each of those counts.
            if call and _depth(call.first) < _depth(event) and call.first.holds(event):
                call.add(event)
            elif event.name.startswith("gloo:"):
                runs[event.op].append(event)
            elif event.op:
                calls.append(_Call(event.op, event))
                calls[-1].add(event)
                latest[event.thread] = calls[-1]
            elif event.name == _BATCH and call and call.awaits_batch:
                call.add(event)
            else:
                left_over[event.name] += 1
        return calls

    def _join(self, world: World) -> tuple[list[_Call], Counter[str]]:
        left_over: Counter[str] = Counter()
        runs: dict[str | None, list[CallEvent]] = defaultdict(list)
        calls = self._nest(runs, left_over)
        for waiting in runs.values():
            waiting.reverse()
        on_gloo = [call for call in calls if not call.record and (not call.run or call.run.name.startswith("gloo:"))]
        for call in (call for call in on_gloo if not call.run):
            _claim_gloo_runs(call, runs, world)
        dispatched = {op for call in on_gloo for op in (call.op, call.run and call.run.op)}
        for op, unclaimed in runs.items():
            if op is None or op in dispatched:  # as the end of a call from before the trace began
                left_over.update(run.name for run in reversed(unclaimed))
            else:  # an old torch dispatches only some ops
                calls += [_Call(op, run, run=run) for run in reversed(unclaimed)]
        if (unexplained := self._kernels - sum(event.name.startswith("nccl:") for event in self._events)) > 0:
            left_over["NCCL kernel"] = unexplained
        return calls, left_over

    def find(self, world: World) -> Found:
        calls, left_over = self._join(world)
        counts: Counter[tuple[str, int | None, str | None, int | None, str | None]] = Counter()
        assumed = set()
        label = cache(format_ranks)  # a large group has many calls
        for call in calls:
            size, ranks = _group(call, world)
            if size is None:
                assumed.add(call.op)
            elements, dtype = Tensors() if call.op == "barrier" else _buffer(call, size or world.size)
            size_bytes = elements * parse_dtype(dtype).size_bytes if elements is not None and dtype else None
            counts[call.op, size_bytes, dtype, size or world.size, label(ranks) or None] += 1
        found = [
            TracedCalls(op=op, size_bytes=size_bytes, dtype=dtype, group_size=size, ranks=ranks, calls=count)
            for (op, size_bytes, dtype, size, ranks), count in counts.items()
        ]
        found.sort(key=lambda each: (each.op, -(each.size_bytes or 0)))
        uneven = Counter(
            call.op
            for call in calls
            if call.shares or (call.op == "all_to_all" and (call.record or call.first).is_uneven)
        )
        return Found(found, assumed, uneven, left_over)


def _depth(event: CallEvent) -> int:
    return 0 if event.name.startswith(DISPATCH) else 1 if event.name == RECORD else 2


def traced_calls(events: Iterable[Any], world: World) -> list[TracedCalls]:
    traced = Traced()
    for event in events:
        traced.add(event)
    return traced.find(world).calls


def describe_calls(each: TracedCalls) -> str:
    size = "" if each.size_bytes is None else f" of {format_size(each.size_bytes)} {each.dtype}"
    group = f" on {counted(each.group_size, 'rank')}" if each.group_size else ""
    return f"{each.calls:,} × {each.op}{size}{group}" + (f" ({each.ranks})" if each.ranks else "")

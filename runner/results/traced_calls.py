"""The collectives in the events of torch.profiler, by op, size, dtype and group size.

A call is its `c10d::` event, so overlapping calls count once each. The dtype of a list of tensors is only in
the backend's own event, and only NCCL's `record_param_comms` names the group.
"""

import contextlib
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.collectives import OPS
from runner.dtypes import parse_dtype
from runner.errors import BadValue
from runner.results.records import TracedCalls
from runner.units import counted, format_size

# By how a name begins once its underscores are gone, so the longer ones come first.
_OPS = {op.replace("_", ""): op for op in ("reduce_scatter", *OPS, "send", "recv")} | {"monitoredbarrier": "barrier"}
_TYPES = {
    "unsigned char": "uint8",
    "signed char": "int8",
    "short int": "int16",
    "long int": "int64",
    "long": "int64",
    "int": "int32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}
_KEPT = ("c10d::", "nccl:", "gloo:", "record_param_comms", "ProfilerStep#")
_SEARCHED = 1000  # backend events after a call, among which its own is looked for


class _Tensors(NamedTuple):
    elements: int | None
    dtype: str | None


class _Event(NamedTuple):
    start: float
    end: float
    thread: object
    op: str
    inputs: tuple[_Tensors, ...] = ()
    group_size: int | None = None
    is_uneven: bool = False


def _op_in(name: str) -> str | None:
    plain = name.rpartition(":")[2].replace("_", "").lower()
    return next((op for start, op in _OPS.items() if plain.startswith(start)), None)


def _dtype(name: object) -> str | None:
    plain = str(name).removeprefix("c10::").lower()
    with contextlib.suppress(BadValue):
        return str(parse_dtype(_TYPES.get(plain, plain)))
    return None


def _elements(dims: Any) -> int | None:
    """Of a tensor's sizes, or of a list of them."""
    if isinstance(dims, list) and all(type(size) is int and size >= 0 for size in dims):
        return math.prod(dims)
    if isinstance(dims, list) and all(isinstance(each, list) for each in dims):
        counts = list(map(_elements, dims))
        return None if None in counts else sum(count or 0 for count in counts)
    return None


def _inputs(arguments: dict[str, Any]) -> tuple[_Tensors, ...]:
    dims, types = (
        found if isinstance(found := arguments.get(key), list) else [] for key in ("Input Dims", "Input type")
    )
    given = [(sizes, _dtype(kind)) for sizes, kind in zip(dims, types, strict=False)]
    return tuple(_Tensors(_elements(sizes) if sizes or dtype else None, dtype) for sizes, dtype in given)


@dataclass
class Traced:
    """Only the events of collectives are kept, so a trace of any length fits."""

    _steps: dict[str, _Event] = field(default_factory=dict)
    _calls: list[_Event] = field(default_factory=list)
    _runs: dict[str, list[_Event]] = field(default_factory=lambda: defaultdict(list))
    _groups: list[_Event] = field(default_factory=list)

    def add(self, event: Any) -> None:
        if not isinstance(event, dict) or event.get("ph") != "X" or not isinstance(name := event.get("name"), str):
            return
        if not name.startswith(_KEPT) or str(event.get("cat")).startswith("gpu"):
            return
        start, length = float(event["ts"]), float(event.get("dur") or 0)
        found = _Event(start, start + length, str(event.get("tid")), _op_in(name) or "")
        arguments = given if isinstance(given := event.get("args"), dict) else {}
        if name.startswith("ProfilerStep#"):
            self._steps[name] = found
        elif name == "record_param_comms":
            if type(size := arguments.get("Group size")) is int and size > 0:
                self._groups.append(found._replace(group_size=size))
        elif found.op and name.startswith("c10d::"):
            shares = (
                re.findall(r"\d+", str((arguments.get("Concrete Inputs") or [])[3:5]))
                if "alltoall_base" in name
                else []
            )
            self._calls.append(found._replace(inputs=_inputs(arguments)[:2], is_uneven=len(set(shares)) > 1))
        elif found.op:
            self._runs[found.op].append(found._replace(inputs=_inputs(arguments)))

    @property
    def steps(self) -> int:
        """The last call of `step()` in a loop opens one more step, in which nothing happens."""
        steps = sorted(self._steps.values(), key=lambda step: step.start)
        return len(steps) - (len(steps) > 1 and self._is_empty(steps[-1], steps[:-1]))

    def _is_empty(self, last: _Event, others: list[_Event]) -> bool:
        """A whole step may have no collective either, as when gradients are accumulated."""
        is_brief = last.end - last.start < min(step.end - step.start for step in others) / 2
        return is_brief and all(call.start < last.start for call in self._calls)

    @property
    def uneven(self) -> int:
        return sum(call.is_uneven for call in self._calls)

    def _run_of(self, call: _Event, elements: int | None) -> _Tensors:
        """Takes the backend's event for a call: the next of its op, and of its size if that is known."""
        as_run = "all_reduce" if call.op == "reduce_scatter" else call.op  # by gloo
        runs = self._runs[call.op] or self._runs[as_run]
        first = bisect_left(runs, call.start, key=lambda run: run.start)
        for index in range(first, min(len(runs), first + _SEARCHED)):
            counts = [each.elements for each in runs[index].inputs if each.elements is not None]
            if elements is None or elements == sum(counts) or call.op in ("reduce_scatter", "scatter"):
                inputs = runs.pop(index).inputs
                return _Tensors(sum(counts) if counts else None, inputs[0].dtype if inputs else None)
        return _Tensors(None, None)

    def _group_of(self, call: _Event) -> int | None:
        for index in range(bisect_left(self._groups, call.start, key=lambda each: each.start), len(self._groups)):
            if (group := self._groups[index]).start > call.end:
                break
            if group.thread == call.thread:
                return group.group_size
        return None

    def _describe(self, call: _Event, world_size: int | None) -> tuple[str, int | None, str | None, int | None, bool]:
        op, group = call.op, self._group_of(call)
        first, second = (*call.inputs, *[_Tensors(None, None)] * 2)[:2]
        if op == "barrier":
            return op, None, None, group or world_size, not group
        is_split = op in OPS and OPS[op].split
        # The output comes first. `own` is what this rank has or gets, and `whole` what all ranks do.
        own, whole = (second, first) if op in ("all_gather", "gather", "all_to_all") else (first, second)
        run = self._run_of(call, own.elements)
        dtype, elements = own.dtype or run.dtype, run.elements if own.elements is None else own.elements
        if op in ("send", "recv"):
            group = 2
        elif is_split and op != "all_to_all" and elements and whole.elements and not whole.elements % elements:
            group = whole.elements // elements
        ranks = group or world_size
        if op == "all_to_all" and elements is not None:
            elements = max(elements, whole.elements or 0)
        elif is_split and elements is not None:
            is_whole = own.elements is None and op == "reduce_scatter"
            elements = elements if is_whole else ranks and elements * ranks
        size = elements * parse_dtype(dtype).size_bytes if elements is not None and dtype else None
        return op, size, dtype, ranks, not group

    def calls(self, world_size: int | None) -> tuple[list[TracedCalls], set[str]]:
        """Also the ops whose group the trace does not tell, and which were taken to be over the world."""
        for events in (self._calls, self._groups, *self._runs.values()):
            events.sort(key=lambda event: event.start)
        described = [self._describe(call, world_size) for call in self._calls]
        counts = Counter(each[:4] for each in described)
        found = [
            TracedCalls(op=op, size_bytes=size, dtype=dtype, group_size=ranks, calls=count)
            for (op, size, dtype, ranks), count in counts.items()
        ]
        found.sort(key=lambda each: (each.op, -(each.size_bytes or 0)))
        return found, {op for op, *_, is_assumed in described if is_assumed}


def traced_calls(events: Iterable[Any], world_size: int) -> list[TracedCalls]:
    traced = Traced()
    for event in events:
        traced.add(event)
    return traced.calls(world_size)[0]


def describe_calls(each: TracedCalls) -> str:
    size = "" if each.size_bytes is None else f" of {format_size(each.size_bytes)} {each.dtype}"
    return f"{each.calls:,} × {each.op}{size}" + (f" on {counted(each.group_size, 'rank')}" if each.group_size else "")

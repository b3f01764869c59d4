"""Read Chrome traces as torch writes them, and merge the traces of several ranks into one."""

import heapq
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ijson

from runner.errors import ConfigError
from runner.results.writer import writing
from runner.textfiles import JsonLimits, read_pieces
from runner.units import format_size

TraceEvent = dict[str, Any]
MAX_TRACE_LENGTH = 4 * 2**30
MAX_EVENT_LENGTH = 16 * 2**20
_FIRST_TRACK = 10_000_000  # above any thread id
STEPS_KEY = "kernrig_steps"  # in a trace of kernrig's own: how many calls of the benchmark it holds
# A line that has an event's name, with a quote in it. Older versions have more of the event on that line.
_QUOTED_NAME = re.compile(
    r'^( *+(?:"ph": "\w", "cat": "\w*", )?"name": )"([^"\n]*+".*)"((?:, "pid": \d+, "tid": \d+)?,)$', re.MULTILINE
)
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)


def _escaped(line: re.Match[str]) -> str:
    """Escape the quotes in the name on a line, unless the line is valid JSON as it is."""
    try:
        json.loads(f'{{{line[0]} "": 0}}')
    except (ValueError, RecursionError):
        return line[1] + json.dumps(line[2]) + line[3]
    return line[0]


def as_json(lines: str) -> bytes:
    """Make valid JSON of whole lines of a trace. torch writes names with their quotes and control characters."""
    return _QUOTED_NAME.sub(_escaped, lines).encode().translate(_CONTROL)


class TraceFile:
    """A trace that is read as a stream, so that memory does not grow with its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        for _ in read_pieces(path, MAX_TRACE_LENGTH):  # refuses in seconds what would take minutes to parse
            pass

    def _parse(self, prefix: str, max_gap: int) -> Iterator[Any]:
        """Yield the values at ijson's `prefix`, and refuse a file with over `max_gap` between two of them."""
        limits = JsonLimits(self.path)
        gap = 0
        items = ijson.sendable_list()
        parser = ijson.items_coro(items, prefix)  # use_float would refuse NCCL's ids of 64 bits
        try:
            for piece in read_pieces(self.path, MAX_TRACE_LENGTH):
                data = as_json(piece)
                limits.add(data)
                parser.send(data)
                gap = 0 if items else gap + len(piece)
                if gap > max_gap:
                    raise ConfigError(f"{self.path} has over {format_size(max_gap)} in one event, or beside its events")
                yield from items
                items.clear()
            parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            first_line = str(error).partition("\n")[0]
            raise ConfigError(f"{self.path} is damaged or cut short: {first_line}") from None

    def events(self) -> Iterator[Any]:
        """Yield the trace's events. Numbers with a fraction are Decimals."""
        return self._parse("traceEvents.item", MAX_EVENT_LENGTH)

    def header(self, key: str) -> Any:
        """A value beside the events, or None. Its size is within the limit once the events have been read."""
        text = ""
        for piece in read_pieces(self.path, MAX_TRACE_LENGTH):  # parsing would take far longer to find it absent
            text = text[-len(key) - 1 :] + piece
            if f'"{key}"' in text:
                return next(self._parse(key, MAX_TRACE_LENGTH), None)
        return None


def is_backend_event(event: TraceEvent, backend: str | None) -> bool:
    """Whether an event is an operation as the backend ran it.

    These last until they are waited for, so they overlap without nesting.
    """
    return event.get("cat") == "user_annotation" and str(event.get("name")).startswith(f"{backend}:")


def _spread_over_tracks(events: list[TraceEvent]) -> int:
    """Give overlapping events tracks of their own, and return how many that takes.

    A viewer would otherwise draw one as another's child, or drop it.
    """
    busy_until: list[tuple[float, int]] = []
    for event in sorted(events, key=lambda event: event["ts"]):
        if busy_until and busy_until[0][0] < event["ts"]:
            _, track = heapq.heappop(busy_until)
        else:
            track = len(busy_until)
        heapq.heappush(busy_until, (event["ts"] + float(event["dur"]), track))
        event["tid"] = _FIRST_TRACK + track
    return len(busy_until)


def _name_event(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    """The metadata event that names a process or a thread."""
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _is_merged(event: TraceEvent) -> bool:
    """Whether an event goes into the merged trace: a span or an end of an arrow, but not the profiler's own span."""
    return event.get("ph") in ("X", "s", "f") and type(event.get("pid")) is int and event.get("cat") != "Trace"


def _merged_events(paths: Sequence[Path], backend: str | None) -> Iterator[TraceEvent]:
    traces = list(map(TraceFile, paths))
    bases_ns = [trace.header("baseTimeNanoseconds") or 0 for trace in traces]
    origin_ns = min(bases_ns)
    processes: dict[tuple[int, object], int] = {}
    for rank, trace in enumerate(traces):
        shift_us = (bases_ns[rank] - origin_ns) / 1e3
        operations = []
        for event in trace.events():
            if not _is_merged(event):
                continue
            if (rank, event["pid"]) not in processes:
                processes[rank, event["pid"]] = len(processes) + 1
                side = " GPU" if event.get("cat") == "kernel" or str(event.get("cat")).startswith("gpu_") else ""
                yield _name_event("process_name", len(processes), 0, f"rank {rank}{side}")
            event.update(pid=processes[rank, event["pid"]], ts=float(event["ts"]) + shift_us)
            if "id" in event:
                event["id"] = event["id"] * len(traces) + rank  # arrows must not join two ranks
            if event["ph"] == "X" and is_backend_event(event, backend):
                operations.append(event)
            else:
                yield event
        for track in range(_spread_over_tracks(operations)):
            yield _name_event("thread_name", operations[0]["pid"], _FIRST_TRACK + track, f"{backend} in flight")
        yield from operations


def merge_traces(paths: Sequence[Path], backend: str | None, target: Path) -> None:
    """Write the traces of all ranks as one file, on the time base of the earliest.

    Each rank's CPU and GPU become processes that are named after it.
    """
    encode = json.JSONEncoder(default=float).encode
    draft = target.with_name(f".{target.name}")
    with writing(target):
        with draft.open("w") as file:
            file.write('{"traceEvents": [')
            for index, event in enumerate(_merged_events(paths, backend)):
                file.write(f"{',' if index else ''}\n{encode(event)}")
            file.write('], "displayTimeUnit": "ms"}')
        draft.replace(target)

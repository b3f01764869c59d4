"""Chrome traces as torch writes them, and the ranks' traces merged into one."""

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
_FIRST_LANE = 10_000_000  # above any thread id
STEPS_KEY = "kernrig_steps"  # in a trace of kernrig's own: how many calls of the benchmark it holds
# A line that has an event's name, with a quote in it. Older versions have more of the event on that line.
_QUOTED_NAME = re.compile(
    r'^( *+(?:"ph": "\w", "cat": "\w*", )?"name": )"([^"\n]*+".*)"((?:, "pid": \d+, "tid": \d+)?,)$', re.MULTILINE
)
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)


def _escaped(line: re.Match[str]) -> str:
    try:
        json.loads(f'{{{line[0]} "": 0}}')
    except (ValueError, RecursionError):
        return line[1] + json.dumps(line[2]) + line[3]
    return line[0]


def as_json(lines: str) -> bytes:
    """Whole lines of a trace. torch writes names as they are, with their quotes and control characters."""
    return _QUOTED_NAME.sub(_escaped, lines).encode().translate(_CONTROL)


class TraceFile:
    """A trace that is read as a stream, so that memory does not grow with its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        for _ in read_pieces(path, MAX_TRACE_LENGTH):  # refuses in seconds what would take minutes to parse
            pass

    def _parse(self, prefix: str, max_gap: int) -> Iterator[Any]:
        limits, gap = JsonLimits(self.path), 0
        items = ijson.sendable_list()
        parser = ijson.items_coro(items, prefix)  # use_float would refuse NCCL's ids of 64 bits
        try:
            for piece in read_pieces(self.path, MAX_TRACE_LENGTH):
                limits.add(data := as_json(piece))
                parser.send(data)
                if (gap := 0 if items else gap + len(piece)) > max_gap:
                    raise ConfigError(f"{self.path} has over {format_size(max_gap)} in one event, or beside its events")
                yield from items
                items.clear()
            parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            raise ConfigError(f"{self.path} is damaged or cut short: {str(error).partition(chr(10))[0]}") from None

    def events(self) -> Iterator[Any]:
        """Their fractions are Decimals."""
        return self._parse("traceEvents.item", MAX_EVENT_LENGTH)

    def header(self, key: str) -> Any:
        """A value beside the events, or None. Its size is within the limit once the events have been read."""
        text = ""
        for piece in read_pieces(self.path, MAX_TRACE_LENGTH):  # parsing would take far longer to find it absent
            if f'"{key}"' in (text := text[-len(key) - 1 :] + piece):
                return next(self._parse(key, MAX_TRACE_LENGTH), None)
        return None


def is_backend_event(event: TraceEvent, backend: str | None) -> bool:
    """An operation as the backend ran it. These last until they are waited for, so they overlap without nesting."""
    return event.get("cat") == "user_annotation" and str(event.get("name")).startswith(f"{backend}:")


def _spread_over_lanes(events: list[TraceEvent]) -> int:
    """Give overlapping events rows of their own, or a viewer would draw one as another's child or drop it."""
    busy_until: list[tuple[float, int]] = []
    for event in sorted(events, key=lambda event: event["ts"]):
        lane = heapq.heappop(busy_until)[1] if busy_until and busy_until[0][0] < event["ts"] else len(busy_until)
        heapq.heappush(busy_until, (event["ts"] + float(event["dur"]), lane))
        event["tid"] = _FIRST_LANE + lane
    return len(busy_until)


def _name(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _merged_events(paths: Sequence[Path], backend: str | None) -> Iterator[TraceEvent]:
    traces = list(map(TraceFile, paths))
    bases_ns = [trace.header("baseTimeNanoseconds") or 0 for trace in traces]
    origin_ns = min(bases_ns)
    processes: dict[tuple[int, object], int] = {}
    for rank, trace in enumerate(traces):
        shift_us = (bases_ns[rank] - origin_ns) / 1e3
        operations = []
        for event in trace.events():
            if (
                event.get("ph") not in ("X", "s", "f")
                or type(event.get("pid")) is not int
                or event.get("cat") == "Trace"
            ):
                continue
            if (rank, event["pid"]) not in processes:
                processes[rank, event["pid"]] = len(processes) + 1
                side = " GPU" if event.get("cat") == "kernel" or str(event.get("cat")).startswith("gpu_") else ""
                yield _name("process_name", len(processes), 0, f"rank {rank}{side}")
            event.update(pid=processes[rank, event["pid"]], ts=float(event["ts"]) + shift_us)
            if "id" in event:
                event["id"] = event["id"] * len(traces) + rank  # arrows must not join two ranks
            if event["ph"] == "X" and is_backend_event(event, backend):
                operations.append(event)
            else:
                yield event
        for lane in range(_spread_over_lanes(operations)):
            yield _name("thread_name", operations[0]["pid"], _FIRST_LANE + lane, f"{backend} in flight")
        yield from operations


def merge_traces(paths: Sequence[Path], backend: str | None, target: Path) -> None:
    """Each rank's CPU and GPU become processes named after it, on the time base of the earliest."""
    encode, draft = json.JSONEncoder(default=float).encode, target.with_name(f".{target.name}")
    with writing(target):
        with draft.open("w") as file:
            file.write('{"traceEvents": [')
            for index, event in enumerate(_merged_events(paths, backend)):
                file.write(f"{',' if index else ''}\n{encode(event)}")
            file.write('], "displayTimeUnit": "ms"}')
        draft.replace(target)

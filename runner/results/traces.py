"""Chrome traces as torch writes them, and the ranks' traces merged into one."""

import heapq
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.results.writer import write_atomically

TraceEvent = dict[str, Any]
_FIRST_LANE = 10_000_000  # above any thread id
STEPS_KEY = "kernrig_steps"  # in a trace of kernrig's own: how many calls of the benchmark it holds
# A line that has an event's name, with a quote in it. Older versions have more of the event on that line.
_QUOTED_NAME = re.compile(
    rb'^( *(?:"ph": "\w", "cat": "\w*", )?"name": )"(.*".*)"((?:, "pid": \d+, "tid": \d+)?,\r?)$', re.MULTILINE
)
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)


def _escaped(line: re.Match[bytes]) -> bytes:
    try:
        json.loads(b'{%s "": 0}' % line[0])
    except ValueError:
        return line[1] + json.dumps(line[2].decode(errors="replace")).encode() + line[3]
    return line[0]


def as_json(lines: bytes) -> bytes:
    """Whole lines of a trace. torch writes names as they are, with their quotes and control characters."""
    return _QUOTED_NAME.sub(_escaped, lines).translate(_CONTROL)


def load_trace(path: Path) -> dict[str, Any]:
    trace: dict[str, Any] = json.loads(as_json(path.read_bytes()).decode(errors="replace"))
    return trace


def is_backend_event(event: TraceEvent, backend: str | None) -> bool:
    """An operation as the backend ran it. These last until they are waited for, so they overlap without nesting."""
    return event.get("cat") == "user_annotation" and str(event.get("name")).startswith(f"{backend}:")


def _spread_over_lanes(events: list[TraceEvent]) -> int:
    """Give overlapping events rows of their own, or a viewer would draw one as another's child or drop it."""
    busy_until: list[tuple[float, int]] = []
    for event in sorted(events, key=lambda event: event["ts"]):
        lane = heapq.heappop(busy_until)[1] if busy_until and busy_until[0][0] < event["ts"] else len(busy_until)
        heapq.heappush(busy_until, (event["ts"] + event["dur"], lane))
        event["tid"] = _FIRST_LANE + lane
    return len(busy_until)


def _name(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def merge_traces(paths: Sequence[Path], backend: str | None, target: Path) -> None:
    """Each rank's CPU and GPU become processes named after it, on the time base of the earliest."""
    traces = list(map(load_trace, paths))
    origin_ns = min(trace.get("baseTimeNanoseconds", 0) for trace in traces)
    merged: list[TraceEvent] = []
    processes: dict[tuple[int, object], int] = {}
    for rank, trace in enumerate(traces):
        shift_us = (trace.get("baseTimeNanoseconds", 0) - origin_ns) / 1e3
        events = [event for event in trace["traceEvents"] if event.get("ph") in ("X", "s", "f")]
        events = [event for event in events if isinstance(event.get("pid"), int) and event.get("cat") != "Trace"]
        for event in events:
            if (rank, event["pid"]) not in processes:
                processes[rank, event["pid"]] = len(processes) + 1
                side = " GPU" if event.get("cat") == "kernel" or str(event.get("cat")).startswith("gpu_") else ""
                merged.append(_name("process_name", len(processes), 0, f"rank {rank}{side}"))
            event.update(pid=processes[rank, event["pid"]], ts=event["ts"] + shift_us)
            if "id" in event:
                event["id"] = event["id"] * len(traces) + rank  # arrows must not join two ranks
        operations = [event for event in events if event["ph"] == "X" and is_backend_event(event, backend)]
        for lane in range(_spread_over_lanes(operations)):
            merged.append(_name("thread_name", operations[0]["pid"], _FIRST_LANE + lane, f"{backend} in flight"))
        merged += events
    write_atomically(target, json.dumps({"traceEvents": merged, "displayTimeUnit": "ms"}))

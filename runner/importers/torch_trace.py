"""Turn a trace of torch.profiler into a config that measures the same collectives."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from runner.collectives import CHUNK_ALIGNMENT_BYTES, OPS
from runner.errors import ConfigError
from runner.results.records import TracedCalls
from runner.results.traced_calls import CallCollector, CallSummary, World, as_count
from runner.results.traces import MAX_TRACE_LENGTH, STEPS_KEY, TraceFile
from runner.textfiles import read_pieces
from runner.units import WHOLE_WORLD, counted, format_ranks, format_size, parse_ranks

_HOW_TO_RECORD = "Record it with torch.profiler.profile(record_shapes=True), with the CPU among its activities"


class Replay(NamedTuple):
    """The collectives of a trace, and the config that replays them."""

    calls: list[TracedCalls]
    config: str  # as YAML
    notices: list[str]


def is_trace(path: Path) -> bool:
    """Whether a file is a Chrome trace. A pipe never counts as one, since looking would use it up."""
    return path.is_file() and '"traceEvents"' in next(read_pieces(path, MAX_TRACE_LENGTH), "")


def _world(trace: TraceFile, given_size: int | None) -> World:
    """What the trace's header says of its process groups. `given_size` is that of --world-size."""
    header = trace.header("distributedInfo")
    info = header if isinstance(header, dict) else {}
    size = as_count(info.get("world_size"), least=1)
    if given_size and size and given_size != size:
        advice = f"Leave out --world-size, and measure the config with world_size={given_size}"
        raise ConfigError(f"{trace.path} is of {size} ranks, not {given_size}. {advice}")
    try:
        groups = {str(group["pg_name"]): tuple(map(int, group["ranks"])) for group in info.get("pg_config") or ()}
    except (KeyError, TypeError, ValueError, OverflowError):
        groups = {}  # pg_config has changed its form between versions, and only fills gaps
    return World(size or given_size, as_count(info.get("rank")), groups)


def _least_bytes(call: TracedCalls) -> int:
    """The least size at which a call is replayed.

    A smaller size would round to nothing, though such a call costs its whole latency.
    """
    if call.op in OPS and OPS[call.op].split:
        return CHUNK_ALIGNMENT_BYTES * (call.group_size or 1)
    return 0


def _ranks_needed(call: TracedCalls) -> int:
    """The size of the smallest world that holds a call's group."""
    if call.ranks:
        return parse_ranks(call.ranks)[-1] + 1
    return call.group_size or 1


def _span(ranks: str) -> int:
    """How far apart the first and the last of a group's ranks are."""
    members = [0] if ranks == WHOLE_WORLD else parse_ranks(ranks)
    return members[-1] - members[0]


def _exchanges(sends: Counter[str], receives: Counter[str]) -> Counter[str]:
    """Count the sendrecv calls that stand for these sends and receives, by their ranks.

    One stands for a send and a receive. If those have different peers, it is with the further one.
    """
    mutual = sends & receives
    one_sided = zip_longest((sends - mutual).elements(), (receives - mutual).elements())
    return mutual + Counter(max(filter(None, pair), key=_span) for pair in one_sided)


def _config_points(calls: list[TracedCalls], world_size: int) -> list[dict[str, Any]]:
    """The `points` of the config. A group whose ranks the trace does not tell is taken to be the first ranks."""
    # (op to replay, size, dtype) -> traced op -> ranks -> calls
    counts: dict[tuple[str, str, str], dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for call in calls:
        if not call.size_bytes and call.op != "barrier":
            continue
        op = "sendrecv" if call.op in ("send", "recv") else call.op
        if call.group_size == world_size and op != "sendrecv":
            ranks = WHOLE_WORLD
        else:
            ranks = call.ranks or format_ranks(range(call.group_size or 1))
        size = format_size(max(call.size_bytes or 0, _least_bytes(call)))
        counts[op, size, call.dtype or "float32"][call.op][ranks] += call.calls
    points = []
    for (op, size, dtype), by_traced_op in counts.items():
        by_ranks = _exchanges(by_traced_op["send"], by_traced_op["recv"]) + by_traced_op[op]
        for ranks, count in by_ranks.items():
            quoted = ranks if ranks == WHOLE_WORLD else f'"{ranks}"'
            points.append({"op": op, "ranks": quoted, "size": size, "dtype": dtype, "calls": count})
    return points


def _as_yaml(points: list[dict[str, Any]], source: str, world_size: int, steps: int) -> str:
    rows = (", ".join(f"{name}: {value}" for name, value in point.items()) for point in points)
    head = [
        f"# The collectives of {json.dumps(source)}.",
        "kind: collective",
        f"axes: {{world_size: {world_size}, steps: {max(1, steps)}}}",
        "group: fit_ranks(ranks, world_size)",
    ]
    return "\n".join([*head, "points:", *(f"  - {{{row}}}" for row in rows), ""])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _unsized(calls: list[TracedCalls]) -> Counter[str]:
    """Count the calls whose size the trace does not tell, by op."""
    counts: Counter[str] = Counter()
    for call in calls:
        if call.size_bytes is None and call.op != "barrier":
            counts[call.op] += call.calls
    return counts


def _notices(summary: CallSummary, world_size: int, steps: int) -> Iterator[str]:
    """Tell the user where the replay differs from what was traced."""
    if unsized := _unsized(summary.calls):
        advice = f"{_HOW_TO_RECORD}, and wait for every call"
        if "scatter" in unsized:
            advice += ". Only a scatter's root tells its size"
        yield f"the trace has no sizes for {_listed(unsized)}, so they are left out. {advice}"
    if summary.left_over:
        yield (
            f"left out, since they belong to no call that kernrig knows: {_listed(summary.left_over)}. "
            "Calls from before the trace began, or in a CUDA graph, leave such events"
        )
    if summary.assumed and world_size > 2:
        ops = ", ".join(sorted(summary.assumed))
        yield (
            f"the trace does not name the group of {ops}, so all {world_size} ranks were "
            "assumed. For NCCL, a recent torch names it. Otherwise correct `ranks` in the config, and a gather's size"
        )
    if unplaced := {call.op for call in summary.calls if not call.ranks and call.group_size != world_size}:
        yield (
            f"the trace does not tell which ranks took part in {', '.join(sorted(unplaced))}, so the first ones are "
            "used. If they lay on several hosts, correct `ranks` in the config"
        )
    if tiny := sum(call.calls for call in summary.calls if 0 < (call.size_bytes or 0) < _least_bytes(call)):
        yield f"the size of {counted(tiny, 'call')} is raised to {CHUNK_ALIGNMENT_BYTES} bytes a rank"
    if empty := sum(call.calls for call in summary.calls if call.size_bytes == 0):
        yield f"left out {counted(empty, 'call')} of size 0"
    if summary.uneven:
        uneven = _listed(summary.uneven)
        yield f"uneven shares in {uneven} are replayed as even ones. An all_to_all can take `weights`"
    if steps > 1:
        yield f"the calls are those of {steps} steps, and the report divides by that"
    elif not steps:
        yield "the trace marks no steps, so its calls count as one. If they are those of N, measure it with steps=N"


def _collect_calls(trace: TraceFile) -> CallCollector:
    collector = CallCollector()
    for number, event in enumerate(trace.events(), 1):
        try:
            collector.add(event)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ConfigError(f"{trace.path} is damaged: event {number} is not as torch writes it") from None
    if (processes := len(collector.processes)) > 1:
        raise ConfigError(f"{trace.path} holds the traces of {processes} processes. Import that of one rank")
    return collector


def read_trace(path: Path, world_size: int | None = None) -> Replay:
    """Find the collectives in one rank's trace, and write the config that replays them."""
    trace = TraceFile(path)
    collector = _collect_calls(trace)
    world = _world(trace, world_size)
    summary = collector.summarise(world)
    calls = summary.calls
    if not calls:
        left_over = f", only {_listed(summary.left_over)} of no known call" if summary.left_over else ""
        raise ConfigError(f"{path} has no collectives{left_over}. {_HOW_TO_RECORD}")
    if any(call.group_size is None for call in calls):
        raise ConfigError(f"{path} does not tell the number of ranks. Give --world-size N")
    if (unsized := _unsized(calls)) and not any(call.size_bytes for call in calls):
        raise ConfigError(f"{path} has no shapes, so its {_listed(unsized)} have no sizes. {_HOW_TO_RECORD}")
    needed = max(map(_ranks_needed, calls))
    if world.size and max(2, world.size) < needed:
        raise ConfigError(f"{path} has a group that needs {needed} ranks, in a world of {world.size}")
    world_size = world.size or needed
    steps = as_count(trace.header(STEPS_KEY), least=1) or collector.steps
    points = _config_points(calls, world_size)
    if not points:
        raise ConfigError(f"the collectives of {path} are all empty")
    config = _as_yaml(points, path.name, world_size, steps)
    return Replay(calls, config, list(_notices(summary, world_size, steps)))

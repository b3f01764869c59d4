"""A trace of torch.profiler, as a config that measures the same collectives."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from runner.collectives import CHUNK_ALIGNMENT_BYTES, OPS
from runner.errors import ConfigError
from runner.results.records import TracedCalls
from runner.results.traced_calls import Found, Traced, World, count_in
from runner.results.traces import MAX_TRACE_LENGTH, STEPS_KEY, TraceFile
from runner.textfiles import read_pieces
from runner.units import WHOLE_WORLD, counted, format_ranks, format_size, parse_ranks

_HOW = "Record it with torch.profiler.profile(record_shapes=True), with the CPU among its activities"


class Replay(NamedTuple):
    calls: list[TracedCalls]
    config: str  # as YAML
    notices: list[str]


def is_trace(path: Path) -> bool:
    """A pipe is never one, since looking would use it up."""
    return path.is_file() and '"traceEvents"' in next(read_pieces(path, MAX_TRACE_LENGTH), "")


def _world(trace: TraceFile, given_size: int | None) -> World:
    path, info = trace.path, header if isinstance(header := trace.header("distributedInfo"), dict) else {}
    size = count_in(info.get("world_size"), least=1)
    if given_size and size and given_size != size:
        cure = f"Leave out --world-size, and measure the config with world_size={given_size}"
        raise ConfigError(f"{path} is of {size} ranks, not {given_size}. {cure}")
    try:
        groups = {str(each["pg_name"]): tuple(map(int, each["ranks"])) for each in info.get("pg_config") or ()}
    except (
        KeyError,
        TypeError,
        ValueError,
        OverflowError,
    ):  # it has changed its form between versions, and only fills gaps
        groups = {}
    return World(size or given_size, count_in(info.get("rank")), groups)


def _least_bytes(each: TracedCalls) -> int:
    """A smaller size would round to nothing, though such a call costs its whole latency."""
    return CHUNK_ALIGNMENT_BYTES * (each.group_size or 1) if each.op in OPS and OPS[each.op].split else 0


def _span(ranks: str) -> int:
    members = [0] if ranks == WHOLE_WORLD else parse_ranks(ranks)
    return members[-1] - members[0]


def _exchanges(sends: Counter[str], receives: Counter[str]) -> Counter[str]:
    """One sendrecv stands for a send and a receive. If those have different peers, it is with the further one."""
    mutual = sends & receives
    others = zip_longest((sends - mutual).elements(), (receives - mutual).elements())
    return mutual + Counter(max(filter(None, pair), key=_span) for pair in others)


def _points(calls: list[TracedCalls], world_size: int) -> list[dict[str, Any]]:
    """A group whose ranks the trace does not tell is taken to be the first ranks."""
    counts: dict[tuple[str, str, str], dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for each in (each for each in calls if each.size_bytes or each.op == "barrier"):
        op = "sendrecv" if each.op in ("send", "recv") else each.op
        is_whole = each.group_size == world_size and op != "sendrecv"
        ranks = WHOLE_WORLD if is_whole else each.ranks or format_ranks(range(each.group_size or 1))
        size = format_size(max(each.size_bytes or 0, _least_bytes(each)))
        counts[op, size, each.dtype or "float32"][each.op][ranks] += each.calls
    return [
        {
            "op": op,
            "ranks": ranks if ranks == WHOLE_WORLD else f'"{ranks}"',
            "size": size,
            "dtype": dtype,
            "calls": count,
        }
        for (op, size, dtype), ways in counts.items()
        for ranks, count in (_exchanges(ways["send"], ways["recv"]) + ways[op]).items()
    ]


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
    lacking = (each for each in calls if each.size_bytes is None and each.op != "barrier")
    return sum((Counter({each.op: each.calls}) for each in lacking), Counter())


def _notices(found: Found, world_size: int, steps: int) -> Iterator[str]:
    if unsized := _unsized(found.calls):
        cure = f"{_HOW}, and wait for every call" + ". Only a scatter's root tells its size" * ("scatter" in unsized)
        yield f"the trace has no sizes for {_listed(unsized)}, so they are left out. {cure}"
    if found.left_over:
        yield (
            f"left out, since they belong to no call that kernrig knows: {_listed(found.left_over)}. "
            "Calls from before the trace began, or in a CUDA graph, leave such events"
        )
    if found.assumed and world_size > 2:
        yield (
            f"the trace does not name the group of {', '.join(sorted(found.assumed))}, so all {world_size} ranks were "
            "assumed. For NCCL, a recent torch names it. Otherwise correct `ranks` in the config, and a gather's size"
        )
    if unplaced := {each.op for each in found.calls if not each.ranks and each.group_size != world_size}:
        yield (
            f"the trace does not tell which ranks took part in {', '.join(sorted(unplaced))}, so the first ones are "
            "used. If they lay on several hosts, correct `ranks` in the config"
        )
    if tiny := sum(each.calls for each in found.calls if 0 < (each.size_bytes or 0) < _least_bytes(each)):
        yield f"the size of {counted(tiny, 'call')} is raised to {CHUNK_ALIGNMENT_BYTES} bytes a rank"
    if empty := sum(each.calls for each in found.calls if each.size_bytes == 0):
        yield f"left out {counted(empty, 'call')} of size 0"
    if found.uneven:
        yield f"uneven shares in {_listed(found.uneven)} are replayed as even ones. An all_to_all can take `weights`"
    if steps > 1:
        yield f"the calls are those of {steps} steps, and the report divides by that"
    elif not steps:
        yield "the trace marks no steps, so its calls count as one. If they are those of N, measure it with steps=N"


def read_trace(path: Path, world_size: int | None = None) -> Replay:
    trace, traced = TraceFile(path), Traced()
    for number, event in enumerate(trace.events(), 1):
        try:
            traced.add(event)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ConfigError(f"{path} is damaged: event {number} is not as torch writes it") from None
    if len(traced.processes) > 1:
        raise ConfigError(f"{path} holds the traces of {len(traced.processes)} processes. Import that of one rank")
    world = _world(trace, world_size)
    found = traced.find(world)
    if not (calls := found.calls):
        but = f", only {_listed(found.left_over)} of no known call" if found.left_over else ""
        raise ConfigError(f"{path} has no collectives{but}. {_HOW}")
    if any(each.group_size is None for each in calls):
        raise ConfigError(f"{path} does not tell the number of ranks. Give --world-size N")
    if (unsized := _unsized(calls)) and not any(each.size_bytes for each in calls):
        raise ConfigError(f"{path} has no shapes, so its {_listed(unsized)} have no sizes. {_HOW}")
    needed = max(parse_ranks(each.ranks)[-1] + 1 if each.ranks else each.group_size or 1 for each in calls)
    if world.size and max(2, world.size) < needed:
        raise ConfigError(f"{path} has a group that needs {needed} ranks, in a world of {world.size}")
    ranks, steps = world.size or needed, count_in(trace.header(STEPS_KEY), least=1) or traced.steps
    if not (points := _points(calls, ranks)):
        raise ConfigError(f"the collectives of {path} are all empty")
    return Replay(calls, _as_yaml(points, path.name, ranks, steps), list(_notices(found, ranks, steps)))

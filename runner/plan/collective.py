"""What a collective case does, from its axes. The planner and the ranks both go by this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runner.collectives import OPS, Layout, layout, unsupported
from runner.config.schema import Benchmark
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope, whole_number


class Collective(NamedTuple):
    op: str
    members: tuple[int, ...]  # this and all other ranks are numbered in the world
    subgroup: bool
    root: int
    dtype: Dtype
    reduction: str
    layout: Layout
    overlap: bool
    straggler: int | None


def _ranks(scope: Scope, expression: Any, world_size: int, key: tuple[str, ...]) -> list[int]:
    try:
        found = scope.evaluate(expression)
        ranks = [whole_number(rank, expression) for rank in (found if isinstance(found, list | tuple) else [found])]
        if not ranks or len(set(ranks)) < len(ranks):
            raise BadValue(f"{shorten(ranks)} must name at least one rank, and each only once")
        if max(ranks) >= world_size:
            raise BadValue(
                f"there is no rank {max(ranks)} in a world of {world_size}. Leave such cases out with `where`"
            )
    except BadValue as error:
        raise BadValue(str(error), key) from None
    return ranks


def describe_collective(benchmark: Benchmark, names: Mapping[str, Any]) -> Collective:
    op, world_size, scope = names["op"], names["world_size"], Scope(names)
    subgroup = benchmark.group is not None
    members = tuple(sorted(_ranks(scope, benchmark.group, world_size, ("group",))) if subgroup else range(world_size))
    root = members[0]  # also for root 0, the default, in a subgroup without rank 0
    if OPS[op].rooted and names["root"] != 0:
        root = _ranks(scope, names["root"], world_size, ("axes", "root"))[0]
        if root not in members:
            raise BadValue(f"the root {root} is not in the group {list(members)}", ("axes", "root"))
    straggler = None
    if benchmark.straggler is not None:
        straggler = _ranks(scope, benchmark.straggler.rank, world_size, ("straggler", "rank"))[0]
    dtype = parse_dtype(names["dtype"])
    sizes = Layout(0, 0) if op == "barrier" else layout(op, names["size"], dtype.size_bytes, len(members))
    return Collective(op, members, subgroup, root, dtype, names["reduce"], sizes, names["overlap"], straggler)


def buffer_bytes(collective: Collective) -> int:
    """A rank's buffers, and the check's flag for each element."""
    buffers = 1 if OPS[collective.op].in_place else 2
    return collective.layout.size_bytes * buffers + collective.layout.size_bytes // collective.dtype.size_bytes


def why_not(collective: Collective, backend: str, on_gpu: bool, capability: int) -> str | None:
    op, ranks = collective.op, len(collective.members)
    if backend == "gloo" and op == "sendrecv" and (on_gpu or ranks == 1):
        return "gloo cannot send GPU tensors" if on_gpu else "gloo cannot send from a rank to itself"
    if backend == "nccl" and ranks == 1 and OPS[op].in_place:
        return f"nccl's {op} does nothing on one rank, so it has no bandwidth"
    if op != "barrier" and collective.layout.count == 0:
        smallest = 16 * ranks if OPS[op].split else collective.dtype.size_bytes
        return f"the size rounds to nothing: this {op} needs at least {smallest} bytes"
    return unsupported(op, backend, collective.dtype, collective.reduction, capability)

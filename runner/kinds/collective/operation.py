"""What a collective case does, from its axes. The planner and the ranks both go by this."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from runner.collectives import OPS, Layout, chunk_count, layout, unsupported
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope, whole_number
from runner.kinds.collective.spec import CollectiveBenchmark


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
    stride: int = 1  # sendrecv sends to the member that is so many further on
    counts: tuple[tuple[int, ...], ...] = ()  # with weights, the elements that each member sends to each


def _ranks(scope: Scope, expression: Any, world_size: int, key: tuple[str, ...]) -> list[int]:
    """A group that works out as null has no ranks here, and is the whole world."""
    try:
        if (found := scope.evaluate(expression)) is None and key == ("group",):
            return []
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


def _split(expression: Any, names: Mapping[str, Any], hosts: Sequence[int]) -> list[tuple[int, ...]]:
    groups: dict[object, list[int]] = defaultdict(list)
    before: Counter[int] = Counter()
    for rank in range(names["world_size"]):
        host = hosts[rank] if rank < len(hosts) else 0  # a case that is skipped has no seats
        try:
            value = Scope({**names, "rank": rank, "local_rank": before[host], "host": host}).evaluate(expression)
        except BadValue as error:
            raise BadValue(f"{error} (for rank {rank})", ("split",)) from None
        groups[tuple(map(str, value)) if isinstance(value, list | tuple) else value].append(rank)
        before[host] += 1
    return [tuple(ranks) for ranks in groups.values()]


def _weight(expression: Any, names: Mapping[str, Any], source: int, target: int) -> float:
    try:
        weight = Scope({**names, "src": source, "dst": target}).evaluate(expression)
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise BadValue(f"{shorten(weight)} is no number of 0 or more")
    except BadValue as error:
        raise BadValue(f"{error} (from rank {source} to rank {target})", ("weights",)) from None
    return weight


def _weighted(even: Collective, expression: Any, names: Mapping[str, Any]) -> Collective:
    """As in nccl-tests' alltoallv, the size is that of the largest buffer on any rank."""
    counts, element_bytes = [], even.dtype.size_bytes
    for source in even.members:
        weights = [Fraction(_weight(expression, names, source, target)) for target in even.members]
        whole = sum(weights) or 1
        counts.append(tuple(chunk_count(int(names["size"] * weight / whole), element_bytes) for weight in weights))
    largest = max(map(sum, (*counts, *zip(*counts, strict=True))))
    return even._replace(layout=Layout(largest, largest * element_bytes), counts=tuple(counts))


def _root(members: tuple[int, ...], names: Mapping[str, Any], is_split: bool) -> int:
    if not OPS[names["op"]].rooted or names["root"] == 0:  # the default, also in a subgroup without rank 0
        return members[0]
    root = _ranks(Scope(names), names["root"], names["world_size"], ("axes", "root"))[0]
    if is_split and root < len(members):
        return members[root]
    if is_split:
        raise BadValue(f"with `split`, root counts within each group, so it is below {len(members)}", ("axes", "root"))
    if root not in members:
        raise BadValue(f"the root {root} is not in the group {list(members)}", ("axes", "root"))
    return root


def describe_collectives(
    benchmark: CollectiveBenchmark, names: Mapping[str, Any], hosts: Sequence[int]
) -> list[Collective]:
    """One for each group that runs. `hosts` has the number of each rank's host."""
    op, world_size, scope, dtype = names["op"], names["world_size"], Scope(names), parse_dtype(names["dtype"])
    groups, is_split = [tuple(range(world_size))], benchmark.split is not None
    chosen = _ranks(scope, benchmark.group, world_size, ("group",))
    if is_split:
        groups = _split(benchmark.split, names, hosts)
    elif chosen:
        groups = [tuple(sorted(chosen))]
    straggler = None
    if benchmark.straggler is not None:
        straggler = _ranks(scope, benchmark.straggler.rank, world_size, ("straggler", "rank"))[0]
        if not any(straggler in members for members in groups):
            raise BadValue(f"rank {straggler} takes no part in the op, so it cannot be late", ("straggler", "rank"))
    if benchmark.beside and names["overlap"]:
        raise BadValue("`beside` waits for each call together with its kernel, so overlap must be false", ("beside",))
    found = []
    for members in groups:
        even = Collective(
            op,
            members,
            subgroup=is_split or bool(chosen),
            root=_root(members, names, is_split),
            dtype=dtype,
            reduction=names["reduce"],
            layout=Layout(0, 0) if op == "barrier" else layout(op, names["size"], dtype.size_bytes, len(members)),
            overlap=names["overlap"] or bool(benchmark.beside),
            straggler=straggler,
            stride=len(members) // 2 if benchmark.pairs else 1,
        )
        found.append(even if benchmark.weights is None else _weighted(even, benchmark.weights, names))
    return found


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
    if collective.counts and not collective.layout.count:
        return "every share rounds to nothing: each needs a weight above 0, and at least 16 bytes"
    if op != "barrier" and collective.layout.count == 0:
        smallest = 16 * ranks if OPS[op].split else collective.dtype.size_bytes
        return f"the size rounds to nothing: this {op} needs at least {smallest} bytes"
    return unsupported(op, backend, collective.dtype, collective.reduction, capability)

"""The planning of a `collective` benchmark: what each case does, which the ranks go by too, and its rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from runner.collectives import OPS, Layout, bandwidths, chunk_count, layout, unsupported
from runner.config.benchmark import Benchmark
from runner.dtypes import Dtype, is_dtype_axis, parse_dtype
from runner.errors import BadValue, shorten
from runner.expressions import Scope, whole_number
from runner.kinds.collective.spec import CollectiveBenchmark
from runner.plan.grid import build_grid
from runner.plan.kind import Examination, Kind, Needs, Site, kind_of
from runner.plan.shapes import derive_names
from runner.protocol import Source
from runner.results.records import Metrics
from runner.stats.summary import Waiting


class Collective(NamedTuple):
    """What one group of ranks does in a case."""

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
    """Evaluate a rank or a list of ranks. A `group` that works out as null gives none, and is the whole world."""
    try:
        value = scope.evaluate(expression)
        if value is None and key == ("group",):
            return []
        ranks = [whole_number(rank, expression) for rank in (value if isinstance(value, list | tuple) else [value])]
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
    """Divide the world into the groups of ranks for which `split` has the same value."""
    groups: dict[object, list[int]] = defaultdict(list)
    ranks_so_far: Counter[int] = Counter()  # on each host
    for rank in range(names["world_size"]):
        host = hosts[rank] if rank < len(hosts) else 0  # a case that is skipped has no slots
        try:
            value = Scope({**names, "rank": rank, "local_rank": ranks_so_far[host], "host": host}).evaluate(expression)
        except BadValue as error:
            raise BadValue(f"{error} (for rank {rank})", ("split",)) from None
        if isinstance(value, Mapping):
            raise BadValue("a mapping names no group. Give an expression such as `rank % 8`", ("split",))
        groups[tuple(map(str, value)) if isinstance(value, list | tuple) else value].append(rank)
        ranks_so_far[host] += 1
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
    """Make an all_to_all uneven. As in nccl-tests' alltoallv, the size is that of the largest buffer on any rank."""
    counts, element_bytes = [], even.dtype.size_bytes
    for source in even.members:
        weights = [Fraction(_weight(expression, names, source, target)) for target in even.members]
        total = sum(weights) or 1
        counts.append(tuple(chunk_count(int(names["size"] * weight / total), element_bytes) for weight in weights))
    sent = [sum(row) for row in counts]
    received = [sum(column) for column in zip(*counts, strict=True)]
    largest = max(sent + received)
    return even._replace(layout=Layout(largest, largest * element_bytes), counts=tuple(counts))


def _root(members: tuple[int, ...], names: Mapping[str, Any], is_split: bool) -> int:
    """The root of a group, numbered in the world."""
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
    """Describe what each group that runs in a case does. `hosts` has the number of each rank's host."""
    op, world_size, dtype = names["op"], names["world_size"], parse_dtype(names["dtype"])
    scope = Scope(names)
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
    collectives = []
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
        collectives.append(even if benchmark.weights is None else _weighted(even, benchmark.weights, names))
    return collectives


def _buffer_bytes(collective: Collective) -> int:
    """The memory that a rank needs: its buffers, and the check's flag for each element."""
    buffers = 1 if OPS[collective.op].in_place else 2
    return collective.layout.size_bytes * buffers + collective.layout.size_bytes // collective.dtype.size_bytes


def _why_skipped(collective: Collective, backend: str, on_gpu: bool, capability: int) -> str | None:
    """Say why the backend cannot run a collective, or why its time would mean nothing, if so."""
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


def companion_names(companion: Benchmark, names: Mapping[str, Any]) -> dict[str, Any]:
    """Give the names of the one case of the benchmark that runs beside a collective.

    `names` are the collective's. They choose among the values of an axis that both have.
    """
    grid, machine = build_grid(companion, names["device_type"], 1), ("device_type", "sm_count")
    cases = []
    for row in grid.rows():
        values = {name: parse_dtype(value) if is_dtype_axis(name) else value for name, (value, _) in row.items()}
        own = derive_names(companion, {**values, "variant": None, **{name: names[name] for name in machine}})
        if companion.where is None or Scope({"device_name": "", "hosts": 1, **own}).holds(companion.where):
            cases.append(own)
    varied = [name for name in grid.names if any(case[name] != cases[0][name] for case in cases)]
    cases = [case for case in cases if all(names.get(name, case[name]) == case[name] for name in varied)]
    if len(cases) != 1:
        cure = f" Give it one value of {', '.join(varied)}, or give the collective that axis too" if varied else ""
        raise BadValue(f"the benchmark beside it must have one case, and has {len(cases)}.{cure}", ("beside",))
    return cases[0]


class CollectiveKind(Kind[CollectiveBenchmark]):
    spec = CollectiveBenchmark
    builder = "runner.kinds.collective.worker:CollectiveWorkload"
    runs_user_code = False

    def needs(self, benchmark: CollectiveBenchmark, environ: Mapping[str, object]) -> Needs:
        companion = benchmark.companion
        return kind_of(companion).needs(companion, environ) if companion else Needs()

    def examine(self, benchmark: CollectiveBenchmark, names: dict[str, Any], site: Site) -> Examination:
        groups, is_split = describe_collectives(benchmark, names, site.hosts), benchmark.split is not None
        skips = [_why_skipped(group, str(site.backend), site.on_gpu, site.capability) for group in groups]
        if is_split and len(groups) == names["world_size"]:
            skips.insert(0, "`split` leaves each group one rank")
        beside = Examination()
        if companion := benchmark.companion:
            own_names = companion_names(companion, names)
            beside = kind_of(companion).examine(companion, own_names, site._replace(backend=None))
        return Examination(
            needed_bytes=max(map(_buffer_bytes, groups)) + beside.needed_bytes,
            skip=next(filter(None, [*skips, beside.skip]), None),
            axes={"split": len(groups)} if is_split else None,
        )

    def is_compiled(self, benchmark: CollectiveBenchmark) -> bool:
        companion = benchmark.companion
        return companion is not None and kind_of(companion).is_compiled(companion)

    def compiled_names(self, benchmark: CollectiveBenchmark) -> set[str]:
        companion = benchmark.companion
        return set(companion.axis_names) if companion else set()

    def source(self, benchmark: CollectiveBenchmark, names: Mapping[str, Any], capability: int) -> Source:
        companion = benchmark.companion
        assert companion is not None
        return kind_of(companion).source(companion, companion_names(companion, names), capability)

    def backend(self, names: Mapping[str, Any]) -> str:
        return str(names["backend"])

    def waiting(self, names: Mapping[str, Any]) -> Waiting:
        return Waiting.SOME if OPS[names["op"]].rooted else Waiting.ALL

    def rates(self, names: Mapping[str, Any], work: Metrics, time_us: float) -> Metrics:
        rates: Metrics = {}
        if size_bytes := int(work.get("size_bytes", 0)):
            algbw, busbw = bandwidths(names["op"], size_bytes, int(work["ranks"]), time_us)
            rates = {"size_bytes": size_bytes, "algbw_gb_s": algbw}
            if busbw:
                rates["busbw_gb_s"] = busbw
            rates |= {f"{way}_gb_s": size_bytes / work[way] / 1e3 for way in ("forward", "backward") if way in work}
        if "alone" in work:
            alone_us, compute_us = work["alone"], work["compute"]
            hidden = (alone_us + compute_us - time_us) / max(min(alone_us, compute_us), 1e-9)
            rates |= {"alone_us": alone_us, "compute_us": compute_us, "overlap_pct": 100 * min(1.0, max(0.0, hidden))}
        return rates

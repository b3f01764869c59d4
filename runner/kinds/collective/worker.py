"""The `collective` kind: torch.distributed's operations, sized as nccl-tests sizes them."""

import math
import pkgutil
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from runner.collectives import OPS
from runner.kinds.collective.calls import Operation, Pattern, fill, first_mismatch
from runner.kinds.collective.kind import Collective, companion_names, describe_collectives
from runner.kinds.collective.spec import CollectiveBenchmark
from runner.plan.kind import kind_of
from runner.results.records import Method
from runner.results.warnings import size_warnings
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.workload import Workload, call_once

BACK_TO_BACK = 20  # nccl-tests' iterations
_IN_PARTS = "it waits for an asynchronous operation in each call"
_PRIMING_TIMEOUT = timedelta(minutes=10)  # the supervisor's deadline comes first


def _check_data(operation: Operation, timed: Timed, context: Context[CollectiveBenchmark]) -> str | None:
    plan = operation.plan
    reduction = plan.reduction if OPS[plan.op].reduces else None
    pattern = Pattern(plan.dtype, reduction, len(plan.members), context.seed + plan.members[0])
    fill(operation.send, pattern.of(operation.member, 0, len(operation.send)))
    context.device.synchronize()
    context.groups.meet()
    call_once(timed, context)
    rtol = 0.0
    if reduction == "avg" and plan.dtype.family != "int":  # the only one that rounds: NCCL divides before it sums
        rtol = min(0.25, torch.finfo(operation.send.dtype).eps * max(2, math.log2(len(plan.members))))
    for start, count, period in operation.expectations(pattern):
        if found := first_mismatch(operation.receive[start : start + count], period, rtol):
            return f"element {start + found[0]:,} is {found[1]:g}, not {found[2]:g}"
    operation.settle()
    return None


def _check_barrier(
    operation: Operation | None, timed: Timed, context: Context[CollectiveBenchmark], plan: Collective
) -> str | None:
    """A barrier moves no data, so its answer is an order: nobody leaves before the last has come."""
    groups, early = context.groups, False
    for last in (plan.members[0], plan.members[-1]):
        groups.meet()
        if operation is not None:
            if groups.rank == last:
                time.sleep(min(0.02, groups.op_timeout.total_seconds() / 10))
                groups.signal()
            call_once(timed, context)
            early |= not groups.signalled(last)
        groups.next_signal()
    return "it left the barrier before every rank had reached it" if early else None


def _prime(timed: Timed, context: Context[CollectiveBenchmark], group: Any) -> None:
    """NCCL connects on an operation's first call, which is start-up and so not under timeout.op."""
    group.set_timeout(_PRIMING_TIMEOUT)
    if context.profiling:  # which allows no call of our own; the case's deadline still holds
        return
    call_once(timed, context)
    began_s = time.perf_counter()
    call_once(timed, context)
    queued = max(context.benchmark.measure.batch or BACK_TO_BACK, context.benchmark.trace)
    context.groups.test(group, queued * (time.perf_counter() - began_s))


def _method(plan: Collective, groups: ProcessGroups) -> Method:
    method: Method = {"backend": groups.backend}
    if plan.layout.count and not plan.counts:
        method["count"] = plan.layout.count
    if OPS[plan.op].rooted:
        method["root"] = plan.root
    if plan.subgroup:
        method["group"] = list(plan.members)
    return method


def _kernel(context: Context[CollectiveBenchmark]) -> Timed | None:
    """What runs beside the collective. Its own benchmark checks it."""
    if (other := context.benchmark.companion) is None:
        return None
    inner: Context[Any] = Context(
        other, companion_names(other, context.names), context.seed, context.device, ProcessGroups(), exits=context.exits
    )
    workload: Workload = pkgutil.resolve_name(kind_of(other).builder)(replace(inner, profiling=context.profiling))
    context.exits.callback(lambda: workload)  # keeps its tensors alive, since a launch holds only their addresses
    if not context.profiling:  # compiling must not count against timeout.op
        call_once(workload.timed, inner)
    return workload.timed


def _extras(
    operation: Operation | None, kernel: Timed | None, context: Context[CollectiveBenchmark]
) -> dict[str, Timed]:
    calls: dict[str, Callable[[], object]] = {}
    if kernel:
        calls |= {
            "alone": partial(operation.around, lambda: None) if operation else lambda: None,
            "compute": kernel.call,
        }
    if operation and context.benchmark.pairs and operation.plan.op == "sendrecv":
        calls |= {"forward": partial(operation.one_way, True), "backward": partial(operation.one_way, False)}
    reset = kernel.reset if kernel else None
    return {name: Timed(call, reset, several_ranks=True, uncapturable=_IN_PARTS) for name, call in calls.items()}


def build(context: Context[CollectiveBenchmark]) -> Workload:
    benchmark, groups = context.benchmark, context.groups
    plans = describe_collectives(benchmark, context.names, context.hosts)
    subgroups = [groups.subgroup(plan.members) if plan.subgroup else dist.group.WORLD for plan in plans]
    own = next((number for number, plan in enumerate(plans) if groups.rank in plan.members), 0)
    plan, group, kernel = plans[own], subgroups[own], _kernel(context)
    if kernel:
        groups.meet()
    operation = Operation(plan, groups, group, context.device.name) if groups.rank in plan.members else None
    timed = Timed(lambda: None, kernel.reset if kernel else None, several_ranks=True)
    delays: list[float] = []
    if operation is not None:
        timed = Timed(operation.call, drain=operation.drain if plan.overlap else None, several_ranks=True)
        if kernel:
            timed = Timed(
                partial(operation.around, kernel.call), kernel.reset, several_ranks=True, uncapturable=_IN_PARTS
            )
        if plan.op == "barrier" or groups.backend == "gloo" or benchmark.straggler:
            timed = replace(timed, uncapturable="a barrier, gloo or a straggler waits on the host")
        if groups.backend == "nccl":
            _prime(timed, context, group)
        if benchmark.straggler and plan.straggler == groups.rank:
            timed = replace(timed, call=partial(_straggle, timed.call, benchmark.straggler.delay_s, delays))

    def check() -> str | None:
        if plan.op == "barrier":
            return _check_barrier(operation, timed, context, plan)
        if operation is None:
            groups.meet()
            return None
        return _check_data(operation, timed, context)

    return Workload(
        timed,
        own_check=check if benchmark.check is None or benchmark.check.enabled else None,
        work={"size_bytes": plan.layout.size_bytes, "ranks": len(plan.members)},
        extras=_extras(operation, kernel, context),
        takes_part=operation is not None,
        # Behind a straggler, NCCL's queued calls would wait for all of its delays at once.
        default_batch=BACK_TO_BACK
        if (not benchmark.straggler if groups.backend == "nccl" else context.names["overlap"])
        else 1,
        events_per_call=OPS[plan.op].events_per_call if operation else 0,
        delays_us=delays,
        warnings=list
        if plan.op == "barrier" or plan.counts
        else partial(size_warnings, context.names["size"], plan.layout.size_bytes),
        method=_method(plan, groups),
    )


def _straggle(call: Callable[[], object], delay_s: float, delays_us: list[float]) -> None:
    start = time.perf_counter()
    time.sleep(delay_s)
    delays_us.append((time.perf_counter() - start) * 1e6)
    call()

"""The `collective` kind: torch.distributed's operations, sized as nccl-tests sizes them."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from runner.collectives import OPS
from runner.plan.collective import Collective, describe_collective
from runner.worker.devices.base import Timed
from runner.worker.team import Team, waits
from runner.worker.workloads.base import Context, Workload, call_once
from runner.worker.workloads.patterns import Pattern, fill, first_mismatch
from runner.worker.workloads.tensors import native

BACK_TO_BACK = 20  # nccl-tests' iterations
_PRIMING_TIMEOUT = timedelta(minutes=10)  # the supervisor's deadline comes first


def _torch_op(current: str, older: str) -> Any:
    """torch 2.13 renamed two operations, and warns of the old names."""
    return getattr(dist, current, None) or getattr(dist, older)


class Operation:
    """One rank's buffers, and the call on them."""

    def __init__(self, plan: Collective, team: Team, group: Any, device: str) -> None:
        self.plan = plan
        self.team = team
        self.member = plan.members.index(team.rank)
        self.is_root = team.rank == plan.root
        self._group = group
        self._pending: list[Any] = []
        op, count, members = plan.op, plan.layout.count, len(plan.members)
        sends_all = op in ("reduce_scatter", "all_to_all") or (op == "scatter" and self.is_root)
        receives_all = op in ("all_gather", "all_to_all") or (op == "gather" and self.is_root)
        allocate = partial(torch.empty, dtype=native(plan.dtype), device=device)
        self.send = allocate(count * members if sends_all else count)
        self.receive = self.send if OPS[op].in_place else allocate(count * members if receives_all else count)
        self._issue = self._ring if op == "sendrecv" else self._bind()
        self.call: Callable[[], object] = self._overlapped if plan.overlap else self._issue
        self.settle()

    def _bind(self) -> Callable[[], Any]:
        plan, send, receive = self.plan, self.send, self.receive
        reduction = getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(plan.reduction, plan.reduction.upper()))
        whole = receive if plan.op == "gather" else send
        chunks = list(whole.chunk(len(plan.members))) if self.is_root and plan.op != "barrier" else None
        calls: dict[str, tuple[Any, ...]] = {
            "all_reduce": (dist.all_reduce, send, reduction),
            "reduce": (dist.reduce, send, plan.root, reduction),
            "broadcast": (dist.broadcast, send, plan.root),
            "all_gather": (_torch_op("all_gather_single", "all_gather_into_tensor"), receive, send),
            "reduce_scatter": (_torch_op("reduce_scatter_single", "reduce_scatter_tensor"), receive, send, reduction),
            "all_to_all": (dist.all_to_all_single, receive, send),
            "gather": (dist.gather, send, chunks, plan.root),
            "scatter": (dist.scatter, receive, chunks, plan.root),
            "barrier": (dist.barrier,),
        }
        function, *arguments = calls[plan.op]
        bound: Callable[[], Any] = partial(function, *arguments, group=self._group, async_op=plan.overlap)
        return bound

    def _ring(self) -> None:
        members = self.plan.members
        following, preceding = members[(self.member + 1) % len(members)], members[self.member - 1]
        self._pending += dist.batch_isend_irecv(
            [
                dist.P2POp(dist.irecv, self.receive, preceding, self._group),
                dist.P2POp(dist.isend, self.send, following, self._group),
            ]
        )
        if not self.plan.overlap:
            self.drain()

    def _overlapped(self) -> None:
        if (work := self._issue()) is not None:
            self._pending.append(work)

    @waits
    def drain(self) -> None:
        # gloo's send and receive ignore set_timeout. NCCL's timed wait sleeps, which would distort the time.
        timed = self.plan.op == "sendrecv" and self.team.backend == "gloo"
        for work in self._pending:
            work.wait(*([self.team.op_timeout] if timed else []))
        self._pending.clear()

    def settle(self) -> None:
        """Data that the reduction leaves as it is, so that no number of calls in place can overflow."""
        identity = torch.tensor([1.0 if self.plan.reduction == "prod" else 0.0])
        for buffer in (self.send, self.receive):
            buffer.copy_(identity.to(buffer.dtype).to(buffer.device).expand(len(buffer)))

    def expectations(self, pattern: Pattern) -> Iterator[tuple[int, torch.Tensor]]:
        """For each chunk that this rank should have received: where it starts, and what it should hold."""
        op, count, members = self.plan.op, self.plan.layout.count, self.plan.members
        own_offset = self.member * count if op in ("reduce_scatter", "all_to_all", "scatter") else 0
        if op in ("reduce", "gather") and not self.is_root:
            return
        if OPS[op].reduces:
            yield 0, pattern.reduced(own_offset, count)
        elif op in ("broadcast", "scatter"):
            yield 0, pattern.of(members.index(self.plan.root), own_offset, count)
        elif op == "sendrecv":
            yield 0, pattern.of((self.member - 1) % len(members), 0, count)
        else:
            for member in range(len(members)):
                yield member * count, pattern.of(member, own_offset, count)


def _check_data(operation: Operation, timed: Timed, context: Context) -> str | None:
    plan = operation.plan
    reduction = plan.reduction if OPS[plan.op].reduces else None
    pattern = Pattern(plan.dtype, reduction, len(plan.members), context.seed)
    fill(operation.send, pattern.of(operation.member, 0, len(operation.send)))
    context.team.meet()
    call_once(timed, context)
    rtol = 0.0
    if reduction == "avg" and plan.dtype.family != "int":  # the only one that rounds: NCCL divides before it sums
        rtol = min(0.25, torch.finfo(operation.send.dtype).eps * max(2, math.log2(len(plan.members))))
    for start, period in operation.expectations(pattern):
        if found := first_mismatch(operation.receive[start : start + plan.layout.count], period, rtol):
            return f"element {start + found[0]:,} is {found[1]:g}, not {found[2]:g}"
    operation.settle()
    return None


def _check_barrier(operation: Operation | None, timed: Timed, context: Context, plan: Collective) -> str | None:
    """A barrier moves no data, so its answer is an order: nobody leaves before the last has come."""
    team, early = context.team, False
    for last in dict.fromkeys((plan.members[0], plan.members[-1])):
        team.meet()
        if operation is not None:
            if team.rank == last:
                time.sleep(min(0.02, team.op_timeout.total_seconds() / 10))
                team.signal()
            call_once(timed, context)
            early |= not team.signalled()
        team.next_signal()
    return "it left the barrier before every rank had reached it" if early else None


def _prime(timed: Timed, context: Context, group: Any) -> None:
    """NCCL connects on an operation's first call, which is start-up and so not under timeout.op."""
    group.set_timeout(_PRIMING_TIMEOUT)
    if context.profiling:  # which allows no call of our own; the case's deadline still holds
        return
    call_once(timed, context)
    began_s = time.perf_counter()
    call_once(timed, context)
    queued = max(context.benchmark.measure.batch or BACK_TO_BACK, context.benchmark.trace)
    context.team.test(group, queued * (time.perf_counter() - began_s))


def build(context: Context) -> Workload:
    benchmark, team = context.benchmark, context.team
    plan = describe_collective(benchmark, context.names)
    group = team.subgroup(plan.members) if plan.subgroup else dist.group.WORLD
    operation = Operation(plan, team, group, context.device.name) if team.rank in plan.members else None
    timed = Timed(lambda: None, several_ranks=True)
    delays: list[float] = []
    if operation is not None:
        timed = Timed(operation.call, drain=operation.drain if plan.overlap else None, several_ranks=True)
        if plan.op == "barrier" or team.backend == "gloo" or benchmark.straggler:
            timed = replace(timed, uncapturable="a barrier, gloo or a straggler waits on the host")
        if team.backend == "nccl":
            _prime(timed, context, group)
        if benchmark.straggler and plan.straggler == team.rank:
            timed = replace(timed, call=partial(_straggle, operation.call, benchmark.straggler.delay_s, delays))

    def check() -> str | None:
        if plan.op == "barrier":
            return _check_barrier(operation, timed, context, plan)
        if operation is None:
            team.meet()
            return None
        return _check_data(operation, timed, context)

    return Workload(
        timed,
        check if benchmark.check is None or benchmark.check.enabled else None,
        work={"size_bytes": plan.layout.size_bytes, "ranks": len(plan.members)},
        takes_part=operation is not None,
        # Behind a straggler, NCCL's queued calls would wait for all of its delays at once.
        default_batch=BACK_TO_BACK if (not benchmark.straggler if team.backend == "nccl" else plan.overlap) else 1,
        events_per_call=OPS[plan.op].events_per_call if operation else 0,
        delays_us=delays,
        method={
            "backend": team.backend,
            **({"count": plan.layout.count} if plan.layout.count else {}),
            **({"root": plan.root} if OPS[plan.op].rooted else {}),
            **({"group": list(plan.members)} if plan.subgroup else {}),
        },
    )


def _straggle(call: Callable[[], object], delay_s: float, delays_us: list[float]) -> None:
    start = time.perf_counter()
    time.sleep(delay_s)
    delays_us.append((time.perf_counter() - start) * 1e6)
    call()

"""One rank's buffers for a collective, its call on them, and what it should then hold."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from runner.collectives import OPS
from runner.kinds.collective.operation import Collective
from runner.kinds.collective.patterns import Pattern
from runner.worker.team import Team, waits
from runner.worker.workloads.bits import native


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
        self._uneven = (
            ([row[self.member] for row in plan.counts], list(plan.counts[self.member])) if plan.counts else ()
        )
        lengths = [*map(sum, self._uneven)] or [
            count * (members if whole else 1) for whole in (receives_all, sends_all)
        ]
        self.send = allocate(lengths[1])
        self.receive = self.send if OPS[op].in_place else allocate(lengths[0])
        self._issue = self._ring if op == "sendrecv" else self._bind()
        self.call: Callable[[], object] = self._overlapped if plan.overlap else self._issue
        self.settle()

    def _bind(self) -> Callable[[], Any]:
        plan, send, receive = self.plan, self.send, self.receive
        reduction = getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(plan.reduction, plan.reduction.upper()))
        whole = receive if plan.op == "gather" else send
        chunks = list(whole.chunk(len(plan.members))) if self.is_root and plan.op in ("gather", "scatter") else None
        calls: dict[str, tuple[Any, ...]] = {
            "all_reduce": (dist.all_reduce, send, reduction),
            "reduce": (dist.reduce, send, plan.root, reduction),
            "broadcast": (dist.broadcast, send, plan.root),
            "all_gather": (_torch_op("all_gather_single", "all_gather_into_tensor"), receive, send),
            "reduce_scatter": (_torch_op("reduce_scatter_single", "reduce_scatter_tensor"), receive, send, reduction),
            "all_to_all": (dist.all_to_all_single, receive, send, *self._uneven),
            "gather": (dist.gather, send, chunks, plan.root),
            "scatter": (dist.scatter, receive, chunks, plan.root),
            "barrier": (dist.barrier,),
        }
        function, *arguments = calls[plan.op]
        bound: Callable[[], Any] = partial(function, *arguments, group=self._group, async_op=plan.overlap)
        return bound

    def _exchange(self, receives: bool, sends: bool) -> None:
        members, stride = self.plan.members, self.plan.stride
        following, preceding = members[(self.member + stride) % len(members)], members[self.member - stride]
        operations = [dist.P2POp(dist.irecv, self.receive, preceding, self._group)] if receives else []
        operations += [dist.P2POp(dist.isend, self.send, following, self._group)] if sends else []
        self._pending += dist.batch_isend_irecv(operations)

    def _ring(self) -> None:
        self._exchange(receives=True, sends=True)
        if not self.plan.overlap:
            self.drain()

    def one_way(self, forward: bool) -> None:
        """Of a pair: from each rank of its first half to its counterpart in the second, or back."""
        sends = forward == (self.member < self.plan.stride)
        self._exchange(receives=not sends, sends=sends)
        self.drain()

    def around(self, kernel: Callable[[], object]) -> None:
        """NCCL's stream waits for what was queued before its call, so the kernel comes second."""
        self.call()
        kernel()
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

    def expectations(self, pattern: Pattern) -> Iterator[tuple[int, int, torch.Tensor]]:
        """For each chunk that this rank should have received: where it starts, its length, and what it should hold."""
        op, count, members = self.plan.op, self.plan.layout.count, self.plan.members
        own_offset = self.member * count if op in ("reduce_scatter", "all_to_all", "scatter") else 0
        if op in ("reduce", "gather") and not self.is_root:
            return
        if self.plan.counts:
            start = 0
            for member, row in enumerate(self.plan.counts):
                yield start, row[self.member], pattern.of(member, sum(row[: self.member]), row[self.member])
                start += row[self.member]
        elif OPS[op].reduces:
            yield 0, count, pattern.reduced(own_offset, count)
        elif op in ("broadcast", "scatter"):
            yield 0, count, pattern.of(members.index(self.plan.root), own_offset, count)
        elif op == "sendrecv":
            yield 0, count, pattern.of((self.member - self.plan.stride) % len(members), 0, count)
        else:
            for member in range(len(members)):
                yield member * count, count, pattern.of(member, own_offset, count)

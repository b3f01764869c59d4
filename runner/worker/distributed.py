"""The ranks of one group: the process group under test, and a gloo group of their own for agreeing."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.protocol import SCRATCH_VARIABLE, Beat, Join
from runner.worker.torch_internals import operations_begun, set_default_group_timeout

# torch cannot create a group within a timeout shorter than this, so the real one is set afterwards.
_MIN_CREATION_S = 1.0
_WATCHDOG_PERIOD_S = 0.1
_WAITING_CODE: set[Any] = set()

F = TypeVar("F", bound=Callable[..., Any])


def waits(function: F) -> F:
    """Marks a function that does nothing but wait for other ranks, so that blame passes over a rank that is in it."""
    _WAITING_CODE.add(function.__code__)
    return function


def is_waiting_code(code: Any) -> bool:
    on_gpu = code.co_name == "synchronize" and "/torch/cuda/" in code.co_filename  # where NCCL's ranks wait
    return on_gpu or code in _WAITING_CODE or "/torch/distributed/" in code.co_filename


def _open_store(join: Join) -> Any:
    scheme, _, place = join.store.partition(":")
    timeout = timedelta(seconds=join.init_s)
    if scheme == "file":
        return dist.FileStore(os.path.normpath(os.path.join(os.environ[SCRATCH_VARIABLE], place)), -1)
    address, _, prefix = place.partition("/")
    host, _, port = address.rpartition(":")
    return dist.PrefixStore(prefix, dist.TCPStore(host, int(port), is_master=False, timeout=timeout))


class ProcessGroups:
    """A kernel is a groups of one, for which meeting and agreeing cost nothing."""

    def __init__(self, join: Join | None = None) -> None:
        self.rank = join.rank if join else 0
        self.size = join.world_size if join else 1
        self.backend = join.backend if join else None
        self.op_timeout = timedelta(seconds=join.op_s if join else 60)
        self._join = join
        self._store = _open_store(join) if join and join.backend else None
        self._signals = 0
        self._control: Any = None
        self._tested: Any = None
        self._subgroups: dict[tuple[int, ...], Any] = {}
        self._mark: tuple[int, Any, int] = (0, None, 0)  # meetings, the group under test, its number at the last one

    @waits
    def connect(self) -> None:
        join = self._join
        if join is None or join.backend is None:
            return
        # With device_id, NCCL builds its communicator now, under timeout.init, and not in the first operation.
        bound = torch.device(join.device) if join.backend == "nccl" else None
        dist.init_process_group(
            join.backend,
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=self._creation_timeout(),
            device_id=bound,
        )
        # For groups that a user's code makes: torch would give them half an hour.
        set_default_group_timeout(max(self.op_timeout, timedelta(seconds=_MIN_CREATION_S)))
        if self.size > 1:
            self._control = dist.new_group(backend="gloo", timeout=timedelta(seconds=max(join.init_s, join.case_s)))
            self.line_up()
        self.test(dist.group.WORLD)

    def _creation_timeout(self) -> timedelta:
        """gloo's blocking send and receive keep this one, so it is as close to timeout.op as creation allows."""
        assert self._join is not None
        needed_s = self._join.init_s if self.backend == "nccl" else self.size / 8
        return max(self.op_timeout, timedelta(seconds=max(_MIN_CREATION_S, needed_s)))

    def begin_case(self, case_s: float) -> None:
        if self._control is not None:
            # Later than the supervisor's deadline, which says more about what went wrong.
            self._control.set_timeout(timedelta(seconds=case_s + 10))
            self.test(dist.group.WORLD)

    def test(self, group: Any, queued_s: float = 0.0) -> None:
        """Put `group` under timeout.op, and follow this rank's progress in it."""
        # NCCL's watchdog looks at an operation's age before its completion, and counts it from the enqueue.
        slack_s = 2 * _WATCHDOG_PERIOD_S + queued_s if self.backend == "nccl" else 0.0
        group.set_timeout(self.op_timeout + timedelta(seconds=slack_s))
        self._tested = group
        self._mark = (self._mark[0], group, operations_begun(group))

    @waits
    def subgroup(self, ranks: tuple[int, ...]) -> Any:
        """Every rank must call this, members or not. A rank outside gets None."""
        if ranks not in self._subgroups:
            self.meet()
            group = dist.new_group(list(ranks), timeout=self._creation_timeout())
            self._subgroups[ranks] = group if self.rank in ranks else None
        if self._subgroups[ranks] is not None:
            self.test(self._subgroups[ranks])
        return self._subgroups[ranks]

    def _count_meeting(self) -> None:
        self._mark = (self._mark[0] + 1, self._tested, operations_begun(self._tested))

    @waits
    def meet(self) -> None:
        if self._control is not None:
            self._count_meeting()
            self._control.barrier().wait()

    @waits
    def line_up(self) -> None:
        """Before a sample. Ranks leave gloo's barrier further apart than a small NCCL operation takes."""
        self.meet()
        if self.backend == "nccl" and self.size > 1:
            dist.barrier()

    @waits
    def largest(self, values: list[float]) -> list[float]:
        """The largest of each value over the ranks. All decide from these, so all decide alike."""
        if self._control is None:
            return values
        self._count_meeting()
        shared = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._control)
        return shared.tolist()

    def signal(self) -> None:
        """Raise a flag in the store, which the other ranks can look at without waiting."""
        assert self._store is not None
        self._store.set(f"signal/{self._signals}/{self.rank}", "1")

    def signalled(self, rank: int) -> bool:
        return self._store is not None and self._store.check([f"signal/{self._signals}/{rank}"])

    def next_signal(self) -> None:
        self._signals += 1

    def beat(self, answer: bool = False) -> Beat:
        """Called from the side thread."""
        clock_s = time.monotonic()
        meetings, group, start = self._mark
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        waiting = frame is not None and is_waiting_code(frame.f_code)
        return Beat(
            progress=(meetings, operations_begun(group) - start), waiting=waiting, answer=answer, clock_s=clock_s
        )

    def close(self) -> None:
        if self.backend is not None and dist.is_initialized():
            self.meet()
            self._mark = (0, None, 0)
            dist.destroy_process_group()

"""A rank's process groups: the one under test, and a gloo group on which the ranks meet and agree."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from runner.protocol import SCRATCH_VARIABLE, Beat, Join
from runner.worker.torch_internals import operations_begun, set_default_group_timeout

# torch cannot create a group within a timeout shorter than this, so the real one is set afterwards.
_MIN_CREATION_S = 1.0
_WATCHDOG_PERIOD_S = 0.1
_WAITING_CODE: set[Any] = set()  # the code objects of the functions that `waits` has marked

F = TypeVar("F", bound=Callable[..., Any])


def waits(function: F) -> F:
    """Mark a function that does nothing but wait for other ranks, so that blame passes over a rank that is in it."""
    _WAITING_CODE.add(function.__code__)
    return function


def _is_waiting_code(code: Any) -> bool:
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


class _LastMeeting(NamedTuple):
    """Where a rank stood when the ranks last met. It is replaced whole, since the side thread reads it."""

    meetings: int = 0
    group: Any = None  # the one under test
    operations: int = 0  # that had begun in it


class ProcessGroups:
    """The process groups of this rank. A kernel is a group of one, for which meeting and agreeing cost nothing."""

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
        self._last_meeting = _LastMeeting()

    @waits
    def connect(self) -> None:
        """Create the default process group, and the gloo group for control."""
        join = self._join
        if join is None or join.backend is None:
            return
        # With device_id, NCCL builds its communicator now, under timeout.init, and not in the first operation.
        device_id = torch.device(join.device) if join.backend == "nccl" else None
        dist.init_process_group(
            join.backend,
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=self._creation_timeout(),
            device_id=device_id,
        )
        # For groups that a user's code makes: torch would give them half an hour.
        set_default_group_timeout(max(self.op_timeout, timedelta(seconds=_MIN_CREATION_S)))
        if self.size > 1:
            self._control = dist.new_group(backend="gloo", timeout=timedelta(seconds=max(join.init_s, join.case_s)))
            self.line_up()
        self.put_under_test(dist.group.WORLD)

    def _creation_timeout(self) -> timedelta:
        """The timeout with which a group is created.

        gloo's blocking send and receive keep this one, so it is as close to timeout.op as creation allows.
        """
        assert self._join is not None
        needed_s = self._join.init_s if self.backend == "nccl" else self.size / 8
        return max(self.op_timeout, timedelta(seconds=max(_MIN_CREATION_S, needed_s)))

    def begin_case(self, case_s: float) -> None:
        if self._control is not None:
            # Later than the supervisor's deadline, which says more about what went wrong.
            self._control.set_timeout(timedelta(seconds=case_s + 10))
            self.put_under_test(dist.group.WORLD)

    def put_under_test(self, group: Any, queued_s: float = 0.0) -> None:
        """Put `group` under timeout.op, and follow this rank's progress in it."""
        # NCCL's watchdog looks at an operation's age before its completion, and counts it from the enqueue.
        slack_s = 2 * _WATCHDOG_PERIOD_S + queued_s if self.backend == "nccl" else 0.0
        group.set_timeout(self.op_timeout + timedelta(seconds=slack_s))
        self._tested = group
        self._last_meeting = _LastMeeting(self._last_meeting.meetings, group, operations_begun(group))

    @waits
    def subgroup(self, ranks: tuple[int, ...]) -> Any:
        """The process group of some ranks, or None on a rank outside it. Every rank must call this, member or not."""
        if ranks not in self._subgroups:
            self.meet()
            group = dist.new_group(list(ranks), timeout=self._creation_timeout())
            self._subgroups[ranks] = group if self.rank in ranks else None
        if self._subgroups[ranks] is not None:
            self.put_under_test(self._subgroups[ranks])
        return self._subgroups[ranks]

    def _count_meeting(self) -> None:
        self._last_meeting = _LastMeeting(self._last_meeting.meetings + 1, self._tested, operations_begun(self._tested))

    @waits
    def meet(self) -> None:
        """Wait for all ranks, on the gloo group."""
        if self._control is not None:
            self._count_meeting()
            self._control.barrier().wait()

    @waits
    def line_up(self) -> None:
        """Bring the ranks together before a sample.

        They leave gloo's barrier further apart than a small NCCL operation takes, so NCCL's own barrier follows it.
        """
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
        """Whether a rank has raised the current flag."""
        return self._store is not None and self._store.check([f"signal/{self._signals}/{rank}"])

    def next_signal(self) -> None:
        """Move on to a fresh flag."""
        self._signals += 1

    def beat(self, answer: bool = False) -> Beat:
        """A heartbeat: how far this rank has come, and whether it waits for others. The side thread calls this."""
        clock_s = time.monotonic()
        meetings, group, start = self._last_meeting
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        waiting = frame is not None and _is_waiting_code(frame.f_code)
        progress = (meetings, operations_begun(group) - start)
        return Beat(progress=progress, waiting=waiting, answer=answer, clock_s=clock_s)

    def close(self) -> None:
        if self.backend is not None and dist.is_initialized():
            self.meet()
            self._last_meeting = _LastMeeting()
            dist.destroy_process_group()

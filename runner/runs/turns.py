"""Short rounds in which two cases share a core and sample in turn, for `ab` and for a ranking's leaders."""

import os
import random
import secrets
from collections.abc import Iterator, Sequence

from runner.launch.worker_pool import WorkerPool
from runner.plan.case import Case
from runner.protocol import Turns
from runner.results.records import Result
from runner.runs.scheduler import Attempt, Completed, Scheduler, in_parallel

# Processes differ more than samples do, so the time goes into many short rounds. By key, the field and its value.
SHORT_ROUND = {"warmup": ("warmup", 0.01), "budget": ("budget_s", 0.05)}
_MEMORY_HEADROOM = 8  # taking turns needs the memory of both sides, and of their checks
_SHARED_BATCH_RATIO = 8  # sides whose times are further apart than this keep their own batches


def can_take_turns(case: Case, first: Result, memory_bytes: int) -> bool:
    """Whether a case can share this host's core with another, by what its first measurement showed."""
    if [slot.machine for slot in case.slots] != [0] or case.benchmark.measure.isolate:
        return False
    if case.on_gpu:  # two contexts would cost memory and switches, and its times are steady anyway
        return False
    # A pool's threads spin on after a call, so they would take the cores of the other side during its turn.
    if "threaded" in first.method or "busy_thread" in first.warning_codes or "restored" in first.method:
        return False
    return first.metrics.get("memory_bytes", 0) * _MEMORY_HEADROOM < memory_bytes


def batches_for(firsts: list[Result]) -> list[int]:
    """The calls in a sample of each side, from their first measurements. Sides of like times get the same."""
    times_us = [first.metrics["time_us"] for first in firsts]
    batches = [first.method["batch"] for first in firsts]
    has_period = any(first.method.get("period") for first in firsts)
    if max(times_us) <= _SHARED_BATCH_RATIO * min(times_us) and not has_period:
        return [max(batches) for _ in firsts]
    return batches


def new_turns(generator: random.Random, first_side: int) -> list[Turns]:
    """The orders for two sides to meet on one core."""
    address = f"kernrig-{secrets.token_hex(16)}"
    core = generator.choice(sorted(os.sched_getaffinity(0)))
    return [Turns(address=address, is_first=side == first_side, core=core) for side in (0, 1)]


def until_one_fails(scheduler: Scheduler, pool: WorkerPool, attempts: Sequence[Attempt]) -> Iterator[Completed]:
    for attempt in attempts:
        measured = scheduler.measure(pool, attempt)
        yield attempt, measured
        if measured.result.status != "ok":
            return


def measure_at_once(
    schedulers: Sequence[Scheduler], attempts: Sequence[Sequence[Attempt]], order: Sequence[int], preloads: bool = False
) -> list[list[Completed]] | None:
    """Measure the attempts of two sides at the same time. None if one fails, which being together may have caused."""
    completed: list[list[Completed]] = [[], []]

    def measure(side: int, pool: WorkerPool) -> Iterator[Completed]:
        for done in until_one_fails(schedulers[side], pool, attempts[side]):
            completed[side].append(done)
            yield done

    pools = {side: schedulers[side].new_pool(preloads=preloads) for side in order}
    work = {pool: measure(side, pool) for side, pool in pools.items()}
    statuses = {measured.result.status for _, measured in in_parallel(work, all_or_none=True)}
    return completed if statuses == {"ok"} else None

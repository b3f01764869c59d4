"""Pools of workers in threads, as runs and `ab` use them."""

import threading
from types import SimpleNamespace

import pytest

from runner.launch.worker_pool import WorkerPool
from runner.runs.scheduler import in_parallel


class Pool(WorkerPool):
    """A pool without workers, whose first kill comes too early to hit any."""

    def __init__(self):
        self.kills = 0
        self.killed = threading.Event()

    def close(self):
        pass

    def abandon(self):
        self.kills += 1
        if self.kills > 1:
            self.killed.set()


def completed(name, status="ok"):
    return name, SimpleNamespace(result=SimpleNamespace(status=status))


def test_every_item_arrives_in_its_pools_order_whatever_its_status():
    work = {Pool(): [completed((pool, number), "error") for number in range(50)] for pool in range(4)}
    arrived = [name for name, _ in in_parallel(work)]
    assert sorted(arrived, key=lambda name: name[0]) == [name for items in work.values() for name, _ in items]


def test_with_all_or_none_a_failure_kills_the_pool_that_waits_for_it():
    waiting = Pool()

    def wait_for_a_turn():
        assert waiting.killed.wait(60)
        yield completed("waiting", "crashed")

    work = {Pool(): [completed("failing", "error")], waiting: wait_for_a_turn()}
    assert [name for name, _ in in_parallel(work, all_or_none=True)] == ["failing", "waiting"]


def test_an_exception_in_a_thread_is_raised_here_and_kills_the_others():
    other, released = Pool(), threading.Event()

    def full_disk():
        raise OSError("full")
        yield

    def hang():
        released.wait(60)
        yield completed("late")

    with pytest.raises(OSError, match="full"):
        list(in_parallel({Pool(): full_disk(), other: hang()}))
    assert other.kills == 1
    released.set()


def test_the_class_of_an_exception_is_stored(measure, kernrig):
    file = kernrig.write("b.yaml", "{kind: python, call: math.sqrt, axes: {n: [-1, 1]}, args: [n]}")
    assert [result.error_type for result in measure(file, code=1).results] == ["ValueError", None]

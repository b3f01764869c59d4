"""Work that a call has only queued, or has left to a thread, is waited for. Other threads are left alone."""

import ctypes
import dataclasses
import io
import itertools
import logging
import math
import os
import queue
import sys
import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.worker import threads as thread_watch
from runner.worker.caller import Caller
from runner.worker.device import Timed
from runner.worker.handles import finish
from runner.worker.snapshot import Snapshot
from runner.worker.timing.cpu import CpuDevice

KEPT = None


def watched(call, deadline_s=math.inf):
    """Make a case's first calls, and give its caller and the call that would be timed."""
    groups = SimpleNamespace(meet=lambda: None)
    context = SimpleNamespace(device=CpuDevice(), groups=groups, any_rank=bool, deadline_s=deadline_s, names={})
    caller = Caller(Timed(call), context)
    caller()
    caller.watch()
    return caller, caller.timed().call


def codes(caller):
    return [warning.code for warning in caller.warnings()]


class Queued:
    """An array whose value is worked out only once someone waits for it."""

    def __init__(self, pending):
        self._pending = pending
        pending.add(id(self))

    def block_until_ready(self):
        self._pending.discard(id(self))
        return self


@dataclasses.dataclass
class Box:
    item: object = None


@dataclasses.dataclass(slots=True)
class SlottedBox:
    item: object = None


def returning(make):
    return make


def in_closure(make):
    kept = None

    def call():
        nonlocal kept
        kept = make()

    return call


def in_global(make):
    def call():
        global KEPT
        KEPT = make()

    return call


def in_attribute(box_type, make):
    box = box_type()
    return lambda: setattr(box, "item", make())


def appended(log_type, make):
    log = log_type()
    return lambda: log.extend([make(), make()])


def in_turn(make):
    ring, steps = [None] * 7, itertools.count()
    return lambda: ring.__setitem__(next(steps) % 7, make())


def by_step(make):
    log = {}
    return lambda: log.__setitem__(len(log), make())


PLACES = [returning, in_closure, in_global, in_turn, by_step]
PLACES += [
    partial(in_attribute, Box),
    partial(in_attribute, SlottedBox),
    partial(appended, list),
    partial(appended, deque),
]
WRAPPERS = [Box, SlottedBox, lambda item: [1, item], lambda item: (item,), lambda item: {"loss": item}]


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=3))
def test_queued_work_is_waited_for_wherever_the_call_leaves_it(place, wrappers):
    pending = set()

    def make():
        value = Queued(pending)
        for wrap in wrappers:
            value = wrap(value)
        return value

    caller, timed = watched(place(make))
    for _ in range(80):
        assert not pending
        timed()
    assert codes(caller) == []


def test_code_that_renews_no_handle_is_timed_as_it_is():
    weights, shutdown, calls = Queued(set()), Future(), []

    def call():
        calls.append(bool(weights and shutdown))
        return Box(threading.main_thread())

    assert watched(call)[1] is call
    plain = partial(calls.append, None)
    calls.clear()
    assert (watched(plain)[1], calls) == (plain, [None])


class Donatable(Queued):
    deleted, shape, __array__ = False, (), None

    def is_deleted(self):
        return self.deleted

    def block_until_ready(self):
        if self.deleted:
            raise RuntimeError("it has been donated")
        return super().block_until_ready()


def test_a_donated_array_is_neither_waited_for_nor_put_back():
    pending = set()
    log, box = [], Box({"weight": Donatable(set())})

    def step():
        box.item["weight"].deleted = True
        log.append(box.item["weight"])
        box.item = {"weight": Donatable(pending)}

    snapshot = Snapshot({"box": box})
    watched(step)[1]()
    assert (pending, snapshot.changed()) == (set(), [])


@pytest.mark.parametrize("place", [returning, in_closure])
def test_a_pool_whose_future_is_waited_for_is_not_watched_too(place):
    done = []
    with ThreadPoolExecutor(1) as pool:
        caller, timed = watched(place(partial(pool.submit, lambda: (doze([]), compute(done)))))
        before = len(done)
        timed()
        assert (len(done), codes(caller)) == (before + 1, [])


def test_a_futures_result_takes_its_place_and_other_results_stay_whole():
    future, output = Future(), OrderedDict(logits=Queued(set()))
    future.set_result(3)
    assert finish((1, {"sum": future}, output)) == [1, {"sum": 3}, output]
    assert finish(output) is output


def compute(done, cpu_s=0.002):
    end_s = time.thread_time() + cpu_s
    while time.thread_time() < end_s:
        pass
    done.append(True)


def doze(done):
    time.sleep(0.005)
    done.append(True)


@pytest.fixture
def serve():
    """Starts a daemon thread that does something again and again, until the test ends."""
    over, threads = threading.Event(), []

    def start(step, wake=lambda: None):
        def loop():
            while not over.is_set():
                step()

        threads.append((threading.Thread(target=loop, daemon=True), wake))
        threads[-1][0].start()

    yield start
    over.set()
    for thread, wake in threads:
        wake()
        thread.join()


@pytest.mark.parametrize("work", [compute, doze])
@pytest.mark.parametrize("way", ["thread", "pool", "queue"])
def test_work_that_is_left_to_a_thread_is_waited_for(way, work, serve):
    asked, done, jobs = [], [], queue.SimpleQueue()
    serve(lambda: jobs.get() and work(done), wake=partial(jobs.put, False))
    serve(lambda: (time.sleep(0.002), compute([], 0.0003)))
    with ThreadPoolExecutor(3) as pool:
        hand_over = {
            "thread": lambda: threading.Thread(target=work, args=(done,)).start(),
            "pool": lambda: pool.submit(work, done) and None,
            "queue": lambda: jobs.put(True),
        }[way]
        caller, timed = watched(lambda: (asked.append(True), hand_over())[1])
        for _ in range(20):
            timed()
            assert done == asked
    if (way, work) != ("thread", compute):  # which keeps the GIL, and so ends before start() returns
        assert codes(caller) == ["waited_for_thread"]


def open_with_the_gil(path, *_):
    libc, buffer = ctypes.PyDLL(None), ctypes.create_string_buffer(1024)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, len(buffer) - 1)
    libc.close(descriptor)
    return io.BytesIO(buffer.value)


@pytest.mark.parametrize("way", ["pool", "queue", "semaphore"])
def test_a_thread_that_has_work_and_has_yet_to_get_the_gil_is_waited_for(way, serve, monkeypatch, request):
    asked, done, jobs, tickets = [], [], queue.SimpleQueue(), threading.Semaphore(0)
    serve(lambda: jobs.get() and compute(done), wake=partial(jobs.put, False))
    serve(lambda: tickets.acquire() and compute(done), wake=tickets.release)
    with ThreadPoolExecutor(1) as pool:
        hand_over = {
            "pool": lambda: pool.submit(compute, done) and None,
            "queue": lambda: jobs.put(True),
            "semaphore": tickets.release,
        }[way]
        # On a busy machine the thread can miss the GIL each time that a look lets go of it. Here it always does.
        monkeypatch.setattr(thread_watch, "open", open_with_the_gil, raising=False)
        request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
        sys.setswitchinterval(10)
        _, timed = watched(lambda: (asked.append(True), hand_over(), compute([]))[1])
        for _ in range(5):
            timed()
            assert done == asked


@pytest.mark.parametrize("neighbour", ["idle", "sleeper", "poller", "spinner", "logger", "awaited pool"])
def test_a_thread_with_no_part_in_the_unfinished_work_changes_nothing(neighbour, serve, request):
    event, records, pool = threading.Event(), queue.Queue(), ThreadPoolExecutor(1)
    request.addfinalizer(pool.shutdown)
    steps = {
        "idle": event.wait,
        "sleeper": partial(time.sleep, 0.05),
        "poller": lambda: (event.wait(0.001), compute([], 0.0005)),
        "spinner": partial(compute, []),
        "logger": records.get,
        "awaited pool": event.wait,
    }
    serve(steps[neighbour], wake=lambda: (event.set(), records.put(None)))

    def call():
        compute([])
        if neighbour == "awaited pool":
            pool.submit(compute, []).result()
        records.put(logging.makeLogRecord({}))

    caller, timed = watched(call)
    assert (timed, codes(caller)) == (call, [])


def test_a_job_that_outlasts_the_wait_leaves_no_time():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        caller, _ = watched(lambda: pool.submit(release.wait) and None, deadline_s=time.monotonic() + 0.5)
        release.set()
    assert codes(caller) == ["busy_thread"]


class CallableTensor(torch.Tensor):
    def __call__(self):
        return self


class Thunk:
    def __call__(self):
        return 1


@pytest.mark.parametrize(
    ("result", "is_work"),
    [
        *[(work, True) for work in (lambda: 1, partial(max, 1), torch.nn.ReLU(), map(abs, [1]), Thunk())],
        *[(data, False) for data in (CallableTensor(2), np.poly1d([1, 2]), iter([1]), io.StringIO(), (1, abs), int)],
    ],
)
def test_only_code_that_has_yet_to_run_counts_as_work_that_was_returned(result, is_work):
    caller, _ = watched(lambda: result)
    assert codes(caller) == ["returns_work"] * is_work
    assert caller.warnings(is_right=True) == []

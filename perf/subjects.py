"""The code that the scripts here measure."""

import itertools
import os
import random
import signal
import time

import torch
import torch.distributed as dist


def products(a, repeats):
    for _ in range(repeats):
        torch.matmul(a, a)


def uneven(a, repeats, dear, order):
    """A step whose every 500th call, or a random one in five, does more work. With `dear` at 1 that adds a quarter."""
    numbers, draw = itertools.count(1), random.Random()

    def step():
        if order == "periodic":
            extra = 125 * repeats * (next(numbers) % 500 == 0)
        else:
            extra = 5 * repeats // 4 * (draw.random() < 0.2)
        products(a, repeats + round(dear * extra))

    return step


def spin():
    end = time.perf_counter_ns() + 100_000
    while time.perf_counter_ns() < end:
        pass


def empty():
    pass


def faulty(x, op, fault, victim, after_ms, rank):
    """A collective of the user's own. On one rank a timer strikes, wherever that rank then is."""

    def strike(*_):
        if fault == "raise":
            raise ValueError("injected")
        if fault == "hang":
            time.sleep(3600)
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    if rank == victim and fault != "none":
        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, after_ms / 1000)
    parts = list(x.expand(dist.get_world_size(), -1).clone())
    return {
        "all_reduce": lambda: dist.all_reduce(x),
        "broadcast": lambda: dist.broadcast(x, 0),
        "all_gather": lambda: dist.all_gather(parts, x),
        "barrier": dist.barrier,
    }[op]

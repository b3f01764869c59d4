"""The code that the scripts here measure."""

import time

import torch


def products(a, repeats):
    for _ in range(repeats):
        torch.matmul(a, a)


def spin():
    end = time.perf_counter_ns() + 100_000
    while time.perf_counter_ns() < end:
        pass


def empty():
    pass

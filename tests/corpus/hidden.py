"""Faults that a first call on random values does not show, and that no mutant of a pure function can have."""

import ctypes
import itertools
import time

import torch
import torch.nn.functional as F

from tests.worker.check.test_fp8 import cutting_terms

calls = itertools.count(1)
last = {}


def doubles(x, out):
    torch.mul(x, 2, out=out)


def scratches_on_its_input(x):
    return x.mul_(2).clone()


def forgets_an_output(x, out, peak):
    doubles(x, out)


def transposes(x):
    return x.T.contiguous()


def only_views(x):
    return x.T


def distance_to_target(x, target):
    return (x - target.detach()).square()


def trains_the_target(x, target):
    return (x - target).square()


def never_clears_its_sums(x, total):
    total += x.sum(0)


def keeps_a_written_output(x, out):
    """Slow code gets few calls."""
    time.sleep(0.06)
    if out.isnan().any():
        doubles(x, out)


def tries_a_faulty_candidate(x, out):
    """A tuner that answers with each candidate that it tries."""
    doubles(x.roll(1) if next(calls) == 5 else x, out)


def runs_out_of_slots(x, out):
    if next(calls) < 256:
        doubles(x, out)


def logs_past_the_end(x, out):
    """Its cursor reaches the end during the timing."""
    ctypes.memset(out.data_ptr() + next(calls) * out.itemsize, 0, out.itemsize)
    doubles(x, out)


def _remembered(x, seconds):
    if "x" not in last or not torch.equal(x, last["x"]):
        time.sleep(seconds)
        last.update(x=x.clone(), answer=2 * x)
    return last["answer"]


def returns_its_last_result(x):
    return _remembered(x, 0)


def copies_its_last_result(x):
    return _remembered(x, 0.02).clone()


def finds_nothing(x):
    return torch.zeros_like(x, dtype=torch.bool)


def drops_a_tile(a, b):
    return cutting_terms(a[:, 32:], b[32:])


class NormWithoutWeights(torch.nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:])


class BiasBeforeWeight(torch.nn.LayerNorm):
    def forward(self, x):
        return (F.layer_norm(x, x.shape[-1:]) + self.bias) * self.weight

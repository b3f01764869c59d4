"""Weights that begin as all ones or all zeros, as a norm's do, and so cannot show a fault in how they are used."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from runner.worker.checking.judging import Ruling
from runner.worker.checking.trials import Trials
from runner.worker.workloads.bits import Tensors

_MOST_SINGLY = 8


@contextlib.contextmanager
def _shaken(trials: Trials, names: Sequence[str]) -> Iterator[None]:
    inputs = trials.inputs
    plain = {name: inputs.adopted[name] for name in names}
    for name, values in plain.items():
        generator = torch.Generator().manual_seed(inputs.seed_of(name, 1))
        inputs.adopted[name] = values + (torch.rand(values.shape, generator=generator) / 2).to(values.dtype)
    try:
        inputs.refill()
        yield
    finally:
        inputs.adopted |= plain


def _with_other_values(trials: Trials, names: Sequence[str], answer: Tensors, slack: float) -> tuple[Ruling, bool]:
    """Also whether the code's answer has moved at all."""
    with _shaken(trials, names):
        trial = trials.play(0)
        return trials.rule(trial, slack), not trials.gave(trial, answer)


def try_plain_weights(
    trials: Trials, names: Sequence[str], answer: Tensors, slack: float
) -> tuple[str | None, list[str]]:
    """What is wrong once they have other values, and the ones that the code takes no notice of.

    Right code may have folded those into others when it was built, so that alone is no fault.
    """
    if not _with_other_values(trials, names, answer, slack)[0].wrong:
        return None, []
    unread = []
    for name in names[:_MOST_SINGLY]:
        ruling, has_moved = _with_other_values(trials, [name], answer, slack)
        if ruling.wrong and has_moved:
            return f"with other values in {name} than it begins with, {ruling.wrong}", []
        unread += [name] if ruling.wrong else []
    return None, unread or list(names[_MOST_SINGLY:]) or list(names)

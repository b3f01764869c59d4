"""Simulated histories with one step, for the tests and for perf/history.py."""

from typing import NamedTuple

import numpy as np


class Model(NamedTuple):
    runs: tuple[int, int]
    noise: float
    outlier_share: float
    outliers: tuple[float, float]  # how many times as slow
    step: float
    margin: int  # the runs that each side of the step has at least
    is_at_margin: bool = False


FEW_RUNS = Model((8, 20), 0.1, 0.2, (1.15, 2), step=2, margin=3)
FIFTY_RUNS = Model((50, 50), 0.03, 0.05, (1.15, 2), step=1.1, margin=5)


def simulate(generator, model):
    """The times of one history, and the first run after its step."""
    runs = int(generator.integers(*model.runs, endpoint=True))
    starts = range(model.margin, runs - model.margin + 1)
    start = int(generator.choice([starts[0], starts[-1]] if model.is_at_margin else starts))
    times = np.exp(generator.normal(0, model.noise, runs))
    times *= np.where(generator.random(runs) < model.outlier_share, generator.uniform(*model.outliers, runs), 1)
    times[start:] *= model.step
    return times, start

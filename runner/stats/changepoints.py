"""Find the change points of a series of times, where it steps to another level.

This is the exact best fit of steps under a loss that an outlier cannot raise beyond a cap. ruptures has no such loss.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CAP = 5.0  # of one run's loss, which is half its squared distance from the level, in units of the noise
_STEP_COST = 7.5  # above the cap, so that one run alone is never a step
_LEAST_NOISE = 0.002
_MOST_LEVELS = 256
_MAD = 1.4826  # a normal distribution's deviation, over its median absolute one


class Stretch(NamedTuple):
    """The runs from `start` up to `end`, between two change points."""

    start: int
    end: int
    level: float


def _best_starts(logs: np.ndarray, noise: float) -> list[int]:
    """Fit steps to the log times, and return the index at which each stretch begins."""
    levels = np.unique(np.round(logs / (noise / 4))) * noise / 4
    levels = levels[np.unique(np.linspace(0, len(levels) - 1, _MOST_LEVELS).astype(int))]
    distances = (logs[:, None] - levels) / noise
    losses = -np.logaddexp(-(distances**2) / 2, -_CAP)
    # For each level, the cost of the best fit that ends on it, and where that fit's last stretch begins.
    costs = np.zeros(len(levels))
    begun = np.zeros(len(levels), int)
    best_begun = []
    for index, loss in enumerate(losses):
        cost_of_step = costs.min() + _STEP_COST
        begun[costs > cost_of_step] = index
        costs = np.minimum(costs, cost_of_step) + loss
        best_begun.append(int(begun[costs.argmin()]))
    starts = [best_begun[-1]]
    while starts[0]:
        starts.insert(0, best_begun[starts[0] - 1])
    return starts


def _stretches(logs: np.ndarray, starts: list[int]) -> list[Stretch]:
    return [
        Stretch(start, end, float(np.median(logs[start:end])))
        for start, end in itertools.pairwise([*starts, len(logs)])
    ]


def find_stretches(times: Sequence[float], threshold: float) -> list[Stretch]:
    """Split a series into stretches, each with its median time. Neighbours differ by more than `threshold`."""
    logs = np.log(times)
    noise = 1.0
    if len(logs) > 1:
        noise = max(_MAD * float(np.median(np.abs(np.diff(logs)))) / math.sqrt(2), _LEAST_NOISE)
    for _ in range(2):  # the distances from a fit tell the noise better than those between neighbours
        stretches = _stretches(logs, _best_starts(logs, noise))
        distances = np.concatenate([logs[stretch.start : stretch.end] - stretch.level for stretch in stretches])
        near = distances[np.abs(distances) < 3.5 * noise]
        noise = max(math.sqrt(float(near @ near) / max(1, len(near) - 2 * len(stretches) + 1)), _LEAST_NOISE)
    starts = _best_starts(logs, noise)
    while len(stretches := _stretches(logs, starts)) > 1:
        step, start = min((abs(new.level - old.level), new.start) for old, new in itertools.pairwise(stretches))
        if step > math.log1p(threshold):
            break
        starts.remove(start)
    return [stretch._replace(level=math.exp(stretch.level)) for stretch in stretches]

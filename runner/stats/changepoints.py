"""Where a series of times steps to another level.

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
    start: int
    end: int
    level: float


def _starts(logs: np.ndarray, noise: float) -> list[int]:
    levels = np.unique(np.round(logs / (noise / 4))) * noise / 4
    levels = levels[np.unique(np.linspace(0, len(levels) - 1, _MOST_LEVELS).astype(int))]
    distances = (logs[:, None] - levels) / noise
    losses = -np.logaddexp(-(distances**2) / 2, -_CAP)
    # For each level, the cost of the best fit that ends on it, and where that fit's last stretch begins.
    costs, begun, best_begun = np.zeros(len(levels)), np.zeros(len(levels), int), []
    for index, loss in enumerate(losses):
        anew = costs.min() + _STEP_COST
        begun[costs > anew] = index
        costs = np.minimum(costs, anew) + loss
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
    """Each with its median time. Neighbours differ by more than the threshold."""
    logs = np.log(times)
    noise = max(_MAD * float(np.median(np.abs(np.diff(logs)))) / math.sqrt(2), _LEAST_NOISE) if len(logs) > 1 else 1.0
    for _ in range(2):  # the distances from a fit tell the noise better than those between neighbours
        found = _stretches(logs, _starts(logs, noise))
        distances = np.concatenate([logs[each.start : each.end] - each.level for each in found])
        near = distances[np.abs(distances) < 3.5 * noise]
        noise = max(math.sqrt(float(near @ near) / max(1, len(near) - 2 * len(found) + 1)), _LEAST_NOISE)
    starts = _starts(logs, noise)
    while len(found := _stretches(logs, starts)) > 1:
        step, start = min((abs(new.level - old.level), new.start) for old, new in itertools.pairwise(found))
        if step > math.log1p(threshold):
            break
        starts.remove(start)
    return [each._replace(level=math.exp(each.level)) for each in found]

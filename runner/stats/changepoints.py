"""Find the change points of a series of times, where it steps to another level.

The model is a hidden Markov chain: a level that seldom steps, normal noise of an unknown size, and outliers, nearly all
of them slow. Summing over all levels and sizes of noise gives the chance of a step before each run. Ten runs tell
too little of their noise for a single best fit, which is what ruptures and asv make.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_RUNS = 6  # in fewer, only a large step among quiet runs can be seen
_STEPS = 0.11  # expected in a whole series, for each e-fold of their size
_OUTLIERS = 0.25  # the share of the runs that are too slow
_OUTLIER_REACH = 0.75  # in logarithms; few are slower than this
_STRAY = 0.003  # the density of a time that is anywhere else
_NOISES = np.geomspace(0.002, 0.4, 19)
_USUAL_NOISE = 0.1  # more than this is believed reluctantly, or it would explain every step
_RESTLESS, _RESTLESS_NOISE = 0.07, 0.04  # a share of runs has this noise, since a new level may be less quiet
_SPACING = 0.7  # of the levels that are tried, in units of the noise

_SURE = 0.6  # the chance from which a step is a change
_KEPT = 0.3  # from which one that has been sure stays a change
_POSSIBLE = 0.15  # and from which a step is worth a word
_RECENT_RUNS = 20
_LEAST_RECALLED = 4  # runs
_FAR = 3.0  # from the level, in units of the noise
_VISIBLE = 7.0  # standard errors, of a step that is usually found


class Step(NamedTuple):
    """A step of the level. The first run after it is about `start`, and one of `earliest` to `latest`."""

    start: int
    earliest: int
    latest: int
    ratio: float = 1.0


class Fit(NamedTuple):
    """What a series tells of its levels."""

    levels: list[float]  # one for each run: the median time between the changes around it
    changes: list[Step]
    possible: list[Step]  # steps that outliers or noise could have made too
    detectable: float | None  # the smallest change in its middle that would be seen, as a share; None for too few runs


def _normal(distances: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    density: np.ndarray = np.exp(-np.minimum(np.square(distances / noise), 100) / 2) / (noise * math.sqrt(2 * math.pi))
    return density


class _Model:
    """All pairs of a size of noise and a level that the log times could have, in one array ordered by noise."""

    def __init__(self, logs: np.ndarray) -> None:
        noises = _NOISES
        if len(logs) > 2 * _RECENT_RUNS:  # neighbours then tell the noise roughly, which saves most of the work
            rough = np.clip(np.median(np.abs(np.diff(logs))), noises[0], noises[-1])
            noises = noises[(noises > rough / 4) & (noises < rough * 2)]
        grids = [np.unique(np.round(logs / gap)[:, None] + (-1, 0, 1)) * gap for gap in noises * _SPACING]
        self._noises = noises
        self._levels = np.concatenate(grids)
        self._noise_of = np.repeat(np.arange(len(grids)), [len(grid) for grid in grids])
        self._firsts = np.flatnonzero(np.diff(self._noise_of, prepend=-1))
        noise = noises[self._noise_of]
        self._widths = noise * _SPACING
        self._hazard = _STEPS / len(logs)
        distances = logs[:, None] - self._levels
        normal = (1 - _RESTLESS) * _normal(distances, noise) + _RESTLESS * _normal(distances, _RESTLESS_NOISE)
        slow = (distances > 0) / (1 + np.square(np.square(distances / _OUTLIER_REACH))) / (1.11 * _OUTLIER_REACH)
        self._densities = (1 - _OUTLIERS) * normal + _OUTLIERS * slow + _STRAY

    def _by_noise(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._firsts, axis=-1)

    def _follow(self, densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each level after each run, given the noise, and the log likelihood of each noise."""
        beliefs, totals = np.empty_like(densities), np.empty((len(densities), len(self._noises)))
        prior, stepped = self._widths, self._hazard * self._widths
        for index, density in enumerate(densities):
            belief = prior * density
            totals[index] = total = self._by_noise(belief)
            beliefs[index] = belief = belief / total[self._noise_of]
            prior = belief + stepped
        return beliefs, np.log(totals).sum(axis=0)

    def solve(self) -> tuple[np.ndarray, float]:
        """The chance of a step before each run, negative for one to a lower level, and the size of the noise."""
        forward, likelihoods = self._follow(self._densities)
        before, after = forward[:-1], self._follow(self._densities[::-1])[0][-2::-1]
        agreement = self._by_noise(before * after / self._widths)
        direction = np.sign(self._by_noise((after - before) * self._levels))
        likelihoods -= 4 * np.square(np.maximum(np.log(self._noises / _USUAL_NOISE), 0))
        weights = np.exp(likelihoods - likelihoods.max())
        weights /= weights.sum()
        chances = (direction * self._hazard / (self._hazard + agreement)) @ weights
        return np.concatenate([[0], chances]), float(np.exp(weights @ np.log(self._noises)))


def _take_steps(chances: np.ndarray, least: float) -> list[Step]:
    """Take each span of runs that has a step with at least this chance, shortest first. Taken runs become NaN."""
    steps = []
    sums, width = chances.copy(), 1
    while width < len(chances) and np.nansum(np.abs(chances)) >= least:
        first = int(np.nan_to_num(np.abs(sums)).argmax())
        if not abs(sums[first]) >= least:
            sums = sums[:-1] + chances[width:]
            width += 1
            continue
        own = np.append(np.nan_to_num(chances * np.sign(sums[first])), 0)
        last = first + width - 1
        faint = own[first : last + 1].max() / 50
        # The rest of this step's chance lies beside the span, and must not pass for another step.
        while own[first : last + 1].sum() < 0.95 and max(own[first - 1], own[last + 1]) > faint:
            first, last = (first - 1, last) if own[first - 1] > own[last + 1] else (first, last + 1)
        so_far = np.cumsum(own[first : last + 1])
        steps.append(Step(first + int(np.argmax(so_far >= so_far[-1] / 2)), first, last))
        chances[first : last + 1] = np.nan
        sums[max(0, first - width + 1) : last + 1] = np.nan
    return sorted(steps)


def _medians(logs: np.ndarray, steps: Sequence[Step]) -> list[float]:
    return [float(np.median(part)) for part in np.split(logs, [step.start for step in steps])]


def _worth_telling(logs: np.ndarray, steps: Sequence[Step], threshold: float) -> list[Step]:
    """Give the steps their ratios. Leave out those below the threshold, and those that rest on one run alone."""
    steps = sorted(steps)
    while steps:
        heights = np.diff(_medians(logs, steps))
        is_alone = np.diff([0, *(step.start for step in steps), len(logs)]) < 2
        is_idle = (np.abs(heights) <= math.log1p(threshold)) | is_alone[:-1] | is_alone[1:]
        if not is_idle.any():
            return [step._replace(ratio=math.exp(height)) for step, height in zip(steps, heights, strict=True)]
        del steps[int(np.where(is_idle, np.abs(heights), np.inf).argmin())]
    return []


def _as_it_was(logs: np.ndarray, step: Step) -> Step | None:
    """A recent step as it was last placed while it was sure, before the latest runs came. None if it never was."""
    if len(logs) - step.start <= _RECENT_RUNS:
        for end in range(len(logs) - 1, max(step.start + 1, _LEAST_RECALLED), -1):
            for earlier in _take_steps(_Model(logs[:end]).solve()[0], _SURE):
                if max(step.earliest, 2) <= earlier.start <= min(step.latest, end - 2):
                    return step._replace(start=earlier.start)
    return None


def _odd_ends(distances: np.ndarray, least: float) -> list[Step]:
    """The steps that would explain first or last runs that are further than `least` from their level."""

    def odd_runs(ordered: np.ndarray) -> int:
        return len(list(itertools.takewhile(lambda distance: distance * np.sign(ordered[0]) > least, ordered)))

    steps = []
    if count := odd_runs(distances[::-1]):
        start = len(distances) - count
        steps.append(Step(start, start, start, math.exp(np.median(distances[start:]))))
    if distances[0] < 0 and (start := odd_runs(distances)):  # slow first runs could hide only a speed-up
        steps.append(Step(start, start, start, math.exp(-np.median(distances[:start]))))
    return steps


def _is_among(step: Step, others: Sequence[Step]) -> bool:
    return any(other.earliest <= step.start <= other.latest for other in others)


def fit_steps(times: Sequence[float], threshold: float) -> Fit:
    """Find where a series of times changes by more than `threshold`, and where it may.

    A recent step that has once been sure stays a change while it is likely, so that it does not come and go.
    """
    if len(times) < 2:
        return Fit(list(times), [], [], None)
    logs = np.log(times)
    chances, noise = _Model(logs).solve()
    sure, likely, weak = (_take_steps(chances, least) for least in (_SURE, _KEPT, _POSSIBLE))
    placed = [step for step in sure if step.start > 1]
    recalled = filter(None, (_as_it_was(logs, step) for step in sure + likely if step not in placed))
    changes = _worth_telling(logs, [*placed, *recalled], threshold)
    levels = np.repeat(_medians(logs, changes), np.diff([0, *(step.start for step in changes), len(logs)]))

    possible = [step for step in _worth_telling(logs, sure + likely + weak, threshold) if not _is_among(step, changes)]
    for step in _odd_ends(logs - levels, max(_FAR * noise, math.log1p(threshold))):
        if not _is_among(step, possible):
            possible.append(step)
    detectable = None
    if len(logs) >= _LEAST_RUNS:  # two runs on each side go to ruling out outliers
        detectable = max(math.expm1(_VISIBLE * 2 * noise / math.sqrt(len(logs) - 4)), threshold)
    return Fit(np.exp(levels).tolist(), changes, sorted(possible), detectable)

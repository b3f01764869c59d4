"""Finding a cost that only some calls have, such as every tenth step, which the median of short samples would hide.

The samples that were taken anyway raise a suspicion at most, since a busy machine also slows some of them. Single calls
then settle it, with random pauses between them: what the machine does follows the clock, and what the code does
follows the number of the call.

Samples of whole periods are long, so on a crowded machine they hold waits for a core that short ones escape.
"""

import itertools
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from runner.results.warnings import CaseWarning, warning
from runner.units import format_time
from runner.worker.device import Timer
from runner.worker.timing.sampler import MIN_SAMPLES, Peers

# Calls that recur by their number
_APART = 1.1  # a place in the period stands out if it steadily takes this many times the median, or as much less
_LEAST_SHARE = 0.03  # of the time, for all such places together
_MIN_REPEATS = 3
_AMPLE_REPEATS = 8
_TRIED_LAGS = 8
_DOUBT_TO_SUSPECT, _DOUBT_TO_CONFIRM = 0.3, 0.02
_ALIKE = 0.6  # a correlation that two stray readings cannot reach
_CHANCE = 4.0  # standard errors of one

# Slow calls that follow no period, or too few to show one
_SLOW = 3.0  # times a quick call
_SLOW_SHARE = 0.1  # of the median, by which they must move the mean
_REFILL_US = 5000.0  # the most that cold caches add to a call, once another process has had the core
_AMPLE_BURSTS = 16
_BURSTS_PER_SAMPLE = 8
_SAMPLE_S = 0.1

# The single calls
_MIN_CALLS = 32
_CALLS_TO_FOLLOW_UP = 128
_MAX_CALLS = 2**18
_PATIENCE_S = 1.0  # after this, only what has been seen is followed up, or what the samples make likely
_LIMIT_S = 30.0
_HORIZON_CALLS, _HORIZON_S = 1100, 2.0
_PAUSED_SHARE = 1 / 3  # of the calls
_LONGEST_PAUSE = 3.0  # in calls


@dataclass(frozen=True)
class Period:
    """The number of calls over which the code's cost evens out, and what was seen of that."""

    calls: int
    seen: str = "an earlier measurement of the case showed that"

    def warning(self) -> CaseWarning:
        return warning("uneven_calls", seen=self.seen, calls=self.calls)


class _Series(NamedTuple):
    """Consecutive samples of one batch size, the same on every rank."""

    batch: int
    own_us: np.ndarray  # per call
    waited_us: np.ndarray
    others_waited_us: float  # in all
    is_sure: bool  # that no other process or thread can have slowed a sample


class _Bursts(NamedTuple):
    """The runs of slow samples in a series."""

    number: int
    seen: str = ""


def _likeness(times_us: np.ndarray) -> dict[int, float]:
    """The lags at which a series is most like itself, with the correlation. Steps are compared, so no trend counts."""
    steps = np.diff(np.log(times_us), prepend=np.log(np.median(times_us)))
    products = np.fft.irfft(np.abs(np.fft.rfft(steps, 2 * len(steps))) ** 2)
    lags = 2 + np.argsort(-products[2 : len(steps) // _MIN_REPEATS + 1])[:_TRIED_LAGS]
    return {int(lag): float(products[lag] / max(products[0], 1e-12)) for lag in lags}


def _beat_lag(times_us: np.ndarray) -> int | None:
    """The lag at which batches nearly recur, as they do where each holds one slow call more or less than the last."""
    lag, likeness = next(iter(_likeness(times_us).items()))
    is_clear = likeness > max(_ALIKE, _CHANCE / math.sqrt(len(times_us)))
    return lag if is_clear and abs(times_us.mean() / np.median(times_us) - 1) > _LEAST_SHARE else None


def _by_place(times_us: np.ndarray, lag: int) -> np.ndarray:
    """The last whole periods of a series, with a column for each place in the period."""
    return times_us[len(times_us) % lag :].reshape(-1, lag)


def _slow_places(ratios: np.ndarray, lag: int, doubt: float) -> np.ndarray:
    """The ratio to the median that each slow place in a period reaches in three periods of four.

    A place is left out if slow readings in no order would fall on one as often, with a chance of over `doubt`.
    """
    rows = np.sort(_by_place(ratios, lag), axis=0)
    lows = rows[(len(rows) - 1) // 4]
    rows, lows = rows[:, lows > _APART], lows[lows > _APART]
    bars = np.sqrt(lows)
    here = np.minimum((rows > bars).mean(axis=0), 1 - 1e-9)
    anywhere = 1 - np.searchsorted(np.sort(ratios), bars, side="right") / len(ratios)
    surprise = here * np.log(here / anywhere) + (1 - here) * np.log((1 - here) / (1 - anywhere))  # Chernoff's bound
    places_tried = lag * (len(ratios) // _MIN_REPEATS)
    return np.extract(places_tried * np.exp(-len(rows) * surprise) < doubt, lows)


def _find_lag(times_us: np.ndarray, doubt: float) -> int | None:
    """The shortest period with which slow or quick readings recur in a series, if they do."""
    ratios = times_us / np.median(times_us)

    @cache
    def share(lag: int) -> float:
        slow, quick = _slow_places(ratios, lag, doubt), 1 / _slow_places(1 / ratios, lag, doubt)
        return float((slow - 1).sum() + (1 - quick).sum()) / lag

    best = max(_likeness(times_us), key=share)
    if share(best) < _LEAST_SHARE:
        return None
    # By chance a multiple of the period may fit best.
    return next(lag for lag in range(2, best + 1) if best % lag == 0 and share(lag) >= 0.9 * share(best))


def _without_period(series: _Series, lag: int) -> _Series:
    """The whole periods of a series, with what recurs in them spread evenly."""
    rows = _by_place(series.own_us, lag)
    places_us = np.median(rows, axis=0)
    own_us = np.maximum(rows - places_us, 0).ravel() + places_us.mean()
    return series._replace(own_us=own_us, waited_us=series.waited_us[-len(own_us) :])


def _describe_period(times_us: np.ndarray, lag: int) -> str:
    places_us = np.median(_by_place(times_us, lag), axis=0)
    is_slow = places_us > (places_us.min() + places_us.max()) / 2
    slow, others = (format_time(float(places_us[which].mean())) for which in (is_slow, ~is_slow))
    return f"{is_slow.sum()} in every {lag} took {slow} and the others {others}"


def _find_bursts(series: _Series) -> _Bursts:
    """The slow samples that the machine does not account for, if they move the mean away from the median."""
    times_us, quick_us = series.own_us, np.quantile(series.own_us, 0.1)
    is_slow = times_us > _SLOW * quick_us
    lost_core = np.convolve(series.waited_us > 0, np.ones(3))[: len(times_us)] > 0  # in it, or just before
    is_refill = lost_core & ((times_us - quick_us) * series.batch < _REFILL_US)
    is_warm_up = np.logical_and.accumulate(is_slow)
    is_slow &= ~is_refill & ~is_warm_up
    if not is_slow.any():
        return _Bursts(0)
    counted_us = times_us[~is_warm_up & (is_slow | ~is_refill | (times_us <= _SLOW * quick_us))]
    slow_us, others_us = times_us[is_slow].mean(), np.median(times_us[times_us <= _SLOW * quick_us])
    median_us, doubt_us = np.median(counted_us), series.others_waited_us / series.batch / len(counted_us)
    added_us = (slow_us - others_us) * is_slow.sum() / len(counted_us)
    if min(added_us, abs(counted_us.mean() - median_us)) - doubt_us < _SLOW_SHARE * median_us:
        return _Bursts(0)
    seen = f"{is_slow.sum()} of {len(times_us)} took {format_time(slow_us)} and the others {format_time(others_us)}"
    return _Bursts(int((np.diff(is_slow.astype(int)) > 0).sum()), f"{seen}, in no fixed order")


def _spin(duration_s: float) -> None:
    """Let time pass without a sleep, after which the next call would be slow."""
    end_s = time.perf_counter() + duration_s
    while time.perf_counter() < end_s:
        pass


class PeriodFinder:
    """Finds the period of the code that a timer has sampled. Every rank must, and all come to the same one."""

    def __init__(
        self,
        timer: Timer | None,
        groups: Peers,
        clock: Callable[[], float] = time.perf_counter,
        pause: Callable[[float], None] = _spin,
    ) -> None:
        self._timer, self._groups, self._clock, self._pause = timer, groups, clock, pause
        self._random = random.Random(0)

    def _series(self, count: int | None = None, waited_before_us: float = 0.0) -> _Series:
        """The timer's last `count` samples, or else all since its batch last changed."""
        readings, others_waited_us, is_sure = self._timer.history() if self._timer else ([], 0.0, True)
        batch = readings[-1].batch if readings else 0
        alike = sum(1 for _ in itertools.takewhile(lambda reading: reading.batch == batch, reversed(readings)))
        batch, count = map(int, self._groups.largest([batch, count or alike]))
        kept = readings[-count:]
        # A rank waits for one that has lost its core, so the longest such wait is taken from the longest time.
        spent_us = [reading.own_us + reading.waited_us for reading in kept] or [0.0] * count
        waited_us = [reading.waited_us for reading in kept] or [0.0] * count
        *shared, others_waited_us, is_unsure = self._groups.largest(
            [*spent_us, *waited_us, others_waited_us, not is_sure]
        )
        spent, waited = np.reshape(shared, (2, count))
        own_us = np.maximum(spent - waited, 1e-6)
        return _Series(batch, own_us, waited, others_waited_us - waited_before_us, not is_unsure)

    def _make_calls(self, count: int, call_s: float) -> None:
        for _ in range(count):
            if self._random.random() < _PAUSED_SHARE:
                self._pause(self._random.uniform(0, _LONGEST_PAUSE) * call_s)
            self._groups.line_up()
            if self._timer:
                self._timer.sample(1)

    def look_further(self, left_s: float) -> None:
        """Go on sampling until a period of a thousand calls would have shown, unless that takes too long."""
        end_s, samples = self._clock() + min(left_s, _HORIZON_S), self._series()
        for _ in range(len(samples.own_us), math.ceil(_HORIZON_CALLS / samples.batch)):
            if self._groups.largest([self._clock() - end_s])[0] > 0:
                return
            if self._timer:
                self._timer.sample(samples.batch)

    def find(self, left_s: float = math.inf) -> Period | None:
        """The period, or None where all calls cost alike. It makes calls only on a suspicion, for `left_s` at most."""
        samples = self._series()
        if len(samples.own_us) < MIN_SAMPLES:
            return None
        if _find_bursts(samples).number:
            wanted = max(_CALLS_TO_FOLLOW_UP, 2 * len(samples.own_us) * samples.batch)
            return self._watch(samples, _CALLS_TO_FOLLOW_UP, wanted, left_s, is_likely=True)
        if lag := _find_lag(samples.own_us, _DOUBT_TO_SUSPECT) or (samples.batch > 1 and _beat_lag(samples.own_us)):
            return self._watch(samples, (_MIN_REPEATS + 1) * lag, (_MIN_REPEATS + 1) * lag * samples.batch, left_s)
        return None

    def _watch(
        self, samples: _Series, least: int, wanted: int, left_s: float, is_likely: bool = False
    ) -> Period | None:
        """Make single calls until they show a period or none.

        Where they show nothing, `least` are made, and up to `wanted` if they are quick.
        """
        began_s, call_s = self._clock(), float(np.median(samples.own_us)) / 1e6
        limit_s = -self._groups.largest([-min(left_s, _LIMIT_S)])[0]
        # Slow calls that stood out from the machine's noise get the time to come again, with the pauses.
        patience_s = max(_PATIENCE_S, 1.5 * wanted * call_s) if is_likely else _PATIENCE_S
        made, count = 0, min(_MIN_CALLS, int(limit_s / call_s / 2))
        if count < MIN_SAMPLES:
            return None
        while True:
            self._make_calls(count, call_s)
            made += count
            calls = self._series(made, samples.others_waited_us)
            (elapsed_s,) = self._groups.largest([self._clock() - began_s])
            count = min(made // 2, _MAX_CALLS - made, int((limit_s - elapsed_s) * made / elapsed_s))
            is_last, is_late = count < 1, elapsed_s > patience_s
            lag = _find_lag(calls.own_us, _DOUBT_TO_CONFIRM)
            bursts = _find_bursts(_without_period(calls, lag) if lag else calls)
            if lag:  # quick calls go on, since a longer period may hold this one
                is_settled = is_late or made >= max(wanted, _AMPLE_REPEATS * lag)
            else:
                may_recur = made < _CALLS_TO_FOLLOW_UP and _find_lag(calls.own_us, _DOUBT_TO_SUSPECT)
                is_settled = made >= least and (made >= wanted or is_late) and not may_recur
            if is_last or (is_settled and not 0 < bursts.number < _AMPLE_BURSTS):
                break
        if bursts.number >= _MIN_REPEATS and calls.is_sure:
            span = made * max(_BURSTS_PER_SAMPLE / bursts.number, _SAMPLE_S / elapsed_s)
            return Period((lag or 1) * math.ceil(span / (lag or 1)), bursts.seen)
        return Period(lag, _describe_period(calls.own_us, lag)) if lag else None

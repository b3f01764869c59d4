"""Taking samples: warm-up, the size of a batch, and when to stop.

Every decision rests on figures that all ranks share, so all decide alike.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from runner.config.settings import Measure
from runner.stats.samples import COARSE, Clock, drift, find_ticks, median_precision
from runner.worker.device import Timer

MIN_SAMPLES = 10
_MIN_SAMPLES_OF_PERIODS = 3
MAX_SAMPLES = 100_000
TARGET_SAMPLE_US = 200.0  # long against the clock's own cost, short against the gaps between interruptions
_MAX_BATCH = 2**20
_MAX_GROWTH = 16  # of the batch, from one warm-up sample to the next


class Peers(Protocol):
    """What the sampler needs of the other processes: the process groups, or the other side of `ab`."""

    def line_up(self) -> None:
        """Wait until it is time for the next sample."""

    def largest(self, values: list[float]) -> list[float]:
        """The maximum of each value over the ranks."""


@dataclass(frozen=True)
class Sampled:
    """One rank's samples, and why the sampling stopped."""

    times_us: list[float]  # this rank's
    batch: int
    stop: str  # count, precision, tick, budget or limit
    idle_us: float = 0.0  # how long this rank waited for the others between samples, per call


class Sampler:
    """Samples a timer until the median is precise enough or the budget is spent.

    `timer` is None on a rank that only keeps the others company.
    """

    def __init__(self, timer: Timer | None, groups: Peers, clock: Callable[[], float] = time.perf_counter) -> None:
        self._timer = timer
        self._groups = groups
        self._clock = clock
        self._timer_clock = Clock.HOST
        self._idle_s: deque[float] = deque(maxlen=100)

    def _take(self, batch: int, count: int, since: float) -> tuple[list[float], list[float], float]:
        """Take `count` samples. Gives this rank's, the slowest rank's of each, and the seconds since `since`."""
        own = []
        for number in range(count):
            left_s = self._clock()
            self._groups.line_up()
            if number:
                self._idle_s.append(self._clock() - left_s)
            own.append(self._timer.sample(batch) if self._timer else 0.0)
        *slowest, elapsed_s = self._groups.largest([*own, self._clock() - since])
        return own, slowest, elapsed_s

    def _agree_on_batch(self, batch: int | None, default: int | None) -> tuple[int, int]:
        """The batch to begin with, and the largest to grow to."""
        own_limit = (self._timer.max_batch if self._timer else None) or _MAX_BATCH
        limit = int(-self._groups.largest([-own_limit])[0])  # the smallest of any rank
        if batch is not None:
            return (batch, batch) if limit > 1 else (1, 1)
        if default:
            return min(default, limit), min(default, limit)
        return 1, limit

    def _warm_up(self, warmup: int | float, batch: int, limit: int) -> int:
        """Warm up for some calls or seconds, and give the batch, which grows until a sample is long enough."""
        if isinstance(warmup, int) and warmup:
            self._groups.line_up()
            if self._timer:
                for _ in range(warmup):
                    self._timer.sample(1)
        duration_s = 0.0 if isinstance(warmup, int) else warmup
        start = self._clock()
        elapsed_s = 0.0
        settled = batch == limit
        while elapsed_s < duration_s or not settled:
            _, (time_us,), elapsed_s = self._take(batch, 1, start)
            wanted = 2 ** max(0, math.ceil(math.log2(TARGET_SAMPLE_US / max(time_us, 1e-6))))
            grown = max(batch, min(wanted, batch * _MAX_GROWTH, limit))
            settled = grown == batch
            batch = grown
        return batch

    def run(
        self,
        measure: Measure,
        batch: int | None,
        default_batch: int | None = None,
        full_budget_s: float | None = None,
        period: int | None = None,
    ) -> Sampled:
        """Warm up, and take samples until there is a reason to stop.

        `full_budget_s` replaces a budget that proves too short for the device to settle, or for its ticks. With
        `period`, the batch is rounded up to a multiple of so many calls.
        """
        own_clock = self._timer.clock if self._timer else Clock.HOST
        self._timer_clock = Clock(int(self._groups.largest([own_clock])[0]))
        batch = self._warm_up(measure.warmup, *self._agree_on_batch(batch, default_batch))
        if period:
            batch = period * math.ceil(batch / period)
        start = self._clock()
        least = _MIN_SAMPLES_OF_PERIODS if period else MIN_SAMPLES
        own, slowest, elapsed_s = self._take(batch, measure.samples or least, start)
        while True:
            if full_budget_s and measure.budget_s <= elapsed_s and self._needs_longer(slowest, batch, elapsed_s):
                measure = measure.model_copy(update={"budget_s": full_budget_s})
                full_budget_s = None
            if stop := self._stop_reason(measure, slowest, batch, elapsed_s):
                break
            affordable = math.ceil((measure.budget_s - elapsed_s) * len(own) / max(elapsed_s, 1e-9))
            count = min(affordable, len(own) // 2, MAX_SAMPLES - len(own))
            more, more_slowest, elapsed_s = self._take(batch, count, start)
            own += more
            slowest += more_slowest
        idle_us = statistics.median(self._idle_s or [0.0]) * 1e6 / batch
        return Sampled(own, batch, stop, idle_us)

    def _is_settling(self, elapsed_s: float) -> bool:
        settling_here = self._timer is not None and self._timer.settling(elapsed_s)
        return self._groups.largest([float(settling_here)])[0] > 0

    def _needs_longer(self, samples: list[float], batch: int, elapsed_s: float) -> bool:
        """Whether the device has yet to settle, or the timer's ticks are still coarse against the median."""
        ticks = find_ticks(samples, batch, self._timer_clock) if self._timer_clock is not Clock.HOST else None
        return self._is_settling(elapsed_s) or bool(ticks and ticks.resolution_us() > COARSE * ticks.median_us())

    def _is_drifting(self, measure: Measure, samples: list[float], elapsed_s: float) -> bool:
        """Whether the times still move. A trend counts if it would outgrow the precision within the budget."""
        trend = abs(drift(samples)) * max(1.0, measure.budget_s / max(elapsed_s, 1e-9))
        return self._is_settling(elapsed_s) or trend > measure.precision

    def _stop_reason(self, measure: Measure, samples: list[float], batch: int, elapsed_s: float) -> str | None:
        if measure.samples is not None:
            return "count"
        ticks = find_ticks(samples, batch, self._timer_clock)
        precision = ticks.precision() if ticks else median_precision(samples)
        is_precise = precision <= measure.precision and len(samples) >= MIN_SAMPLES
        if is_precise and not self._is_drifting(measure, samples, elapsed_s):
            return "tick" if ticks and ticks.resolution_us() > measure.precision * ticks.median_us() else "precision"
        if elapsed_s >= measure.budget_s:
            return "budget"
        return "limit" if len(samples) >= MAX_SAMPLES else None

"""The check that events, which see one stream, have the code's work between them.

The samples raise a suspicion at most: a slow host reads like work on another stream, and on a coarse clock a very short
kernel reads like none. A suspicion stands only if trials bear it out.
"""

import math
from functools import cached_property, partial
from statistics import fmean, median

from runner.results.warnings import CaseWarning, warning
from runner.stats.samples import Clock, quantile
from runner.units import format_time
from runner.worker.timing.cuda_events import EventStopwatch
from runner.worker.timing.gpu import BatchTime

# Work on another stream counts if it outlasts the stop event by both of these.
_STRAY_US = 20.0
_STRAY_SHARE = 0.1
_SHORTEST_WORK_US = 0.5  # less than a kernel that does nothing adds to two events
_LONGEST_TICK_US = 2.1
_DIRECT_TIMINGS = 3
_STRAY_TRIALS = 31
_EMPTY_TRIALS = 128  # for a mean that is good to a tenth of a tick
_LONG_TRIALS = 3  # fewer do for slow code
_LONG_TRIALS_US = 0.25e6


def _less_idle_wait(timing: BatchTime, idle: BatchTime) -> BatchTime:
    """Take from a timing's stray time what the same wait took in `idle`, which had no stray work to wait for."""
    return timing._replace(stray_us=timing.stray_us - idle.stray_us * timing.event_pairs / idle.event_pairs)


def _has_stray_work(timings: list[BatchTime], share: float) -> bool:
    """Whether work outlasts the stop event in this share of the timings."""
    least_us = max(_STRAY_US, _STRAY_SHARE * median(timing.device_us for timing in timings))
    return quantile(sorted(timing.stray_us for timing in timings), 1 - share) > least_us


def _pair_times_us(timings: list[BatchTime]) -> list[float]:
    return [timing.device_us / timing.event_pairs for timing in timings]


class StreamCheck:
    """Detects work on another stream, which outlasts the stop event, and events with nothing between them."""

    def __init__(self, direct: EventStopwatch, for_graph: bool, clock: Clock) -> None:
        self._tick_us = _LONGEST_TICK_US if clock is Clock.GPU else 0.0
        self._direct, self._events = direct, direct.events
        # Work on another stream is left out of a graph, so direct calls stand in for its samples.
        self._direct_timings = [direct.time_again() for _ in range(_DIRECT_TIMINGS)] if for_graph else []
        self._trials: list[BatchTime] = []
        self._empty_trials: list[BatchTime] = []
        self._may_stray: bool | None = None  # decided once, since there may be 100,000 samples
        self._may_be_empty = False

    @cached_property
    def _can_join(self) -> bool:
        return self._events.can_join_streams()

    def needs_trial(self, samples: list[BatchTime]) -> bool:
        if self._may_stray is None:
            timings, empty = self._direct_timings or samples, self._events.empty
            self._may_stray = _has_stray_work([_less_idle_wait(timing, empty) for timing in timings], 0.5)
            self._may_be_empty = median(_pair_times_us(timings)) < empty.device_us + _SHORTEST_WORK_US + self._tick_us
        count = len(self._trials)
        spent_us = sum(timing.device_us + (timing.host_us or 0) + timing.stray_us for timing in self._trials)
        if count < _LONG_TRIALS:
            return self._may_stray or self._may_be_empty
        if spent_us > _LONG_TRIALS_US:
            return False
        chance_us = 2 * _LONGEST_TICK_US / math.sqrt(count)
        may_be_empty = self._may_be_empty and self._added_us() < _SHORTEST_WORK_US + chance_us
        return (self._may_stray and count < _STRAY_TRIALS) or (may_be_empty and count < _EMPTY_TRIALS)

    def make_trial(self) -> None:
        """Time a batch twice, and nothing once. Ranks make the same calls, whatever their drivers can do."""
        direct, events = self._direct, self._events
        time = events.time_joined if self._can_join else events.time
        first, nothing = direct.time_again(time), direct.time_nothing(time)
        self._empty_trials.append(nothing)
        if self._can_join:
            self._trials += [_less_idle_wait(timing, nothing) for timing in (first, direct.time_again(time))]
        else:
            # Only the host's clock is left. Once the stray work has had time to end, what the wait takes is the host's.
            with_grace = direct.time_again(partial(events.time, grace_us=first.stray_us / first.event_pairs))
            self._trials.append(_less_idle_wait(first, with_grace))

    def _added_us(self) -> float:
        """What the calls add to the time of two events. Means are compared, since those see between two ticks."""
        empty_us = _pair_times_us(self._empty_trials)
        longest_us = median(empty_us) + _LONGEST_TICK_US
        usual_us = fmean(min(time_us, longest_us) for time_us in empty_us)
        return fmean(_pair_times_us(self._trials)) - usual_us

    def warnings(self, samples: list[BatchTime]) -> list[CaseWarning]:
        if self._trials and _has_stray_work(self._trials, 0.75):
            device_us = median(timing.device_us for timing in self._direct_timings or samples)
            stray_us = median(timing.stray_us for timing in self._trials)
            return [warning("other_stream", time=format_time(device_us), more=format_time(stray_us))]
        return [warning("empty_events")] if self._may_be_empty and self._added_us() < _SHORTEST_WORK_US else []

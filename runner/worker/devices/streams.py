"""Work on another stream, which keeps the GPU busy after the stop event.

Only the host's clock can tell how long the rest of the device takes, and a slow host reads the same. So samples
raise a suspicion at most. It stands if trials bear it out. Each makes the calls twice, and the second time lets the
stray work end first: what the wait still takes then is the host's.
"""

from statistics import median

from runner.results.warnings import CaseWarning, warning
from runner.units import format_time
from runner.worker.devices.events import EventWatch
from runner.worker.devices.laps import Lap

_STRAY_US, _STRAY_SHARE = 20.0, 0.1
_SHORTEST_WORK_US = 0.5
_DIRECT_LAPS = 3
_TRIALS = 31
_LONG_TRIALS, _LONG_US = 3, 0.25e6  # fewer do for slow code, whose stray work outlasts a pause


def _beyond(lap: Lap, idle: Lap) -> Lap:
    return lap._replace(stray_us=lap.stray_us - idle.stray_us * lap.brackets / idle.brackets)


def _stray(laps: list[Lap]) -> bool:
    least_us = max(_STRAY_US, _STRAY_SHARE * median(lap.device_us for lap in laps))
    return median(lap.stray_us for lap in laps) > least_us


class StreamCheck:
    def __init__(self, direct: EventWatch, for_graph: bool) -> None:
        self._direct, self._empty = direct, direct.bracket.empty
        # Work on another stream is left out of a graph, so direct calls stand in for its samples.
        self._stand_ins = [direct.lap_again() for _ in range(_DIRECT_LAPS)] if for_graph else []
        self._trials: list[Lap] = []
        self._is_suspected: bool | None = None

    def _suspects(self, samples: list[Lap]) -> bool:
        """Judged once, since the sampling is over and may have given 100,000 laps."""
        if self._is_suspected is None:
            self._is_suspected = _stray([_beyond(lap, self._empty) for lap in self._stand_ins or samples])
        return self._is_suspected

    def needs_trial(self, samples: list[Lap]) -> bool:
        spent_us = sum(lap.device_us + (lap.host_us or 0) + lap.stray_us for lap in self._trials)
        return len(self._trials) < (_LONG_TRIALS if spent_us > _LONG_US else _TRIALS) and self._suspects(samples)

    def make_trial(self) -> None:
        lap = self._direct.lap_again()
        self._trials.append(_beyond(lap, self._direct.lap_again(grace_us=lap.stray_us / lap.brackets)))

    def warnings(self, samples: list[Lap]) -> list[CaseWarning]:
        laps = self._stand_ins or samples
        if self._suspects(samples) and _stray(self._trials):
            device_us, stray_us = median(lap.device_us for lap in laps), median(lap.stray_us for lap in self._trials)
            return [warning("other_stream", time=format_time(device_us), more=format_time(stray_us))]
        if median(lap.device_us / lap.brackets for lap in laps) < self._empty.device_us + _SHORTEST_WORK_US:
            return [warning("empty_events")]
        return []

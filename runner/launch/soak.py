"""A case that goes on for a set time, as windows that are each timed and checked."""

import math
import statistics
import time
from dataclasses import replace
from datetime import timedelta
from itertools import combinations

from runner.config.benchmark import Benchmark
from runner.launch.blame import Fault
from runner.launch.outcome import Outcome
from runner.results.measurement import Measurement
from runner.results.records import Metrics

_LEAST_WINDOWS = 10
_LONGEST_WINDOW_S = 30.0  # which leaves as long again for the checks of each minute
_KEPT_SAMPLES = 20_000
_FITTED_WINDOWS = 200


def trend_pct(moments_s: list[float], times_us: list[float]) -> float:
    """The change from the first moment to the last, by the median slope, which a few bad windows do not move."""
    step = math.ceil(len(times_us) / _FITTED_WINDOWS)
    windows = list(zip(moments_s, times_us, strict=True))[::step]
    slopes = ((late[1] - early[1]) / (late[0] - early[0]) for early, late in combinations(windows, 2))
    return 100 * statistics.median(slopes) * (moments_s[-1] - moments_s[0]) / statistics.median(times_us)


def _joined(before: Measurement, new: Measurement, most: int) -> Measurement:
    """With at most so many samples of the new one, evenly spaced."""
    kept = range(0, len(new.times_us), math.ceil(len(new.times_us) / most) or 1)
    throttled = set(new.throttled)
    changes = {
        "times_us": [*before.times_us, *(new.times_us[index] for index in kept)],
        "throttled": [
            *before.throttled,
            *(at for at, index in enumerate(kept, len(before.times_us)) if index in throttled),
        ],
        "warnings": list({each.code: each for each in (*before.warnings, *new.warnings)}.values()),
        "checked": before.checked and new.checked,
        "metrics": {**new.metrics, **before.metrics},
        "method": {**new.method, "stop": "duration"},
    }
    return new.model_copy(update=changes)


def _window_s(benchmark: Benchmark) -> float:
    return min((benchmark.measure.duration_s or 0.0) / _LEAST_WINDOWS, _LONGEST_WINDOW_S, benchmark.timeout.case_s / 3)


def in_window(benchmark: Benchmark, number: int) -> Benchmark:
    changes = {"budget_s": _window_s(benchmark), "precision": 0.0, **({"warmup": 0} if number else {})}
    return benchmark.model_copy(update={"measure": benchmark.measure.model_copy(update=changes)})


class Soak:
    def __init__(self, benchmark: Benchmark) -> None:
        self._duration_s, self._began = benchmark.measure.duration_s or 0.0, time.monotonic()
        self._window_s = _window_s(benchmark)
        self._whole = Outcome()
        self.batch: int | None = None  # the first window's, so that all are measured alike
        self.windows: list[Metrics] = []  # at_s and time_us

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_over(self) -> bool:
        has_failed = bool(self._whole.fault or self._whole.wrong)
        return has_failed or (len(self.windows) >= _LEAST_WINDOWS and self.elapsed_s >= self._duration_s)

    def _when(self) -> str:
        done, whole = (timedelta(seconds=math.ceil(each)) for each in (self.elapsed_s, self._duration_s))
        return f"after {done} of a soak of {whole}"

    def add(self, window: Outcome) -> None:
        whole = self._whole
        whole.loaded += window.loaded
        whole.left_state |= window.left_state
        if window.fault:
            whole.fault = replace(window.fault, reason=f"{window.fault.reason}, {self._when()}")
        elif window.wrong:
            whole.measurements = [
                each.model_copy(update={"wrong": each.wrong and f"{each.wrong}, {self._when()}"})
                for each in window.measurements
            ]
        else:
            timed = [each for each in window.measurements if each.times_us]
            self.batch = timed[0].method.get("batch")
            slowest = map(max, zip(*(each.times_us for each in timed), strict=True))
            self.windows.append({"at_s": self.elapsed_s, "time_us": statistics.median(slowest)})
            most = max(1, int(_KEPT_SAMPLES * self._window_s / self._duration_s))
            earlier = whole.measurements or [Measurement(checked=True)] * len(window.measurements)
            whole.measurements = [_joined(*pair, most) for pair in zip(earlier, window.measurements, strict=True)]

    def outcome(self) -> Outcome:
        if not self.windows:
            return self._whole
        moments, times = ([window[name] for window in self.windows] for name in ("at_s", "time_us"))
        metrics: Metrics = {"worst_window_us": max(times), "windows": len(times)}
        metrics |= {"trend_pct": trend_pct(moments, times)} if len(times) > 2 else {}
        measurements = [
            each.model_copy(update={"metrics": each.metrics | metrics}) for each in self._whole.measurements
        ]
        return replace(self._whole, measurements=measurements)

    def cut_short(self) -> Outcome:
        """What stands for the case if the run should end here."""
        return replace(self.outcome(), fault=self._whole.fault or Fault("error", f"the run ended {self._when()}", []))

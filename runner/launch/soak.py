"""A soak: a case that goes on for a set time, as windows that are each timed and checked.

The processes stay the same throughout. The case's samples are taken evenly from all windows, so that its median is of
the whole time.
"""

import math
import statistics
import time
from dataclasses import replace
from datetime import timedelta
from itertools import combinations
from typing import Any

from runner.config.benchmark import Benchmark
from runner.launch.blame import Fault
from runner.launch.outcome import Outcome
from runner.results.checks import merge_checks
from runner.results.measurement import Measurement
from runner.results.records import Metrics

_MIN_WINDOWS = 10
_MAX_WINDOW_S = 30.0  # which leaves as long again for the checks of measurement minute
_KEPT_SAMPLES = 20_000
_FITTED_WINDOWS = 200


def trend_pct(moments_s: list[float], times_us: list[float]) -> float:
    """The change from the first moment to the last, by the median slope, which a few bad windows do not move."""
    step = math.ceil(len(times_us) / _FITTED_WINDOWS)
    windows = list(zip(moments_s, times_us, strict=True))[::step]
    slopes = ((late[1] - early[1]) / (late[0] - early[0]) for early, late in combinations(windows, 2))
    return 100 * statistics.median(slopes) * (moments_s[-1] - moments_s[0]) / statistics.median(times_us)


def _append(before: Measurement, new: Measurement, max_samples: int) -> Measurement:
    """Add a window to one rank's measurement, with at most `max_samples` of its samples, evenly spaced."""
    times_us, throttled = list(before.times_us), list(before.throttled)
    new_throttled = set(new.throttled)
    step = math.ceil(len(new.times_us) / max_samples) or 1
    for index in range(0, len(new.times_us), step):
        if index in new_throttled:
            throttled.append(len(times_us))
        times_us.append(new.times_us[index])
    warnings = {warning.code: warning for warning in (*before.warnings, *new.warnings)}
    changes = {
        "times_us": times_us,
        "throttled": throttled,
        "warnings": list(warnings.values()),
        "checks": merge_checks([before.checks, new.checks]),
        "metrics": {**new.metrics, **before.metrics},
        "method": {**new.method, "stop": "duration"},
    }
    return new.model_copy(update=changes)


def _window_s(benchmark: Benchmark) -> float:
    return min((benchmark.measure.duration_s or 0.0) / _MIN_WINDOWS, _MAX_WINDOW_S, benchmark.timeout.case_s / 3)


def in_window(benchmark: Benchmark, number: int) -> Benchmark:
    """The benchmark as one window measures it: for the window's length, and with a warm-up only in the first."""
    changes = {"budget_s": _window_s(benchmark), "precision": 0.0}
    if number > 0:
        changes["warmup"] = 0
    return benchmark.model_copy(update={"measure": benchmark.measure.model_copy(update=changes)})


class Soak:
    """Adds up the windows of a soak into one outcome, and says when it is over."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._duration_s = benchmark.measure.duration_s or 0.0
        self._began = time.monotonic()
        self._window_s = _window_s(benchmark)
        self._total = Outcome()
        self.sampling: dict[str, Any] = {}  # the first window's batch and period, so that all are measured alike
        self.windows: list[Metrics] = []  # at_s and time_us

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_over(self) -> bool:
        has_failed = bool(self._total.fault or self._total.wrong)
        return has_failed or (len(self.windows) >= _MIN_WINDOWS and self.elapsed_s >= self._duration_s)

    def _when(self) -> str:
        elapsed = timedelta(seconds=math.ceil(self.elapsed_s))
        duration = timedelta(seconds=math.ceil(self._duration_s))
        return f"after {elapsed} of a soak of {duration}"

    def add(self, window: Outcome) -> None:
        """Take a window's outcome. A fault or a wrong answer ends the soak."""
        total = self._total
        total.loaded += window.loaded
        total.left_state |= window.left_state
        if window.fault:
            total.fault = replace(window.fault, reason=f"{window.fault.reason}, {self._when()}")
        elif window.wrong:
            total.measurements = [
                measurement.model_copy(update={"wrong": measurement.wrong and f"{measurement.wrong}, {self._when()}"})
                for measurement in window.measurements
            ]
        else:
            timed = [measurement for measurement in window.measurements if measurement.times_us]
            self.sampling = {key: timed[0].method.get(key) for key in ("batch", "period")}
            slowest_us = map(max, zip(*(measurement.times_us for measurement in timed), strict=True))
            self.windows.append({"at_s": self.elapsed_s, "time_us": statistics.median(slowest_us)})
            max_samples = max(1, int(_KEPT_SAMPLES * self._window_s / self._duration_s))
            earlier = total.measurements or [Measurement()] * len(window.measurements)
            total.measurements = [
                _append(before, new, max_samples) for before, new in zip(earlier, window.measurements, strict=True)
            ]

    def outcome(self) -> Outcome:
        """The outcome of the windows so far, with the soak's own metrics."""
        if not self.windows:
            return self._total
        moments_s = [window["at_s"] for window in self.windows]
        times_us = [window["time_us"] for window in self.windows]
        metrics: Metrics = {"worst_window_us": max(times_us), "windows": len(times_us)}
        if len(times_us) > 2:
            metrics["trend_pct"] = trend_pct(moments_s, times_us)
        measurements = [
            measurement.model_copy(update={"metrics": measurement.metrics | metrics})
            for measurement in self._total.measurements
        ]
        return replace(self._total, measurements=measurements)

    def cut_short(self) -> Outcome:
        """The outcome that stands for the case if the run should end here."""
        return replace(self.outcome(), fault=self._total.fault or Fault("error", f"the run ended {self._when()}", []))

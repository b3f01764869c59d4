"""Clocks, power and company on the GPU while it is timed."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from runner.results.records import Metrics
from runner.results.warnings import CaseWarning, warning
from runner.worker.devices.gpu import Reading, Sensors

_INTERVAL_NS = 20_000_000  # NVML's own figures change no faster, and a reading costs more than a short sample
_POWER_WINDOW_NS = 1_000_000_000
_RECENT_READINGS = 8
_STEADY_CLOCK = 0.005
_STORED = ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c")
_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class HealthReport(NamedTuple):
    metrics: Metrics
    warnings: list[CaseWarning]
    throttled: list[int]


def _causes(reading: Reading) -> set[str]:
    clock, highest = reading.sm_clock_mhz, reading.max_sm_clock_mhz
    if clock and highest and clock >= highest:  # a limit that is touched but costs nothing
        return set()
    return {cause for bit, cause in _CAUSES.items() if (reading.clock_reasons or 0) & bit}


class Health:
    def __init__(self, sensors: Sensors | None, clock_ns: Callable[[], int]) -> None:
        self._sensors, self._clock_ns = sensors, clock_ns
        self._samples = 0
        self._readings: list[tuple[range, Reading]] = []  # each stands for the samples since the one before
        self._began_ns = self._read_ns = clock_ns()
        self._others = sensors.other_processes() if sensors else 0

    def _read(self) -> None:
        first = self._readings[-1][0].stop if self._readings else 0
        if self._sensors and first < self._samples:
            reading = self._sensors.read()
            self._read_ns = self._clock_ns()
            if reading.power_w is None and self._read_ns - self._began_ns >= _POWER_WINDOW_NS:
                reading = reading._replace(power_w=reading.second_power_w)  # by now that second is all this case's
            self._readings.append((range(first, self._samples), reading))

    def clock_is_moving(self) -> bool:
        clocks = [reading.sm_clock_mhz for _, reading in self._readings[-_RECENT_READINGS:] if reading.sm_clock_mhz]
        return bool(clocks) and max(clocks) > (1 + _STEADY_CLOCK) * min(clocks)

    def after_sample(self) -> None:
        self._samples += 1
        if self._clock_ns() - self._read_ns >= _INTERVAL_NS:
            self._read()

    def summary(self, samples: int) -> HealthReport:
        """Of the last `samples` samples, numbered from 0."""
        if self._sensors is None:
            return HealthReport({}, [warning("no_nvml")], [])
        self._read()
        first = self._samples - samples
        readings = [(covered, reading) for covered, reading in self._readings if covered.stop > first]
        metrics: Metrics = {}
        for name in _STORED:
            if values := [value for _, reading in readings if (value := getattr(reading, name))]:
                metrics[name] = median(values)
        slowed = [(covered, reading) for covered, reading in readings if _causes(reading)]
        throttled = [index - first for covered, _ in slowed for index in covered if index >= first]
        warnings = []
        if throttled:
            causes = ", ".join(sorted({cause for _, reading in slowed for cause in _causes(reading)}))
            clocks = [reading.sm_clock_mhz for _, reading in slowed if reading.sm_clock_mhz]
            lowest = f", down to {min(clocks):.0f} MHz" if clocks else ""
            warnings.append(warning("throttled", causes=causes + lowest, count=len(throttled), samples=samples))
        if others := max(self._others, self._sensors.other_processes()):
            who = "another process is" if others == 1 else f"{others} other processes are"
            warnings.append(warning("shared_gpu", who=who))
        return HealthReport(metrics, warnings, throttled)

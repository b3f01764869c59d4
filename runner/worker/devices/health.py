"""Clocks, power and company on the GPU while it is timed."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from runner.results.records import Metrics
from runner.worker.devices.gpu import Reading, Sensors

_INTERVAL_NS = 20_000_000  # NVML's own figures change no faster, and a reading costs more than a short sample
_STORED = ("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c")
_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Summary(NamedTuple):
    metrics: Metrics
    warnings: list[str]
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
        self._read_ns = clock_ns()
        self._others = sensors.other_processes() if sensors else 0

    def _read(self) -> None:
        first = self._readings[-1][0].stop if self._readings else 0
        if self._sensors and first < self._samples:
            self._readings.append((range(first, self._samples), self._sensors.read()))
            self._read_ns = self._clock_ns()

    def after_sample(self) -> None:
        self._samples += 1
        if self._clock_ns() - self._read_ns >= _INTERVAL_NS:
            self._read()

    def summary(self, samples: int) -> Summary:
        """Of the last `samples` samples, numbered from 0."""
        if self._sensors is None:
            return Summary({}, ["NVML does not answer, so throttling would go unseen. Check that nvidia-smi works"], [])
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
            warnings.append(
                f"the GPU was throttled ({causes}{lowest}) in {len(throttled)} of {samples} samples, which are kept. "
                "Let it cool, or lock a clock that it can hold with `nvidia-smi -lgc`"
            )
        if others := max(self._others, self._sensors.other_processes()):
            who = "another process is" if others == 1 else f"{others} other processes are"
            warnings.append(
                f"{who} on this GPU and may have slowed it. See nvidia-smi, or pick a free GPU with device="
            )
        return Summary(metrics, warnings, throttled)
